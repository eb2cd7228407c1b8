"""Rewires a model with onnx-graphsurgeon.

Graphsurgeon sees only the wiring. A round trip through it would lose metadata and fail on INT4
tensors, so the result is written back onto a copy of the user's own proto.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import ModelProto, NodeProto, TensorProto

from trtregions.graph import dtypes
from trtregions.graph.constants import Array
from trtregions.graph.load import graph_from_proto
from trtregions.graph.model import Graph, Node
from trtregions.qdq.numerics import NUMPY_TYPES

_FIRST_OPSET_WITH_HALF_SCALES = 19


class Editor:
    """Nodes are identified by their first output, which stays unique where names do not."""

    def __init__(self, model: ModelProto, graph: Graph) -> None:
        """`graph` is `model` with its functions inlined. Only the main graph can be edited."""
        self._model, self._graph = model, graph
        self._main = graph_from_proto(model, graph.path, inline=False) if model.functions else graph
        self._tensors: dict[str, Any] = {}
        self._nodes: dict[str, Any] = {}
        self._new_constants: list[TensorProto] = []
        self._retyped: set[str] = set()
        self._taken = {*graph.producers, *graph.inputs, *graph.constants.tensors, *graph.by_name}
        for node in self._main.order:
            self._add(model.graph.node[node.id], node.inputs, node.captures)

    def rewire(self, node: Node, position: int, tensor: str) -> None:
        edited = self._nodes[node.output]
        if position < edited.attrs["arity"]:
            edited.inputs[position] = self._tensor(tensor)
        else:
            edited.inputs.insert(position, self._tensor(tensor))
            edited.attrs["arity"] += 1

    def input_of(self, node: Node, position: int) -> str:
        """As it is now, after the edits so far."""
        return str(self._nodes[node.output].inputs[position].name)

    def bypass(self, tensor: str, replacement: str) -> None:
        """Everything that reads `tensor` reads `replacement` instead."""
        readers = list(self._tensor(tensor).outputs)
        captured = any(t.name == tensor for r in readers for t in r.inputs[r.attrs["arity"] :])
        if captured or tensor in self._graph.outputs:  # The name has to stay.
            self._nodes[tensor].outputs.clear()
            self._add(
                onnx.helper.make_node("Identity", [], [tensor], self.fresh(tensor)), [replacement]
            )
            return
        for reader in readers:
            for position, read in enumerate(reader.inputs):
                if read.name == tensor:
                    reader.inputs[position] = self._tensor(replacement)

    def set_attribute(self, node: Node, name: str, value: int | None) -> None:
        edited = self._nodes[node.output]
        proto = NodeProto()
        proto.CopyFrom(edited.attrs["proto"])
        kept = [attribute for attribute in proto.attribute if attribute.name != name]
        del proto.attribute[:]
        proto.attribute.extend(kept)
        if value is not None:
            proto.attribute.append(onnx.helper.make_attribute(name, value))
        edited.attrs["proto"] = proto

    def narrow_output(self, node: Node, tensor: str) -> str:
        """`node` now writes FP16 under a new name. A Cast serves whoever still reads `tensor`."""
        edited, half = self._nodes[node.output], self.fresh(f"{tensor}_fp16")
        position = node.outputs.index(tensor)
        proto = NodeProto()
        proto.CopyFrom(edited.attrs["proto"])
        proto.output[position] = half
        edited.attrs["proto"], edited.outputs[position] = proto, self._tensor(half)
        cast = onnx.helper.make_node("Cast", [], [tensor], self.fresh(tensor), to=TensorProto.FLOAT)
        self._add(cast, [half])
        return half

    def forget_type(self, tensor: str) -> None:
        self._retyped.add(tensor)

    def constant(self, stem: str, value: Array | TensorProto) -> str:
        tensor = value if isinstance(value, TensorProto) else onnx.numpy_helper.from_array(value)
        tensor.name = self.fresh(stem)
        self._new_constants.append(tensor)
        return tensor.name

    def node(self, op: str, stem: str, inputs: Sequence[str], **attributes: Any) -> str:
        name = self.fresh(f"{stem}_{op}")
        output = self.fresh(f"{name}_output")
        self._add(onnx.helper.make_node(op, [], [output], name, **attributes), inputs)
        return output

    def pair(
        self, tensor: str, scale: Array, kind: str, axis: int | None = None, stored: bool = False
    ) -> str:
        """Add Q and DQ after `tensor`, or only DQ if it is `stored` quantized."""
        code = onnx.helper.np_dtype_to_tensor_dtype(scale.dtype)
        widened = code != TensorProto.FLOAT and self._graph.opset < _FIRST_OPSET_WITH_HALF_SCALES
        parameters = [
            self.constant(f"{tensor}_scale", scale.astype(np.float32) if widened else scale),
            self.constant(f"{tensor}_zero_point", np.zeros(scale.shape, NUMPY_TYPES[kind])),
        ]
        attributes = {} if axis is None else {"axis": axis}
        value = tensor
        if not stored:
            if widened:
                value = self.node("Cast", tensor, [value], to=dtypes.TO_ONNX["fp32"])
            value = self.node("QuantizeLinear", tensor, [value, *parameters], **attributes)
        value = self.node("DequantizeLinear", tensor, [value, *parameters], **attributes)
        return self.node("Cast", tensor, [value], to=code) if widened else value

    def fresh(self, stem: str) -> str:
        name, count = stem, 0
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name

    def finish(self) -> ModelProto:
        """The edited model, sorted, without what the edits left unused."""
        self._drop_unused()
        model = ModelProto()
        model.CopyFrom(self._model)
        main = model.graph
        del main.node[:]
        for edited in self._sorted():
            proto = main.node.add()
            proto.CopyFrom(edited.attrs["proto"])
            proto.input[:] = [tensor.name for tensor in edited.inputs[: edited.attrs["arity"]]]
        main.initializer.extend(t for t in self._new_constants if self._tensor(t.name).outputs)
        orphans = {name for name in self._main.constants.tensors if self._is_orphan(name)}
        gone = {t for t in self._main.producers if not self._tensor(t).inputs} | self._retyped
        for values in (main.initializer, main.input, main.value_info):
            for index in reversed(range(len(values))):
                if values[index].name in orphans or (
                    values is main.value_info and values[index].name in gone
                ):
                    del values[index]
        if model.ir_version < 4:  # Until then, every initializer had to be an input too.
            model.ir_version = 4
        return model

    def _tensor(self, name: str) -> Any:
        if not name:
            return gs.Variable.empty()
        if name not in self._tensors:
            self._tensors[name] = gs.Variable(name)
        return self._tensors[name]

    def _add(self, proto: NodeProto, inputs: Sequence[str], captures: Sequence[str] = ()) -> None:
        key = "".join(proto.output[:1])
        key = key if key and key not in self._nodes else self.fresh("node")
        self._nodes[key] = gs.Node(
            proto.op_type,
            attrs={"key": key, "proto": proto, "arity": len(inputs)},
            inputs=[self._tensor(name) for name in (*inputs, *captures)],
            outputs=[self._tensor(name) for name in proto.output],
        )

    def _is_orphan(self, name: str) -> bool:
        """Read before the edits, or made by them, and no longer read."""
        main = self._main
        was_read = main.consumers(name) or (
            name not in main.producers and name not in main.constants
        )
        return bool(was_read) and not self._tensor(name).outputs and name not in self._main.outputs

    def _drop_unused(self) -> None:
        pending = list(self._nodes)
        while pending:
            edited = self._nodes.get(key := pending.pop())
            if edited and all(
                self._is_orphan(tensor.name) for tensor in edited.outputs if tensor.name
            ):
                pending += [maker.attrs["key"] for t in edited.inputs for maker in t.inputs]
                edited.inputs.clear()
                edited.outputs.clear()
                del self._nodes[key]

    def _sorted(self) -> list[Any]:
        """Depth first from each old node in turn, so a new node lands just before its reader."""
        ordered, seen = [], set()
        for start in self._nodes.values():
            stack = [(start, False)]
            while stack:
                node, ready = stack.pop()
                if ready:
                    ordered.append(node)
                elif id(node) not in seen:
                    seen.add(id(node))
                    stack.append((node, True))
                    stack += [(maker, False) for t in reversed(node.inputs) for maker in t.inputs]
        return ordered
