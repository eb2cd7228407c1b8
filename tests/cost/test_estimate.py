import dataclasses

import ml_dtypes
import numpy as np
import pytest

import trtregions
from tests.graphs import FP8, Net, attention_model, conv_chain, float_cnn, resnet
from tests.layers import PREDICT, RTX, float_cnn_layers, layer, tensor
from trtregions import BuildOptions, Signals
from trtregions.cost.ranking import judge

A100 = BuildOptions(backend="predict", gpu="a100")


def weight_only(kind, scales, **attributes):
    net = Net()
    stored = net.const(net.rng.integers(-7, 8, (1024, 1024)), kind)
    weight = net.op("DequantizeLinear", stored, net.const(np.full(scales, 0.01)), **attributes)
    return net.model(net.op("MatMul", net.input(1, 1, 1024), weight, name="fc"))


def heavy(quantized=(), dtype=np.float16):
    net = Net(dtype)
    x = net.input(8, 128, 56, 56)
    for k in (7, 1):
        x = net.relu((net.qconv if k in quantized else net.conv)(x, 128, 128, k))
    return net.model(x)


@pytest.mark.parametrize("options", [PREDICT, pytest.param(RTX, marks=pytest.mark.rtx)])
def test_multiply_adds_add_up_to_the_models(options):
    kernels = trtregions.validate(conv_chain(), options).kernels
    assert sum(kernel.macs for kernel in kernels) == 16 * 16 * 32 * 32 * (9 + 9 + 1)
    stem = next(kernel for kernel in kernels if "stem" in kernel.nodes)
    assert (stem.kind, 32 * 32 * 9 <= stem.weight_bytes < 10_000) == ("convolution", True)
    (fused,) = [k for k in trtregions.validate(attention_model(), options).kernels if k.macs]
    assert (fused.kind, fused.macs) == ("attention", 2 * 2 * 128 * 128 * 64)


def test_a_slower_gpu_and_a_larger_window_take_longer():
    def times(gpu):
        result = trtregions.validate(heavy(), dataclasses.replace(A100, gpu=gpu))
        assert result.time.measured_ms is None and all(k.ms is None for k in result.kernels)
        return [kernel.estimated_ms for kernel in result.kernels if kernel.macs]

    fast, slow = times("h100"), times("orin-nano")
    assert fast[0] > 5 * fast[1] and slow[0] > 20 * fast[0]


@pytest.mark.rtx
def test_bytes_under_a_range_are_those_of_the_optimal_shape():
    net = Net()
    x = net.norm(net.input("batch", "tokens", 64))
    model = net.model(net.op("Add", net.op("Add", net.matmul(x), net.matmul(x)), net.matmul(x)))
    sizes = {"min_shapes": (1, 8, 64), "opt_shapes": (8, 128, 64), "max_shapes": (16, 256, 64)}
    ranged = dataclasses.replace(RTX, **{name: {"x": dims} for name, dims in sizes.items()})
    fixed = dataclasses.replace(RTX, shapes={"x": sizes["opt_shapes"]})
    found, wanted = (
        [k.bytes for k in trtregions.validate(model, o).kernels] for o in (ranged, fixed)
    )
    assert found == wanted and min(found) >= 2 * 8 * 128 * 64 * 2


def test_constants_are_weights_and_hidden_sizes_are_unknown(save):
    operands = [tensor("x", dims=(8, 64)), tensor("__mye12_dconst", dims=(64, 32))]
    layers = [
        layer("gemm", "fc", operands, [tensor("y", dims=(8, 32))], name="fc_myl0_1"),
        layer("PointWiseV2", "act", [tensor("y", "N/A due to dynamic shapes")], ["z"]),
        layer("PointWiseV2", "last", [tensor("z", dims=(-1, 32))], ["out"]),
    ]
    result = trtregions.inspect_engine(save({"Layers": layers}, "l.json"))
    gemm, *hidden = result.kernels
    assert (gemm.bytes, gemm.weight_bytes, gemm.macs) == (2 * 8 * 96, 2 * 64 * 32, 8 * 64 * 32)
    assert [(kernel.bytes, kernel.estimated_ms) for kernel in hidden] == [(None, None)] * 2
    assert (result.time.estimated_ms, "2 of 3 kernels" in result.time.notes[0]) == (None, True)


def test_a_recording_without_weights_takes_its_work_from_the_graph(save):
    result = trtregions.validate(
        float_cnn(), trtregions.Recording(save({"Layers": float_cnn_layers()}, "l"))
    )
    assert [kernel.macs for kernel in result.kernels] == [16 * 16 * 32 * 32 * 9] * 2 + [0]


