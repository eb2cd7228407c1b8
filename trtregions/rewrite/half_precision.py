"""Converts a model's FP32 operators to FP16. Inputs and outputs keep their types."""

from collections.abc import Container

import numpy as np
import onnx
from onnx import ModelProto, TensorProto

from trtregions.graph import constants, dtypes, ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import origin, parameter
from trtregions.qdq.numerics import NUMPY_TYPES, constant_value
from trtregions.rewrite.editor import Editor

FP16_MAX, _FP16_SMALLEST = 65504.0, 2.0**-24


def in_fp16(graph: Graph, stays: Container[int] = ()) -> ModelProto:
    """The nodes in `stays` keep FP32. Tensors keep their names."""
    editor = Editor(graph.proto, graph)
    halves: dict[str, str] = {}  # an FP32 tensor, and its FP16 counterpart
    widened: dict[str, str | None] = {}  # a tensor that is FP16 now, and its Cast back

    def half_of(tensor: str) -> str:
        if tensor not in halves:
            halves[tensor] = (
                float_constant(graph, editor, tensor, "fp16")
                if tensor in graph.constants
                else editor.node("Cast", tensor, [tensor], to=TensorProto.FLOAT16)
            )
        return halves[tensor]

    def wide_of(tensor: str) -> str:
        cast = widened[tensor] or editor.node("Cast", tensor, [tensor], to=TensorProto.FLOAT)
        widened[tensor] = cast
        return cast

    for node in graph.order:
        results = [tensor for tensor in node.outputs if graph.dtype(tensor) == "fp32"]
        positions = [] if node.id in stays else _convertible_inputs(graph, node)
        is_converted = bool(positions) or (node.id not in stays and _makes_floats(graph, node))
        if not results and node.op not in ops.QDQ:  # A comparison takes what there is.
            operands = (t for t in graph.activations(node) if graph.dtype(t) == "fp32")
            is_converted &= all(t in widened for t in operands)
        for position, tensor in enumerate(node.inputs):
            scale = parameter(graph, node, 1) if node.op in ops.QDQ and position == 1 else None
            if not is_converted or position not in positions:
                if tensor in widened and node.op not in ops.READS_ONLY_SHAPE:
                    editor.rewire(node, position, wide_of(tensor))
            elif scale is not None:
                half = scale.clip(_FP16_SMALLEST, FP16_MAX).astype(np.float16)
                editor.rewire(node, 1, editor.constant(f"{tensor}_fp16", np.asarray(half)))
            elif node.op != "Cast" or tensor in halves:
                editor.rewire(node, position, half_of(tensor))
        for tensor in results if is_converted else ():
            for name in node.attrs.keys() & {"to", "output_dtype"}:
                editor.set_attribute(node, name, TensorProto.FLOAT16)
            if tensor in graph.outputs or any(
                tensor in n.captures for n in graph.consumers(tensor)
            ):
                halves[tensor] = editor.narrow_output(node, tensor)
            else:
                halves[tensor], widened[tensor] = tensor, None
                editor.retype(tensor, TensorProto.FLOAT16)
    return editor.finish()


def _makes_floats(graph: Graph, node: Node) -> bool:
    return node.op == "Cast" and node.id in graph.working and graph.dtype(node.output) == "fp32"


def _convertible_inputs(graph: Graph, node: Node) -> list[int]:
    """None at all, where the operator has no FP16 form."""
    # A weight's DQ goes along, since a Cast after it would hide the pair from its reader.
    if node.id not in graph.working and not _is_quantized_weight(graph, node):
        return []
    # A Pad's only float input besides the data is its value, which has the data's type.
    sizes = () if node.op == "Pad" else ops.SHAPE_INPUTS.get(node.op, ())
    wide = [i for i, t in enumerate(node.inputs) if graph.dtype(t) == "fp32" and i not in sizes]
    if node.op in ops.QDQ:
        return wide
    is_custom = graph.proto.graph.node[node.id].domain not in ("", "ai.onnx")
    is_typed = all(graph.dtype(t) for t in (*node.inputs, *node.outputs) if t)
    if is_custom or not is_typed or node.op in ops.NEEDS_FP32 or "dtype" in node.attrs:
        return []
    try:
        schema = onnx.defs.get_schema(node.op, graph.opset)
    except onnx.defs.SchemaError:
        return []
    formal = [schema.inputs[min(i, len(schema.inputs) - 1)] for i in wide]
    given = {operand.type_str for operand in formal}
    # A norm's statistics, for one, stay FP32 whatever it reads.
    follow = node.op == "Cast" or all(
        schema.outputs[min(i, len(schema.outputs) - 1)].type_str in given
        for i, tensor in enumerate(node.outputs)
        if graph.dtype(tensor) == "fp32"
    )
    return wide if follow and all("tensor(float16)" in operand.types for operand in formal) else []


def _is_quantized_weight(graph: Graph, node: Node) -> bool:
    source = origin(graph, node.input(0), ops.SAME_VALUES) if node.op in ops.SAME_VALUES else node
    return bool(source and source.op in ops.QDQ)


def float_constant(graph: Graph, editor: Editor, tensor: str, dtype: str) -> str:
    value = constant_value(graph, tensor)
    if value is not None:
        if dtype == "fp16":
            value = np.where(np.isinf(value), value, value.clip(-FP16_MAX, FP16_MAX))
        return editor.constant(f"{tensor}_{dtype}", np.asarray(value).astype(NUMPY_TYPES[dtype]))
    # The data file is absent, so the build will use a stand-in of this type and shape.
    dims = [dim or 1 for dim in graph.shape(tensor) or ()]
    absent = TensorProto(dims=dims, data_type=dtypes.TO_ONNX[dtype])
    constants.set_extent(absent, constants.Extent("absent weights", 0, 0))
    return editor.constant(f"{tensor}_{dtype}", absent)
