"""Writes a small ResNet with seeded weights, and data for it.

float.onnx is as a framework exports it. model.onnx is quantized by hand, with two common mistakes.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


class ResNet:
    def __init__(self, shape, is_quantized):
        self.shape, self.is_quantized = shape, is_quantized
        self.dtype = np.dtype(np.float16 if is_quantized else np.float32)
        self.nodes, self.constants, self.rng = [], [], np.random.default_rng(0)
        self.x = self.op("Relu", "stem/relu", self.conv("stem/conv", self.qdq("stem/input", "x")))

    def constant(self, name, value, dtype=None):
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype or self.dtype), name))
        return name

    def op(self, kind, name, *inputs, **attributes):
        self.nodes.append(helper.make_node(kind, inputs, [f"{name}.out"], name, **attributes))
        return f"{name}.out"

    def qdq(self, name, x, scale=0.05, **axis):
        if not self.is_quantized:
            return x
        zero = self.constant(f"{name}.zero", np.zeros(np.shape(scale)), np.int8)
        parameters = self.constant(f"{name}.scale", scale), zero
        q = self.op("QuantizeLinear", f"{name}/Q", x, *parameters, **axis)
        return self.op("DequantizeLinear", f"{name}/DQ", q, *parameters, **axis)

    def conv(self, name, x, axis=0):
        channels = self.shape[1]
        values = self.rng.normal(0, (9 * channels) ** -0.5, (channels, channels, 3, 3))
        scales = np.abs(values).max(axis=(1 - axis, 2, 3)) / 127
        weight = self.constant(f"{name}.weight", values)
        weight = self.qdq(f"{name}/weight", weight, scales, axis=axis)
        bias = self.constant(f"{name}.bias", self.rng.normal(0, 0.1, channels))
        return self.op("Conv", name, x, weight, bias, pads=[1] * 4)

    def block(self, name, weight_axis=0, float_skip=False):
        quantized = self.qdq(f"{name}/input", self.x)
        y = self.op("Relu", f"{name}/relu1", self.conv(f"{name}/conv1", quantized))
        y = self.conv(f"{name}/conv2", self.qdq(f"{name}/middle", y, 0.04), weight_axis)
        y = self.op("Add", f"{name}/add", y, self.x if float_skip else quantized)
        self.x = self.op("Relu", f"{name}/relu2", y)
        return self

    def model(self):
        y = self.conv("head/conv", self.qdq("head/input", self.x, 0.06))
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        ends = [[helper.make_tensor_value_info(name, kind, self.shape)] for name in ("x", y)]
        graph = helper.make_graph(self.nodes, "demo", *ends, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def float_skips(blocks):
    net = ResNet([1, 32, 14, 14], is_quantized=True)
    for index in range(blocks):
        net.block(f"block{index}", float_skip=True)
    return net.model()


def main(folder):
    shape = [8, 64, 56, 56]
    plain = ResNet(shape, is_quantized=False).block("block1").block("block2").block("block3")
    flawed = ResNet(shape, is_quantized=True).block("block1", weight_axis=1)
    flawed.block("block2", float_skip=True).block("block3")
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(plain.model(), folder / "float.onnx")
    onnx.save(flawed.model(), folder / "model.onnx")
    np.savez(folder / "calib.npz", x=plain.rng.normal(size=(32, *shape[1:])).astype(np.float16))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
