"""Finds the nodes that have to stay in FP32 when the rest of a model goes to 16 bits."""

from collections.abc import Container, Iterator, Mapping

import numpy as np

from trtregions.accuracy.faults import Extremes, exceeds_fp16
from trtregions.graph import dtypes, ops
from trtregions.graph.attention import attention_blocks
from trtregions.graph.dtypes import FP16_MAX
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.plan.plan import Plan, Reason

_HEADROOM = 2.0  # for values that the data did not reach
_SMALLEST_NORMAL, _SMALLEST_CONSTANT = 2.0**-14, 2.0**-20
_STEPS_TO_DIVISION = 10
_TEXTS = {
    "protected": "--keep protects them.",
    "overflow": "Their values come near or pass 65504, where FP16 ends.",
    "underflow": "Their values are too small for FP16.",
    "norm": "They are a norm that is written out, whose squares and epsilon need FP32.",
    "position": "They compute an index or an angle, which 16 bits do not count exactly.",
    "accuracy": "In 16 bits they cost too much accuracy.",
}
REASONS = {cause: Reason(cause, text) for cause, text in _TEXTS.items()}


def needs_fp32(
    plan: Plan, seen: Mapping[str, Extremes] | None, protected: Container[str]
) -> dict[str, Reason]:
    """Return the reason of each such node.

    `seen` is from a run in FP32. It is empty without data, and None where no range is too large.
    """
    graph = plan.graph
    found = [
        *((node, "protected") for node in graph.nodes if node.key in protected),
        *(() if seen is None else _out_of_range(plan, seen)),
        *((node, "norm") for node in _written_out_norms(graph)),
        *((node, "position") for node in _positions(graph)),
    ]
    reasons: dict[str, Reason] = {}
    for node, cause in found:
        is_wide = any(graph.dtype(tensor) == "fp32" for tensor in (*node.inputs, *node.outputs))
        if is_wide and node.id in graph.working:
            reasons.setdefault(node.key, REASONS[cause])
    return reasons


def _out_of_range(plan: Plan, seen: Mapping[str, Extremes]) -> Iterator[tuple[Node, str]]:
    graph = plan.graph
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
        is_read = graph.dtype(tensor) == "fp32" and graph.users(tensor)
        peak = Extremes.of(plan.stored_constant(tensor)).peak if is_read else 0.0
        for user in graph.users(tensor):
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
    """Return the nodes from a norm's statistic to where it scales the values, if it does."""
    path = [start]
    while len(path) < _STEPS_TO_DIVISION and (user := graph.sole_user(path[-1].output)):
        path.append(user)
        if user.op in ("Div", "Mul") and len(set(graph.activations(user))) > 1:
            return path
        if user.op not in ops.ELEMENTWISE | ops.REDUCE | ops.MOVES:
            break
    return []


def _positions(graph: Graph) -> Iterator[Node]:
    """Yield what serves only a Sin, a Cos or a Cast to an integer, back to the nearest layer."""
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
