"""Writes an Attention operator as MatMul, Softmax and MatMul, the form that fuses in 8 bits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtregions.graph import dtypes, ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.subgraphs import flattened
from trtregions.prepare.masks import MASKED
from trtregions.prepare.replacement import Replacement, replaced
from trtregions.qdq.attention import takes_sizes
from trtregions.qdq.formats import Format
from trtregions.targets.target import Target


class _Heads(NamedTuple):
    """The sizes of an Attention node that no input changes."""

    queries: int
    keys: int  # fewer, where queries share them
    size: int
    value_size: int


def with_fusable_attention(graph: Graph, formats: Sequence[Format], target: Target) -> Graph:
    """Spell out each Attention that an 8-bit kernel would then take. The operator has none."""
    flat = flattened(graph)

    def gains(node: Node) -> bool:
        heads, lengths = _heads_of(flat, node), _lengths(flat, node)
        fits = (heads and takes_sizes(heads.size, lengths, codes, target) for codes in formats)
        return lengths[0] != 1 and not any(node.inputs[4:]) and any(fits)

    return replaced(graph, flat, list(filter(gains, flat.working_nodes({"Attention"}))), _spelled)


def without_quantized_attention(graph: Graph) -> Graph:
    """Spell out NVIDIA's quantized attention in float. Its operands keep their pairs."""
    flat = flattened(graph)
    nodes = [node for node in flat.working_nodes(ops.QUANTIZED_ATTENTION) if _heads_of(flat, node)]
    return replaced(graph, flat, nodes, _spelled)


def _heads_of(graph: Graph, node: Node) -> _Heads | None:
    """Return a node's sizes, if they are known and it does nothing that a plain block does not."""
    q, k, v = (graph.shape(node.input(position)) or (None,) for position in range(3))
    if any(node.outputs[1:]) or node.attrs.get("softcap") or not (q[-1] and v[-1]):
        return None
    if len(q) == 4:
        return _Heads(q[1], k[1], q[-1], v[-1]) if q[1] and k[1] else None
    queries, keys = node.attrs.get("q_num_heads"), node.attrs.get("kv_num_heads")
    return _Heads(queries, keys, q[-1] // queries, v[-1] // keys) if queries and keys else None


def _lengths(graph: Graph, node: Node) -> tuple[int | None, int | None]:
    query, key = ((graph.shape(node.input(position)) or (None, None))[-2] for position in (0, 1))
    return query, key


def _spelled(add: Replacement) -> str:
    node, heads = add.node, _heads_of(add.graph, add.node)
    assert heads
    is_flat = len(add.graph.shape(add.x) or ()) == 3

    def by_head(position: int, count: int, size: int) -> str:
        tensor = node.input(position)
        if is_flat:
            tensor = add(
                "Transpose", add("Reshape", tensor, [0, 0, count, size]), perm=[0, 2, 1, 3]
            )
        if count == heads.queries:
            return tensor
        copies = add("Expand", add("Unsqueeze", tensor, [2]), [1, 1, heads.queries // count, 1, 1])
        return add("Reshape", copies, [0, heads.queries, -1, size])

    query, key = by_head(0, heads.queries, heads.size), by_head(1, heads.keys, heads.size)
    scores = add.heir(add("MatMul", query, add("Transpose", key, perm=[0, 1, 3, 2])))
    if (scale := node.attrs.get("scale", heads.size**-0.5)) != 1:
        scores = add("Mul", scores, scale)
    if bias := _bias(add, query, key):
        scores = add("Add", scores, bias)
    result = add(
        "MatMul", add("Softmax", scores, axis=-1), by_head(2, heads.keys, heads.value_size)
    )
    if is_flat:
        merged = [0, 0, heads.queries * heads.value_size]
        result = add("Reshape", add("Transpose", result, perm=[0, 2, 1, 3]), merged)
    return result


def _bias(add: Replacement, query: str, key: str) -> str:
    """Add what masks the scores, as one tensor, and return its name. It is empty without a mask."""
    bias = add.node.input(3)
    if bias and add.graph.dtype(bias) not in dtypes.FLOAT:
        bias = add("Where", bias, 0, -MASKED)
    if not add.node.attrs.get("is_causal"):
        return bias

    def positions(tensor: str) -> str:
        length = add("Gather", add("Shape", tensor), np.array(2))
        return add("Range", np.array(0), length, np.array(1))

    is_past = add("LessOrEqual", positions(key), add("Unsqueeze", positions(query), [1]))
    return add("Where", is_past, bias or 0, -MASKED)
