"""Computes the output shape of common operators, where every operand's shape is known.

ONNX gives the same answers, but takes longer for them than a whole search does.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trtregions.graph import ops
from trtregions.graph.constants import Array
from trtregions.graph.evaluate import RULES
from trtregions.graph.node import Node

Dims = tuple[int, ...]
# A node, the shapes of its operands, and the values of those that hold shapes or axes.
_Rule = Callable[[Node, Sequence[Dims], Sequence[Array]], Sequence[Any]]


def _view(node: Node, shapes: Sequence[Dims], values: Sequence[Array]) -> Dims:
    hollow = np.empty(shapes[0], dtype=[])  # It has a shape, and no bytes.
    shape: Dims = RULES[node.op](node, [hollow, *values]).shape
    return shape


def _broadcast(_: Node, shapes: Sequence[Dims], values: Sequence[Array]) -> Dims:
    return np.broadcast_shapes(shapes[0], *(map(tuple, values) if values else shapes[1:]))


def _product(_: Node, shapes: Sequence[Dims], __: Sequence[Array]) -> Dims:
    (*first, rows, inner), (*second, same, columns) = shapes
    return (*np.broadcast_shapes(first, second), rows, columns) if inner == same else (0,)


def _concat(node: Node, shapes: Sequence[Dims], _: Sequence[Array]) -> list[int]:
    axis = range(len(shapes[0]))[node.attrs["axis"]]
    sizes = enumerate(zip(*shapes, strict=True))
    return [sum(own) if i == axis else own[0] * (len(set(own)) == 1) for i, own in sizes]


def _flatten(node: Node, shapes: Sequence[Dims], _: Sequence[Array]) -> Dims:
    axis = node.attrs.get("axis", 1)
    return math.prod(shapes[0][:axis]), math.prod(shapes[0][axis:])


def _pad(node: Node, shapes: Sequence[Dims], values: Sequence[Array]) -> Any:
    if node.input(3):
        raise ValueError("It names its axes.")
    return np.array(shapes[0]) + values[0].reshape(2, len(shapes[0])).sum(0)


def _convolution(node: Node, shapes: Sequence[Dims], _: Sequence[Array]) -> Dims:
    (batch, _in, *sizes), (channels, _each, *kernel) = shapes[:2]
    if node.attrs.get("auto_pad", "NOTSET") != "NOTSET":
        raise ValueError("It chooses its own padding.")
    ones = (1,) * len(sizes)
    padded = np.reshape(node.attrs.get("pads", (0, 0) * len(sizes)), (2, -1)).sum(0) + sizes
    reach = (np.array(kernel) - 1) * node.attrs.get("dilations", ones) + 1
    return batch, channels, *((padded - reach) // node.attrs.get("strides", ones) + 1)


_SHAPES: dict[str, _Rule] = {
    **dict.fromkeys(ops.names("Reshape Squeeze Unsqueeze Transpose Slice"), _view),
    **dict.fromkeys(ops.ARITHMETIC | ops.PREDICATE | ops.names("Cast Where Expand"), _broadcast),
    **dict.fromkeys(ops.GLOBAL_POOL, lambda _, x, __: (*x[0][:2], *(1 for _ in x[0][2:]))),
    "Range": lambda _, __, x: (len(range(*x)),),
    "MatMul": _product,
    "Concat": _concat,
    "Flatten": _flatten,
    "Pad": _pad,
    "Conv": _convolution,
}


def static_shape(node: Node, shapes: Sequence[Dims], values: Sequence[Array]) -> Dims | None:
    """Return a node's output shape from its operands' shapes and its shape inputs' values.

    None leaves it to ONNX: another operator, an unusual form, or an empty or invalid result.
    """
    try:
        shape = tuple(map(int, _SHAPES[node.op](node, shapes, values)))
    except (ValueError, TypeError, LookupError, OverflowError, RuntimeError):
        return None
    return shape if min(shape, default=1) > 0 else None
