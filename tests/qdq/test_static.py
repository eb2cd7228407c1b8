"""`qdq`: what the graph alone shows."""

import ml_dtypes
import numpy as np
import pytest

import trtregions
from tests.graphs import FP8, Net, conv_chain, float_cnn


def test_units_hold_the_dqs_the_target_and_the_qs():
    net = Net()
    x = net.op("Cast", net.qdq(net.input(1, 32, 8, 8), name="in"), to=10)
    model = net.model(net.qdq(net.op("Cast", net.conv(x, axis=0), to=10), name="out"))
    for node in model.graph.node:
        node.domain = "com.microsoft" if "Linear" in node.op_type else ""
    (unit,) = trtregions.inspect_qdq(model).units
    assert (unit.target, unit.dq, unit.q) == ("conv1", ("in_dq", "pair2_dq"), ("out_q",))
    assert unit.schemes == ("int8 per-tensor", "int8 per-channel")


@pytest.mark.parametrize(
    ("bounds", "scale", "zero", "kind", "redundant"),
    [
        (None, 0.1, 0, np.uint8, True),
        (None, 0.1, -128, np.int8, True),
        (None, 0.1, 0, np.int8, False),
        ((0, 6), 6 / 255, 0, np.uint8, True),
        ((0, 6), 0.1, 0, np.uint8, False),
        ((-20, 20), 0.1, 0, np.int8, True),
    ],
)
def test_redundant_activations_follow_onnxruntime(bounds, scale, zero, kind, redundant):
    net = Net(np.float32)
    x = net.qconv(net.input(1, 32, 8, 8))
    x = (
        net.op("Clip", x, *map(net.const, bounds), name="act")
        if bounds
        else net.op("Relu", x, name="act")
    )
    unit = trtregions.inspect_qdq(
        net.model(net.qdq(x, scale, zero=zero, kind=kind, name="out"))
    ).units[0]
    assert (unit.redundant, unit.q) == (("act", ("out_q",)) if redundant else (None, ()))


def test_each_operator_between_dq_and_q_counts_once():
    result = trtregions.inspect_qdq(conv_chain(lambda n, x: n.op("Add", n.qconv(x), n.qconv(x))))
    assert result.quantized_ops == {"Conv": 3, "Relu": 2, "Add": 1}
    assert [(c.unquantized, c.fed_by_dq) for c in result.operators if c.op == "Conv"] == [(1, 4)]
    assert trtregions.inspect_qdq(float_cnn()).quantized_ops == {}


def test_every_blocker_is_reported_at_once_with_its_option():
    net = Net(np.float32)
    x = net.qdq(net.qdq(net.qdq(net.input(4, 4), zero=5), 0.0), kind=np.int16)
    x = net.op("Add", x, net.op("DequantizeLinear", net.const([1] * 4, np.int32), net.const(0.1)))
    codes, scale, zero = net.op("DynamicQuantizeLinear", x, outputs=3)
    model = net.model(net.op("QLinearMatMul", *[codes, scale, zero] * 2, scale, zero))
    fixes = {f.code: f.fix for f in trtregions.inspect_qdq(model).findings if f.severity == "error"}
    options = {
        "nonzero-zero-point": "ActivationSymmetric",
        "non-positive-scale": "MinimumRealRange",
        "unsupported-type": "QInt8",
        "int32-bias": "QuantizeBias",
        "dynamic-quantization": "quantize_static",
        "qoperator-format": "QuantFormat.QDQ",
    }
    assert fixes.keys() == options.keys()
    assert all(option in fixes[code] for code, option in options.items())


def blocked(kind, block):
    net = Net(opset=23)
    weight = net.const(np.ones((128, 64)), kind)
    scales = net.const(np.full((128 // block, 64), 0.1))
    dq = net.op("DequantizeLinear", weight, scales, axis=0, block_size=block)
    return net.model(net.op("MatMul", net.input(8, 128), dq))


@pytest.mark.parametrize(
    ("model", "scheme", "too_old", "new_enough"),
    [
        (conv_chain(lambda n, x: n.qdq(x, kind=FP8)), "fp8 per-tensor", 86, 89),
        (blocked(ml_dtypes.int4, 64), "int4 blocks of 64", None, 86),
        (blocked(ml_dtypes.float4_e2m1fn, 16), "nvfp4 blocks of 16", 86, 120),
    ],
    ids=["fp8", "int4", "nvfp4"],
)
def test_narrow_types_are_named_and_checked_against_the_target(model, scheme, too_old, new_enough):
    result = trtregions.inspect_qdq(model, sm=new_enough)
    assert (scheme in result.schemes, result.findings) == (True, [])
    codes = [finding.code for finding in trtregions.inspect_qdq(model, sm=too_old).findings]
    assert codes == (["unsupported-type"] if too_old else [])


def nvfp4_model():
    net = Net(opset=23)
    block = {"axis": -1, "block_size": 16}
    global_scale = net.const(0.01, np.float32)
    codes, scales = net.op(
        "TRT_FP4DynamicQuantize",
        net.input(128, 256),
        global_scale,
        outputs=2,
        scale_type=17,
        domain="trt",
        **block,
    )
    x = net.op(
        "DequantizeLinear", codes, net.op("DequantizeLinear", scales, net.const(0.01)), **block
    )
    weight_scales = net.op("DequantizeLinear", net.const(np.ones((16, 256)), FP8), net.const(0.01))
    packed = net.const(np.ones((256, 256)), ml_dtypes.float4_e2m1fn)
    weight = net.op("DequantizeLinear", packed, weight_scales, axis=0, block_size=16)
    return net.model(net.op("MatMul", x, weight))


@pytest.mark.rtx
def test_nvfp4_is_recognized_before_and_after_a_build():
    schemes = trtregions.inspect_qdq(nvfp4_model()).schemes
    assert schemes == {"fp8 per-tensor": 2, "nvfp4 blocks of 16": 2}
    result = trtregions.validate(nvfp4_model(), trtregions.BuildOptions(backend="rtx", sm=120))
    assert (result.nodes[-1].precision, result.findings) == ("fp4", [])


@pytest.mark.rtx
def test_int4_weights_are_no_waste():
    assert (
        trtregions.validate(blocked(ml_dtypes.int4, 64), trtregions.BuildOptions(sm=89)).findings
        == []
    )


@pytest.mark.parametrize(("block", "cause"), [(32, "unusual-size"), (128, "one-block")])
def test_blocks_that_tensorrt_has_no_kernel_for_are_named(block, cause):
    findings = trtregions.inspect_qdq(blocked(ml_dtypes.int4, block), sm=89).findings
    assert [(f.code, f.cause) for f in findings] == [("block-layout", cause)]
