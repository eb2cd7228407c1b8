"""What stands between an operand of a Conv or matrix product and an 8-bit kernel."""

from __future__ import annotations

from trtregions.graph import ops
from trtregions.graph.model import Graph, Node
from trtregions.graph.quantization import (
    COMMUTING,
    Pair,
    dequantizers_of,
    destinations,
    is_per_tensor,
    origin,
    pair_before,
    pair_of,
    stored_type,
)

_MAX_STEPS_BACK = 6


def operand_pairs(graph: Graph, node: Node) -> list[Pair | None]:
    return [pair_before(graph, node.input(position)) for position in (0, 1)]


def output_axis(graph: Graph, node: Node, position: int = 1) -> int:
    """The axis of an operand that survives into the result, where scales may vary."""
    if node.op in ops.CONV:
        return int(node.op == "ConvTranspose")
    if node.op == "Gemm":
        return position ^ int(bool(node.attrs.get("transB" if position else "transA")))
    return max(len(graph.shape(node.input(position)) or (0, 0)) - 2 + position, 0)


def scale_axis(graph: Graph, node: Node, position: int, dq: Node) -> int | None:
    """The axis of the operand along which the DQ's scales run; None if it cannot be traced."""
    rank = len(graph.shape(dq.output) or ())
    if not rank:
        return None
    path = []
    step = graph.producers[node.input(position)]
    while step is not dq:
        path.append(step)
        step = graph.producers[step.input(0)]
    axis: int = dq.attrs.get("axis", 1) % rank
    for step in reversed(path):
        order = step.attrs.get("perm", tuple(reversed(range(rank))))
        if step.op == "Transpose" and axis in order:
            axis = order.index(axis)
        elif step.op not in ops.CAST | {"Identity"}:
            return None
    return axis


def operand_fault(graph: Graph, node: Node, position: int) -> str | None:
    tensor = node.input(position)
    pair = pair_before(graph, tensor)
    if graph.is_activation(tensor):
        if pair is None:
            return "wrong-side" if misplaced_pair(graph, tensor) else "activation-missing"
        blocked = pair.dq.attrs.get("block_size")
        return None if blocked or is_per_tensor(graph, pair.dq) else "per-channel-activation"
    if pair is None:
        return "weight-missing"
    if is_per_tensor(graph, pair.dq) or pair.dq.attrs.get("block_size"):
        return None
    axis = scale_axis(graph, node, position, pair.dq)
    return None if axis in (None, output_axis(graph, node, position)) else "weight-axis"


def is_weight_only(graph: Graph, node: Node) -> bool:
    """4-bit weights under a float activation save memory traffic, as intended."""
    activation, weight = operand_pairs(graph, node)
    return bool(not activation and weight and stored_type(graph, weight.dq) in ("int4", "fp4"))


def misplaced_pair(graph: Graph, tensor: str) -> Pair | None:
    """A pair that only elementwise nodes separate from `tensor`, and that serves nothing else."""
    node = graph.producers.get(tensor)
    for _ in range(_MAX_STEPS_BACK):
        if node is None or node.op not in ops.POINTWISE | COMMUTING | ops.POOL:
            return None
        sources = graph.activations(node)
        if node.op == "Add" and len(sources) > 1:
            return None
        node = graph.producers.get(sources[0]) if sources else None
        if node and node.op in ops.DEQUANTIZE:
            return None if feeds_matrix(graph, node) else pair_of(graph, node)
    return None


def feeds_matrix(graph: Graph, dq: Node) -> bool:
    return any(user.op in ops.MATRIX for user in destinations(graph, dq.output, COMMUTING))


def idle_quantizers(graph: Graph) -> list[Node]:
    """The activation Qs that no Conv or product reads, except on a CNN's skip connections."""
    found = []
    for q in graph.order:
        dqs = dequantizers_of(graph, q) if q.op in ops.QUANTIZE and q.id in graph.working else []
        if not dqs or not all(graph.users(dq.output) for dq in dqs):
            continue
        readers = [user for dq in dqs for user in graph.users(dq.output)]
        maker = origin(graph, q.input(0), ops.CAST)
        is_skip = maker and maker.op == "Relu" and all(user.op == "Add" for user in readers)
        if not is_skip and not any(feeds_matrix(graph, dq) for dq in dqs):
            found.append(q)
    return found
