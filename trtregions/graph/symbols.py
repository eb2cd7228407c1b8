"""Reads and evaluates the names of dynamic input dimensions, such as `batch` or `past + 1`."""

import ast
import operator
import re
from collections.abc import Callable, Mapping

from trtregions.graph.model import Graph

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_NAME = re.compile(r"[A-Za-z_]\w*")
_LONGEST = 200


def input_symbols(graph: Graph) -> dict[str, list[str]]:
    """Return the symbol of each axis of each input. It is "" where the axis is fixed or unnamed."""
    return {
        value.name: [
            dim.dim_param if _NAME.search(dim.dim_param) else ""
            for dim in value.type.tensor_type.shape.dim
        ]
        for value in graph.proto.graph.input
        if value.name in graph.inputs
    }


def parts_of(symbol: str) -> list[str]:
    """Return the names in a formula. A symbol that is no formula counts as one name."""
    names = list(dict.fromkeys(_NAME.findall(symbol)))
    return names if size_of(symbol, dict.fromkeys(names, 1)) is not None else [symbol]


def size_of(symbol: str, sizes: Mapping[str, int]) -> int | None:
    """Evaluate a symbol or formula with the given sizes. Return None if that is not possible."""
    if symbol in sizes:
        return sizes[symbol]
    try:
        return _evaluate(ast.parse(symbol[:_LONGEST].strip(), mode="eval").body, sizes)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None


def _evaluate(node: ast.expr, sizes: Mapping[str, int]) -> int:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluate(node.left, sizes), _evaluate(node.right, sizes))
    if isinstance(node, ast.Name):
        return sizes[node.id]
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    raise ValueError
