"""The arithmetic of quantization, on arrays."""

import ml_dtypes
import numpy as np

from trtregions.graph import ops
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import parameter

LARGEST_CODE = {"int8": 127.0, "fp8": 448.0}
_LARGEST_VALUE = {"fp16": 65504.0, "bf16": 3.38e38, "fp32": 3.4e38}
NUMPY_TYPES = {
    "int8": np.int8,
    "fp8": ml_dtypes.float8_e4m3fn,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
}


def scale_for(largest: Array | float, kind: str, dtype: str) -> Array:
    """The symmetric scale that covers magnitudes up to `largest`, and is positive in `dtype`."""
    smallest = 2.0**-23 if dtype == "fp16" else 2.0**-100
    # An attention mask reaches the type's lowest value; no code may dequantize to infinity.
    greatest = _LARGEST_VALUE[dtype] / (2 ** np.ceil(np.log2(LARGEST_CODE[kind])))
    scale = np.clip(np.asarray(largest, np.float64) / LARGEST_CODE[kind], smallest, greatest)
    return np.asarray(scale).astype(NUMPY_TYPES[dtype])


def largest_along(values: Array, axis: int | None) -> Array:
    others = tuple(i for i in range(values.ndim) if i != axis)
    return np.asarray(np.abs(values.astype(np.float32)).max(axis=others))


def quantize(values: Array, scale: Array, axis: int | None, kind: str) -> Array:
    limit = LARGEST_CODE[kind]
    codes = np.clip(values / _spread(scale, values, axis or 0, 0), -limit, limit)
    return np.asarray(np.rint(codes) if kind == "int8" else codes).astype(NUMPY_TYPES[kind])


def constant_value(graph: Graph, tensor: str) -> Array | None:
    """In FP32, through any DQ, Cast or Identity that stands between the tensor and its data."""
    node = graph.producers.get(tensor)
    if node and node.op in ops.COPIES:
        return constant_value(graph, node.input(0))
    if node and node.op == "DequantizeLinear":
        return _dequantized(graph, node)
    value = graph.constants.value(tensor, limit=None)
    return None if value is None else value.astype(np.float32)


def _dequantized(graph: Graph, dq: Node) -> Array | None:
    codes, scale = constant_value(graph, dq.input(0)), constant_value(graph, dq.input(1))
    zero = parameter(graph, dq, 2) if dq.input(2) else np.zeros(())
    if codes is None or scale is None or zero is None:
        return None
    layout = dq.attrs.get("axis", 1), dq.attrs.get("block_size", 0)
    try:
        return np.asarray((codes - _spread(zero, codes, *layout)) * _spread(scale, codes, *layout))
    except (ValueError, IndexError):  # the scales do not fit the tensor
        return None


def _spread(parameters: Array, values: Array, axis: int, block: int) -> Array:
    """Scales or zero points, shaped to broadcast against `values`."""
    parameters = parameters.astype(np.float32)
    if parameters.size == 1:
        return parameters.reshape(())
    if block:
        return parameters.repeat(block, axis).take(range(values.shape[axis]), axis)
    return parameters.reshape([-1 if i == axis % values.ndim else 1 for i in range(values.ndim)])
