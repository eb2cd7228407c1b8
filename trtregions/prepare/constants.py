"""Computes the tensors that depend on no input."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trtregions.errors import InputError
from trtregions.graph import ops
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.graph.runtime import Operator
from trtregions.qdq.scales import run_qdq


def stored_value(graph: Graph, tensor: str) -> Array:
    """Read an initializer or a Constant. Types that onnxruntime lacks become FP32."""
    value = graph.constants.value(tensor, limit=None)
    if value is None:
        raise InputError(
            f"Cannot read the constant {tensor} of {graph.label}: it is sparse or damaged. "
            "Export the model again, with dense weights."
        )
    is_native = value.dtype.kind in "biuO" or value.dtype in (np.float32, np.float64)
    return value if is_native else value.astype(np.float32)


def constant_value(graph: Graph, tensor: str, read: Callable[[str], Array] | None = None) -> Array:
    """Compute a constant tensor, with half types in FP32. `read` gives the stored constants."""
    values: dict[str, Any] = {"": None}

    def value(name: str) -> Any:
        if name in values:
            return values[name]
        return read(name) if read else stored_value(graph, name)

    for node in graph.ancestors([tensor]):
        if node.output in graph.constants:
            continue
        operands = [value(name) for name in node.reads]
        if node.op in ops.QDQ:
            results = run_qdq(graph, node, operands)
        else:
            results = operands if node.op == "Identity" else Operator(graph, node, None)(operands)
        values.update(zip(filter(None, node.outputs), results, strict=False))
    return np.asarray(value(tensor))


def known_value(graph: Graph, tensor: str) -> Array | None:
    """Return a tensor's value if it is a constant that can be read and computed."""
    try:
        return constant_value(graph, tensor) if graph.is_constant(tensor) else None
    except InputError:
        return None
