"""The simulator against onnxruntime's run of the whole model, and against ml_dtypes' rounding."""

import ml_dtypes
import numpy as np
import pytest

import trtregions
from tests.damaged import by_onnxruntime, mlp
from tests.graphs import FP8, Net, attention_model, branching_model, function_model, resnet
from tests.runtime import run, samples
from trtregions import InputError
from trtregions.data.samples import Samples
from trtregions.graph.load import load_graph
from trtregions.plan.lift import lift
from trtregions.qdq.formats import BY_DTYPE
from trtregions.qdq.scales import nearest_codes
from trtregions.simulate.simulator import Simulator


def simulated(model, exact=False):
    graph = load_graph(model)
    simulator = Simulator.exact(lift(graph)) if exact else Simulator(lift(graph))
    return list(simulator.run(Samples(samples(model), graph)[0]).values())


def assert_close(found, expected, share):
    for a, b in zip(found, expected, strict=True):
        assert np.linalg.norm(a - b) <= share * np.linalg.norm(b.astype(float))


@pytest.mark.parametrize(
    "model",
    [resnet(True, True, True), mlp(), attention_model(dtype=np.float32, quantize="qkvpo")],
    ids=["resnet", "mlp", "attention"],
)
def test_it_agrees_with_onnxruntime(model):
    assert_close(simulated(model), run(model), 2e-3)
    with pytest.raises(AssertionError):  # The pairs matter more than that.
        assert_close(simulated(model, exact=True), run(model), 2e-3)


@pytest.mark.parametrize("model", [function_model(), branching_model()], ids=["function", "if"])
def test_functions_and_subgraphs_run(model):
    assert_close(simulated(model), run(model), 3e-3)


def test_zero_points_and_stored_weights_run(tmp_path):
    model = by_onnxruntime(mlp(None), tmp_path, per_channel=True)
    assert_close(simulated(model), run(model), 2e-3)


@pytest.mark.parametrize(("kind", "dtype"), [("fp8", FP8), ("fp4", ml_dtypes.float4_e2m1fn)])
def test_narrow_floats_round_as_the_formats_do(kind, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    values = (np.random.default_rng(0).uniform(-1, 1, 20000) ** 7 * largest).astype(np.float32)
    np.testing.assert_array_equal(
        nearest_codes(values.copy(), BY_DTYPE[kind]), values.astype(dtype).astype(float)
    )


def test_the_trt_domain_runs():
    net = Net(np.float32)
    scale = net.const(0.01)
    q = net.op("TRT_FP8QuantizeLinear", net.input(4, 64), scale, domain="trt")
    model = net.model(net.op("TRT_FP8DequantizeLinear", q, scale, domain="trt"))
    x = samples(model)["x"][0]
    expected = (x / np.float32(0.01)).astype(FP8).astype(np.float32) * 0.01
    np.testing.assert_allclose(simulated(model)[0], expected, rtol=1e-6)


def test_an_operator_that_cannot_run_is_blamed_and_not_the_data():
    net = Net(np.float32)
    model = net.model(net.op("Mystery", net.input(4, 4), name="plugin", domain="custom"))
    with pytest.raises(InputError, match=r"cannot run the operator of plugin \(Mystery\)"):
        trtregions.measure_accuracy(model, samples(model))
