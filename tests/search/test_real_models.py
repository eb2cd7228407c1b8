"""Models and data with the oddities that users' own have."""

import os
import struct
import subprocess
import sys

import numpy as np
import onnx
import pytest

import trtregions
from tests.floats import cnn
from tests.graphs import Net
from tests.runtime import cosine, outputs, run, samples
from trtregions import BuildOptions, InputError

PREDICT = BuildOptions(backend="predict")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


def clips():
    """It divides a sum over time by the length that a second input states."""
    net = Net(np.float32, 19)
    x, length = net.input(1, 8, "time"), net.input(1, name="length", dtype=np.int32)
    total = net.op("ReduceSum", net.op("Conv", x, net.weight(8, 8, 1)), net.ints(2), keepdims=0)
    return net.model(net.op("Div", total, net.op("Cast", length, to=1, name="count")))


def clip_feeds(*lengths):
    rng = np.random.default_rng(0)
    return [{"x": rng.normal(size=(1, 8, n)), "length": np.array([n])} for n in lengths]


@pytest.mark.rtx
def test_the_profile_spans_the_sizes_of_the_data(out):
    data = clip_feeds(40, 10, 30, 20, 90)
    result = trtregions.quantize(clips(), out, calib=data, precision="fp16")
    assert any("x 1x8x30 (from 1x8x10 to 1x8x90)" in note for note in result.evidence.notes)
    assert result.fp32_nodes == []


def test_a_length_that_fp16_cannot_hold_at_the_largest_shape_stays_fp32(out):
    build = BuildOptions(backend="predict", max_shapes={"x": (1, 8, 100_000)})
    data = clip_feeds(*[1000] * 4)
    result = trtregions.quantize(clips(), out, build, calib=data, precision="fp16")
    assert "count" in result.fp32_nodes[0].nodes
    longest = {"x": np.ones((1, 8, 100_000), np.float32), "length": np.array([100_000], np.int32)}
    found, expected = (outputs(m, longest)[0] for m in (onnx.load(out), clips()))
    np.testing.assert_allclose(found, expected, rtol=0.05)


def test_accuracy_estimates_time_at_the_given_shape(cli, save, tmp_path):
    net = Net(np.float32)
    model = net.model(net.qconv(net.relu(net.qconv(net.input("n", 32, 32, 32)))))
    small, large = (
        trtregions.measure_accuracy(model, samples(model, 2), shapes={"n": n}) for n in (1, 64)
    )
    assert large.layers[0].estimated_gain_ms > 5 * small.layers[0].estimated_gain_ms


@pytest.mark.parametrize(("limit", "fits"), [(5.0, True), (0.5, False), (900.0, False)])
def test_a_cache_that_does_not_fit_the_data_is_named(limit, fits, save, out):
    net = Net(np.float32)
    model = net.model(net.conv(net.relu(net.conv(net.input(1, 32, 16, 16)))))
    lines = [
        f"{n}: {struct.pack('>f', r / 127).hex()}" for n, r in (("x", 4), ("relu1_out", limit))
    ]
    cache = save("\n".join(["TRT-8601-EntropyCalibration2", *lines]), "old.cache")
    result = trtregions.quantize(model, out, PREDICT, calib=samples(model, 8), calib_cache=cache)
    assert any("old.cache does not fit" in w and "relu1_out" in w for w in result.warnings) != fits


def test_a_tensor_that_the_data_leaves_at_zero_gets_no_scale(out):
    net = Net(np.float32)
    x = net.relu(net.conv(net.input(1, 32, 16, 16)))
    dead = net.relu(net.op("Sub", net.conv(x), net.const(50)))
    model = net.model(net.conv(net.op("Add", net.conv(dead, name="after"), net.conv(x))))
    result = trtregions.quantize(model, out, PREDICT, precision="int8", calib=samples(model, 8))
    assert ("no-range", ("after",)) in [(g.cause, g.nodes) for g in result.float_layers]


@pytest.mark.parametrize("opset", [9, 10, 11])
def test_fp16_keeps_a_model_of_an_old_opset_valid(opset, out):
    net = Net(np.float32, opset)
    x, pads = net.input(1, 32, 8, 8), [0, 0, 1, 1] * 2
    x = net.op("Pad", x, net.ints(*pads)) if opset > 10 else net.op("Pad", x, pads=pads)
    y = net.op("Conv", x, net.weight(32, 32, 3, 3))
    model = net.model(y, net.op("Shape", y))
    trtregions.quantize(model, out, PREDICT, precision="fp16")
    assert run(out)[1].tolist() == [1, 32, 8, 8] and cosine(run(out)[0], run(model)[0]) > 0.9999


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_a_norm_is_folded_across_the_add_of_a_bias(op, out):
    net = Net(np.float32)
    x = net.op(op, net.input(1, 32, 8, 8), net.weight(32, 32, 2, 2), strides=[2, 2], name="layer")
    x = net.batch_norm(net.op("Add", x, net.const(net.rng.normal(size=(1, 32, 1, 1)))))
    model = net.model(net.conv(net.relu(x)))
    trtregions.quantize(model, out, PREDICT, precision="fp16")
    nodes = {node.name: node.op_type for node in onnx.load(out).graph.node}
    assert nodes["layer"] == op and {"Add", "BatchNormalization"}.isdisjoint(nodes.values())
    np.testing.assert_allclose(run(out)[0], run(model)[0], atol=0.02)


def test_a_second_run_on_one_output_is_refused_and_harms_nothing(save, out):
    path, refusals = save(cnn(), save_as_external_data=True, location="w.bin"), []
    command = sys.executable, "-m", "trtregions", "quantize", path, "-o", out, "--precision", "fp16"

    def interfere(step):
        if step.startswith("build 1") and not refusals:
            refusals.append(subprocess.run(command, capture_output=True, text=True))

    trtregions.quantize(path, out, PREDICT, precision="fp16", progress=interfere)
    assert refusals[0].returncode == 2 and "Another run" in refusals[0].stderr
    assert cosine(run(out)[0], run(cnn())[0]) > 0.9999
    assert [file.name for file in out.parent.iterdir() if file.name.startswith(".")] == []
    with pytest.raises(InputError, match="is an input"):
        trtregions.quantize(path, path, PREDICT, precision="fp16")


def test_a_q_of_integers_is_a_blocker():
    net = Net(np.float32)
    model = net.model(net.matmul(net.qdq(net.input(8, 64, dtype=np.int32))))
    (finding,) = trtregions.inspect_qdq(model).findings
    assert (finding.code, finding.cause, finding.severity) == ("type-mismatch", "integers", "error")


def test_layer_names_alone_give_a_reformat_no_reason(save):
    names = ["stem", "Reformatting CopyNode for Output Tensor 0 to stem", "body", "head"]
    reason = trtregions.inspect_engine(save({"Layers": names}, "l.json")).kernels[1].reason
    assert "unknown" in reason and "output" not in reason


@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_unless_the_user_has_chosen(given, expected):
    name, env = "ORT_DISABLE_TELEMETRY", dict(os.environ)
    env = {key: value for key, value in (env | {name: given}).items() if value is not None}
    code = f"import os, sys, trtregions; print(os.environ['{name}'], 'onnxruntime' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert printed.split() == [expected, "False"]
