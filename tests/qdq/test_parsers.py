"""Q/DQ nodes that a parser misreads, or that only some releases take."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import trtregions
from tests.graphs import FP8, Net
from trtregions import BuildError, BuildOptions
from trtregions.graph.load import load_graph
from trtregions.plan.lift import lift
from trtregions.plan.repairs import repair
from trtregions.qdq.blockers import blockers
from trtregions.targets.target import Target


def found(model, **target):
    findings = trtregions.inspect_qdq(model, **target).findings
    return {(finding.code, finding.cause, finding.severity) for finding in findings}


def run(model, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


def unsigned(with_zero_point):
    net = Net(np.float32)
    x = net.conv(net.qdq(net.input(1, 32, 8, 8), 0.03), axis=0)
    model = net.model(net.conv(net.qdq(x, 0.0131, kind=np.uint8, name="u"), axis=0))
    for node in model.graph.node if not with_zero_point else ():
        if node.name.startswith("u_"):
            del node.input[2]
    return model


@pytest.mark.rtx
@pytest.mark.parametrize("with_zero_point", [True, False])
def test_uint8_is_reported_though_it_builds_and_is_repaired(with_zero_point, tmp_path):
    model, output = unsigned(with_zero_point), tmp_path / "tuned.onnx"
    assert found(model) == {("unsigned-type", "", "error")}
    assert trtregions.validate(model).findings[0].code == "unsigned-type"
    trtregions.tune(model, output)
    assert not found(output)
    x = np.random.default_rng(0).normal(size=(1, 32, 8, 8)).astype(np.float32)
    before, after = run(model, x), run(onnx.load(output), x)
    assert np.linalg.norm(after - before) < 0.03 * np.linalg.norm(before)


def test_a_dla_that_takes_zero_points_keeps_them():
    net = Net(np.float32)
    graph = load_graph(net.model(net.conv(net.qdq(net.input(1, 32, 8, 8), zero=9, kind=np.uint8))))
    for takes in (False, True):
        target = Target(takes_zero_points=takes)
        assert bool(list(blockers(graph, target))) != takes
        assert bool(repair(lift(graph), target)[1]) != takes


def weight_dq(values, scales, opset=21, zero=True, dtype=np.float32, **attrs):
    net = Net(dtype, opset)
    inputs = [net.const(values, values.dtype), net.const(np.full(scales, 0.01))]
    inputs += [net.const(np.zeros(scales), values.dtype)] * zero
    weight = net.op("DequantizeLinear", *inputs, **attrs)
    return net.model(net.op("MatMul", net.input(4, values.shape[0]), weight))


SQUARE = np.arange(64 * 64).reshape(64, 64).astype(np.int8)
OLD_PARSERS = {
    "axis": (weight_dq(SQUARE, (64,)), "10.1", "11.0"),
    "zero-point": (weight_dq(SQUARE, (), zero=False), "8.6", "10.0"),
    "output-type": (weight_dq(SQUARE, (), 23, output_dtype=1), "10.16", None),
    "half-scale": (weight_dq(SQUARE, (), dtype=np.float16), "8.6", "10.0"),
    "odd-rows": (weight_dq(np.ones((64, 5), ml_dtypes.int4), ()), "10.1", "10.16"),
}


@pytest.mark.parametrize("cause", OLD_PARSERS)
def test_a_parsers_limit_holds_for_its_releases(cause):
    model, refuses, takes = OLD_PARSERS[cause]
    assert found(model, release=refuses) == {("old-parser", cause, "error")}
    assert not found(model, release=takes) if takes else "error" not in str(found(model))


@pytest.mark.parametrize("cause", ["axis", "zero-point", "output-type"])
def test_tune_suits_the_parser_and_changes_no_value(cause, tmp_path):
    (model, release, _), output = OLD_PARSERS[cause], tmp_path / "tuned.onnx"
    result = trtregions.tune(model, output, BuildOptions(backend="predict", release=release))
    assert [edit.kind for edit in result.edits] == ["suit-parser"]
    assert not found(output, release=release)
    x = np.ones((4, 64), np.float32)
    assert np.array_equal(run(model, x), run(onnx.load(output), x))


@pytest.mark.rtx
def test_an_rtx_build_does_not_vouch_for_an_old_parser():
    findings = trtregions.validate(OLD_PARSERS["axis"][0], BuildOptions(release="8.6")).findings
    assert (findings[0].code, findings[0].cause) == ("old-parser", "axis")


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("cause", "shape", "scales"), [("odd-count", (5, 5), ()), ("axes", (128, 128), (2, 2))]
)
def test_the_real_parser_rejects_these_blocks_too(cause, shape, scales):
    attrs = {"block_size": 64, "axis": 0} if scales else {}
    model = weight_dq(np.ones(shape, ml_dtypes.int4), scales, **attrs)
    with pytest.raises(BuildError) as caught:
        trtregions.validate(model)
    assert [(f.code, f.cause) for f in caught.value.findings] == [("block-layout", cause)]


def test_fp4_is_emulated_on_ada_and_refused_on_ampere():
    values = np.ones((64, 64), ml_dtypes.float4_e2m1fn)
    model = weight_dq(values, (4, 64), 23, zero=False, block_size=16, axis=0)
    assert found(model, sm=89) == {("emulated-type", "fp4", "warning")}
    assert found(model, sm=86) == {("unsupported-type", "fp4", "error")}
    assert not found(model, sm=120)


@pytest.mark.rtx
def test_new_fp8_pairs_below_opset_19_are_the_models_own_operators(tmp_path):
    net = Net(np.float32, opset=17)

    def pair(x):
        for op in ("TRT_FP8QuantizeLinear", "TRT_FP8DequantizeLinear"):
            x = net.op(op, x, net.const(0.01), domain="trt")
        return x

    x = net.op("MatMul", pair(net.input(256, 256)), pair(net.weight(256, 256)))
    model = net.model(net.op("MatMul", pair(net.relu(x)), net.weight(256, 256)))
    model.opset_import.add(domain="trt", version=1)
    name = model.graph.output[0].name
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(name, 1, (256, 256)))
    output = tmp_path / "tuned.onnx"
    result = trtregions.tune(model, output, BuildOptions(backend="rtx"))
    assert "quantize-weight" in [edit.kind for edit in result.edits]
    tuned = onnx.load(output)
    onnx.checker.check_model(tuned, full_check=True)
    assert not [n for n in tuned.graph.node if n.op_type in ("QuantizeLinear", "DequantizeLinear")]
    assert onnx.helper.np_dtype_to_tensor_dtype(np.dtype(FP8)) not in {
        tensor.data_type for tensor in tuned.graph.initializer
    }
