"""Defines a tensor's type and shape, and converts them from and to ONNX's."""

from __future__ import annotations

from typing import NamedTuple

import onnx

from trtregions.graph import dtypes

Shape = tuple[int | None, ...]


class TensorType(NamedTuple):
    dtype: str | None
    shape: Shape | None

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        if self.shape is None or None in self.shape:
            return None
        return self.shape  # type: ignore[return-value]


UNKNOWN = TensorType(None, None)


def declared_type(value: onnx.ValueInfoProto) -> TensorType:
    tensor = value.type.tensor_type
    shape = None
    if tensor.HasField("shape"):
        shape = tuple([d.dim_value if d.dim_value > 0 else None for d in tensor.shape.dim])
    return TensorType(dtypes.FROM_ONNX.get(tensor.elem_type), shape)


def value_info(name: str, known: TensorType) -> onnx.ValueInfoProto:
    code = dtypes.TO_ONNX.get(known.dtype or "", 0)
    return onnx.helper.make_tensor_value_info(name, code, known.shape)
