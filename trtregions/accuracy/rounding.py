"""What Q and DQ nodes compute, for the standard operators and those of the `trt` domain.

Codes are held as FP32. This checks what `rewrite` writes, so it shares no arithmetic with it.
"""

from collections.abc import Sequence

import numpy as np

from trtregions.graph.constants import Array
from trtregions.graph.node import Node

# Bits of the mantissa, the exponent of the smallest normal number, and the largest value.
_FLOAT_FORMATS = {
    "fp8": (3, -6, 448.0),
    "fp8e4m3fnuz": (3, -7, 240.0),
    "fp8e5m2": (2, -14, 57344.0),
    "fp8e5m2fnuz": (2, -15, 57344.0),
    "fp4": (1, 0, 6.0),
}
_E8M0_BIAS = 127


def to_codes(node: Node, kind: str, operands: Sequence[Array | None]) -> list[Array]:
    values, scale, zero = _three(operands)
    if "Dynamic" in node.op:
        return _by_blocks(node, kind, values, scale)
    codes = np.asarray(np.divide(values, _spread(node, scale, values), dtype=np.float32))
    if kind not in _FLOAT_FORMATS and zero is not None and zero.any():
        codes = np.asarray(np.rint(codes) + _spread(node, zero, values))
    return [on_grid(codes, kind)]


def from_codes(node: Node, operands: Sequence[Array | None]) -> Array:
    codes, scale, zero = _three(operands)
    if "MXFP8" in node.op and scale.dtype == np.uint8:
        scale = np.exp2(scale.astype(np.float32) - _E8M0_BIAS)
    codes = codes.astype(np.float32, copy=False)
    if zero is not None and zero.any():
        codes = codes - _spread(node, zero, codes)
    return np.asarray(codes * _spread(node, scale, codes))


def on_grid(codes: Array, kind: str) -> Array:
    """The nearest values that `kind` holds. It may overwrite `codes`."""
    if kind in _FLOAT_FORMATS:
        mantissa, lowest, largest = _FLOAT_FORMATS[kind]
        np.clip(codes, -largest, largest, out=codes)
        step = np.ldexp(np.float32(1), np.maximum(np.frexp(codes)[1] - 1, lowest) - mantissa)
        return np.asarray(np.rint(codes / step) * step)
    levels = 2 ** int(kind.rpartition("int")[2])
    low = 0 if kind.startswith("u") else -levels // 2
    np.clip(np.rint(codes, out=codes), low, low + levels - 1, out=codes)
    return codes


def _three(operands: Sequence[Array | None]) -> tuple[Array, Array, Array | None]:
    values, scale, zero, *_ = *operands, None, None
    assert values is not None
    return values, np.ones((), np.float32) if scale is None else scale, zero


def _spread(node: Node, parameters: Array, values: Array) -> Array:
    parameters = parameters.astype(np.float32, copy=False)
    if parameters.size == 1:
        return parameters.reshape(())
    axis, block = node.attrs.get("axis", 1), node.attrs.get("block_size")
    if block:
        return np.asarray(parameters.take(np.arange(values.shape[axis]) // block, axis))
    shape = [1] * values.ndim
    shape[axis] = values.shape[axis]
    return parameters.reshape(shape)


def _by_blocks(node: Node, kind: str, values: Array, outer_scale: Array) -> list[Array]:
    """NVFP4 and MXFP8 take each block's scale from its values."""
    axis, block = node.attrs.get("axis", -1), node.attrs.get("block_size", 32)
    starts = np.arange(0, values.shape[axis], block)
    wanted = np.maximum.reduceat(np.abs(values), starts, axis) / _FLOAT_FORMATS[kind][2]
    if kind == "fp4":
        stored = on_grid(wanted / outer_scale, "fp8")
    else:
        stored = np.exp2(np.ceil(np.log2(np.maximum(wanted, 2.0**-_E8M0_BIAS))))
    scales = (stored * outer_scale).take(np.arange(values.shape[axis]) // block, axis)
    return [on_grid(values / np.where(scales > 0, scales, 1), kind), stored]
