"""Decides where a generated kernel ends.

Each condition looks at one edge: a producer and its reader. A kernel can go on after a reduction
only while each block of threads holds whole rows of it.
"""

import math

from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.regions.fusion.state import KernelTraits, Match, State

_REDUCES = ops.ROW_REDUCTIONS | ops.GLOBAL_POOL
_REORDERS = (ops.MOVES | ops.RESIZE) - ops.VIEW
# These finish with elementwise work of their own, which goes with what follows the boundary.
_TWO_STEPS = ops.NORM | {"ReduceL2"}


def downstream_traits(state: State, node: Node) -> KernelTraits:
    """Return the traits of a node and of all that follows it in its kernel.

    The node's readers must be settled first.
    """
    find, children = state.partition.find, state.children(node)
    found: set[object] = set()
    for child in children:
        if child.id in state.traits and find(child.id) == find(node.id):
            found |= state.traits[child.id]
        elif child.op in ops.CONV:
            found.add("channels last")
    if node.op == "Transpose":
        found.discard("channels last")
    if _reduces(state.graph, node):
        found.add(_axes(state.graph, node))
    elif node.op in _REORDERS and not _is_free(state.graph, node, children):
        found.add("reorders")
    return frozenset(found | {_resize_before(state, node)})


def ends_a_reduction(state: State, match: Match) -> bool:
    """Tell whether a reduction at either end of this edge forces a new kernel there."""
    producer, reader = match
    if producer.op in ("HardSwish", *ops.RESIZE) and reader.op in _REDUCES:
        return True  # These are not written out as arithmetic that a reduction can read through.
    if _has_two_steps(state, reader):
        return not _keeps_rows(state, reader, reader)
    if not _reduces(state.graph, producer) or reader.op == "Sub":  # A mean goes on to the variance.
        return False
    return not _keeps_rows(state, producer, reader) and not _has_two_steps(state, producer)


def samples_twice(state: State, match: Match) -> bool:
    """Tell whether this edge follows a GridSample, or would put two Resizes into one kernel.

    A kernel holds one Resize, and ends at a GridSample.
    """
    producer, reader = match
    own = producer.id if producer.op in ops.RESIZE else _resize_before(state, producer)
    others = (trait for trait in state.traits[reader.id] if isinstance(trait, int))
    return producer.op == "GridSample" or (own is not None and any(i != own for i in others))


def _reduces(graph: Graph, node: Node) -> bool:
    """Tell whether a node runs as a reduction. Up to four values unroll into elementwise work."""
    if node.op not in _REDUCES:
        return False
    shape = graph.shape(node.input(0))
    return not shape or math.prod(shape[i] or math.inf for i in _axes(graph, node)) > 4


def _has_two_steps(state: State, node: Node) -> bool:
    """Tell whether a node splits into a reduction and elementwise work for the next kernel.

    A Softmax leaves its division to a later reduction, and otherwise finishes it.
    """
    if node.op not in ops.SOFTMAX:
        return node.op in _TWO_STEPS
    later = (trait for child in state.children(node) for trait in state.traits.get(child.id, ()))
    return any(isinstance(trait, tuple) for trait in later)


def _keeps_rows(state: State, reduction: Node, start: Node) -> bool:
    """Tell whether `reduction` runs along the innermost axis in memory, and nothing reorders it."""
    axes, traits = _axes(state.graph, reduction), state.traits[start.id]
    if "reorders" in traits or any(isinstance(t, tuple) and t != axes for t in traits):
        return False
    return axes == ((1,) if "channels last" in traits and reduction.op in ops.REDUCE else (-1,))


def _axes(graph: Graph, node: Node) -> tuple[int, ...]:
    """Return the axes that a node reduces, with the last as -1."""
    before, after = graph.shape(node.input(0)), graph.shape(node.output)
    if not before or after is None or node.op in ops.NORM:
        return (-1,)
    axes = [i for i, size in enumerate(after) if size != before[i]]
    if node.op in ops.SOFTMAX:
        axes = [node.attrs.get("axis", -1) % len(before)]
    elif len(before) > len(after):
        first = min(axes, default=len(after))
        axes = list(range(first, first + len(before) - len(after)))
    return tuple(-1 if axis == len(before) - 1 else axis for axis in axes) or (-1,)


def _is_free(graph: Graph, node: Node, readers: list[Node]) -> bool:
    """Tell whether a Transpose moves only axes of size 1, or swaps the last two for a MatMul."""
    order, shape = node.attrs.get("perm", ()), graph.shape(node.input(0)) or ()
    moved = [axis for axis in order if shape[axis : axis + 1] != (1,)]
    is_swap = node.op == "Transpose" and order[:-2] == tuple(range(len(order) - 2))
    is_read_so = is_swap and bool(readers) and all(n.op in ops.MATMUL for n in readers)
    return is_read_so or (bool(order) and moved == sorted(moved))


def _resize_before(state: State, node: Node) -> int | None:
    return max((p.id for p in state.parents(node) if p.op in ops.RESIZE), default=None)
