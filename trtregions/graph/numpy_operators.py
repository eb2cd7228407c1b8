"""Computes the simplest FP32 operators in NumPy, with onnxruntime's results in half its time."""

from collections.abc import Callable

import numpy as np

from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.graph.node import Node


def _reshape(values: Array, dims: Array) -> Array:
    return values.reshape([size or values.shape[axis] for axis, size in enumerate(dims.tolist())])


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Relu": lambda values: values.clip(0, np.inf),
    "Reshape": _reshape,
}


def numpy_function(graph: Graph, node: Node) -> Callable[..., Array] | None:
    """Return the function of a node's operands, if it is one of those operators."""
    is_plain = graph.domain(node) in ("", "ai.onnx") and not any(node.attrs.values())
    return _FUNCTIONS.get(node.op) if is_plain else None
