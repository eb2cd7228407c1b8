import numpy as np
import onnx

from tests.graphs import Net, branching_model
from tests.runtime import run
from trtregions.graph.editor import Editor
from trtregions.graph.load import load_graph


def operators(graph):
    return [node.op_type for node in graph.node]


def test_an_edit_keeps_all_that_it_does_not_touch():
    net = Net()
    x = net.input(4)
    net.op("Neg", x, name="dead")
    net.const([1, 2])
    y = net.op("Plugin", net.relu(x), name="", domain="custom", blob=b"\xff\x00")
    model = net.model(y)
    plugin = model.graph.node[-1]
    plugin.doc_string = "notes"
    plugin.attribute.add(name="empty", type=onnx.AttributeProto.INTS)
    assert Editor(load_graph(model)).finish().proto == model

    editor = Editor(load_graph(model))
    editor.rewire(y, 0, editor.node("Abs", "new", [x]))
    edited = editor.finish().proto.graph
    assert operators(edited) == ["Neg", "Abs", "Plugin"]
    assert (edited.node[-1].attribute, edited.node[-1].doc_string) == (plugin.attribute, "notes")
    assert edited.initializer == model.graph.initializer


def test_a_bypass_reaches_into_subgraphs():
    editor = Editor(load_graph(branching_model()))
    editor.bypass("relu1_out", "x")
    edited = editor.finish().proto
    assert operators(edited.graph) == ["If", "Neg"]
    assert np.isfinite(run(edited)[0]).all()


def test_a_node_is_added_in_the_subgraph_that_is_named():
    editor = Editor(load_graph(branching_model()))
    editor.rewire("Tanh", 0, editor.node("Abs", "new", ["x"], editor.scope_of("Tanh")))
    edited = editor.finish().proto
    branches = {a.name: operators(a.g) for a in edited.graph.node[1].attribute}
    assert branches == {"then_branch": ["Abs", "Tanh"], "else_branch": ["Sigmoid"]}
    assert np.isfinite(run(edited)[0]).all()


def test_a_long_graph_is_sorted_without_recursion():
    net = Net()
    x = net.input(4)
    for _ in range(1500):
        x = net.relu(x)
    graph = load_graph(net.model(x))
    editor = Editor(graph)
    for node in graph.nodes:
        editor.rewire(node.key, 0, editor.node("Abs", node.name, [node.input(0)]))
    assert operators(editor.finish().proto.graph) == ["Abs", "Relu"] * 1500
