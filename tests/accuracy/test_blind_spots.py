"""A floor that could not show damage stops the command."""

import numpy as np
import pytest

import trtregions
from tests import tasks
from tests.graphs import Net
from trtregions import BuildOptions, InputError

PREDICT = BuildOptions(backend="predict")
OFF = {"min_accuracy": 0, "min_agreement": 0}


def for_raw_pixels(pools=False):
    net = Net(np.float32)
    weight = net.rng.normal(0, 0.004, (32, 3, 1, 1))
    x = net.op(
        "Conv", net.input(1, 3, 16, 16), net.const(weight), net.const(-114 * weight.sum((1, 2, 3)))
    )
    x = net.conv(net.relu(net.conv(net.silu(x))))
    return net.model(net.op("GlobalAveragePool", x) if pools else x)


def pixels(colours=60):
    rng = np.random.default_rng(0)
    return (rng.normal(128, colours, (16, 3, 1, 1)) + rng.normal(0, 50, (16, 3, 16, 16))).clip(
        0, 255
    )


def test_images_at_the_wrong_scale_are_refused(tmp_path):
    out, data = tmp_path / "q.onnx", {"x": pixels() / 255}
    with pytest.raises(InputError, match=r"0 to 255.*pre-processing.*pass --min-accuracy 0\."):
        trtregions.quantize(for_raw_pixels(), out, PREDICT, calib=data)
    assert not out.exists()
    result = trtregions.quantize(for_raw_pixels(), out, PREDICT, calib=data, min_accuracy=0)
    assert any("hardly reacts" in warning for warning in result.warnings)


@pytest.mark.parametrize("pools", [False, True])
def test_images_at_the_right_scale_pass_even_if_they_are_alike(pools):
    assert not trtregions.measure_accuracy(for_raw_pixels(pools), {"x": pixels(0)}).warnings


def empty_scenes():
    data = {"y": np.dstack(tasks.anchors(objects=0)[:2])}
    return tasks.passing_on(data), data


def empty_masks():
    return tasks.segmenter(ending="Softmax"), tasks.with_specks(8, (32, 24, 24), -1)


@pytest.mark.parametrize("case", [empty_scenes, empty_masks])
def test_data_in_which_nothing_is_found_is_refused(case, tmp_path):
    (model, data), out = case(), tmp_path / "q.onnx"
    with pytest.raises(InputError, match=r"finds none.*pre-processing.*--min-agreement 0"):
        trtregions.quantize(model, out, PREDICT, calib=data)
    result = trtregions.quantize(model, out, PREDICT, calib=data, min_agreement=0)
    assert sum("finds none" in warning for warning in result.warnings) == 1


def with_stored_codes():
    net = Net(np.float32)
    codes = net.const(net.rng.integers(-127, 128, (32, 32, 1, 1)), np.int8)
    weight = net.op("DequantizeLinear", codes, net.const(0.01), net.const(0, np.int8))
    return net.model(net.op("Conv", net.qdq(net.input(1, 32, 8, 8), 0.03), weight))


def test_a_gate_asks_for_the_reference_of_stored_weights(cli, save, tmp_path):
    np.savez(data := tmp_path / "d.npz", x=np.random.default_rng(0).normal(size=(8, 32, 8, 8)))
    model, out = save(with_stored_codes()), tmp_path / "t.onnx"
    assert "--reference" in cli("accuracy", model, "--data", data).stdout
    gate = "accuracy", model, "--data", data, "--fail-under", 0.99
    assert "Give the float model with --reference" in cli(*gate, code=2).stderr
    cli(*gate, "--reference", model)
    with pytest.raises(InputError, match="--reference"):
        trtregions.tune(model, out, PREDICT, calib=data, min_accuracy=0.99)
    assert trtregions.tune(model, out, PREDICT, calib=data, **OFF).accuracy > 0.99
