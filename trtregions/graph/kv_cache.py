"""Finds a decoder's KV cache and the roles of its other inputs, by the graph and not by names."""

from typing import NamedTuple

from trtregions.graph import dtypes, ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import destinations, ports_reading

# The input that each further output of an operator with a cache of its own continues
_PAST_INPUTS = {"Attention": (4, 5), "GroupQueryAttention": (3, 4), "MultiHeadAttention": (6, 7)}
_TAKES_A_MASK = ops.SOFTMAX | _PAST_INPUTS.keys()


class CacheEntry(NamedTuple):
    """The keys or the values of one layer."""

    output: str  # that has the input with the new tokens appended
    axis: int  # of the tokens


class Decoder(NamedTuple):
    """The inputs of a model that generates tokens step by step."""

    cache: dict[str, CacheEntry]  # by input
    ids: str
    masks: list[str]  # 1 for each token so far
    positions: list[str]  # the number of each new token


def decoder_of(graph: Graph) -> Decoder | None:
    """Describe a model that takes token ids and a cache, which it gives back longer."""
    counted = [name for name, known in graph.inputs.items() if known.dtype not in dtypes.FLOAT]
    tables = {name: _table_rows(graph, name) for name in counted}
    cache = dict(filter(None, (_continued(graph, output) for output in graph.outputs)))
    if not cache or not any(tables.values()):
        return None
    ids = max(counted, key=tables.__getitem__)
    others = [name for name in counted if name != ids and graph.inputs[name].shape]
    is_wide = {name: len(graph.inputs[name].shape or ()) == 2 for name in others}
    masks = [name for name in others if is_wide[name] and _masks_scores(graph, name)]
    positions = [n for n in others if n not in masks and graph.inputs[n].dtype != "bool"]
    return Decoder(cache, ids, masks, positions)


def _continued(graph: Graph, output: str) -> tuple[str, CacheEntry] | None:
    """Return the input that an output appends new tokens to, if there is one."""
    tensor, axis = output, None
    while node := graph.producers.get(tensor):
        if node.op in _PAST_INPUTS and tensor in node.outputs[1:3]:
            tensor, axis = node.input(_PAST_INPUTS[node.op][node.outputs.index(tensor) - 1]), -2
        elif node.op == "Concat" and node.inputs[1:] and axis is None:
            given = (name for name in node.inputs if _source(graph, name) in graph.inputs)
            tensor, axis = next(given, ""), node.attrs.get("axis", 0)
        elif _copies(node) or node.op == "Slice":
            tensor = node.input(0)
        else:
            return None
    known = graph.inputs.get(tensor)
    if axis is None or not known or known.dtype not in dtypes.FLOAT or len(known.shape or ()) < 3:
        return None
    return tensor, CacheEntry(output, axis % len(known.shape or ()))


def _source(graph: Graph, tensor: str) -> str:
    while (node := graph.producers.get(tensor)) and _copies(node):
        tensor = node.input(0)
    return tensor


def _copies(node: Node) -> bool:
    return node.op in ops.COPIES | ops.QDQ or (node.op == "Concat" and len(node.inputs) == 1)


def _table_rows(graph: Graph, tensor: str) -> int:
    """Return the rows of the largest embedding that an input looks up, or 0."""
    readers = destinations(graph, tensor, ops.VIEW | ops.CAST)
    tables = (n.input(0) for n in readers if n.op == "Gather" and graph.is_constant(n.input(0)))
    return max(((graph.shape(table) or (0,))[0] or 0 for table in tables), default=0)


def _masks_scores(graph: Graph, tensor: str) -> bool:
    """Tell whether an input reaches attention's scores, and not through an embedding or a layer."""

    def passes(node: Node, position: int) -> bool:
        is_lookup = node.op in ops.GATHER and position == 1
        return not is_lookup and node.op not in ops.HAS_8_BIT_KERNELS | {"Sin", "Cos"}

    pending, seen = [tensor], set[int]()
    for current in pending:
        for node, position in ports_reading(graph, current):
            if node.op in _TAKES_A_MASK:
                return True
            if passes(node, position) and node.id not in seen:
                seen.add(node.id)
                pending += filter(None, node.outputs)
    return False
