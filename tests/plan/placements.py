"""Seeded random models with Q/DQ pairs, in the many ways that tools write them."""

import random

import numpy as np
from onnx import TensorProto, helper

from tests.graphs import Net

WIDTH = 16
SHAPE = (WIDTH, WIDTH)


def declared(name, shape=SHAPE, code=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, code, shape)


class Placements:
    """Every tensor is 16 by 16, so that any two can meet."""

    def __init__(self, seed):
        self.net, self.rng = Net(np.float32), random.Random(seed)

    def model(self):
        tensors = self.block([self.net.input(*SHAPE)], 6, depth=0)
        outputs = dict.fromkeys([self.maybe_pair(tensors[-1]), self.rng.choice(tensors[1:])])
        model = self.net.model(*outputs)
        for value in model.graph.output:
            value.CopyFrom(declared(value.name))
        return model

    def block(self, tensors, count, depth):
        kinds = [self.layer] * 3 + [self.residual, self.pointwise, self.maybe_pair]
        for _ in range(count):
            x, other = tensors[-1], self.rng.choice(tensors)
            if depth < 2 and self.rng.random() < 0.15:
                made = self.rng.choice([self.branches, self.loop, self.scan])(tensors, depth + 1)
            else:
                kind = self.rng.choice(kinds)
                made = kind(x, other) if kind == self.residual else kind(x)
            tensors = [*tensors, made if made != x else self.pointwise(x)]
        return tensors

    def layer(self, x):
        net = self.net
        return net.op("Add", net.op("MatMul", self.maybe_pair(x), self.weight()), net.weight(WIDTH))

    def residual(self, x, other):
        return self.net.op("Add", self.maybe_pair(x), self.maybe_pair(other))

    def pointwise(self, x):
        return self.net.op(self.rng.choice(["Relu", "Tanh", "Transpose", "Identity"]), x)

    def weight(self):
        net, values = self.net, self.net.rng.normal(0, 0.3, SHAPE)
        scales, form = np.abs(values).max(0) / 127, self.rng.randrange(4)
        if form == 0:
            return net.const(values)
        if form == 1:
            return net.qdq(net.const(values), scales, axis=1)
        if form == 2:
            return net.op("Transpose", net.qdq(net.const(values.T), scales, axis=0))
        codes = net.const(np.rint(values / scales), np.int8)
        return net.op("DequantizeLinear", codes, net.const(scales), axis=1)

    def maybe_pair(self, x):
        net, scale, form = self.net, self.rng.uniform(0.02, 0.05), self.rng.randrange(7)
        if form < 2:
            return x
        if form < 4:
            return net.qdq(x, scale)
        if form == 4:
            return net.qdq(net.qdq(x, scale), 1.3 * scale)
        parameters = net.const(scale), net.const(0, np.int8)
        codes = net.op("QuantizeLinear", x, *parameters)
        moved = net.op("Transpose", codes) if form == 5 else net.op("Cast", codes, to=3)
        other = net.op("DequantizeLinear", codes, *parameters)
        return net.op("Max", net.op("DequantizeLinear", moved, *parameters), other)

    def body(self, tensors, depth, inputs=(), before=()):
        """A subgraph that also reads outer tensors, quantized ones among them."""
        net, outer, self.net.nodes = self.net, self.net.nodes, []
        heads = [make() for make in before]
        result = net.op("Neg", self.block(tensors, 2, depth)[-1])
        outputs = [*heads, declared(self.maybe_pair(result))]
        graph, net.nodes = helper.make_graph(net.nodes, result, list(inputs), outputs), outer
        return graph

    def branches(self, tensors, depth):
        net = self.net
        total = net.op("ReduceSum", tensors[0], keepdims=0)
        condition = net.op(self.rng.choice(["Greater", "Less"]), total, net.const(0))
        then, otherwise = self.body(tensors, depth), self.body(tensors, depth)
        return net.op("If", condition, then_branch=then, else_branch=otherwise)

    def loop(self, tensors, depth):
        net = self.net
        trip, going, state = (f"{name}{len(net.initializers)}" for name in ("trip", "on", "state"))
        settings = net.const(3, np.int64), net.const(True, bool)
        inputs = declared(trip, (), 7), declared(going, (), 9), declared(state)
        go_on = [lambda: declared(net.op("Identity", going), (), 9)]
        body = self.body([*tensors, state], depth, inputs, go_on)
        return net.op("Loop", *settings, tensors[-1], body=body)

    def scan(self, tensors, depth):
        net = self.net
        state, row = (f"{name}{len(net.initializers)}" for name in ("carried", "row"))
        rows = net.const(net.rng.normal(0, 0.3, (2, *SHAPE)))
        body = self.body([*tensors, state, row], depth, [declared(state), declared(row)])
        direction = [self.rng.randrange(2)]
        return net.op(
            "Scan", tensors[-1], rows, body=body, num_scan_inputs=1, scan_input_directions=direction
        )
