"""Edits a model with onnx-graphsurgeon, which rewires, cleans up and sorts its nodes.

Its round trip drops metadata, some kinds of attribute and the file's order, and fails on INT4
tensors. So those stay in the user's own proto, and `finish` carries them over.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import ModelProto, NodeProto, TensorProto

from trtregions.graph import constants, dtypes
from trtregions.graph.constants import Array
from trtregions.graph.load import graph_from_proto
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.qdq.numerics import NUMPY_TYPES

FIRST_OPSET_WITH_AXIS, FIRST_OPSET_WITH_HALF_SCALES = 13, 19


class Editor:
    """Nodes are identified by their first output, which stays unique where names do not."""

    def __init__(self, model: ModelProto, graph: Graph) -> None:
        """`graph` is `model` with its functions inlined. Only the main graph can be edited."""
        self._model, self._graph = model, graph
        self._main = graph_from_proto(model, graph.path, inline=False) if model.functions else graph
        self._tensors: dict[str, Any] = {}
        self._new_constants: list[TensorProto] = []
        self._retyped: dict[str, int | None] = {}
        self._taken = {*graph.producers, *graph.inputs, *graph.constants.tensors, *graph.by_name}
        # What a subgraph captures counts as an input here, so that it stays and sorts first.
        self._surgeon = gs.Graph()
        self._originals = {
            node.id: self._add(node.op, "", node.reads, node.outputs) for node in self._main.order
        }
        self._nodes = {node.output: self._originals[node.id] for node in self._main.order}
        ends = [t for t in self._main.producers if not self._main.consumers(t)]
        self._surgeon.outputs = map(self._tensor, dict.fromkeys([*self._main.outputs, *ends]))

    def rewire(self, node: Node, position: int, tensor: str) -> None:
        inputs = self._nodes[node.output].inputs
        if position < len(inputs):
            inputs[position] = self._tensor(tensor)
        else:
            inputs.append(self._tensor(tensor))

    def input_of(self, node: Node, position: int) -> str:
        """As it is now, after the edits so far."""
        return str(self._nodes[node.output].inputs[position].name)

    def bypass(self, tensor: str, replacement: str) -> None:
        """Everything that reads `tensor` reads `replacement` instead."""
        captured = any(tensor in reader.captures for reader in self._main.consumers(tensor))
        if captured or tensor in self._graph.outputs:  # The name has to stay.
            self._nodes[tensor].outputs.clear()
            self._add("Identity", self.fresh(tensor), [replacement], [tensor])
            return
        for reader in list(self._tensor(tensor).outputs):
            reader.inputs = [
                self._tensor(replacement) if t.name == tensor else t for t in reader.inputs
            ]

    def set_attribute(self, node: Node, name: str, value: int | TensorProto | None) -> None:
        self._nodes[node.output].attrs[name] = value

    def narrow_output(self, node: Node, tensor: str) -> str:
        """`node` now writes FP16 under a new name. A Cast serves whoever still reads `tensor`."""
        half = self.fresh(f"{tensor}_fp16")
        self._nodes[node.output].outputs[node.outputs.index(tensor)] = self._tensor(half)
        self._add("Cast", self.fresh(tensor), [half], [tensor], to=TensorProto.FLOAT)
        return half

    def forget_type(self, tensor: str) -> None:
        self._retyped[tensor] = None

    def retype(self, tensor: str, code: int) -> None:
        self._retyped[tensor] = code

    def constant(self, stem: str, value: Array | TensorProto) -> str:
        tensor = value if isinstance(value, TensorProto) else onnx.numpy_helper.from_array(value)
        tensor.name = self.fresh(stem)
        self._new_constants.append(constants.spilled(tensor))
        return tensor.name

    def node(self, op: str, stem: str, inputs: Sequence[str], **attributes: Any) -> str:
        name = self.fresh(f"{stem}_{op}")
        output = self.fresh(f"{name}_output")
        self._add(op, name, inputs, [output], **attributes)
        return output

    def pair(
        self, tensor: str, scale: Array, kind: str, axis: int | None = None, stored: bool = False
    ) -> str:
        """Add Q and DQ after `tensor`, or only DQ if it is `stored` quantized."""
        attributes: dict[str, Any] = {} if axis is None else {"axis": axis}
        if (domain := self.custom_domain(kind)) is not None:
            factor = self.constant(f"{tensor}_scale", scale)
            for op in ("TRT_FP8QuantizeLinear", "TRT_FP8DequantizeLinear"):
                tensor = self.node(op, tensor, [tensor, factor], domain=domain, **attributes)
            return tensor
        code = onnx.helper.np_dtype_to_tensor_dtype(scale.dtype)
        widened = code != TensorProto.FLOAT and self._graph.opset < FIRST_OPSET_WITH_HALF_SCALES
        parameters = [
            self.constant(f"{tensor}_scale", scale.astype(np.float32) if widened else scale),
            self.constant(f"{tensor}_zero_point", np.zeros(scale.shape, NUMPY_TYPES[kind])),
        ]
        value = tensor
        if not stored:
            if widened:
                value = self.node("Cast", tensor, [value], to=dtypes.TO_ONNX["fp32"])
            value = self.node("QuantizeLinear", tensor, [value, *parameters], **attributes)
        value = self.node("DequantizeLinear", tensor, [value, *parameters], **attributes)
        return self.node("Cast", tensor, [value], to=code) if widened else value

    def custom_domain(self, kind: str) -> str | None:
        """Before opset 19, FP8 pairs are NVIDIA's own operators, and their weights stay float."""
        if kind != "fp8" or self._graph.opset >= FIRST_OPSET_WITH_HALF_SCALES:
            return None
        nodes = self._graph.proto.graph.node
        return next((node.domain for node in nodes if node.op_type.startswith("TRT_FP8")), None)

    def fresh(self, stem: str) -> str:
        name, count = stem, 0
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name

    def finish(self) -> ModelProto:
        """The edited model, sorted, without what the edits left unused."""
        old, nodes = self._main, self._surgeon.cleanup().toposort().nodes
        origins = {id(edited): old.nodes[i] for i, edited in self._originals.items()}
        # The file's order comes back: a node stays in place, or goes just ahead of its reader.
        places = {key: old.rank[node.id] for key, node in origins.items()}
        for node in reversed(nodes):
            readers = (places[id(reader)] for tensor in node.outputs for reader in tensor.outputs)
            places[id(node)] = min([places.get(id(node), len(old.nodes)), *readers])

        model = ModelProto()
        model.CopyFrom(self._model)
        main = model.graph
        del main.node[:]
        nodes.sort(key=lambda node: places[id(node)])
        main.node.extend(self._exported(node, origins.get(id(node))) for node in nodes)
        used = self._surgeon.tensors()
        main.initializer.extend(tensor for tensor in self._new_constants if tensor.name in used)
        gone = {t for t in (*old.constants.tensors, *old.producers) if old.consumers(t)} - set(used)
        for values in (main.initializer, main.input, main.value_info):
            for index in reversed(range(len(values))):
                name = values[index].name
                is_retyped = values is main.value_info and name in self._retyped
                if name in gone or (is_retyped and not self._retyped[name]):
                    del values[index]
                elif is_retyped:
                    main.value_info[index].type.tensor_type.elem_type = self._retyped[name] or 0
        model.ir_version = max(model.ir_version, 4)  # Before, every initializer was an input too.
        return model

    def _exported(self, edited: Any, original: Node | None) -> NodeProto:
        inputs, outputs = ([t.name for t in side] for side in (edited.inputs, edited.outputs))
        proto = onnx.helper.make_node(edited.op, inputs, outputs, edited.name, **edited.attrs)
        if original:
            rest = NodeProto()
            rest.CopyFrom(self._model.graph.node[original.id])
            kept = [attribute for attribute in rest.attribute if attribute.name not in edited.attrs]
            del rest.input[:], rest.output[:], rest.attribute[:]
            rest.attribute.extend(kept)
            del proto.input[len(inputs) - len(original.captures) :]
            proto.MergeFrom(rest)
        return proto

    def _tensor(self, name: str) -> Any:
        if not name or name not in self._tensors:
            self._tensors[name] = gs.Variable(name)
        return self._tensors[name]

    def _add(
        self, op: str, name: str, reads: Sequence[str], writes: Sequence[str], **attrs: Any
    ) -> Any:
        inputs, outputs = list(map(self._tensor, reads)), list(map(self._tensor, writes))
        self._surgeon.nodes.append(gs.Node(op, name, attrs, inputs, outputs))
        return self._surgeon.nodes[-1]
