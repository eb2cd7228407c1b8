"""Large graphs in the shapes that make algorithms quadratic, each with its layer info."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SHAPE = [1, 16, 8, 8]


class _Writer:
    def __init__(self):
        self.nodes, self.layers = [], []
        self.constants = [
            numpy_helper.from_array(np.ones((16, 16, 1, 1), np.float32), "w"),
            numpy_helper.from_array(np.array(0.1, np.float32), "scale"),
            numpy_helper.from_array(np.array(0, np.int8), "zero"),
        ]

    def op(self, kind, *inputs, **attributes):
        name = f"n{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [f"t{name}"], name, **attributes))
        return f"t{name}"

    def pair(self, x):
        return self.op(
            "DequantizeLinear", self.op("QuantizeLinear", x, "scale", "zero"), "scale", "zero"
        )

    def kernel(self, kind, first, source):
        """The nodes from position `first` on are one layer."""

        def tensor(name):
            return [{"Name": name, "Dimensions": SHAPE, "Format/Datatype": "Float"}]

        members = self.nodes[first:]
        self.layers.append(
            {
                "Name": f"layer{len(self.layers)}",
                "LayerType": kind,
                "Inputs": tensor(source),
                "Outputs": tensor(members[-1].output[0]),
                "Metadata": "\x1e".join(f"[ONNX Layer: {node.name}]" for node in members),
            }
        )

    def block(self, x):
        first = len(self.nodes)
        y = self.op("Relu", self.op("Add", self.op("Conv", self.pair(x), "w"), x))
        self.kernel("CaskConvolution", first, x)
        return y


def deep_chain(writer, count):
    x = "x"
    while len(writer.nodes) < count:
        x = writer.block(x)
    return x


def wide_fan_out(writer, count):
    root = writer.block("x")
    branches = [writer.block(root) for _ in range(count // 5)]
    first = len(writer.nodes)
    total = writer.op("Sum", *branches)
    writer.kernel("PointWiseV2", first, branches[0])
    return total


def one_huge_kernel(writer, count):
    x = previous = "x"
    while len(writer.nodes) < count:
        x, previous = writer.op("Add", writer.op("Tanh", x), previous), x
    writer.kernel("kgen", 0, "x")
    return x


KINDS = (deep_chain, wide_fan_out, one_huge_kernel)


def write(kind, count, folder):
    writer = _Writer()
    output = kind(writer, count)
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, SHAPE)] for name in ("x", output)
    ]
    graph = helper.make_graph(writer.nodes, "synthetic", *ends, writer.constants)
    path = folder / f"{kind.__name__}_{count}.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)]), path)
    path.with_suffix(".json").write_text(json.dumps({"Layers": writer.layers}))
    return path


def write_four_gigabytes(folder):
    """Sixteen products of 256 MiB each. The data file is sparse, so it takes no disk space."""
    writer, x, side = _Writer(), "x", 8192
    size = side * side * 4
    for index in range(16):
        weight = TensorProto(name=f"big{index}", dims=[side, side], data_type=TensorProto.FLOAT)
        weight.data_location = TensorProto.EXTERNAL
        for key, value in {
            "location": "large.data",
            "offset": index * size,
            "length": size,
        }.items():
            weight.external_data.add(key=key, value=str(value))
        writer.constants.append(weight)
        first, source = len(writer.nodes), x
        x = writer.op("MatMul", writer.pair(x), writer.pair(weight.name))
        writer.kernel("gemm", first, source)
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [8, side])] for name in ("x", x)
    ]
    graph = helper.make_graph(writer.nodes, "large", *ends, writer.constants)
    path = folder / "large.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)]), path)
    path.with_suffix(".json").write_text(json.dumps({"Layers": writer.layers}))
    with path.with_suffix(".data").open("wb") as data:
        data.truncate(16 * size)
    return path
