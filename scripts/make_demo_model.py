"""Writes a small INT8 ResNet with two common mistakes, and calibration data for it.

Usage: make_demo_model.py OUTDIR
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CHANNELS, SIDE = 64, 28
rng = np.random.default_rng(0)
nodes, constants = [], []


def constant(name, value, dtype=np.float16):
    constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
    return name


def op(kind, name, *inputs, **attributes):
    nodes.append(helper.make_node(kind, inputs, [f"{name}.out"], name, **attributes))
    return f"{name}.out"


def qdq(name, x, scale, **axis):
    zero = constant(f"{name}.zero", np.zeros(np.shape(scale)), np.int8)
    parameters = constant(f"{name}.scale", scale), zero
    q = op("QuantizeLinear", f"{name}/Q", x, *parameters, **axis)
    return op("DequantizeLinear", f"{name}/DQ", q, *parameters, **axis)


def conv(name, x, axis=0):
    values = rng.normal(0, (9 * CHANNELS) ** -0.5, (CHANNELS, CHANNELS, 3, 3))
    scales = np.abs(values).max(axis=(1 - axis, 2, 3)) / 127
    weight = qdq(f"{name}/weight", constant(f"{name}.weight", values), scales, axis=axis)
    bias = constant(f"{name}.bias", rng.normal(0, 0.1, CHANNELS))
    return op("Conv", name, x, weight, bias, pads=[1] * 4)


def block(name, x, weight_axis=0, float_skip=False):
    quantized = qdq(f"{name}/input", x, 0.05)
    y = op("Relu", f"{name}/relu1", conv(f"{name}/conv1", quantized))
    y = conv(f"{name}/conv2", qdq(f"{name}/middle", y, 0.04), weight_axis)
    return op("Relu", f"{name}/relu2", op("Add", f"{name}/add", y, x if float_skip else quantized))


def main(folder):
    x = op("Relu", "stem/relu", conv("stem/conv", qdq("stem/input", "features", 0.035)))
    x = block("block3", block("block2", block("block1", x, weight_axis=1), float_skip=True))
    y = conv("head/conv", qdq("head/input", x, 0.06))
    shape = [1, CHANNELS, SIDE, SIDE]
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT16, shape)]
        for name in ("features", y)
    ]
    graph = helper.make_graph(nodes, "demo", *ends, constants)
    folder.mkdir(exist_ok=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "calib.npz", features=rng.normal(size=(8, *shape[1:])).astype(np.float16))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
