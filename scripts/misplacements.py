"""Plants Q/DQ mistakes in a well-placed model. It shares no code with the tuner."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_PRODUCTS = ("Conv", "MatMul")


class Planter:
    def __init__(self, model):
        self.model = model
        graph = model.graph
        self.maker = {tensor: node for node in graph.node for tensor in node.output}
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.readers = {}
        for node in graph.node:
            for tensor in node.input:
                self.readers.setdefault(tensor, []).append(node)
        self.shapes = {
            value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            for value in graph.value_info
        }
        self.added = {}

    def options(self):
        """Every (kind, node name) that can be planted."""
        for node in self.model.graph.node:
            pairs = [self._pair(tensor) for tensor in node.input[:2]]
            if node.op_type in _PRODUCTS and all(pairs) and pairs[1][0].input[0] in self.constants:
                kinds = ["drop_weight_pair", "drop_activation_pair", "wrong_axis"]
                if all(self.shapes.get(pairs[0][0].input[0], [0])):
                    kinds.append("per_channel_activation")
                if len(self.readers[node.input[0]]) > 1:
                    kinds.append("own_scale")
                yield from ((kind, node.name) for kind in kinds)
            elif node.op_type == "Softmax":
                yield from ((kind, node.name) for kind in ("pair_on_scores", "drop_probabilities"))
            elif node.op_type == "Add" and self._skip_position(node) is not None:
                yield "float_skip", node.name

    def plant(self, chosen):
        by_name = {node.name: node for node in self.model.graph.node}
        for kind, name in chosen:
            getattr(self, kind)(by_name[name])
        nodes = [n for old in self.model.graph.node for n in (*self.added.get(old.name, ()), old)]
        needed, kept = {value.name for value in self.model.graph.output}, []
        for node in reversed(nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                kept.append(onnx.NodeProto.FromString(node.SerializeToString()))
        del self.model.graph.node[:]
        self.model.graph.node.extend(reversed(kept))
        return self.model

    def drop_weight_pair(self, node):
        node.input[1] = self._pair(node.input[1])[0].input[0]

    def drop_activation_pair(self, node):
        node.input[0] = self._pair(node.input[0])[0].input[0]

    def wrong_axis(self, node):
        q, _ = self._pair(node.input[1])
        axis = 1 if node.op_type == "Conv" else 0
        self._requantize(node, 1, self.constants[q.input[0]].dims[axis], axis)

    def per_channel_activation(self, node):
        shape = self.shapes[self._pair(node.input[0])[0].input[0]]
        axis = 1 if node.op_type == "Conv" else len(shape) - 1
        self._requantize(node, 0, shape[axis], axis)

    def own_scale(self, node):
        q, _ = self._pair(node.input[0])
        self._insert(node, 0, q.input[0], self._scale(q) * 0.9)

    def float_skip(self, node):
        position = self._skip_position(node)
        node.input[position] = self._pair(node.input[position])[0].input[0]

    def pair_on_scores(self, node):
        q = self.readers[node.output[0]][0]
        self._insert(node, 0, node.input[0], np.full((), 0.1, self._scale(q).dtype))

    def drop_probabilities(self, node):
        dq = self.readers[self.readers[node.output[0]][0].output[0]][0]
        self.readers[dq.output[0]][0].input[0] = node.output[0]

    def _skip_position(self, add):
        for position, tensor in enumerate(add.input):
            if self._pair(tensor) and any(r.op_type == "Conv" for r in self.readers[tensor]):
                return position
        return None

    def _pair(self, tensor):
        dq = self.maker.get(tensor)
        return (self.maker[dq.input[0]], dq) if dq and dq.op_type == "DequantizeLinear" else None

    def _scale(self, q):
        return numpy_helper.to_array(self.constants[q.input[1]])

    def _requantize(self, node, position, channels, axis):
        q, _ = self._pair(node.input[position])
        old = self._scale(q)
        scale = (old.max() * np.linspace(0.9, 1, channels)).astype(old.dtype)
        self._insert(node, position, q.input[0], scale, axis=axis)

    def _insert(self, node, position, source, scale, **attributes):
        stem = f"{node.name}/planted{position}"
        scale = np.asarray(scale, self._scale_type())
        names = [f"{stem}_scale", f"{stem}_zero"]
        arrays = (scale, np.zeros(scale.shape, np.int8))
        self.model.graph.initializer.extend(map(numpy_helper.from_array, arrays, names))
        self.added[node.name] = [
            helper.make_node(
                "QuantizeLinear", [source, *names], [f"{stem}_q"], f"{stem}_Q", **attributes
            ),
            helper.make_node(
                "DequantizeLinear",
                [f"{stem}_q", *names],
                [f"{stem}_dq"],
                f"{stem}_DQ",
                **attributes,
            ),
        ]
        node.input[position] = f"{stem}_dq"

    def _scale_type(self):
        q = next(node for node in self.model.graph.node if node.op_type == "QuantizeLinear")
        return self._scale(q).dtype
