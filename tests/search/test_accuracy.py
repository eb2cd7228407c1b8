"""Results are judged by onnxruntime's own run of the written file."""

import numpy as np
import onnx
import pytest

import trtregions
from tests.damaged import by_onnxruntime, detector, masked, mlp
from tests.graphs import Net
from tests.layers import RTX
from tests.runtime import cosine, run, samples
from trtregions import AccuracyError, BuildOptions, InputError

pytestmark = pytest.mark.rtx


@pytest.fixture
def out(tmp_path):
    return tmp_path / "tuned.onnx"


def tuned(model, out, build=None, **options):
    result = trtregions.tune(model, out, build, calib=samples(model, 16), **options)
    return result, {edit.kind for edit in result.edits}


def test_without_data_it_says_that_accuracy_was_not_checked(cli, save, out):
    assert "Accuracy was not checked" in cli("tune", save(mlp()), "-o", out).output


def test_a_pair_that_only_costs_accuracy_goes(out):
    result, kinds = tuned(detector(), out)
    assert "remove-pair" in kinds and result.closeness.to_float_before < 0.1
    assert cosine(run(out)[0][:, 4:], run(detector(None))[0][:, 4:]) > 0.999


def test_outputs_that_are_not_finite_are_an_error(out):
    with pytest.raises(InputError, match="not finite"):
        tuned(masked("multiplied"), out)
    assert not out.exists()


@pytest.mark.parametrize("build", [None, RTX], ids=["classic", "rtx"])
def test_a_hidden_relu6_keeps_both_bounds(build, out, tmp_path):
    net = Net(np.float32, opset=17)
    x = net.op("Conv", net.input(1, 32, 8, 8), net.const(net.rng.normal(0, 1, (32, 32, 1, 1))))
    x = net.op("Clip", x, net.const(0), net.const(6))
    original = net.model(net.op("ConvTranspose", x, net.weight(32, 32, 2, 2), strides=[2, 2]))
    assert "restore-clip" in tuned(by_onnxruntime(original, tmp_path), out, build)[1]
    expected = run(original)[0]
    assert np.linalg.norm(run(out)[0] - expected) < 0.05 * np.linalg.norm(expected)


def test_a_faster_edit_that_loses_accuracy_is_refused(out):
    net = Net(np.float32)
    gain = np.r_[300, np.ones(31)].reshape(1, 32, 1, 1)
    x = net.relu(net.op("Mul", net.qconv(net.input(1, 32, 16, 16)), net.const(gain)))
    values = net.rng.normal(0, 0.2, (32, 32, 1, 1)) * (gain == 1)
    model = net.model(net.op("Conv", x, net.qdq(net.const(values), np.full(32, 0.006), axis=0)))
    result, kinds = tuned(model, out)
    assert "add-pair" not in kinds and "accuracy" in [edit.why for edit in result.skipped]
    assert cosine(run(out)[0], run(model)[0]) > 0.999


def test_new_scales_and_smoothing_meet_the_floor_with_every_layer_in_8_bits(out):
    model, reference = mlp((2.5, 0.5, 0.001), None, outlier=100), mlp(None, outlier=100)
    result, kinds = tuned(model, out, reference=reference, min_accuracy=0.995)
    assert {"recalibrate", "requantize-weight", "smooth-channels"} <= kinds
    assert result.after.low_precision_ops == 3
    expected = run(reference)[0]
    assert cosine(run(model)[0], expected) < 0.8 and cosine(run(out)[0], expected) > 0.995


def test_a_higher_floor_returns_only_some_layers_to_float(out):
    result, kinds = tuned(mlp(), out, reference=mlp(None), min_accuracy=0.99985)
    assert "return-to-float" in kinds and 0 < result.after.low_precision_ops < 3
    assert cosine(run(out)[0], run(mlp(None))[0]) > 0.9998


def test_a_floor_that_cannot_be_met_fails_and_writes_nothing(cli, save, out, tmp_path):
    model = mlp((1, 0.03, 0.022))
    np.savez(tmp_path / "d.npz", **samples(model, 8))
    flags = "--calib", tmp_path / "d.npz", "--min-accuracy", 0.99, "--keep", "fc0"
    assert "cannot be met" in cli("tune", save(model), "-o", out, *flags, code=1).output
    assert not out.exists()


def test_a_metric_sets_the_floor(out):
    def share_near(expected, actual):
        (a,), (b,) = expected.values(), actual.values()
        return np.mean(np.abs(a - b) < 0.1)

    model = mlp((1, 0.03, 0.022))
    result, _ = tuned(model, out, reference=mlp(None), min_accuracy=0.98, metric=share_near)
    assert result.closeness.to_float_before < 0.9
    assert np.mean(np.abs(run(out)[0] - run(mlp(None))[0]) < 0.1) > 0.97
    with pytest.raises(AccuracyError):
        tuned(model, out, min_accuracy=2, metric=share_near)


def test_a_damaged_model_is_called_one(out):
    result, _ = tuned(mlp((0.03, 2, 0.022)), out, BuildOptions(backend="predict"))
    assert any("far from its float version" in warning for warning in result.warnings)
    assert onnx.load(out) == mlp((0.03, 2, 0.022))


def test_an_old_opset_is_raised_so_that_each_channel_gets_a_scale(out):
    def layer(is_quantized):
        net = Net(np.float32, opset=11)
        values = net.rng.normal(size=(64, 64)) * np.r_[60, np.ones(63)]
        x, weight = net.input(16, 64), net.const(values)
        if is_quantized:
            x, weight = net.qdq(x, 0.03), net.qdq(weight, np.abs(values).max() / 127)
        return net.model(net.op("Tanh", net.op("Mul", net.op("MatMul", x, weight), net.const(0.1))))

    result, kinds = tuned(layer(True), out, reference=layer(False), min_accuracy=0.99)
    assert "raise-opset" in kinds and result.after.low_precision_ops == 1
    assert cosine(run(out)[0], run(layer(False))[0]) > 0.99


def test_similarity_does_not_depend_on_the_size_of_the_references_values(out, tmp_path):
    def layer(gain):
        net = Net(np.float32, opset=17)
        return net.model(net.op("Mul", net.matmul(net.relu(net.input(16, 64))), net.const(gain)))

    model = by_onnxruntime(layer(1), tmp_path)
    assert tuned(model, out, reference=layer(1000))[0].similarity < 0.99999
