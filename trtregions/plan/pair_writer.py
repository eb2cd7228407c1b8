"""Spells Q/DQ pairs in ONNX. Only `lower` uses it, and nothing else writes such nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtregions.graph import constants, dtypes, ops
from trtregions.graph.constants import Array
from trtregions.graph.editor import Editor
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.qdq.formats import BY_DTYPE, FIRST_OPSET_WITH_HALF_SCALES, Format
from trtregions.qdq.scales import ScaleGroup, float_type_of, numpy_type

_NVIDIA = "trt"  # the domain of its operators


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
        self, tensor: str, group: ScaleGroup, float_type: str, dims: Sequence[int], scope: int
    ) -> list[str]:
        """Add a Q and a DQ after `tensor`. Return the new nodes' outputs, in order."""
        editor, attributes = self._editor, _attributes(group)
        if (domain := self._custom_domain(group.format)) is not None:
            scale, written = self._scale(tensor, group, float_type, dims), [tensor]
            for op in group.format.custom_ops or ():
                reads = [written[-1], scale]
                written.append(editor.node(op, reads[0], reads, scope, domain=domain, **attributes))
            return written[1:]
        parameters = self._parameters(tensor, group, self._scale_type(float_type), dims)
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
        self,
        stem: str,
        codes: Array | None,
        dims: Sequence[int],
        group: ScaleGroup,
        float_type: str,
        scope: int,
    ) -> list[str]:
        """Add a weight's codes and what expands them. Return the new nodes' outputs, in order."""
        editor, name = self._editor, f"{stem}_quantized"
        stored = (
            editor.constant(name, constants.absent(dims, group.format.dtype))
            if codes is None
            else self.codes(name, codes, group.format)
        )
        if scales := BY_DTYPE.get(group.format.scale_dtype or ""):
            outer = ScaleGroup(scales, group.outer_scale)
            name = f"{stem}_block_scales"
            blocks = (
                editor.constant(name, constants.absent(group.scale_shape(dims), scales.dtype))
                if codes is None or group.scale is None
                else self.codes(name, outer.quantize(group.scale), scales)
            )
            scale = self._scale(stored, outer, "fp32", ())
            return self._expand_twice(stored, blocks, scale, group, float_type, scope)
        if group.block_size:
            parameters = [self._scale(stored, group, float_type, dims)]
        else:
            parameters = self._parameters(stored, group, float_type, dims)
        reads = [stored, *parameters]
        return [editor.node("DequantizeLinear", stored, reads, scope, **_attributes(group))]

    def add_dynamic(self, tensor: str, group: ScaleGroup, float_type: str, scope: int) -> list[str]:
        """Add the nodes that quantize an activation in blocks as it runs, and expand it again."""
        codes, scale = group.format, self._scale(tensor, group, "fp32", ())
        assert codes.dynamic_op and codes.scale_dtype
        values, blocks = self._editor.node_with_outputs(
            codes.dynamic_op,
            tensor,
            [tensor, scale],
            2,
            scope,
            domain=_NVIDIA,
            scale_type=dtypes.TO_ONNX[codes.scale_dtype],
            **_attributes(group),
        )
        return [values, *self._expand_twice(values, blocks, scale, group, float_type, scope)]

    def codes(self, stem: str, codes: Array, of: Format) -> str:
        """Add codes as a constant."""
        return self._editor.constant(stem, codes.astype(numpy_type(of.dtype), copy=False))

    def _expand_twice(
        self, codes: str, blocks: str, scale: str, group: ScaleGroup, float_type: str, scope: int
    ) -> list[str]:
        """Add a DQ for the blocks' scales and one for the codes. NVIDIA has both in FP32."""
        add = self._editor.node
        written = [add("DequantizeLinear", blocks, [blocks, scale], scope)]
        written.append(
            add("DequantizeLinear", codes, [codes, *written], scope, **_attributes(group))
        )
        if float_type != "fp32":
            written.append(add("Cast", codes, written[-1:], to=dtypes.TO_ONNX[float_type]))
        return written

    def respell(self, node: Node, group: ScaleGroup) -> None:
        """Give one of the model's Q or DQ nodes a group's parameters, as all parsers take."""
        editor, is_q = self._editor, node.op in ops.QUANTIZE
        float_type = float_type_of(self._graph, node.input(1) if is_q else node.output)
        scale, zero_point = self._parameters(node.name, group, float_type, ())
        editor.rewire(node.key, 1, scale)
        editor.set_attribute(node.key, "axis", group.axis)
        if node.op in ops.STANDARD_QDQ:
            editor.rewire(node.key, 2, zero_point)
            editor.set_attribute(node.key, "block_size", group.block_size)
            editor.set_attribute(node.key, "output_dtype", None)

    def _parameters(
        self, stem: str, group: ScaleGroup, float_type: str, dims: Sequence[int]
    ) -> list[str]:
        scale = self._scale(stem, group, float_type, dims)
        zero_point = np.zeros(_scale_shape(group, dims)) + (
            0 if group.zero_point is None else group.zero_point
        )
        typed = np.asarray(zero_point).astype(numpy_type(group.format.dtype))
        return [scale, self._editor.constant(f"{stem}_zero_point", typed)]

    def _scale(self, stem: str, group: ScaleGroup, float_type: str, dims: Sequence[int]) -> str:
        if group.scale is not None:
            typed = np.asarray(group.scale).astype(numpy_type(float_type))
            return self._editor.constant(f"{stem}_scale", typed)
        if not self._is_outline:
            raise UncalibratedError(f"The scale of {stem} was never calibrated.")
        if (group, float_type) not in self._absent:
            absent = constants.absent(_scale_shape(group, dims), float_type)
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


def _scale_shape(group: ScaleGroup, dims: Sequence[int]) -> tuple[int, ...]:
    return group.scale_shape(dims) if group.scale is None else group.scale.shape


def _attributes(group: ScaleGroup) -> dict[str, Any]:
    return {"axis": group.axis, "block_size": group.block_size}
