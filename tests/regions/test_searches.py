from pathlib import Path

import numpy as np
import onnx
import pytest

import trtregions
from tests.graphs import Net, attention_model, branching_model, conv_chain, float_cnn
from tests.layers import RTX
from tests.runtime import run
from trtregions import InputError, SearchOptions
from trtregions.regions.fusion.rules import RULE_SETS

CLASSIC = SearchOptions(rules="tensorrt")


def leaves(model, search=None):
    return [r for r in trtregions.inspect(model, search).regions if r.kind == "leaf"]


def work(model, search=None):
    return [
        [n for n in leaf.nodes if not n.endswith(("_q", "_dq"))] for leaf in leaves(model, search)
    ]


def chain(step, length):
    net = Net()
    x = net.input(1, 32, 8, 8)
    for _ in range(length):
        x = step(net, x)
    return net.model(x)


def test_rejoining_branches_form_one_leaf_with_its_boundary():
    first, second = leaves(float_cnn())
    assert (first.nodes, second.nodes) == (
        ["conv1", "relu1"],
        ["conv2", "add1", "relu2", "maxpool1"],
    )
    assert (second.inputs, second.outputs) == (("relu1_out",), ("maxpool1_out",))


def test_branches_that_rejoin_too_late_stay_apart():
    assert len(leaves(float_cnn(), SearchOptions(max_steps=1))) == 2
    net = Net()
    x = net.relu(net.input(4))
    model = net.model(net.op("Add", net.relu(net.relu(x)), net.op("Neg", x)))
    assert (len(leaves(model)), len(leaves(model, SearchOptions(max_steps=2)))) == (2, 3)


@pytest.mark.parametrize(
    ("step", "limit", "sizes"),
    [(Net.relu, 10, [10, 10, 5]), (Net.relu, 12, [12, 12, 1]), (Net.conv, 10, [3] * 8 + [1])],
)
def test_a_long_chain_becomes_a_composite(step, limit, sizes):
    composite, *inner = trtregions.inspect(
        chain(step, 25), SearchOptions(max_sequence_size=limit)
    ).regions
    assert (composite.kind, len(composite.nodes)) == ("composite", 25)
    assert [(len(leaf.nodes), leaf.parent) for leaf in inner] == [(n, composite.id) for n in sizes]


def test_q_joins_its_producer_and_dq_and_weights_their_user():
    by_node = {name: leaf.id for leaf in leaves(conv_chain(), CLASSIC) for name in leaf.nodes}
    assert by_node["pair3_q"] == by_node["relu1"] != by_node["conv"]
    assert by_node["pair3_dq"] == by_node["pair4_q"] == by_node["pair4_dq"] == by_node["conv"]


def test_equal_blocks_share_a_pattern():
    model = chain(lambda n, x: n.relu(n.conv(n.relu(n.conv(x)), k=1)), 3)
    patterns = [leaf.pattern for leaf in leaves(model, CLASSIC)]
    assert patterns == patterns[:2] * 3
    assert patterns[0] != patterns[1]


def test_classic_rules_fuse_an_int8_epilogue_and_rtx_rules_do_not():
    assert ["conv", "relu2"] in work(conv_chain(), CLASSIC)
    assert ["conv"] in work(conv_chain(), SearchOptions(rules="rtx"))


def test_a_pair_ends_an_epilogue():
    assert ["conv"] in work(conv_chain(lambda n, x: n.qdq(n.qconv(x, name="conv"))), CLASSIC)


def test_classic_rules_merge_like_sibling_convolutions_only():
    net = Net()
    x = net.input(1, 32, 8, 8)
    model = net.model(net.relu(net.conv(x)), net.relu(net.conv(x)), net.relu(net.conv(x, k=1)))
    assert work(model, CLASSIC) == [["conv1", "relu1", "conv2", "relu2"], ["conv3", "relu3"]]


def test_rules_cope_without_shapes_types_or_attributes():
    model = attention_model()
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        value.ClearField("type")
    assert work(model, CLASSIC) == [["qk", "scale", "softmax", "pv"]]


@pytest.mark.parametrize("make", [conv_chain, branching_model])
def test_export_gives_each_leaf_a_function(make, save, tmp_path):
    source = save(make(), save_as_external_data=True, location="weights", size_threshold=64)
    output = tmp_path / "elsewhere" / "regions.onnx"
    output.parent.mkdir()
    trtregions.export(source, output)
    exported = onnx.load(output)
    assert [[n.name for n in f.node] for f in exported.functions] == [
        r.nodes for r in leaves(make(), CLASSIC)
    ]
    np.testing.assert_array_equal(run(output)[0], run(make())[0])


@pytest.mark.rtx
def test_an_exported_region_builds_to_the_same_kernel(tmp_path):
    trtregions.export(conv_chain(), tmp_path / "one.onnx", region=1)
    onnx.checker.check_model(tmp_path / "one.onnx", full_check=True)
    result = trtregions.validate(tmp_path / "one.onnx", RTX)
    assert [(n.name, n.precision) for n in result.nodes if n.op == "Conv"] == [("conv", "int8")]


def test_export_names_the_range_of_region_ids(tmp_path):
    with pytest.raises(InputError, match="from 0 to 2"):
        trtregions.export(conv_chain(), tmp_path / "one.onnx", region=3)


def test_the_manual_lists_every_rule():
    manual = (Path(__file__).resolve().parents[2] / "docs/reference/rules.md").read_text()
    rules = [rule for table in RULE_SETS.values() for rule in table]
    assert [rule.name for rule in rules if f"| `{rule.name}` | {rule.reason} |" not in manual] == []
