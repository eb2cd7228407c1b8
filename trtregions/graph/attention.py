"""Finds attention blocks: a MatMul, a Softmax and a second MatMul."""

from typing import NamedTuple

from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node

_MAX_STEPS = 16


class Attention(NamedTuple):
    """An attention block: its two MatMuls, its Softmax and the nodes between them."""

    scores: Node  # query times key
    before: tuple[Node, ...]  # scale, mask and Q/DQ nodes, in order
    softmax: Node
    after: tuple[Node, ...]
    context: Node  # probabilities times value

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.scores, *self.before, self.softmax, *self.after, self.context)

    @property
    def operands(self) -> list[tuple[Node, int]]:
        """The MatMul inputs at which query, key, probabilities and value enter."""
        return [(matmul, i) for matmul in (self.scores, self.context) for i in (0, 1)]

    def has_constant_query(self, graph: Graph) -> bool:
        """Tell whether the query is learned, as in a DETR's first decoder layer."""
        return not graph.is_activation(self.scores.input(0))

    def head_size(self, graph: Graph) -> int | None:
        """Return the size of the query's last axis, or None if it is unknown."""
        shape = graph.shape(self.scores.input(0))
        return shape[-1] if shape else None

    def lengths(self, graph: Graph) -> tuple[int | None, int | None]:
        """Return the query's and the key's sequence length, each None if it is unknown."""
        shape = graph.shape(self.scores.output)
        return (shape[-2], shape[-1]) if shape and len(shape) > 1 else (None, None)


def attention_blocks(graph: Graph) -> list[Attention]:
    """Return a block for each Softmax that lies between two MatMuls of activations."""
    found = (block_around(graph, softmax) for softmax in graph.working_nodes({"Softmax"}))
    return [block for block in found if block]


def block_around(graph: Graph, softmax: Node) -> Attention | None:
    """Return the attention block that a Softmax belongs to."""
    back = _path_to_matmul(graph, softmax, forward=False)
    ahead = _path_to_matmul(graph, softmax, forward=True)
    if not back or not ahead:
        return None
    return Attention(back[-1], tuple(reversed(back[:-1])), softmax, tuple(ahead[:-1]), ahead[-1])


def _takes_no_weight(graph: Graph, matmul: Node, is_scores: bool) -> bool:
    """Tell whether both operands are activations, or else the first is a constant query."""
    left, right = map(graph.is_activation, matmul.inputs)
    has_heads = len(graph.shape(matmul.input(0)) or ()) > 2
    return right and (left or (is_scores and has_heads))


def _path_to_matmul(graph: Graph, start: Node, forward: bool) -> list[Node]:
    """Return the shortest path to one of attention's MatMuls, without `start`."""
    paths: list[list[Node]] = [[]]
    seen = {start.id}
    for path in paths:
        here = path[-1] if path else start
        for node in graph.children(here) if forward else graph.parents(here):
            if node.id in seen or node.id not in graph.working:
                continue
            seen.add(node.id)
            if node.op == "MatMul" and _takes_no_weight(graph, node, is_scores=not forward):
                return [*path, node]
            if (
                node.op in ops.INSIDE_ATTENTION
                and len(path) < _MAX_STEPS
                and len(paths) < 4 * _MAX_STEPS
            ):
                paths.append([*path, node])
    return []
