"""Each rtx rule against the compiler itself. A new release shows here which rules changed."""

import functools
import inspect

import numpy as np
import onnx
import pytest

import trtregions
from tests.graphs import FP8, Net, attention_model
from tests.layers import RTX, causes, layer
from trtregions.match.score import score_regions
from trtregions.regions.fusion import conditions, kernel_boundaries
from trtregions.regions.fusion.rules import RULE_SETS
from trtregions.regions.fusion.search import fusion_search

IMAGE, TOKENS = (1, 32, 28, 28), (1, 128, 64)
FP32, FP16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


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


def half(net, x, start, axis=1, size=16):
    return net.op("Slice", x, net.ints(start), net.ints(start + size), net.ints(axis))


def shuffled_halves(net, x):
    x = net.op("Concat", net.conv(half(net, x, 0), 16, 16), half(net, x, 16), axis=1)
    x = net.op("Transpose", net.op("Reshape", x, net.ints(1, 2, 16, 28, 28)), perm=[0, 2, 1, 3, 4])
    return net.op("Reshape", x, net.ints(*IMAGE))


def decoding(net, x, repeats=1, capped=False, prepare=lambda net, y: y):
    caches = []

    def heads(count):
        return net.op("Reshape", net.matmul(x, 512, 64 * count), net.ints(1, count, 1, 64))

    def rotated(y):
        turned = net.op(
            "Concat", net.op("Neg", half(net, y, 32, 3, 32)), half(net, y, 0, 3, 32), axis=3
        )
        return net.op(
            "Add", net.op("Mul", y, net.weight(64)), net.op("Mul", turned, net.weight(64))
        )

    def cached(y):
        y = net.op("Concat", net.input(1, 8 // repeats, 63, 64), y, axis=2)
        caches.append(y)
        if repeats > 1:
            y = net.op("Expand", net.op("Unsqueeze", y, net.ints(2)), net.ints(1, 1, repeats, 1, 1))
        return net.op("Reshape", y, net.ints(1, 8, 64, 64))

    query, key = (rotated(prepare(net, heads(count))) for count in (8, 8 // repeats))
    value = heads(8 // repeats)
    key = net.op("Transpose", net.op("Reshape", cached(key), net.ints(8, 64, 64)), perm=[0, 2, 1])
    key = net.op("Mul", net.op("Reshape", key, net.ints(1, 8, 64, 64)), net.const(0.3))
    if capped:
        weights = net.op("Softmax", net.op("Tanh", net.op("MatMul", query, key)))
        return net.op("MatMul", weights, cached(value)), *caches
    return net.attention(query, key, cached(value)), *caches


def in_fp32(net, x):
    return net.op("Cast", net.op("Neg", net.op("Cast", x, to=FP32)), to=FP16)


def skip_and_norm(net, x):
    x = net.silu(net.conv(x))
    return net.conv(net.op("Add", net.batch_norm(x), net.conv(x)))


def vocoder_block(net, x):
    for _ in range(2):
        y = net.op("Conv", net.op("LeakyRelu", x), net.weight(128, 128, 3), pads=[1, 1])
        x = net.op("Add", y, x)
    return x


def hard_gate(net, x):
    x = net.op("HardSwish", net.conv(x))
    gate = net.op("HardSigmoid", net.conv(net.op("GlobalAveragePool", x), k=1))
    return net.conv(net.op("Mul", x, gate))


def two_resizes(net, x):
    def enlarged():
        return net.op("Resize", net.conv(x), "", "", net.ints(1, 32, 56, 56))

    return net.conv(
        net.relu(net.op("Add", net.op("Add", net.input(1, 32, 56, 56), enlarged()), enlarged()))
    )


def flattened_residual(net, x):
    return net.norm(net.op("Reshape", net.op("Add", x, net.linear(x)), net.ints(128, 64)))


def masked_and_scaled(net, x):
    def heads(order):
        split = net.op("Reshape", net.linear(x), net.ints(1, 128, 2, 32))
        return net.op("Transpose", split, perm=order)

    query, key = (net.op("Mul", heads(o), net.const(0.3)) for o in ([0, 2, 1, 3], [0, 2, 3, 1]))
    scores = net.op("Add", net.op("MatMul", query, key), net.input(1, 1, 128, 128))
    weights = net.op("Softmax", scores)
    weights = net.op("Where", net.op("IsNaN", weights), net.const(0), weights)
    return net.op("MatMul", weights, heads([0, 2, 1, 3]))


def split_heads(net, x):
    heads = net.op("Reshape", net.linear(x), net.ints(1, 128, 4, 16))
    return net.op("Tanh", net.op("Transpose", heads, perm=[0, 2, 1, 3]))


def swapped(net, x):
    return net.op("Transpose", x, perm=[0, 2, 1])


def affine_with_skip(net, x):
    skip = net.op("Add", net.linear(x), x)
    scaled = net.op("Add", net.op("Mul", skip, net.weight(64)), net.weight(64))
    return net.op("Add", net.matmul(scaled), skip)


def tokens_to_image(net, x):
    image = net.op("Reshape", swapped(net, net.linear(x)), net.ints(1, 64, 8, 16))
    return net.conv(net.relu(net.conv(image, 64, group=32)))


def gated_pair(net, x):
    gate = net.op("Clip", net.conv(x, k=1), net.const(0), net.const(6))
    return net.conv(net.op("Mul", gate, net.conv(x, k=1)))


def packed_heads(net, x):
    packed = net.op("Reshape", net.linear(x, 64, 192), net.ints(1, 128, 2, 96))
    query, key, value = (
        net.op("Transpose", half(net, packed, start, 3, 32), perm=order)
        for start, order in ((0, [0, 2, 1, 3]), (32, [0, 2, 3, 1]), (64, [0, 2, 1, 3]))
    )
    scores = net.op("MatMul", *(net.op("Mul", part, net.const(0.3)) for part in (query, key)))
    return net.op("MatMul", net.op("Softmax", scores), value)


def reflected(net, x):
    return net.conv(net.op("Pad", net.conv(x), net.ints(0, 0, 1, 1, 0, 0, 1, 1), mode="reflect"))


PROBES = {
    "decoding-attention": [
        probe((1, 1, 512), decoding),
        probe((1, 1, 512), lambda n, x: decoding(n, x, repeats=4)),
        probe((1, 1, 512), lambda n, x: decoding(n, x, prepare=in_fp32)),
        probe((1, 1, 512), lambda n, x: decoding(n, x, prepare=lambda n, y: n.op("Tanh", y))),
        probe((1, 1, 512), lambda n, x: decoding(n, x, prepare=Net.norm)),
    ],
    "slices-with-producer": [
        probe(IMAGE, lambda n, x: shuffled_halves(n, shuffled_halves(n, n.op("Tanh", x))))
    ],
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
        probe(IMAGE, lambda n, x: n.relu(reflected(n, x))),
        probe(IMAGE, gated_pair),
        probe(IMAGE, skip_and_norm),
    ],
    "conv-builtin-epilogue": [
        probe(IMAGE, lambda n, x: n.op("GlobalAveragePool", n.op("Add", x, n.relu(n.conv(x))))),
        probe(IMAGE, lambda n, x: n.op("GlobalAveragePool", n.relu(n.op("Add", x, n.conv(x))))),
        probe(IMAGE, lambda n, x: n.qconv(n.relu(n.qconv(x, axis="tensor")), axis="tensor")),
    ],
    "product-epilogue": [
        probe(TOKENS, lambda n, x: n.matmul(n.gelu(n.linear(x)))),
        probe(TOKENS, residual_then_norm),
        probe((4, 128, 64), lambda n, x: n.matmul(n.relu(n.linear(x)))),
        probe(TOKENS, flattened_residual, np.float32),
        probe(IMAGE, channels_last_block),
        probe(TOKENS, split_heads),
        probe((1, 16, 16, 64), lambda n, x: n.norm(n.op("Add", x, n.linear(x)))),
        probe(TOKENS, lambda n, x: n.matmul(n.op("Tanh", swapped(n, n.linear(x))), 128)),
        probe(TOKENS, affine_with_skip),
    ],
    "product-scale": [probe(TOKENS, scaled_product)],
    "pad-into-conv": [
        probe(IMAGE, lambda n, x: n.conv(n.op("Pad", n.conv(x), n.ints(0, 0, 1, 1, 0, 0, 1, 1))))
    ],
    "generated-kernel": [
        probe(IMAGE, lambda n, x: n.qconv(n.silu(n.qdq(n.relu(n.qconv(x)))))),
        probe(IMAGE, lambda n, x: n.op("GlobalAveragePool", n.silu(n.conv(x)))),
        probe(TOKENS, lambda n, x: n.norm(n.op("Add", x, n.linear(x)))),
        probe(TOKENS, rms_norm),
        probe(TOKENS, rotate_halves),
        probe(TOKENS, vocoder_block),
        probe((4, 128, 64), lambda n, x: n.matmul(n.silu(n.linear(x)))),
        probe((1, 2, 64, 64), lambda n, x: n.relu(n.op("ReduceSum", n.op("Tanh", x), n.ints(1)))),
        probe(TOKENS, lambda n, x: n.op("Transpose", n.norm(n.op("Tanh", x)), perm=[0, 2, 1])),
        probe(TOKENS, lambda n, x: n.op("Tanh", n.op("ReduceMean", n.op("Tanh", x), n.ints(1)))),
        probe(TOKENS, lambda n, x: n.matmul(n.gelu(n.linear(n.qdq(x), axis=1)))),
        probe(
            TOKENS,
            lambda n, x: n.op(
                "MatMul", n.op("Mul", n.op("Tanh", x), n.weight(64)), n.input(1, 64, 128)
            ),
        ),
        probe(TOKENS, masked_and_scaled),
        probe(TOKENS, packed_heads),
        probe(TOKENS, tokens_to_image),
        probe((4, 8, 8, 64), lambda n, x: n.matmul(n.gelu(n.linear(x)))),
        probe((1, 1, 512), lambda n, x: decoding(n, x, capped=True)),
        probe(IMAGE, squeeze_and_excite),
        probe(IMAGE, hard_gate),
        probe(IMAGE, two_resizes),
        probe(IMAGE, lambda n, x: n.conv(n.op("Transpose", n.op("Tanh", x), perm=[0, 1, 3, 2]))),
    ],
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


@pytest.mark.rtx
@pytest.mark.parametrize("case", BEYOND_THE_ATTENTION_LIMITS)
def test_attention_is_predicted_not_to_fuse(case):
    result = trtregions.validate(attention_model(**BEYOND_THE_ATTENTION_LIMITS[case]), RTX)
    assert not any("fused-attention" in region.rules for region in result.regions)
    assert "attention-not-fused" in {finding.code for finding in result.findings}


@pytest.mark.rtx
def test_attention_with_another_head_size_for_values_does_not_fuse():
    net = Net()
    shapes = (1, 2, 128, 32), (1, 2, 32, 128), (1, 2, 128, 64)
    result = trtregions.validate(net.model(net.attention(*(net.input(*s) for s in shapes))), RTX)
    assert (result.mismatches, causes(result)) == ([], {("attention-not-fused", "value-head")})


CONDITIONS = {
    name: function
    for module in (conditions, kernel_boundaries)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if list(inspect.signature(function).parameters)[1:] == ["match"]
}
ONLY_FOR_CLASSIC = {"ends_at_residual", "joins_another_activation", "read_by_a_convolution"}


def concat_in_place(request):
    """As classic recordings have it: each producer writes its part of the buffer."""
    layers = [
        layer("PointWiseV2", "sigmoid1 mul1", ["x"], ["concat1_out"]),
        layer("PointWiseV2", "div1 erf1 add1 mul2 mul3", ["x"], ["concat1_out"]),
        layer("CaskConvolution", "conv1", ["concat1_out"], ["conv1_out"]),
    ]
    return trtregions.Recording(request.getfixturevalue("save")({"Layers": layers}, "l.json"))


@functools.cache
def built_probes():
    models = (model for models in PROBES.values() for model in models)
    return [trtregions.validate(model, RTX)._attribution for model in models]


def scores(engines):
    return [score_regions(e, fusion_search(e.graph, e.built_by)).f1 for e in engines]


@pytest.mark.rtx
@pytest.mark.parametrize("answer", [False, True])
@pytest.mark.parametrize("name", CONDITIONS)
def test_each_condition_is_needed(name, answer, monkeypatch, request):
    """With one fixed answer in its place, a probe fails, or for classic a recording."""
    engines = built_probes()
    if (name, answer) == ("read_by_a_convolution", False):
        net = Net()
        x = net.input(*IMAGE)
        model = net.model(net.conv(net.op("Concat", net.silu(x), net.gelu(x), axis=1), 64))
        engines = [trtregions.validate(model, concat_in_place(request))._attribution]
    elif name in ONLY_FOR_CLASSIC:
        stem = request.getfixturevalue("shared") / "recordings/rtdetr_qdq_10.7_best"
        source = trtregions.Recording(f"{stem}.graph.json")
        engines = [trtregions.validate(f"{stem}.skeleton.onnx", source)._attribution]
    before = scores(engines)
    fixed = (lambda *_: True) if answer else (lambda *_: False)
    monkeypatch.setattr(CONDITIONS[name], "__code__", fixed.__code__)
    assert any(now < then for now, then in zip(scores(engines), before, strict=True))
