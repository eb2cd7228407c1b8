"""Gradients against finite differences of onnxruntime's own run of the whole model."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from tests.graphs import Net
from trtregions.graph.load import load_graph
from trtregions.plan.lift import lift
from trtregions.simulate import backward
from trtregions.simulate.simulator import Simulator

SHAPE = (2, 4, 7, 6)


def unary(op, *constants, **attrs):
    return lambda n, x: n.op(op, x, *(c(n) for c in constants), **attrs)


def floats(*shape):
    return lambda n: n.const(n.rng.normal(size=shape))


def ints(*values):
    return lambda n: n.ints(*values)


def nothing(_):
    return ""


def subgraph(net, inputs, build):
    start, outputs = len(net.nodes), build()
    nodes, net.nodes[start:] = net.nodes[start:], []
    declared = [
        helper.make_tensor_value_info(name, kind, None if kind == TensorProto.FLOAT else ())
        for name, kind in inputs.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    return helper.make_graph(nodes, "body", declared, results)


def branch(net, x):
    bodies = {
        f"{name}_branch": subgraph(net, {}, lambda op=op: [net.op(op, x)])
        for name, op in (("then", "Tanh"), ("else", "Neg"))
    }
    return net.op("If", net.op("Greater", net.op("Size", x), net.const(0, np.int64)), **bodies)


def loop(net, x):
    def step():
        state = net.op("Sin", net.op("Mul", "state", x))
        return [net.op("Identity", "go"), state, net.op("Neg", state)]

    inputs = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "state": TensorProto.FLOAT}
    given = net.const(3, np.int64), net.const(True, bool), x
    return net.op("Add", *net.op("Loop", *given, body=subgraph(net, inputs, step), outputs=2))


def scan(net, x):
    def step():
        state = net.op("Tanh", net.op("Add", "state", "row"))
        return [state, net.op("Neg", state)]

    body = subgraph(net, dict.fromkeys(("state", "row"), TensorProto.FLOAT), step)
    order = {"scan_input_axes": [2], "scan_input_directions": [1], "scan_output_axes": [1]}
    start = net.const(np.zeros((2, 4, 6)))
    return net.op("Scan", start, x, body=body, num_scan_inputs=1, outputs=2, **order)[1]


def pooled_twice(net, x):
    """The second pool sees each maximum several times."""
    pool = unary("MaxPool", kernel_shape=[3, 3], pads=[1] * 4)
    return pool(net, pool(net, x))


CASES = {
    "conv": unary("Conv", floats(6, 2, 3, 2), group=2, strides=[2, 3], pads=[1, 0, 0, 1]),
    "same": unary("Conv", floats(3, 4, 2, 3), strides=[2, 2], auto_pad="SAME_LOWER"),
    "dilated": unary("Conv", floats(4, 1, 3, 3), group=4, dilations=[2, 2], pads=[2] * 4),
    "deconv": unary(
        "ConvTranspose", floats(4, 3, 3, 3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1]
    ),
    "max": unary("MaxPool", kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1),
    "ties": pooled_twice,
    "average": unary("AveragePool", kernel_shape=[3, 2], strides=[2, 2]),
    "global": unary("GlobalAveragePool"),
    "matmul": unary("MatMul", floats(6, 5)),
    "attention": lambda n, x: n.attention(x, n.op("Transpose", x, perm=[0, 1, 3, 2]), x),
    "gemm": lambda n, x: n.op("Gemm", n.op("Flatten", x), floats(5, 168)(n), transB=1, alpha=0.5),
    "silu": Net.silu,
    "gelu": Net.gelu,
    "relu": Net.relu,
    "hardswish": unary("HardSwish"),
    "gate": lambda n, x: n.op("Div", x, n.op("Exp", n.op("ReduceMax", x, n.ints(2, 3)))),
    "centred": lambda n, x: n.op("Sub", x, n.op("ReduceMean", x, n.ints(-1))),
    "sum": unary("ReduceSum", ints(1, -1), keepdims=0),
    "length": unary("ReduceL2", ints(1)),
    "log": unary("LogSoftmax", axis=1),
    "layer": unary("LayerNormalization", floats(7, 6), axis=2),
    "instance": unary("InstanceNormalization", floats(4), floats(4)),
    "group": unary("GroupNormalization", floats(4), floats(4), num_groups=2),
    "batch": lambda n, x: n.batch_norm(x, 4),
    "slice": unary("Slice", ints(5), ints(0), ints(2), ints(-2)),
    "pad": unary("Pad", ints(0, 0, 1, 2, 0, 0, 0, 1), lambda n: n.const(7)),
    "gather": unary("Gather", ints(1, 1, 3), axis=1),
    "shuffle": unary("DepthToSpace", blocksize=2),
    "split": lambda n, x: n.op("Split", x, n.ints(1, 3), axis=1, outputs=2)[1],
    "concat": lambda n, x: n.op("Concat", x, n.op("Tanh", x), axis=-1),
    "nearest": unary("Resize", nothing, lambda n: n.const([1, 1, 2, 2])),
    "linear": unary("Resize", nothing, nothing, ints(2, 4, 10, 4), mode="linear"),
    "top": lambda n, x: n.op("TopK", x, n.ints(2), outputs=2)[0],
    "if": branch,
    "loop": loop,
    "scan": scan,
}


def changes(build):
    """How a direction in the output changes for some nudges: by the gradient, and by reruns."""
    net, rng, found = Net(np.float32), np.random.default_rng(1), []
    model = net.model(build(net, net.op("Identity", net.input(*SHAPE), name="start")))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    x = rng.normal(size=SHAPE).astype(np.float32)
    run = backward.BackwardPass(Simulator(lift(load_graph(model))), {"x": x}, rng)
    ((name, y),) = run.outputs.items()
    direction = rng.normal(size=y.shape).astype(np.float32)
    run.run({name: direction}, lambda record, g: found.append((record.step.node.name, g[0])))
    nudges = 3e-4 * rng.normal(size=(64, *SHAPE)).astype(np.float32)
    rerun = [
        [np.vdot(direction, session.run(None, {"x": x + side * nudge})[0]) for side in (1, -1)]
        for nudge in nudges
    ]
    return (nudges * dict(found)["start"]).sum((1, 2, 3, 4)), np.subtract(*np.transpose(rerun)) / 2


@pytest.mark.parametrize("name", CASES)
def test_a_gradient_predicts_small_changes(name):
    predicted, real = changes(CASES[name])
    assert np.linalg.norm(predicted - real) < 0.03 * np.linalg.norm(real)


def test_a_run_from_checkpoints_gives_the_same_gradient(monkeypatch):
    def deep(net, x):
        for _ in range(6):
            x = net.op("Add", x, net.silu(net.conv(x, 4, 4)))
        return x

    whole = changes(deep)[0]
    monkeypatch.setattr(backward, "_LEAST_TAPE_BYTES", 0)
    np.testing.assert_array_equal(changes(deep)[0], whole)


def test_an_operator_without_a_rule_passes_on_the_size_of_the_gradient():
    predicted, real = changes(unary("Einsum", floats(6, 9), equation="abcd,de->abce"))
    assert 0.7 < np.linalg.norm(predicted) / np.linalg.norm(real) < 1.4
