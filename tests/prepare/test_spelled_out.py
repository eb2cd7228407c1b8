"""Einsum and Attention, written in the forms that TensorRT quantizes."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import trtregions
from tests.graphs import Net
from tests.runtime import cosine, run, samples
from trtregions import BuildOptions

SIZES = {"b": 2, "h": 3, "i": 16, "j": 32, "d": 48, "k": 8}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


def quantized(model, out, backend="predict", gpu="l4", **options):
    build = BuildOptions(backend=backend, gpu=gpu)
    return trtregions.quantize(
        model, out, build, calib=samples(model, 8), **{"precision": "int8"} | options
    )


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def einsum(equation, weight=1):
    net = Net(np.float32, 17)
    terms = equation.replace("...", "bh").partition("->")[0].split(",")
    shapes = [[SIZES[letter] for letter in term] for term in terms]
    operands = [(net.weight if i == weight else net.input)(*s) for i, s in enumerate(shapes)]
    return net.model(net.op("Einsum", *operands, equation=equation, name="product"))


@pytest.mark.parametrize(
    ("equation", "weight"),
    [
        ("bid,dj->bij", 1),
        ("bid,jd->bji", 1),
        ("jd,bid->bij", 0),
        ("id,dj", 1),
        ("...d,dj->...j", 1),
        ("bid,dhk->bihk", 1),
        ("bihk,hkd->bid", 1),
        ("bhid,hdj->bhij", 1),
        ("bid,d->bi", 1),
        ("bd,bdj->bj", None),
        ("bhid,bhjd->bhij", None),
        ("bhid,bjd->bhij", None),
    ],
)
def test_an_einsum_becomes_a_matmul_with_the_same_result(equation, weight, out):
    model = einsum(equation, weight)
    result = quantized(model, out)
    ours, theirs = run(out)[0], run(model)[0]
    assert "Einsum" not in operators(out)
    assert ours.shape == theirs.shape and cosine(ours, theirs) > 0.999
    assert weight is None or result.layers == {"int8": 1}


@pytest.mark.parametrize("equation", ["bid,bid->bid", "bid,jk->bj"])
def test_an_einsum_that_is_no_matrix_product_stays(equation, out):
    quantized(einsum(equation), out)
    assert "Einsum" in operators(out)


def attention(keys=4, is_flat=False, mask=None, length=128, **attributes):
    net = Net(np.float32, 23)
    x = net.input(1, length, 256)

    def projected(heads):
        y = net.linear(x, 256, heads * 64)
        if is_flat:
            return y
        split = net.op("Reshape", y, net.ints(1, length, heads, 64))
        return net.op("Transpose", split, perm=[0, 2, 1, 3])

    operands = [projected(4), projected(keys), projected(keys)]
    if mask:
        is_seen = net.rng.random((length, length)) < 0.7
        operands.append(net.const(is_seen, bool) if mask is bool else net.const(is_seen * 3.0))
    counts = {"q_num_heads": 4, "kv_num_heads": keys} if is_flat else {}
    y = net.op("Attention", *operands, name="attention", **counts, **attributes)
    if not is_flat:
        y = net.op("Reshape", net.op("Transpose", y, perm=[0, 2, 1, 3]), net.ints(1, length, 256))
    return net.model(net.linear(y, 256, 256))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"keys": 2, "is_causal": 1},
        {"keys": 1, "is_flat": True, "scale": 0.3},
        {"mask": bool},
        {"mask": float, "is_causal": 1},
    ],
)
def test_attention_is_spelled_out_with_the_same_result(options, out):
    model = attention(**options)
    quantized(model, out)
    theirs = ReferenceEvaluator(model).run(None, {"x": samples(model)["x"][0]})[0]
    assert "Attention" not in operators(out) and cosine(run(out)[0], theirs) > 0.99


@pytest.mark.rtx
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_it_then_fuses_in_8_bits(precision, out):
    after = quantized(attention(), out, "rtx", "rtx-4090", precision=precision).after
    assert (after.attention_fused, after.low_precision_in_attention) == (1, 2)


@pytest.mark.parametrize("options", [{"length": 1}, {"softcap": 30.0}])
def test_attention_without_an_8_bit_kernel_stays_one_operator(options, out):
    quantized(attention(**options), out)
    assert "Attention" in operators(out)
