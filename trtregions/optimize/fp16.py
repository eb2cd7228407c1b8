"""Chooses the nodes that have to stay in FP32 when the rest of a model goes to FP16."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from trtregions.accuracy.faults import Extremes, exceeds_fp16
from trtregions.accuracy.guard import Floor
from trtregions.accuracy.lab import Lab
from trtregions.accuracy.measure import Reading
from trtregions.engine.progress import Progress
from trtregions.errors import AccuracyError
from trtregions.graph import dtypes, ops
from trtregions.graph.attention import attention_blocks
from trtregions.graph.load import graph_from_proto
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.qdq.numerics import constant_value
from trtregions.qdq.precision import operand_pairs
from trtregions.rewrite.half_precision import FP16_MAX, in_fp16
from trtregions.rewrite.versions import Version
from trtregions.search.records import Exemption

_HEADROOM = 2.0  # for values that the data did not reach
_SMALLEST_NORMAL, _SMALLEST_CONSTANT = 2.0**-14, 2.0**-20
_STEPS_TO_DIVISION = 10
_MOST_TRIALS = 48
_REASONS = {
    "protected": "--keep protects them.",
    "overflow": "Their values come near or pass 65504, where FP16 ends.",
    "underflow": "Their values are too small for FP16.",
    "norm": "They are a norm that is written out, whose squares and epsilon do not fit FP16.",
    "position": "They compute an index or an angle, and FP16 counts exactly only to 2048.",
    "accuracy": "In FP16 they cost too much accuracy.",
}


class Halved(NamedTuple):
    version: Version
    causes: dict[str, str]  # a key of _REASONS for each node that stays, by name
    reading: Reading | None = None


def computes_in_fp32(graph: Graph) -> list[Node]:
    nodes = graph.working_nodes((ops.COMPUTES | ops.HEAVY | {"Einsum", "Attention"}) - ops.CAST)
    return [node for node in nodes if graph.dtype(node.output) == "fp32"]


def converted(
    version: Version,
    lab: Lab | None,
    floor: Floor | None,
    protected: Collection[str],
    say: Progress,
) -> Halved:
    """`lab` is that of `version`. A model that is in FP16 or BF16 already stays as it is."""
    graph = version.graph
    if is_mixed_already(graph):
        return _checked(Halved(version, {}), lab, floor)
    say("converting to FP16")
    first = halved(graph, needs_fp32(graph, lab.extremes(lab.fit) if lab else {}, protected))
    if not lab or not floor:
        return first
    lab.release()
    reading = lab.read_if_finite(first.version.graph)
    if reading and floor.gap(reading) <= 0:
        return first._replace(reading=reading)
    best = _checked(Halved(version, {}), lab, floor).reading
    assert best
    spare = min(floor.gap(best), 0) / 2  # The other half is left for 8 bits.

    def is_fine(trial: Graph) -> bool:
        say("finding what FP16 breaks")
        found = lab.read_if_finite(trial)
        return bool(
            found and floor.is_met(found) and floor.gap(found) <= max(spare, floor.gap(best))
        )

    return _checked(_narrowed_down(graph, first.causes, is_fine), lab, floor)


def is_mixed_already(graph: Graph) -> bool:
    """Whoever made its layers FP16 has left the rest in FP32 on purpose."""
    types = {graph.dtype(node.output) for node in graph.working_nodes(ops.CONV_MATMUL)}
    return not computes_in_fp32(graph) or not types.isdisjoint({"fp16", "bf16"})


def halved(graph: Graph, causes: dict[str, str]) -> Halved:
    stays = [graph.by_name[name] for name in causes]
    # A Cast between a layer and its pairs would hide them.
    pairs = (p for n in stays if n.op in ops.CONV_MATMUL for p in operand_pairs(graph, n) if p)
    model = in_fp16(graph, {node.id for node in (*stays, *(n for p in pairs for n in p.nodes))})
    half = graph_from_proto(model, graph.path).with_input_shapes(graph.input_shapes)
    return Halved(Version(model, half), causes)


def exemptions(causes: Mapping[str, str]) -> list[Exemption]:
    return [
        Exemption(names, cause, reason)
        for cause, reason in _REASONS.items()
        if (names := tuple(name for name, own in causes.items() if own == cause))
    ]


def _checked(half: Halved, lab: Lab | None, floor: Floor | None) -> Halved:
    if not lab or not floor:
        return half
    reading = lab.read(half.version.graph)
    if not floor.is_met(reading):
        raise AccuracyError(
            f"--min-accuracy {floor.accuracy:g} cannot be met: before anything is quantized, "
            f"accuracy is {reading.accuracy:.6g}. No model was written. Ask for less. If the "
            "model is FP16 already, it may overflow: start from its FP32 export."
        )
    return half._replace(reading=reading)


def needs_fp32(
    graph: Graph, seen: Mapping[str, Extremes], protected: Collection[str]
) -> dict[str, str]:
    """`seen` is from a run in FP32, and is empty without data."""
    found = [
        *((node, "protected") for node in graph.nodes if node.name in protected),
        *_out_of_range(graph, seen),
        *((node, "norm") for node in _written_out_norms(graph)),
        *((node, "position") for node in _positions(graph)),
    ]
    causes: dict[str, str] = {}
    for node, cause in found:
        is_wide = any(graph.dtype(tensor) == "fp32" for tensor in (*node.inputs, *node.outputs))
        if is_wide and node.id in graph.working:
            causes.setdefault(node.name, cause)
    return causes


def _narrowed_down(
    graph: Graph, causes: dict[str, str], is_fine: Callable[[Graph], bool]
) -> Halved:
    """From all in FP32, converts ever smaller runs of nodes as long as the result `is_fine`."""
    nodes = [n.name for n in graph.order if n.id in graph.working and n.name not in causes]
    left = dict.fromkeys(nodes, "accuracy")
    pending = deque([nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]])
    for _ in range(_MOST_TRIALS):
        if not pending:
            break
        run = pending.popleft()
        fewer = dict.fromkeys(left.keys() - run, "accuracy")
        if is_fine(halved(graph, causes | fewer).version.graph):
            left = fewer
        elif len(run) > 1:
            pending += run[: len(run) // 2], run[len(run) // 2 :]
    return halved(graph, causes | left)


def _out_of_range(graph: Graph, seen: Mapping[str, Extremes]) -> Iterator[tuple[Node, str]]:
    # A Softmax makes the same of all scores near 0.
    scores = {
        node.output for block in attention_blocks(graph) for node in (block.scores, *block.before)
    }
    for tensor, found in seen.items():
        maker, likely = graph.producers.get(tensor), Extremes(*np.multiply(found[:2], _HEADROOM))
        users = graph.users(tensor)
        if graph.dtype(tensor) != "fp32":
            continue
        is_large = likely.peak > FP16_MAX and any(
            exceeds_fp16(graph, node, likely) for node in ([maker] if maker else users)
        )
        if is_large or (0 < found.peak < _SMALLEST_NORMAL and tensor not in scores):
            for node in filter(None, (maker, *users)):
                yield node, "overflow" if is_large else "underflow"
    for tensor in graph.constants.tensors:
        value = constant_value(graph, tensor) if graph.dtype(tensor) == "fp32" else None
        peak = Extremes.of(value).peak
        for user in graph.users(tensor):
            if user.op in ops.QDQ and user.input(0) != tensor:
                continue
            if peak > FP16_MAX and user.op not in ("Clip", "Min", "Max"):
                yield user, "overflow"
            elif 0 < peak < _SMALLEST_CONSTANT and graph.size(tensor) == 1:  # an epsilon
                yield from ((node, "underflow") for node in _up_to_division(graph, user) or [user])


def _written_out_norms(graph: Graph) -> Iterator[Node]:
    for node in graph.working_nodes({"Pow", "Mul", "ReduceL2", "ReduceSumSquare"}):
        is_square = node.op == "Pow" or len(set(node.inputs)) == 1
        user = graph.sole_user(node.output)
        if node.op in ops.REDUCE or (is_square and user and user.op in ops.REDUCE):
            yield from _up_to_division(graph, node)


def _up_to_division(graph: Graph, start: Node) -> list[Node]:
    """The nodes from a norm's statistic to where it scales the values. Empty if it never does."""
    path = [start]
    while len(path) < _STEPS_TO_DIVISION and (user := graph.sole_user(path[-1].output)):
        path.append(user)
        if user.op in ("Div", "Mul") and len(set(graph.activations(user))) > 1:
            return path
        if user.op not in ops.ELEMENTWISE | ops.REDUCE | ops.MOVES:
            break
    return []


def _positions(graph: Graph) -> Iterator[Node]:
    """What serves only a Sin, a Cos or a Cast to an integer, back to the nearest layer."""
    exact: set[int] = set()
    for node in reversed(graph.order):
        users = [user for tensor in node.outputs for user in graph.users(tensor)]
        to_integer = node.op == "Cast" and graph.dtype(node.output) not in {*dtypes.FLOAT, "bool"}
        is_outer_product = node.op == "MatMul" and (graph.shape(node.input(0)) or ())[-1:] == (1,)
        passes_on = is_outer_product or node.op in ops.ELEMENTWISE | ops.MOVES | {"CumSum"}
        if (
            node.op in ("Sin", "Cos")
            or (to_integer and graph.dtype(node.input(0)) == "fp32")
            or (passes_on and users and all(user.id in exact for user in users))
        ):
            exact.add(node.id)
            yield node
