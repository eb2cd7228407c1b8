"""Builds small random Q/DQ graphs, and checks that `qdq` names a blocker just where a build fails.

Where `qdq` promises that `tune` repairs the file, the repaired model has to build too.
Usage: fuzz_blockers.py [COUNT] [--seed FIRST] [--keep FOLDER]
"""

import argparse
import random
import re
import sys
from collections import defaultdict
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from quick_build import failure

import trtregions
from trtregions.graph.load import load_graph
from trtregions.plan.hidden_activations import restore_activations
from trtregions.plan.lift import lift
from trtregions.plan.lower import lower
from trtregions.plan.repairs import repair
from trtregions.qdq.blockers import builds_anyway
from trtregions.targets.target import Target

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.graphs import FP8, Net

STEPS = ["layer"] * 3 + ["Add", "Mul", "Concat", "Relu", "Softmax", "Transpose", "pool", "skip"]
ODD_TYPES = np.uint8, FP8, np.int16, ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e5m2


class Generator:
    """Each choice is usually the ordinary one, so that a graph has about one oddity."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.net = Net(rng.choice([np.float32, np.float16]))
        self.kind = rng.choice([np.int8] * 4 + [FP8])

    def odd(self, chance=0.02):
        return self.rng.random() < chance

    def pair(self, x, shape, axis=None, stored=False):
        net, rng = self.net, self.rng
        kind = rng.choice(ODD_TYPES) if self.odd(0.04) else self.kind
        axis = rng.randrange(len(shape)) if shape and self.odd(0.04) else axis
        size, attrs = () if axis is None else (shape[axis],), {} if axis is None else {"axis": axis}
        if attrs and self.odd():
            attrs = {}
        elif attrs and self.odd():
            size = (size[0] + 1,)
        elif attrs and len(shape) > 1 and self.odd(0.04):
            attrs["block_size"] = block = rng.choice([16, 32])
            size = tuple(-(-n // block) if i == axis else n for i, n in enumerate(shape))
        elif not attrs and self.odd():
            size = (1,)
        value = rng.choice([0, -0.1, np.nan, np.inf]) if self.odd(0.01) else 0.05
        other = np.float16 if net.dtype == np.float32 else np.float32
        scale = net.const(np.full(size, value), other if self.odd(0.01) else None)
        zero = [net.const(np.full(size, 3 * self.odd()), kind)]
        zero = [] if kind is np.int8 and self.odd() else zero
        if stored:
            x = net.const(net.rng.integers(0, 7, shape), kind)
        else:
            x = net.op("QuantizeLinear", x, scale, *zero, **attrs)
            if self.odd():
                code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(kind if zero else np.uint8))
                x = net.op("Cast", x, to=code)
            elif self.odd():
                x = net.op("Identity", x)
            elif not attrs and shape and self.odd():
                x = net.op("Reshape", x, net.ints(*shape))
        return net.op("DequantizeLinear", x, scale, *zero, **attrs)

    def maybe(self, x, shape, chance=0.7):
        return self.pair(x, shape) if self.odd(chance) else x

    def constant(self, shape, axis=None, chance=0.6):
        weight = self.net.weight(*shape)
        return self.pair(weight, shape, axis, self.odd(0.5)) if self.odd(chance) else weight

    def step(self, x, shape):
        net, rng, shape = self.net, self.rng, list(shape)
        op = rng.choice(STEPS)
        x = self.maybe(x, shape)
        if op == "layer" and len(shape) == 4:
            bias = [net.weight(32)]
            if self.odd(0.05):
                bias = [net.op("DequantizeLinear", net.const([9] * 32, np.int32), net.const(0.01))]
            x = net.op("Conv", x, self.constant((32, shape[1], 1, 1), 0, 0.9), *bias)
            shape[1] = 32
        elif op == "layer":
            x, shape[-1] = net.op("MatMul", x, self.constant((shape[-1], 64), 1, 0.9)), 64
        elif op in ("Add", "Mul"):
            operands = [x, self.constant(rng.choice([(), (1,), shape[-1:], shape]))]
            x = net.op(op, *rng.sample(operands, 2))
        elif op == "Concat":
            axis = rng.randrange(1, len(shape))
            extra = [rng.choice([1, 16]) if i == axis else n for i, n in enumerate(shape)]
            x = net.op(op, *rng.sample([x, self.constant(extra)], 2), axis=axis)
            shape[axis] += extra[axis]
        elif op == "Transpose":
            x = net.op(op, x, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
            shape[-2:] = shape[:-3:-1]
        elif op == "pool" and len(shape) == 4:
            x = net.op(rng.choice(["MaxPool", "AveragePool"]), x, kernel_shape=[3, 3], pads=[1] * 4)
        elif op == "skip":
            x = net.op("Add", x, self.maybe(net.op("Tanh", x), shape))
        else:
            x = net.op("Softmax" if op == "Softmax" else "Relu", x)
        return x, shape

    def model(self):
        shape = self.rng.choice([(1, 32, 8, 8), (2, 16, 64)])
        x = self.net.input(*shape)
        for _ in range(self.rng.randint(1, 4)):
            x, shape = self.step(x, shape)
        model = self.net.model(self.maybe(x, shape, 0.3))
        code = model.graph.input[0].type.tensor_type.elem_type
        output = model.graph.output[0]
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, code, shape))
        del model.graph.value_info[:]
        return model


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def disagreement(model):
    """And whether the model builds."""
    findings = trtregions.inspect_qdq(model, sm=89, deploy="rtx").findings
    errors = [f for f in findings if f.severity == "error" and not builds_anyway(f.code, f.cause)]
    said = failure(model)
    if said and not errors:
        return f"missed: {_gist(said)}", False
    if errors and not said:
        return f"false alarm: {errors[0].code} {errors[0].cause}", True
    if any("`trtregions tune`" in finding.fix for finding in findings):
        plan = lift(restore_activations(load_graph(model))[0])
        repaired = lower(repair(plan, Target("rtx", 89))[0]).graph.proto
        if after := failure(repaired):
            return f"broken promise: {_gist(after)}", not said
        if is_valid(model) and not is_valid(repaired):
            return "the repaired model fails the checker", not said
    return None, not said


def _gist(said):
    said = re.sub(
        r"In node.*? and operator|IBuilder::\w+|Error Code \d+|Myelin\w*|\[[^]]*\]", "", said
    )
    return re.sub(r"[a-z]+\d\w*|\d+", "#", said)[:130].strip()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="where to write the graphs that disagree")
    arguments = parser.parse_args()
    found, built = defaultdict(list), 0
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        model = Generator(seed).model()
        kind, builds = disagreement(model)
        built += builds
        if kind:
            found[kind].append(seed)
            if arguments.keep:
                onnx.save(model, arguments.keep / f"{seed}.onnx")
    for kind, seeds in sorted(found.items(), key=lambda item: -len(item[1])):
        print(f"{len(seeds):4} {kind}; seeds {seeds[:6]}")
    print(f"{arguments.count} graphs, {built} build, {sum(map(len, found.values()))} disagree.")
