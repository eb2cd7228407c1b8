"""Writes an Einsum of two operands as a MatMul, so that it is quantized and fused like one."""

import math
import string
from typing import NamedTuple

from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.subgraphs import flattened
from trtregions.prepare.replacement import Replacement, replaced

Letters = list[str]


class _Product(NamedTuple):
    """An Einsum's operands, with a weight on the right, and the role of each of its axes."""

    left: tuple[str, Letters]
    right: tuple[str, Letters]
    result: Letters
    batch: Letters  # in both operands and the result
    rows: Letters  # of the left alone
    summed: Letters
    columns: Letters  # of the right alone
    sizes: dict[str, int]  # those that no input changes


def with_matmuls_for_einsums(graph: Graph) -> Graph:
    """Return the model with a MatMul, under the Einsum's name, for each one that is a product."""
    if not any(node.op == "Einsum" for node in flattened(graph).nodes):
        return graph
    flat = flattened(graph.as_declared)
    products = {n.key: p for n in flat.working_nodes({"Einsum"}) if (p := _product_of(flat, n))}
    nodes = [flat.producers[key] for key in products]
    return replaced(graph, flat, nodes, lambda add: _matmul(add, products[add.node.key]))


def _product_of(graph: Graph, node: Node) -> _Product | None:
    """Describe an Einsum that sums over common axes, if it needs no Reshape to unknown sizes."""
    shapes = [graph.shape(tensor) or () for tensor in node.inputs]
    if len(shapes) != 2 or not (terms := _terms(node, [len(shape) for shape in shapes])):
        return None
    *operands, result = terms
    sides = list(zip(node.inputs, operands, strict=True))
    left, right = sides[::-1] if graph.is_constant(node.input(0)) else sides
    a, b = left[1], right[1]
    batch, summed = [x for x in result if x in a and x in b], [x for x in a if x not in result]
    rows, columns = [x for x in a if x not in b], [x for x in result if x not in a]
    known = {
        (x, n)
        for own, shape in zip(operands, shapes, strict=True)
        for x, n in zip(own, shape, strict=True)
        if n
    }
    sizes = dict(known)
    is_product = summed and set(summed) == set(b) - set(result) and set(rows) <= set(result)
    is_plain = len(summed) == len(columns) == 1
    if not is_product or len(sizes) < len(known):  # An axis of 1 may meet a longer one.
        return None
    if not is_plain and not sizes.keys() >= {*summed, *columns}:
        return None
    return _Product(left, right, result, batch, rows, summed, columns, sizes)


def _terms(node: Node, ranks: list[int]) -> list[Letters] | None:
    """Return the letters of each operand and of the result, with digits in an ellipsis' place."""
    given, arrow, result = str(node.attrs.get("equation", "")).replace(" ", "").partition("->")
    operands = given.split(",")
    if len(operands) != len(ranks):
        return None
    hidden = [
        rank - len(term.replace("...", "")) for term, rank in zip(operands, ranks, strict=True)
    ]
    if not arrow:
        result = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    spelled = [
        list(term.replace("...", string.digits[:count][::-1]))
        for term, count in zip([*operands, result], [*hidden, max(hidden)], strict=True)
    ]
    fits = all(
        len(set(term)) == len(term) == rank for term, rank in zip(spelled, ranks, strict=False)
    )
    return spelled if fits else None


def _matmul(add: Replacement, product: _Product) -> str:
    *_, batch, rows, summed, columns, sizes = product

    def ordered(tensor: str, have: Letters, want: Letters) -> str:
        return (
            tensor if have == want else add("Transpose", tensor, perm=list(map(have.index, want)))
        )

    def size(letters: Letters) -> int:
        return math.prod(sizes[letter] for letter in letters)

    left = ordered(*product.left, batch + rows + summed)
    right = ordered(*product.right, batch + summed + columns)
    kept = [0] * len(batch + rows)  # A Reshape leaves such an axis as it is.
    if len(summed) > 1:
        left = add("Reshape", left, [*kept, size(summed)])
    if len(summed) > 1 or len(columns) != 1:
        right = add("Reshape", right, [*kept[: len(batch)], size(summed), size(columns)])
    # A MatMul has one axis of rows, and broadcasts the axes ahead of that.
    if not rows:
        left = add("Unsqueeze", left, [len(batch)])
    elif batch and rows[1:]:
        right = add("Unsqueeze", right, list(range(len(batch), len(kept) - 1)))
    result = add.heir(add("MatMul", left, right))
    if not rows:
        result = add("Squeeze", result, [len(batch)])
    if len(columns) != 1:
        result = add("Reshape", result, [*kept, *(sizes[letter] for letter in columns)])
    return ordered(result, batch + rows + columns, product.result)