def test_an_estimate_decides_only_beyond_its_error():
    lean = Signals(5, 100, 3, 0, 0, 0, 0, None, None, estimated_ms=1.0, estimate_is_checked=True)

    def verdict(ms, **changes):
        return judge(lean, dataclasses.replace(lean, kernels=6, estimated_ms=ms, **changes))[::2]

    assert [verdict(0.5), verdict(0.9)] == [("b", "estimate"), ("a", "counts")]
    assert verdict(0.5, estimate_is_checked=False) == ("a", "counts")
    assert verdict(0.5, estimate_is_checked=False, low_precision_ops=4) == ("b", "estimate")


@pytest.mark.parametrize("options", [A100, pytest.param(RTX, marks=pytest.mark.rtx)])
def test_quantizing_the_large_convolution_is_not_the_same_as_the_small_one(options):
    pair = heavy({7}), heavy({1})
    assert [trtregions.compare(*order, options).verdict for order in (pair, pair[::-1])] == [
        "a",
        "b",
    ]


def test_one_model_is_answered_in_a_sentence_with_one_float_type():
    results = [trtregions.compare(heavy({7, 1}, t), source=A100) for t in (np.float16, np.float32)]
    for result in results:
        low, high = result.estimate.low, result.estimate.high
        assert (
            result.reason
            == f"INT8 is estimated at {low:.2f} to {high:.2f} of FP16's time on an A100."
        )
        assert (result.verdict, result.basis) == ("a", "estimate")
    assert results[1].estimate.ratio == pytest.approx(results[0].estimate.ratio, rel=0.1)


@pytest.mark.rtx
def test_an_fp32_model_is_compared_as_it_is_with_its_converted_copy_beside_it():
    def block(dtype):
        net = Net(dtype, opset=17 if dtype is np.float32 else 21)
        x = net.matmul(net.qdq(net.input(1, 2, 128, 64)), axis=1)
        return net.model(net.attention(x, net.input(1, 2, 64, 128), x))

    wide, narrow = (trtregions.compare(block(t), source=RTX) for t in (np.float32, np.float16))
    as_given = trtregions.validate(block(np.float32), RTX).time.estimated_ms
    assert (wide.signals["a"].estimated_ms, wide.signals["a"].attention_fused) == (as_given, 0)
    assert wide.a_in_fp16.attention_fused == narrow.signals["a"].attention_fused == 1
    assert (wide.a_in_fp16.low_precision_ops, narrow.a_in_fp16) == (1, None)
    assert "2 MatMul" in wide.evidence.notes[-1] and "converted to FP16" in wide.evidence.notes[-1]


@pytest.mark.rtx
def test_int4_weights_beat_fp16_and_say_that_nothing_checked_it():
    model = weight_only(ml_dtypes.int4, (8, 1024), axis=0, block_size=128)
    result = trtregions.compare(model, source=RTX)
    assert (result.verdict, result.reason.split()[0]) == ("a", "INT4")
    assert any("INT4" in note and "no measurements" in note for note in result.estimate.notes)
    assert trtregions.validate(model, RTX).nodes[-1].weight_only == "int4"
    assert trtregions.coverage(model, RTX).total.weight_only == 1


@pytest.mark.rtx
def test_int8_weights_are_blamed_only_for_a_kernel_that_expands_them():
    model = weight_only(np.int8, 1024, axis=1)
    assert [(f.code, f.cause) for f in trtregions.validate(model, RTX).findings] == [
        ("standalone-qdq", "weight")
    ]
    assert trtregions.validate(model, PREDICT).findings == []


def test_fp8_estimates_carry_a_caveat_and_int8_ones_do_not():
    fp8 = conv_chain(lambda n, x: n.conv(n.qdq(x, kind=FP8), axis=0, kind=FP8))
    notes = [
        trtregions.validate(m, dataclasses.replace(A100, gpu="l4")).time.notes
        for m in (fp8, conv_chain())
    ]
    assert notes == [("The range is wider, because few or no measurements cover FP8.",), ()]


def test_the_likely_gain_is_near_what_the_fix_gains():
    before, after = (trtregions.validate(resnet(s, pool=True), A100) for s in (False, True))
    (finding,) = before.findings
    gained = before.time.estimated_ms - after.time.estimated_ms
    assert finding.gain_ms == pytest.approx(gained, rel=0.3)
    assert finding.gain_share == pytest.approx(finding.gain_ms / before.time.estimated_ms)
    assert finding.ms is None
