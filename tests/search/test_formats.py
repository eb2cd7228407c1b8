"""INT4, NVFP4 and BF16, judged by another runtime's run of the written file, and by real builds."""

from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import trtregions
from tests.decoders import decoder, token_ids
from tests.floats import cnn, encoder, with_large_values
from tests.graphs import Net
from tests.runtime import cosine, outputs, samples
from trtregions import BuildOptions, InputError


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


def on(gpu="rtx-5090", backend="predict", **more):
    return BuildOptions(backend=backend, gpu=gpu, **more)


def stack(*widths, rows=(8,)):
    net = Net(np.float32, 17)
    x = net.input(1, *rows, widths[0])
    for index, (k, n) in enumerate(pairwise(widths)):
        x = net.linear(net.relu(x) if index else x, k, n, name=f"fc{index}")
    return net.model(x)


def correlated(count, width=256, seed=0):
    """Inputs near a subspace, as those of trained layers are."""
    mixing, rng = np.random.default_rng(9).normal(size=(32, width)), np.random.default_rng(seed)
    rows = rng.normal(size=(count, 8, 32)) @ mixing + rng.normal(size=(count, 8, width))
    return {"x": rows.astype(np.float32)}


def quantized(model, out, precision, build=None, **options):
    defaults = {"calib": samples(model, 8), "min_accuracy": 0.9}
    return trtregions.quantize(model, out, build or on(), precision=precision, **defaults | options)


def stored(path, code):
    return [t for t in onnx.load(path).graph.initializer if t.data_type == code]


def block_sizes(path):
    attributes = (a for node in onnx.load(path).graph.node for a in node.attribute)
    return [a.i for a in attributes if a.name == "block_size"]


def causes(groups):
    return {name: group.cause for group in groups for name in group.nodes}


def test_int4_errs_far_less_than_the_nearest_codes_on_new_data(out):
    model, new = stack(256, 256), correlated(8, seed=1)
    quantized(model, out, "int4", calib=correlated(64))
    weight = onnx.numpy_helper.to_array(model.graph.initializer[0]).reshape(2, 128, 256)
    step = np.abs(weight).max(1, keepdims=True) / 7
    nearest = new["x"] @ (np.rint(weight / step) * step - weight).reshape(256, 256)
    ours = np.concatenate(outputs(onnx.load(out), new)) - np.concatenate(outputs(model, new))
    assert np.square(ours).mean() < 0.25 * np.square(nearest).mean()
    assert len(stored(out, TensorProto.INT4)) == 1
    assert "QuantizeLinear" not in {node.op_type for node in onnx.load(out).graph.node}


def test_the_reported_accuracy_is_that_of_the_file(out):
    model = stack(256, 256, 64)
    result = quantized(model, out, "int4", calib=correlated(32))
    new = correlated(16, seed=1)
    pairs = zip(outputs(onnx.load(out), new), outputs(model, new), strict=True)
    seen = np.mean([cosine(a - a.mean(), b - b.mean()) for a, b in pairs])
    assert 1 - seen == pytest.approx(1 - result.accuracy, rel=0.3)


def test_each_layer_gets_the_block_that_divides_it_or_8_bits(out):
    result = quantized(stack(256, 192, 100, 256, 33), out, "int4")
    assert block_sizes(out) == [128, 64]
    assert result.layers == {"int4": 2, "int8": 2}
    assert causes(result.fallback_layers) == {"fc2": "block-size", "fc3": "odd-width"}
    quantized(stack(256, 192, 64), out, "int4", block_size=64)
    assert block_sizes(out) == [64, 64]


def test_layers_go_to_8_bits_and_then_to_float_as_the_floor_rises(out):
    model = stack(256, 256, 256, 256)
    found = [quantized(model, out, "int4", min_accuracy=f) for f in (0.9, 0.995, 0.99995)]
    assert found[0].layers == {"int4": 3}
    assert found[1].layers.get("int8") and not found[1].float_nodes
    assert set(causes(found[1].fallback_layers).values()) == {"accuracy"}
    assert found[2].float_nodes and "int4" not in found[2].layers


def test_a_language_models_head_stays_out_of_4_bits(out):
    result = quantized(decoder(False, new=20), out, "int4", calib=token_ids())
    assert result.layers["int4"] == 4
    assert causes(result.fallback_layers)["head"] == "output-head"
    assert result.task.kl <= result.task.kl_high


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("precision", "gpu"), [("int4", "rtx-3090"), ("nvfp4", "rtx-5090"), ("bf16", "rtx-3090")]
)
def test_each_format_builds_with_its_weights_read_by_the_gemm(out, precision, gpu):
    result = quantized(stack(256, 256, 250), out, precision, on(gpu, "rtx"))
    report = trtregions.validate(out, on(gpu, "rtx"))
    assert result.evidence.compiler == "rtx" and not result.fallback_layers
    assert [f.code for f in report.findings if f.severity != "note"] == []
    assert precision == "bf16" or result.layers == {precision: 2}
    weights = [k for k in report.kernels if any("_quantized_" in name for name in k.nodes)]
    assert [k.kind for k in weights] == ([] if precision == "bf16" else ["gemm"] * 2)


