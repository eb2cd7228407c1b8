from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import trtregions
from tests.graphs import Net, branching_model, conv_chain, float_cnn, function_model, renamed
from tests.layers import RTX
from trtregions import InputError
from trtregions.graph import load
from trtregions.graph.load import load_graph

EXTERNAL = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 256}


def test_a_path_a_proto_and_a_graphsurgeon_graph_agree(save):
    model = conv_chain()
    graphs = [
        load_graph(source)
        for source in (save(model, "модель 1.onnx"), model, gs.import_onnx(model))
    ]
    assert graphs[0].nodes == graphs[1].nodes == graphs[2].nodes


def test_empty_and_repeated_names_become_unique():
    graph = load_graph(renamed(float_cnn(), ["", "a", "a", "a#1", "b", ""].__getitem__))
    assert [node.name for node in graph.nodes] == ["Conv#0", "a#1#", "a#2", "a#1", "b", "MaxPool#5"]


def test_a_long_reversed_chain_is_sorted():
    net = Net()
    x = net.input(4)
    for _ in range(3000):
        x = net.relu(x)
    model = net.model(x)
    model.graph.node.reverse()
    assert [node.id for node in load_graph(model).order] == list(range(2999, -1, -1))


def test_a_subgraph_read_is_an_edge():
    graph = load_graph(branching_model())
    assert [parent.name for parent in graph.parents(graph.by_name["if1"])] == ["relu1"]


def test_functions_are_inlined_under_their_call_names():
    names = [node.name for node in load_graph(function_model()).nodes]
    assert names == ["first/mm", "first/act", "second/mm", "second/act"]


def test_shapes_follow_shape_arithmetic_and_chosen_input_sizes():
    net = Net()
    x = net.input("batch", 6, 4)
    size = net.op("Shape", x, end=1)
    guarded = net.op("Where", net.op("Equal", size, net.ints(-1)), net.ints(1), size)
    flat = net.op(
        "Reshape", x, net.op("Concat", net.op("Mod", guarded, net.ints(7)), net.ints(-1), axis=0)
    )
    graph = load_graph(net.model(flat))
    assert {graph.nodes[i].op for i in graph.working} == {"Reshape"}
    assert graph.size(flat) is None
    assert graph.with_input_shapes({"x": (3, 6, 4)}).shape(flat) == (3, 24)


def rewired(position, tensor):
    model = float_cnn()
    model.graph.node[position].input[0] = tensor
    return model


def recursive_function():
    model = function_model()
    model.functions[0].node[0].op_type, model.functions[0].node[0].domain = "Block", "local"
    return model


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (float_cnn().SerializeToString()[:2000], "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"ftrt\0\0\0\0" * 9, "TensorRT engine"),
        (b'{"Layers": []}', "--layer-info"),
        (rewired(0, "relu2_out"), "cycle"),
        (rewired(1, "nowhere"), "nowhere, which nothing provides"),
        (recursive_function(), "call themselves"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_is_refused_with_the_cause(content, message, save):
    with pytest.raises(InputError, match=message):
        load_graph(save(content))


def test_the_node_limit_is_stated(monkeypatch):
    monkeypatch.setattr(load, "MAX_NODES", 3)
    for model in (float_cnn(), function_model()):
        with pytest.raises(InputError, match="more than 3 nodes"):
            load_graph(model)


@pytest.mark.parametrize("location", ["../weights.bin", "{outside}", "link.bin", "..\\weights.bin"])
def test_external_data_may_not_leave_the_folder(location, save, tmp_path):
    model = onnx.load(save(float_cnn(), **EXTERNAL), load_external_data=False)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/link.bin").symlink_to(tmp_path / "weights.bin")
    model.graph.initializer[0].external_data[0].value = location.format(
        outside=tmp_path / "weights.bin"
    )
    with pytest.raises(InputError, match="outside the model's folder"):
        load_graph(save(model.SerializeToString(), "inner/model.onnx"))


@pytest.mark.rtx
def test_a_hub_cache_with_symlinks_builds(save, tmp_path):
    save(float_cnn(), **EXTERNAL)
    for folder in ("blobs", "snapshot 层"):
        (tmp_path / folder).mkdir()
    for name, blob in (("model.onnx", "aa"), ("weights.bin", "bb")):
        (tmp_path / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot 层" / name).symlink_to(Path("../blobs", blob))
    assert trtregions.validate(tmp_path / "snapshot 层/model.onnx", RTX).score.f1 == 1


def test_constants_are_read_from_external_data(save):
    expected = onnx.numpy_helper.to_array(float_cnn().graph.initializer[2])
    np.testing.assert_array_equal(
        load_graph(save(float_cnn(), **EXTERNAL)).constants.value("c2"), expected
    )
