"""Defines a tensor's type and shape, and converts them from and to ONNX's."""

from __future__ import annotations

from typing import NamedTuple

import onnx

from trtregions.graph import dtypes

Shape = tuple[int | None, ...]


class TensorType(NamedTuple):
    """A tensor's data type and shape. None stands for an unknown type, rank or dimension."""

    dtype: str | None
    shape: Shape | None

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape if every dimension is known, else None."""
        if self.shape is None or None in self.shape:
            return None
        return self.shape  # type: ignore[return-value]


UNKNOWN = TensorType(None, None)


def declared_type(value: onnx.ValueInfoProto) -> TensorType:
    """Return the type and shape that an ONNX value declares."""
    tensor = value.type.tensor_type
    shape = None
    if tensor.HasField("shape"):
        shape = tuple([d.dim_value if d.dim_value > 0 else None for d in tensor.shape.dim])
    return TensorType(dtypes.FROM_ONNX.get(tensor.elem_type), shape)


def value_info(name: str, known: TensorType) -> onnx.ValueInfoProto:
    """Return the ONNX declaration of a tensor with this type and shape."""
    code = dtypes.TO_ONNX.get(known.dtype or "", 0)
    return onnx.helper.make_tensor_value_info(name, code, known.shape)