@pytest.mark.rtx
@pytest.mark.parametrize(("precision", "wider"), [("int4", "int8"), ("nvfp4", "fp8")])
def test_convolutions_and_attention_take_8_bits(out, precision, wider):
    assert set(quantized(cnn(), out, precision, on(backend="rtx")).layers) == {wider}
    result = quantized(encoder(128, 128), out, precision, on(backend="rtx"))
    assert result.layers[precision] == 4 and result.accuracy > 0.9


@pytest.mark.parametrize(
    ("precision", "build", "message"),
    [
        ("int4", on("t4"), "INT4 needs sm80"),
        ("int4", on("a100", release="8.6"), "TensorRT 10"),
        ("nvfp4", on("h100"), "NVFP4 needs sm100"),
        ("bf16", on("t4"), "BF16 needs sm80"),
    ],
)
def test_a_format_that_the_target_lacks_is_refused(out, precision, build, message):
    with pytest.raises(InputError, match=message):
        quantized(stack(256, 256), out, precision, build)
    assert not out.exists()


@pytest.mark.parametrize(
    ("precision", "size", "message"), [("int4", 48, "not 48"), ("int8", 64, "has no blocks")]
)
def test_a_block_size_without_a_kernel_is_refused(out, precision, size, message):
    with pytest.raises(InputError, match=message):
        quantized(stack(256, 256), out, precision, block_size=size)


def test_bf16_holds_what_overflows_fp16(out):
    model = with_large_values()
    result = quantized(model, out, "bf16")
    feed = {"x": samples(model)["x"][0]}
    ours, theirs = (ReferenceEvaluator(m).run(None, feed)[0] for m in (str(out), model))
    assert not result.fp32_nodes and stored(out, TensorProto.BFLOAT16)
    assert cosine(ours, theirs) > 0.999 and ours.dtype == np.float32
    assert quantized(model, out, "fp16").fp32_nodes


def test_bf16_takes_an_fp16_model_and_keeps_its_interface(out):
    net = Net()
    model = net.model(net.linear(net.relu(net.linear(net.input(8, 64)))))
    quantized(model, out, "bf16")
    onnx.checker.check_model(out, full_check=True)
    assert stored(out, TensorProto.BFLOAT16) and not stored(out, TensorProto.FLOAT16)
    assert onnx.load(out).graph.input == model.graph.input


def test_auto_takes_4_bits_where_the_time_goes_to_reading_weights(out):
    model = stack(2048, 2048, 2048, rows=(1,))
    assert quantized(model, out, "auto", on("orin-agx")).precision == "int4"
    strict = quantized(model, out, "auto", on("orin-agx"), min_accuracy=0.999)
    assert strict.layers == {"int8": 2} and "No layer is in INT4" in strict.warnings[0]
    assert quantized(model, out, "auto", on("t4")).precision == "int8"


def test_auto_leaves_4_bits_untried_where_only_the_8_bit_layers_would_gain(out):
    net, steps = Net(np.float32, 17), []
    x = net.conv(net.relu(net.conv(net.input(4, 128, 40, 40), 128, 128)), 128, 256)
    model = net.model(x, net.matmul(net.op("Flatten", net.op("GlobalAveragePool", x)), 256, 64))
    options = {"min_accuracy": 0.99999, "progress": steps.append}
    result = quantized(model, out, "auto", on("orin-agx"), **options)
    assert "INT4" not in result.ship.reason
    assert result.precision == "fp16" and steps.count("calibrating") == 1


@pytest.mark.parametrize("precision", ["int4", "nvfp4"])
def test_the_other_commands_read_what_was_written(out, precision, tmp_path):
    model = stack(256, 256, 64)
    data, tuned = samples(model, 8), tmp_path / "tuned.onnx"
    result = quantized(model, out, precision)
    measured = trtregions.measure_accuracy(out, data, reference=model)
    assert measured.accuracy == pytest.approx(result.accuracy, abs=0.01) and measured.accuracy < 1
    assert trtregions.inspect_qdq(out, gpu="rtx-5090").findings == []
    trtregions.tune(out, tuned, on(), calib=data)
    assert block_sizes(tuned) == block_sizes(out)
    signals = trtregions.compare(out, source=on()).signals
    assert signals["a"].weight_bytes < signals["b"].weight_bytes / 3
