"""Spells Q/DQ pairs in ONNX. Only `lower` uses it, and nothing else writes such nodes."""

from typing import Any

import numpy as np

from trtregions.graph import constants, dtypes, ops
from trtregions.graph.constants import Array
from trtregions.graph.editor import Editor
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.qdq.formats import FIRST_OPSET_WITH_HALF_SCALES, Format
from trtregions.qdq.scales import ScaleGroup, float_type_of, numpy_type


class UncalibratedError(ValueError):
    """A plan was to be written while one of its scale groups had no scale."""


class PairWriter:
    """Adds pairs to one model, and rewrites the parameters of those that it has.

    For an outline, a group that has no scale gets a constant that has no values.
    """

    def __init__(self, graph: Graph, editor: Editor, is_outline: bool) -> None:
        self._graph, self._editor, self._is_outline = graph, editor, is_outline
        self._absent: dict[tuple[ScaleGroup, str], str] = {}

    def add(
        self, tensor: str, group: ScaleGroup, float_type: str, channels: int, scope: int
    ) -> list[str]:
        """Add a Q and a DQ after `tensor`. Return the new nodes' outputs, in order."""
        editor, attributes = self._editor, _attributes(group)
        if (domain := self._custom_domain(group.format)) is not None:
            scale, written = self._scale(tensor, group, float_type, channels), [tensor]
            for op in group.format.custom_ops or ():
                reads = [written[-1], scale]
                written.append(editor.node(op, reads[0], reads, scope, domain=domain, **attributes))
            return written[1:]
        parameters = self._parameters(tensor, group, self._scale_type(float_type), channels)
        written = [tensor]

        def append(op: str, *more: str, **own: Any) -> None:
            written.append(editor.node(op, tensor, [written[-1], *more], scope, **own))

        is_widened = self._scale_type(float_type) != float_type
        if is_widened:
            append("Cast", to=dtypes.TO_ONNX["fp32"])
        append("QuantizeLinear", *parameters, **attributes)
        append("DequantizeLinear", *parameters, **attributes)
        if is_widened:
            append("Cast", to=dtypes.TO_ONNX[float_type])
        return written[1:]

    def can_store(self, group: ScaleGroup, float_type: str) -> bool:
        """Tell whether a weight can be written as codes with one DQ."""
        is_custom = self._custom_domain(group.format) is not None
        return not is_custom and self._scale_type(float_type) == float_type

    def add_stored(
        self, stem: str, values: Array, group: ScaleGroup, float_type: str, scope: int
    ) -> str:
        """Add a weight's codes and their DQ, and return the DQ's output."""
        codes = self.codes(f"{stem}_quantized", values, group)
        parameters = self._parameters(codes, group, float_type, 0)
        return self._editor.node(
            "DequantizeLinear", codes, [codes, *parameters], scope, **_attributes(group)
        )

    def codes(self, stem: str, values: Array, group: ScaleGroup) -> str:
        """Add a weight's codes as a constant."""
        codes = group.quantize(values.astype(np.float32))
        return self._editor.constant(stem, codes.astype(numpy_type(group.format.dtype)))

    def respell(self, node: Node, group: ScaleGroup) -> None:
        """Give one of the model's Q or DQ nodes a group's parameters, as all parsers take."""
        editor, is_q = self._editor, node.op in ops.QUANTIZE
        float_type = float_type_of(self._graph, node.input(1) if is_q else node.output)
        scale, zero_point = self._parameters(node.name, group, float_type, 0)
        editor.rewire(node.key, 1, scale)
        editor.set_attribute(node.key, "axis", group.axis)
        if node.op in ops.STANDARD_QDQ:
            editor.rewire(node.key, 2, zero_point)
            editor.set_attribute(node.key, "block_size", group.block_size)
            editor.set_attribute(node.key, "output_dtype", None)

    def _parameters(
        self, stem: str, group: ScaleGroup, float_type: str, channels: int
    ) -> list[str]:
        scale = self._scale(stem, group, float_type, channels)
        zero_point = np.zeros(_scale_shape(group, channels)) + (
            0 if group.zero_point is None else group.zero_point
        )
        typed = np.asarray(zero_point).astype(numpy_type(group.format.dtype))
        return [scale, self._editor.constant(f"{stem}_zero_point", typed)]

    def _scale(self, stem: str, group: ScaleGroup, float_type: str, channels: int) -> str:
        if group.scale is not None:
            typed = np.asarray(group.scale).astype(numpy_type(float_type))
            return self._editor.constant(f"{stem}_scale", typed)
        if not self._is_outline:
            raise UncalibratedError(f"The scale of {stem} was never calibrated.")
        if (group, float_type) not in self._absent:
            absent = constants.absent(_scale_shape(group, channels), float_type)
            self._absent[group, float_type] = self._editor.constant(f"{stem}_scale", absent)
        return self._absent[group, float_type]

    def _scale_type(self, float_type: str) -> str:
        return float_type if self._graph.opset >= FIRST_OPSET_WITH_HALF_SCALES else "fp32"

    def _custom_domain(self, codes: Format) -> str | None:
        """Return the domain of NVIDIA's operators, if they stand in for the opset's."""
        if not codes.custom_ops or self._graph.opset >= codes.first_opset:
            return None
        own = (node for node in self._graph.nodes if node.op in codes.custom_ops)
        return next(map(self._graph.domain, own), None)


def _scale_shape(group: ScaleGroup, channels: int) -> tuple[int, ...]:
    if group.scale is not None:
        return group.scale.shape
    return () if group.is_per_tensor else (channels,)


def _attributes(group: ScaleGroup) -> dict[str, Any]:
    return {"axis": group.axis, "block_size": group.block_size}
