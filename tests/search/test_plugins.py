import numpy as np
import onnx
import pytest

import trtregions
from tests import tasks
from tests.graphs import Net
from tests.layers import RTX
from tests.runtime import samples
from trtregions import BuildError, BuildOptions, InputError

pytestmark = pytest.mark.rtx


@pytest.fixture
def out(tmp_path):
    return tmp_path / "int8.onnx"


def with_plugin(op="Deform", domain="custom", is_first=False):
    net = Net(np.float32, opset=17)
    x = net.input(1, 32, 16, 16)
    skip = x if is_first else net.relu(net.conv(net.relu(net.conv(x, name="a")), name="b"))
    outputs = net.op(op, skip, name="plugin", domain=domain, outputs=2, gain=1.5)
    model = net.model(net.conv(net.op("Add", outputs[0], skip, name="add"), name="c"))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("c_out", 1, [1, 32, 16, 16]))
    return model


def node(model, name):
    return next(node for node in model.graph.node if node.name == name)


@pytest.mark.parametrize("domain", ["custom", ""])
@pytest.mark.parametrize("build", [None, BuildOptions(backend="predict")], ids=["rtx", "predict"])
def test_all_ahead_of_a_plugin_is_quantized_and_what_is_behind_is_named(domain, build, out):
    model = with_plugin(domain=domain)
    result = trtregions.quantize(model, out, build, precision="int8", calib=samples(model, 8))
    assert [(group.cause, group.nodes) for group in result.float_layers] == [("plugin", ("c",))]
    assert result.after.low_precision_ops == 2 and 0.99 < result.accuracy < 1
    assert any("nothing behind it is checked" in warning for warning in result.warnings)
    old, new = node(model, "plugin"), node(onnx.load(out), "plugin")
    assert (old.op_type, old.domain, old.attribute) == (new.op_type, new.domain, new.attribute)
    report = trtregions.measure_accuracy(out, samples(model, 8), model)
    assert {each.name for each in report.outputs} == {"plugin input 0", "add input 1"}


def test_a_detector_is_judged_by_the_boxes_that_its_nms_plugin_gets(out):
    model = tasks.selecting_detector("NonMaxSuppression")
    nms = node(model, "nonmaxsuppression1")
    nms.op_type, nms.domain = "EfficientNMS_TRT", "TRT"
    del nms.input[2:], model.graph.node[-3:]
    model.opset_import.append(onnx.helper.make_opsetid("TRT", 1))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(nms.output[0], 7, [50, 3]))
    result = trtregions.quantize(model, out, precision="int8", calib=tasks.detector_data())
    assert (result.task.kind, result.task.count, result.task.agreement) == ("detections", 48, 1)
    assert {"a", "b"}.isdisjoint(result.float_nodes)


def test_rtx_has_no_plugins_and_nothing_ahead_of_one_is_nothing_to_judge(out):
    with pytest.raises(BuildError):
        trtregions.quantize(
            with_plugin(), out, RTX, precision="int8", calib=samples(with_plugin(), 4)
        )
    with pytest.raises(InputError, match="--ort-library"):
        trtregions.quantize(
            with_plugin(is_first=True), out, precision="int8", calib=samples(with_plugin(), 4)
        )


def test_a_library_for_onnxruntime_calibrates_through_the_plugin(cli, save, out, tmp_path):
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    model = with_plugin("NegPos", "ai.onnx.contrib")
    del node(model, "plugin").attribute[:]
    np.savez(tmp_path / "d.npz", **samples(model, 8))
    command = "quantize", save(model), "-o", out, "--calib", tmp_path / "d.npz"
    command += "--precision", "int8", "--ort-library"
    text = cli(*command, library).stdout
    assert "3 of 3 Conv" in text and "onnxruntime cannot run" not in text
    assert "cannot load" in cli(*command, tmp_path / "d.npz", code=2).output
