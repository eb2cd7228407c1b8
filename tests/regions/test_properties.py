"""What both searches promise on any graph."""

import graphlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtregions
from tests.graphs import Net, renamed
from tests.runtime import run
from trtregions.graph.load import load_graph

SEARCHES = [
    trtregions.SearchOptions(search="structural"),
    trtregions.SearchOptions(search="structural", max_sequence_size=2, max_steps=3),
    trtregions.SearchOptions(rules="tensorrt"),
    trtregions.SearchOptions(rules="rtx"),
]
STEPS = [
    lambda n, a, b: n.relu(a),
    lambda n, a, b: n.op("Add", a, b),
    lambda n, a, b: n.op("Mul", a, b),
    lambda n, a, b: n.conv(a, 4, 4, 1),
    lambda n, a, b: n.qconv(a, 4, 4, 1),
    lambda n, a, b: n.qdq(a),
    lambda n, a, b: n.op("MatMul", a, b),
    lambda n, a, b: n.matmul(a, 4, 4),
    lambda n, a, b: n.op("Softmax", a),
    lambda n, a, b: n.op("Transpose", a, perm=[0, 1, 3, 2]),
    lambda n, a, b: n.op("Reshape", a, n.op("Shape", b)),
    lambda n, a, b: n.op("Cast", a, to=1),
    lambda n, a, b: n.op("MaxPool", a, kernel_shape=[1, 1]),
]


@st.composite
def models(draw):
    net = Net(np.float32)
    tensors = [net.input(1, 4, 4, 4)]
    reach = st.integers(1, 5)
    for step, a, b in draw(
        st.lists(st.tuples(st.sampled_from(STEPS), reach, reach), min_size=1, max_size=45)
    ):
        tensors.append(step(net, tensors[-min(a, len(tensors))], tensors[-min(b, len(tensors))]))
    return net.model(*dict.fromkeys([tensors[-1], draw(st.sampled_from(tensors[1:]))]))


@pytest.mark.parametrize("search", SEARCHES)
@given(model=models())
def test_leaves_partition_the_working_nodes_without_a_cycle(search, model):
    graph = load_graph(model)
    leaves = [r for r in trtregions.inspect(model, search).regions if r.kind == "leaf"]
    listed = [name for leaf in leaves for name in leaf.nodes]
    assert len(listed) == len(set(listed))
    assert {graph.nodes[i].name for i in graph.working} <= set(listed)

    owner = {name: leaf.id for leaf in leaves for name in leaf.nodes}
    sorter = graphlib.TopologicalSorter()
    for node in graph.nodes:
        for parent in graph.parents(node):
            if {node.name, parent.name} <= set(owner) and owner[node.name] != owner[parent.name]:
                sorter.add(owner[node.name], owner[parent.name])
    sorter.prepare()  # raises on a cycle


@pytest.mark.parametrize("search", SEARCHES)
@given(model=models(), seed=st.integers(0, 99))
def test_renaming_nodes_changes_nothing(search, model, seed):
    def outline(source):
        result = trtregions.inspect(source, search)
        position = {node.name: index for index, node in enumerate(result.nodes)}
        return [
            (r.kind, r.parent, r.pattern, r.rules, [position[n] for n in r.nodes])
            for r in result.regions
        ]

    names = np.random.default_rng(seed).integers(0, 9, len(model.graph.node))
    assert outline(renamed(model, lambda i: "Conv" * names[i])) == outline(model)


@pytest.mark.parametrize("search", [SEARCHES[0], SEARCHES[3]])
@given(model=models())
def test_an_exported_model_computes_the_same(search, model, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "regions.onnx"
    trtregions.export(model, path, search)
    for expected, actual in zip(run(model), run(path), strict=True):
        np.testing.assert_array_equal(actual, expected)
