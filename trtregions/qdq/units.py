"""Lists node units and counts fake-quantized operators, from the graph alone."""

from collections import Counter

import numpy as np

from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.subgraphs import BODY_INPUTS
from trtregions.graph.walks import parameter
from trtregions.qdq.formats import NVFP4
from trtregions.qdq.pairs import format_of, is_per_tensor, pair_before, quantizers_of, stored_type
from trtregions.qdq.records import OperatorCount, Unit


def node_units(graph: Graph) -> list[Unit]:
    """Return a unit for each operator that reads at least one DQ."""
    units = []
    for node in _operators(graph):
        pairs = [pair_before(graph, tensor, ops.CAST) for tensor in node.inputs]
        dqs = {pair.dq.id: pair.dq for pair in pairs if pair}
        if not dqs:
            continue
        redundant = _redundant_activation(graph, node)
        quantizers = [q for t in (redundant or node).outputs for q in quantizers_of(graph, t)]
        units.append(
            Unit(
                node.name,
                node.op,
                tuple(dq.name for dq in dqs.values()),
                tuple(q.name for q in quantizers),
                redundant.name if redundant else None,
                tuple(scheme(graph, dq) for dq in dqs.values()),
            )
        )
    return units


def scheme(graph: Graph, dq: Node) -> str:
    """Describe a DQ's type and granularity, as in "int8 per-channel"."""
    kind = stored_type(graph, dq) or "unknown"
    if block := dq.attrs.get("block_size"):
        is_nvfp4 = (kind, block) == (NVFP4.dtype, NVFP4.block_size)
        return f"{NVFP4.name if is_nvfp4 else kind} blocks of {block}"
    return f"{kind} per-{'tensor' if is_per_tensor(graph, dq) else 'channel'}"


def operator_counts(graph: Graph) -> list[OperatorCount]:
    """Count the quantized and unquantized nodes of each operator type, the commonest first."""
    after_dq: set[int] = set()
    before_q: set[int] = set()
    for node in graph.order:
        if node.op in ops.DEQUANTIZE or (
            node.op not in ops.QUANTIZE | ops.READS_ONLY_SHAPE
            and any(parent.id in after_dq for parent in graph.parents(node))
        ):
            after_dq.add(node.id)
    for node in reversed(graph.order):
        if node.op in ops.QUANTIZE or (
            node.op not in ops.DEQUANTIZE | ops.READS_ONLY_SHAPE
            and any(child.id in before_q for child in graph.children(node))
        ):
            before_q.add(node.id)
    operators = _operators(graph)
    total = Counter(node.op for node in operators)
    between = Counter(n.op for n in operators if n.id in after_dq and n.id in before_q)
    fed = Counter(node.op for node in operators if _is_fed_by_dq(graph, node))
    return [
        OperatorCount(op, between[op], n - between[op], fed[op]) for op, n in total.most_common()
    ]


def _operators(graph: Graph) -> list[Node]:
    def wraps_qdq(node: Node) -> bool:
        return any(n.op in ops.QDQ for n in (*graph.parents(node), *graph.children(node)))

    return [
        node
        for node in graph.order
        if node.id in graph.working
        and node.op not in {*ops.QDQ, BODY_INPUTS}
        and not (node.op in ops.CAST and wraps_qdq(node))
    ]


def _is_fed_by_dq(graph: Graph, node: Node) -> bool:
    operands = node.inputs[:2] if node.op in ops.CONV_MATMUL else graph.activations(node)
    return all(pair_before(graph, tensor) for tensor in operands)


def _redundant_activation(graph: Graph, node: Node) -> Node | None:
    """Return the Relu or Clip after `node` if the saturation of its Q already does that work.

    This is onnxruntime's rule. With a zero point of 0, signed INT8 never makes a Relu redundant.
    """
    clip = graph.sole_user(node.output)
    q = graph.sole_user(clip.output) if clip and clip.op in ("Relu", "Clip") else None
    if not clip or not q or q.op != "QuantizeLinear":
        return None
    scale = parameter(graph, q, 1)
    zero = parameter(graph, q, 2) if q.input(2) else np.array(0)
    codes = format_of(graph, q)
    if scale is None or zero is None or not codes.is_integer or scale.ndim or zero.ndim:
        return None
    if scale.dtype != np.float32 or not scale > 0:
        return None
    if clip.op == "Relu":
        return clip if int(zero) == codes.low else None
    bounds = []
    for position, name, unbounded in ((1, "min", -np.inf), (2, "max", np.inf)):
        given = clip.input(position)
        bound = parameter(graph, clip, position) if given else clip.attrs.get(name, unbounded)
        if bound is None or np.size(bound) != 1:
            return None
        bounds.append(np.rint(np.asarray(bound, np.float64).item() / float(scale)) + int(zero))
    return clip if bounds[0] <= codes.low and bounds[1] >= codes.high else None
