"""Each rtx rule against the compiler itself. A new release shows here which rules changed."""

import numpy as np
import pytest

import trtregions
from tests.graphs import FP8, Net, attention_model
from tests.layers import RTX
from trtregions.regions.fusion.rules import RULE_SETS

IMAGE, TOKENS = (1, 32, 28, 28), (1, 128, 64)


def probe(shape, build, dtype=np.float16):
    net = Net(dtype)
    outputs = build(net, net.input(*shape))
    return net.model(*([outputs] if isinstance(outputs, str) else outputs))


def residual_then_norm(net, x):
    stream = net.op("Add", x, net.linear(x))
    return net.op("Add", stream, net.linear(net.norm(stream)))


def rms_norm(net, x):
    x = net.op("Add", x, net.matmul(x))
    mean = net.op("ReduceMean", net.op("Pow", x, net.const(2)), net.ints(-1))
    return net.op("Div", x, net.op("Sqrt", net.op("Add", mean, net.const(1e-3))))


def channels_last_block(net, x):
    y = net.op("Mul", net.linear(net.op("Transpose", x, perm=[0, 2, 3, 1]), 32, 32), net.weight(32))
    return net.conv(net.op("Add", net.op("Transpose", y, perm=[0, 3, 1, 2]), x))


def rotate_halves(net, x):
    def half(start):
        return net.op("Slice", x, net.ints(start), net.ints(start + 32), net.ints(2))

    turned = net.op("Concat", net.op("Neg", half(32)), half(0), axis=2)
    return net.op("Transpose", net.op("Mul", turned, net.weight(64)), perm=[0, 2, 1])


def scaled_product(net, x):
    other = net.input(1, 64, 128)
    return net.op("MatMul", net.op("Mul", x, net.const(0.3)), other)


def group_norm(net, x):
    groups = net.op("Reshape", net.conv(x), net.ints(1, 4, -1))
    normal = net.op("InstanceNormalization", groups, net.const([1] * 4), net.const([0] * 4))
    scaled = net.op("Mul", net.op("Reshape", normal, net.ints(*IMAGE)), net.weight(32, 1, 1))
    return net.conv(net.op("Add", scaled, net.weight(32, 1, 1)))


def squeeze_and_excite(net, x):
    x = net.relu(net.conv(x, group=4))
    gate = net.op("Sigmoid", net.conv(net.op("GlobalAveragePool", x), k=1))
    return net.conv(net.op("Mul", x, gate))


PROBES = {
    "group-norm": [probe(IMAGE, group_norm)],
    "fused-attention": [
        attention_model(),
        attention_model(head=256),
        attention_model(quantize="qkvpo"),
        attention_model(length=512, quantize="qkvpo"),
        attention_model(head=128, quantize="qkvpo", kind=FP8),
    ],
    "merged-projections": [probe(TOKENS, lambda n, x: [n.relu(n.linear(x)) for _ in range(3)])],
    "transpose-into-conv": [
        probe(
            (1, 28, 28, 32),
            lambda n, x: n.conv(n.op("Transpose", n.norm(x, 32), perm=[0, 3, 1, 2])),
        )
    ],
    "conv-epilogue": [
        probe(IMAGE, lambda n, x: n.conv(n.silu(n.batch_norm(n.conv(x))))),
        probe(IMAGE, lambda n, x: n.conv(n.gelu(n.conv(x)))),
        probe(IMAGE, lambda n, x: n.conv(n.silu(n.qconv(x, axis=1)))),
        probe(IMAGE, lambda n, x: n.relu(n.op("Add", n.conv(x), n.conv(x, k=1)))),
    ],
    "conv-builtin-epilogue": [
        probe(IMAGE, lambda n, x: n.op("GlobalAveragePool", n.relu(n.op("Add", x, n.conv(x))))),
        probe(IMAGE, lambda n, x: n.qconv(n.relu(n.qconv(x, axis="tensor")), axis="tensor")),
    ],
    "product-epilogue": [
        probe(TOKENS, lambda n, x: n.matmul(n.gelu(n.linear(x)))),
        probe(TOKENS, residual_then_norm),
    ],
    "product-bias": [probe(IMAGE, channels_last_block)],
    "product-scale": [probe(TOKENS, scaled_product)],
    "pad-into-conv": [
        probe(IMAGE, lambda n, x: n.conv(n.op("Pad", n.conv(x), n.ints(0, 0, 1, 1, 0, 0, 1, 1))))
    ],
    "in-place-concat": [
        probe(
            IMAGE,
            lambda n, x: n.conv(n.op("Concat", n.relu(n.conv(x)), n.relu(n.conv(x)), axis=1), 64),
        )
    ],
    "pointwise-chain": [probe(IMAGE, lambda n, x: n.qconv(n.silu(n.qdq(n.relu(n.qconv(x))))))],
    "reduction-chain": [
        probe(IMAGE, lambda n, x: n.op("GlobalAveragePool", n.silu(n.conv(x)))),
        probe(TOKENS, lambda n, x: n.norm(n.op("Add", x, n.linear(x)))),
        probe(TOKENS, rms_norm),
        probe(IMAGE, squeeze_and_excite),
    ],
    "layout-chain": [probe(TOKENS, rotate_halves)],
}
BEYOND_THE_ATTENTION_LIMITS = {
    "fp32": {"dtype": np.float32},
    "small head": {"head": 8},
    "large head": {"head": 320},
    "int8 head 48": {"head": 48, "quantize": "qkvpo"},
    "int8 length 640": {"length": 640, "quantize": "qkvpo"},
    "int8 without output": {"quantize": "qkvp"},
    "int8 scores": {"quantize": "qkvspo"},
    "one product": {"quantize": "qk"},
}


def test_every_rule_has_a_probe():
    assert {rule.name for rule in RULE_SETS["rtx"]} == set(PROBES)


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("rule", "index"), [(rule, i) for rule, models in PROBES.items() for i in range(len(models))]
)
def test_rule_predicts_the_compiler(rule, index):
    result = trtregions.validate(PROBES[rule][index], RTX)
    assert any(rule in region.rules for region in result.regions)
    assert (result.mismatches, result.score.coverage) == ([], 1)
    if rule == "in-place-concat":
        assert next(node for node in result.nodes if node.op == "Concat").fate == "free"


@pytest.mark.rtx
@pytest.mark.parametrize("case", BEYOND_THE_ATTENTION_LIMITS)
def test_attention_is_predicted_not_to_fuse(case):
    result = trtregions.validate(attention_model(**BEYOND_THE_ATTENTION_LIMITS[case]), RTX)
    assert not any("fused-attention" in region.rules for region in result.regions)
    assert "attention-not-fused" in {finding.code for finding in result.findings}
