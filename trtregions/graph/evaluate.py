"""Evaluates the few operators that exporters use to compute shapes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from trtregions.graph.constants import Array
from trtregions.graph.node import Node
from trtregions.graph.topology import Topology

MAX_ELEMENTS = 64


def _axes(node: Node, x: Sequence[Array]) -> tuple[int, ...] | None:
    return tuple(x[1].ravel().tolist()) if len(x) > 1 else node.attrs.get("axes")


def _slice(node: Node, x: Sequence[Array]) -> Array:
    if len(x) > 1:
        given = iter(x[1:])  # An input that is left out has no array.
        starts, ends, axes, steps = (
            next(given).tolist() if node.input(i) else () for i in range(1, 5)
        )
    else:
        starts, ends, axes, steps = (
            node.attrs.get(k, ()) for k in ("starts", "ends", "axes", "steps")
        )
    index = [slice(None)] * x[0].ndim
    for i, axis in enumerate(axes or range(len(starts))):
        index[axis] = slice(starts[i], ends[i], steps[i] if steps else 1)
    return x[0][tuple(index)]


def _reshape(_: Node, x: Sequence[Array]) -> Array:
    return x[0].reshape([dim or x[0].shape[i] for i, dim in enumerate(x[1].tolist())])


def _divide(_: Node, x: Sequence[Array]) -> Any:
    return x[0] / x[1] if x[0].dtype.kind == "f" else np.trunc(x[0] / x[1]).astype(x[0].dtype)


def _plain(function: Callable[..., Any]) -> Callable[[Node, Sequence[Array]], Any]:
    return lambda _, x: function(*x)


RULES: dict[str, Callable[[Node, Sequence[Array]], Any]] = {
    "Shape": lambda n, x: x[0][n.attrs.get("start", 0) : n.attrs.get("end")],
    "Size": _plain(np.prod),
    "Identity": lambda _, x: x[0],
    "Cast": lambda n, x: x[0].astype(onnx.helper.tensor_dtype_to_np_dtype(n.attrs["to"])),
    "Gather": lambda n, x: x[0].take(x[1], axis=n.attrs.get("axis", 0)),
    "Concat": lambda n, x: np.concatenate(x, axis=n.attrs["axis"]),
    "Unsqueeze": lambda n, x: np.expand_dims(x[0], _axes(n, x) or ()),
    "Squeeze": lambda n, x: x[0].squeeze(_axes(n, x)),
    "Transpose": lambda n, x: x[0].transpose(n.attrs.get("perm")),
    "Mod": lambda n, x: (np.fmod if n.attrs.get("fmod") else np.mod)(*x),
    "Slice": _slice,
    "Reshape": _reshape,
    "Div": _divide,
    "Add": _plain(np.add),
    "Sub": _plain(np.subtract),
    "Mul": _plain(np.multiply),
    "Neg": _plain(np.negative),
    "Sqrt": _plain(np.sqrt),
    "Floor": _plain(np.floor),
    "Ceil": _plain(np.ceil),
    "Min": lambda _, x: np.minimum.reduce(np.broadcast_arrays(*x)),
    "Max": lambda _, x: np.maximum.reduce(np.broadcast_arrays(*x)),
    "Equal": _plain(np.equal),
    "Less": _plain(np.less),
    "Greater": _plain(np.greater),
    "Not": _plain(np.logical_not),
    "Where": _plain(np.where),
}


def filled(node: Node, dims: Array, graph: Topology, most: int = MAX_ELEMENTS) -> Array | None:
    """Return the result of a ConstantOfShape, or None if it is invalid or above `most` elements."""
    if dims.ndim != 1 or dims.min(initial=0) < 0 or math.prod(dims.tolist()) > most:
        return None
    fill = [a.t for a in graph.proto.graph.node[node.id].attribute if not a.t.external_data]
    return np.full(dims, onnx.numpy_helper.to_array(fill[0]).ravel()[0] if fill else np.float32(0))


def evaluate(node: Node, arguments: Sequence[Array], graph: Topology) -> Array | None:
    """Compute a node's output from the values of its inputs.

    Return None where the output is large or invalid, or the node is not shape arithmetic.
    """
    try:
        if node.op == "ConstantOfShape":
            return filled(node, arguments[0], graph)
        if node.op not in RULES:
            return None
        result = np.asarray(RULES[node.op](node, arguments))
    except (ValueError, TypeError, LookupError, OverflowError):
        return None
    return result if result.size <= MAX_ELEMENTS else None
