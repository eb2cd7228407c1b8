"""The shapes that we work out ourselves are those that ONNX infers."""

import numpy as np
import onnx
import pytest

from tests.graphs import Net
from trtregions.graph.load import load_graph
from trtregions.graph.shapes import _Inference
from trtregions.graph.tensor_types import declared_type

USUAL = {
    "reshape": lambda n, x: n.op("Reshape", x, n.ints(0, -1, 3)),
    "unsqueeze": lambda n, x: n.op("Unsqueeze", x, n.ints(-1, 0)),
    "squeeze": lambda n, x: n.op("Squeeze", x),
    "transpose": lambda n, x: n.op("Transpose", x),
    "slice": lambda n, x: n.op("Slice", x, n.ints(-2), n.ints(-99), n.ints(-1), n.ints(-3)),
    "slice without axes": lambda n, x: n.op(
        "Slice", x, n.ints(0, 1), n.ints(9, 9), "", n.ints(1, 2)
    ),
    "broadcast": lambda n, x: n.op("Sub", n.weight(5, 1, 1, 1), x),
    "where": lambda n, x: n.op("Where", n.op("Less", x, n.const(0)), n.weight(2, 1, 1, 1), x),
    "cast": lambda n, x: n.op("Cast", x, to=onnx.TensorProto.INT32),
    "expand": lambda n, x: n.op("Expand", x, n.ints(2, 3, 1, 1, 1)),
    "matmul": lambda n, x: n.op("MatMul", x, n.weight(7, 1, 12, 5)),
    "concat": lambda n, x: n.op("Concat", x, x, axis=-3),
    "flatten": lambda n, x: n.op("Flatten", x, axis=-1),
    "pad": lambda n, x: n.op("Pad", x, n.ints(0, 0, 1, -2, 0, 1, 3, 0)),
    "pool": lambda n, x: n.op("GlobalMaxPool", x),
    "range": lambda n, x: n.op("Range", *(n.const(i, np.int64) for i in (200, 3, -2))),
    "conv": lambda n, x: n.op(
        "Conv",
        x,
        n.weight(6, 2, 3, 2),
        group=2,
        pads=[1, 0, 2, 0],
        strides=[2, 3],
        dilations=[2, 1],
    ),
}
UNUSUAL = {
    "vector product": lambda n, x: n.op("MatMul", x, n.weight(12)),
    "pad with axes": lambda n, x: n.op("Pad", x, n.ints(*range(8)), "", n.ints(3, 2, 1, 0)),
    "same padding": lambda n, x: n.op("Conv", x, n.weight(6, 4, 3, 3), auto_pad="SAME_UPPER"),
    "float range": lambda n, x: n.op("Range", *(n.const(i, np.float32) for i in (0, 100, 0.5))),
}


def model_of(step):
    net = Net(opset=18)
    model = net.model(net.op("Identity", step(net, net.input(1, 4, 9, 12))))
    model.graph.ClearField("value_info")
    model.graph.output[0].ClearField("type")
    return model


@pytest.mark.parametrize("name", [*USUAL, *UNUSUAL])
def test_a_shape_is_the_one_that_onnx_infers(name, monkeypatch):
    if name in USUAL:
        monkeypatch.delattr(_Inference, "_ask_onnx")
    model = model_of((USUAL | UNUSUAL)[name])
    output = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.output[0]
    assert declared_type(output).static_shape
    assert load_graph(model).types[output.name] == declared_type(output)


@pytest.mark.parametrize(
    "step",
    [
        lambda n, x: n.op("Add", x, n.weight(5)),
        lambda n, x: n.op("MatMul", x, n.weight(5, 5)),
        lambda n, x: n.op("Concat", x, n.weight(1, 4, 8, 12), axis=1),
        lambda n, x: n.op("Transpose", x, perm=[0, 1, 2, 7]),
    ],
)
def test_operands_that_do_not_fit_give_no_shape(step):
    graph = load_graph(model_of(step))
    assert graph.shape(*graph.outputs) is None
