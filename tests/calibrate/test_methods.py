"""Each method against its known answer, or against onnxruntime's run of the written file."""

import numpy as np
import onnx

import trtregions
from tests.evaluators import evaluated
from tests.graphs import Net
from tests.runtime import outputs
from trtregions.calibrate.compensation import compensate
from trtregions.calibrate.rounding import block_scales, compensated_codes
from trtregions.plan.float_model import Edge, Quantizer
from trtregions.qdq.formats import INT4, INT8
from trtregions.qdq.scales import ScaleGroup

PREDICT = trtregions.BuildOptions(backend="predict", gpu="l4")


def test_a_corrected_bias_takes_out_the_mean_error_of_rounded_weights(tmp_path):
    net = Net(np.float32, 17)
    # One large weight sets each channel's step, so the others all round down to 0.
    weight = np.r_[np.ones((1, 32)), np.full((63, 32), 0.003)]
    x = net.op("MatMul", net.input(1, 64, 64), net.const(weight))
    model = net.model(net.op("Add", x, net.const(np.zeros(32))))
    calib, new = ({"x": x} for x in net.rng.uniform(0.5, 1, (2, 16, 64, 64)).astype(np.float32))
    out = tmp_path / "out.onnx"
    trtregions.quantize(model, out, PREDICT, calib=calib, precision="int8", min_accuracy=0)
    errors = np.subtract(outputs(onnx.load(out), new), outputs(model, new))
    assert abs(errors.mean()) < 0.05 * (63 * 0.003 * 0.75)


def test_compensation_sees_the_inputs_as_smoothing_leaves_them():
    net = Net(np.float32, 17)
    weight = net.rng.normal(size=(64, 64)).astype(np.float32)
    model = net.model(net.op("MatMul", net.input(1, 64, 64), net.const(weight), name="fc"))
    x = np.tile(net.rng.uniform(-1, 1, (16, 64, 8)), 8)  # Equal inputs can offset each other.
    factors = np.exp(net.rng.uniform(-1, 1, 64)).astype(np.float32)
    plan, evaluator = evaluated(model, {"x": x})
    inputs, weights = (Edge("fc_out", position) for position in (0, 1))
    smoothed = weight / factors[:, None]
    group = ScaleGroup(INT8, axis=1).fitted_to(smoothed, "fp32")
    quantizer = Quantizer(plan.model.tensor(weights), group, "fp32")
    plan = plan.assign({weights: quantizer})
    plan = plan.with_smoothing({inputs: (factors,), weights: (1 / factors[:, None],)})

    def error(codes):
        return np.square((x * factors) @ (codes.astype(np.float32) * group.scale - smoothed)).mean()

    chosen = compensate(plan, [quantizer], evaluator).quantizers[weights].codes
    assert error(chosen) < 0.2 * error(np.rint(smoothed / group.scale))


def test_a_block_clips_a_lone_peak_where_that_lowers_its_error():
    weight = np.random.default_rng(0).normal(size=(256, 64)).astype(np.float32)

    def error(scales):
        steps = np.repeat(scales, 128, 0)
        return np.square(weight - np.rint(weight / steps).clip(-8, 7) * steps).mean()

    blocks = weight.reshape(2, 128, 64)
    covering = np.maximum(blocks.max(1) / 7, blocks.min(1) / -8)
    assert error(block_scales(weight, INT4, 128, "fp32")[0]) < 0.92 * error(covering)


def test_unrelated_inputs_leave_the_nearest_codes():
    weight = np.random.default_rng(0).normal(size=(200, 8)).astype(np.float32)
    scales = np.full((1, 8), 0.05, np.float32)
    codes = compensated_codes(weight, scales, INT8, np.eye(200, dtype=np.float32))
    np.testing.assert_array_equal(codes, np.rint(weight / scales))


def test_of_two_equal_inputs_the_second_makes_up_for_the_first():
    weight, scales = np.full((2, 1), 0.4, np.float32), np.ones((1, 1), np.float32)
    codes = compensated_codes(weight, scales, INT8, np.ones((2, 2), np.float32))
    assert codes.ravel().tolist() == [0, 1]
