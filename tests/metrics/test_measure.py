"""What the measure counts as signal, and what it leaves out. Figures are worked out by hand."""

import numpy as np
import pytest

import trtregions
from tests import tasks
from tests.graphs import Net
from trtregions import BuildOptions, measure_accuracy

PREDICT = BuildOptions(backend="predict")


def changed(data, change, **options):
    return measure_accuracy(tasks.passing_on(data, change), data, tasks.passing_on(data), **options)


def faces(count=64, size=40, seed=0):
    rng = np.random.default_rng(seed)
    return {"y": rng.uniform(40, 200, size) + rng.normal(size=(count, size))}


@pytest.mark.parametrize("seed", range(3))
def test_an_error_counts_against_what_varies_with_the_input(seed):
    data = faces(size=40 * (seed + 1), seed=seed)
    moved = data["y"] - data["y"].mean(0)
    across = 0.5**2 / (moved**2 + (moved + 0.5) ** 2).mean(1)
    assert changed(data, {"y": 0.5}).accuracy == pytest.approx(
        1 - np.mean(across / (2 - across)), abs=1e-4
    )


def test_a_mean_face_scores_nothing():
    data, net = faces(), Net(np.float32)
    nothing = net.op("Mul", net.input(1, 40, name="y"), net.const(0))
    constant = net.model(net.op("Add", nothing, net.const(data["y"].mean(0))))
    assert measure_accuracy(constant, data, tasks.passing_on(data)).accuracy < 0.2


def test_an_output_that_never_changes_is_measured_against_its_own_spread():
    def model(error):
        net = Net(np.float32)
        nothing = net.op("Mul", net.input(1, 40, name="y"), net.const(0))
        return net.model(net.op("Add", nothing, net.const(np.arange(40) + error)))

    assert measure_accuracy(model(0.01), faces(), model(0)).accuracy > 0.9999


def test_coordinates_from_a_linear_layer_are_no_classes():
    def kind(movement):
        net = Net(np.float32)
        weight = net.const(net.rng.normal(0, movement, (32, 40)))
        bias = net.const(net.rng.uniform(-1, 1, 40))
        model = net.model(net.op("Gemm", net.input(1, 32), weight, bias))
        task = measure_accuracy(model, {"x": net.rng.normal(size=(16, 32))}).task
        return task and task.kind

    assert (kind(0.01), kind(0.3)) == (None, "classes")


def test_errors_are_in_the_units_of_the_output():
    change = np.linspace(0, 4, 400)
    (output,) = changed(faces(size=400), {"y": -change}).outputs
    found = output.error.mean, output.error.p99, output.error.max
    assert found == pytest.approx((2, np.quantile(change, 0.99), 4), rel=0.01)


def test_quantize_reports_the_errors_of_its_test_samples(tmp_path):
    model, data = tasks.segmenter(), tasks.segmenter_data()
    result = trtregions.quantize(model, tmp_path / "q.onnx", PREDICT, calib=data)
    (output,) = result.to_dict()["outputs"]
    assert output["accuracy"] == result.accuracy
    assert 0 < output["error"]["mean"] < output["error"]["p99"] < output["error"]["max"] < 0.5


@pytest.mark.parametrize("channels", [16, 200])
def test_one_small_signed_channel_is_a_part(channels):
    y = np.random.default_rng(0).normal(size=(8, channels, 4, 4)) * 40
    y[:, 3] /= 40
    result = changed({"y": y}, {"y": 1})
    assert result.accuracy < 0.7
    assert min(result.outputs, key=lambda each: each.accuracy).part == "axis 1: 3"


def forecaster(error):
    """Steps that are known are copied. The others are a guess from the known ones."""
    net = Net(np.float32)
    x, known = net.input(1, 16, 8), net.input(1, 16, name="known")
    known = net.op("Unsqueeze", known, net.ints(2))
    kept = net.op("Mul", x, known)
    guess = net.op("MatMul", net.const(net.rng.normal(0, 0.3, (16, 16))), kept)
    guess = net.op(
        "Mul", net.op("Add", guess, net.const(error)), net.op("Sub", net.const(1), known)
    )
    return net.model(net.op("Add", kept, guess))


@pytest.mark.parametrize("known", [np.arange(16) < 13, np.arange(16) % 5 > 0], ids=["end", "holes"])
def test_steps_to_predict_are_judged_apart(known):
    data = {"x": np.random.default_rng(0).normal(size=(8, 16, 8)), "known": np.tile(known, (8, 1))}
    result = measure_accuracy(forecaster(1), data, forecaster(0))
    figures = {each.part: each.accuracy for each in result.outputs}
    assert figures["where known is 1"] == 1 and figures["where known is 0"] < 0.8
    assert not result.notes


@pytest.mark.parametrize(("mixing", "count"), [(0, 8 * 7), (0.1, 8 * 12)])
def test_positions_are_padding_only_if_no_other_reads_them(mixing, count):
    net = Net(np.float32)
    table = net.const(net.rng.normal(size=(300, 32)))
    x = net.op("Gather", table, net.input(1, 12, dtype=np.int64))
    net.input(1, 12, name="mask", dtype=np.int64)
    x = net.op("MatMul", net.const(np.eye(12) + mixing), x)
    mask = np.tile(np.arange(12) < 7, (8, 1))
    data = {"x": net.rng.integers(1, 300, (8, 12)) * mask, "mask": mask}
    result = measure_accuracy(net.model(net.matmul(x, 32, 300)), data)
    assert result.task.count == count
    assert any("are padding" in note for note in result.notes) == (not mixing)
