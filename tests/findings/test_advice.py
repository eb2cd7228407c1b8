"""Advice leads somewhere: once it is taken, the finding is gone and nothing calls it back."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trtregions
from tests.graphs import Net, attention_model, conv_chain
from tests.layers import RTX, causes
from tests.mistakes import MISTAKES
from tests.runtime import run
from trtregions import BuildOptions
from trtregions.evidence.sources import engines_for
from trtregions.findings.checks import fixes, placement_sites
from trtregions.graph.load import load_graph
from trtregions.plan.float_baseline import float_baseline
from trtregions.plan.lift import lift
from trtregions.plan.lower import lower
from trtregions.plan.moves import apply_moves
from trtregions.qdq.digest import placement_digest


def depthwise_transposed(net, x):
    weight = net.qdq(net.weight(32, 1, 4, 4), np.full(32, 0.002), axis=0)
    return net.op("ConvTranspose", net.qdq(x), weight, group=32, strides=[2, 2], pads=[1] * 4)


BLOCKS = [
    lambda n, x: n.qconv(x),
    lambda n, x: n.conv(n.qdq(x)),
    lambda n, x: n.conv(x, axis=0),
    lambda n, x: n.qconv(x, axis=1),
    lambda n, x: n.qdq(n.qconv(x)),
    lambda n, x: n.op("Add", n.qconv(x), x),
    lambda n, x: n.conv(n.silu(n.qdq(x)), axis=0),
    lambda n, x: n.qconv(x, group=32),
    lambda n, x: n.op("Add", n.qconv(x), n.qconv(x, k=1, scale=0.08)),
    lambda n, x: n.op("ConvTranspose", n.qdq(x), n.qdq(n.weight(32, 32, 1, 1), 0.002)),
    depthwise_transposed,
]


def advice(version, options):
    """Each finding's first edit, by the finding's code and message."""
    deployed = engines_for(version.graph, options, None).deployed
    codes = {site.message: site.code for site in placement_sites(deployed)}
    firsts = (choices[0] for choices in fixes(deployed, version, False) if choices)
    return codes, [edit for edit in firsts if edit.reason in codes]


def taken(lowered, move):
    groups = {each: each.group.covering(4.0, each.float_type) for each in move.uncalibrated}
    return lower(apply_moves(lowered.plan, [move]).regroup(groups))


def check_advice(model, options):
    start = lower(lift(load_graph(model)))
    codes, edits = advice(start, options)
    for edit in edits:
        edited = taken(start, edit)
        after, next_edits = advice(edited, options)
        assert after.get(edit.reason) != codes[edit.reason]
        for following in next_edits:
            again = taken(edited, following)
            assert placement_digest(again.graph) != placement_digest(start.graph), following.reason
    return len(edits)


@settings(max_examples=40)
@given(st.lists(st.sampled_from(BLOCKS), min_size=1, max_size=3))
def test_taken_advice_is_neither_repeated_nor_reversed(blocks):
    def middle(net, x):
        for block in blocks[:-1]:
            x = net.relu(block(net, x))
        return blocks[-1](net, x)

    check_advice(conv_chain(middle), BuildOptions(backend="predict"))


@pytest.mark.rtx
@pytest.mark.parametrize("name", [name for name, case in MISTAKES.items() if case[2]])
def test_the_same_holds_on_the_real_compiler(name):
    assert check_advice(MISTAKES[name][0], RTX)


@pytest.mark.rtx
@pytest.mark.parametrize("options", [RTX, BuildOptions()], ids=["rtx", "classic"])
def test_a_depthwise_conv_transpose_is_left_in_float_for_good(options, tmp_path):
    model = conv_chain(depthwise_transposed)
    (found,) = (f for f in trtregions.validate(model, options).findings if f.severity != "note")
    assert "leave it in float" in found.fix
    trtregions.tune(model, tmp_path / "out.onnx", options)
    left = trtregions.validate(tmp_path / "out.onnx", options).findings
    assert [f.code for f in left if f.severity != "note"] == []


@pytest.mark.rtx
@pytest.mark.parametrize(("equation", "axis"), [("ij,jk->ik", 1), ("...j,kj", 0)])
def test_an_einsum_is_judged_as_a_matmul(equation, axis, tmp_path):
    net = Net()
    model = net.model(
        net.op("Einsum", net.qdq(net.input(64, 64)), net.weight(64, 64), equation=equation)
    )
    (found,) = trtregions.validate(model, RTX).findings
    assert found.cause == "weight-missing"
    assert f"along axis {axis}" in found.fix
    assert trtregions.tune(model, tmp_path / "out.onnx", RTX).after.low_precision_ops == 1


@pytest.mark.rtx
def test_a_quantized_weight_among_the_outputs_is_to_be_dropped():
    net = Net()
    model = net.model(net.qconv(net.input(1, 32, 16, 16)), "pair2_q_out")
    assert [f.fix for f in trtregions.validate(model, RTX).findings] == [
        "Remove pair2_q_out from the model's outputs."
    ]


@pytest.mark.rtx
@pytest.mark.parametrize("is_output", [True, False])
def test_a_second_reader_of_probabilities_is_told_from_an_output(is_output):
    model = attention_model()
    if not is_output:
        model.graph.node.append(onnx.helper.make_node("Tanh", ["softmax_out"], ["more"], "other"))
    name = "softmax_out" if is_output else "more"
    model.graph.output.append(onnx.helper.make_tensor_value_info(name, 10, [1, 2, 128, 128]))
    result = trtregions.validate(model, RTX)
    assert causes(result) == {("attention-not-fused", "shared")}
    assert ("among its outputs" in result.findings[0].fix) == is_output


def test_the_fp16_baseline_converts_the_value_of_a_pad():
    pads = 0, 0, 1, 1, 0, 0, 1, 1
    model = conv_chain(lambda n, x: n.op("Pad", x, n.ints(*pads), n.const(0.5)), np.float32)
    baseline = float_baseline(load_graph(model), True, False)
    assert baseline.dtype(baseline.working_nodes({"Pad"})[0].input(2)) == "fp16"
    assert run(baseline.proto)[0].shape == (1, 32, 18, 18)


def test_a_slice_with_steps_and_no_axes_is_evaluated():
    net = Net()
    x = net.input("batch", 6, 4)
    turned = net.op("Slice", net.op("Shape", x), net.ints(-1), net.ints(-100), "", net.ints(-1))
    graph = load_graph(net.model(net.op("Reshape", x, turned)))
    assert graph.with_input_shapes({"x": (1, 6, 4)}).shape("reshape1_out") == (4, 6, 1)
