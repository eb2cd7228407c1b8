"""Lifting, editing and lowering, judged by onnxruntime's run of the whole model."""

import random

import numpy as np
import onnx
import pytest

import trtregions
from tests.graphs import function_model
from tests.layers import RTX
from tests.plan.placements import Placements
from tests.runtime import run, samples
from trtregions.graph import constants, ops
from trtregions.graph.load import load_graph
from trtregions.plan.float_model import Edge, Quantizer
from trtregions.plan.half_precision import with_halves
from trtregions.plan.lift import lift
from trtregions.plan.lower import lower
from trtregions.qdq.formats import INT8
from trtregions.qdq.scales import ScaleGroup
from trtregions.simulate.simulator import Simulator

SEEDS = [*range(60), 138, 258]


def simulated(plan, model):
    return list(Simulator(plan).run({"x": samples(model)["x"][0]}).values())


def assert_alike(found, expected, share):
    for a, b in zip(found, expected, strict=True):
        assert np.linalg.norm(a - b) <= share * np.linalg.norm(b)


def written_anew(plan):
    """The same quantization, with no pair of the source left."""
    new = {old: Quantizer(old.tensor, old.group, old.float_type) for old in plan.edges}
    return plan.assign({edge: new[old] for edge, old in plan.quantizers.items()})


def edited(plan, rng):
    """Some edges in float, some pairs in new groups, and some new pairs."""
    scale = np.array(0.07, np.float32)
    regrouped = {each: ScaleGroup(INT8, scale) for each in plan.edges if rng.random() < 0.2}
    plan = plan.regroup(regrouped)
    plan = plan.assign({edge: None for edge in plan.quantizers if rng.random() < 0.25})
    nodes = plan.graph.working_nodes({"MatMul", "Add", "Neg"})
    new = [Edge.of(node, 0) for node in nodes if rng.random() < 0.25]
    return plan.assign(
        {e: Quantizer(plan.model.tensor(e), ScaleGroup(INT8, scale), "fp32") for e in new}
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_an_untouched_plan_gives_its_model_back(seed):
    model = Placements(seed).model()
    plan = lift(load_graph(model))
    assert not any(node.op in ops.QDQ for node in plan.graph.nodes)
    assert lower(plan).model.proto == model
    assert_alike(simulated(plan, model), run(model), 1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_plan_alone_says_what_the_model_computes(seed):
    model = Placements(seed).model()
    plan = lift(load_graph(model))
    assert_alike(run(lower(written_anew(plan)).model.proto), run(model), 1e-5)
    in_float = lower(plan.only([])).model.proto
    inner = (node for g in constants.nested_graphs(in_float.graph) for node in g.node)
    assert ops.QDQ.isdisjoint(node.op_type for node in inner)


@pytest.mark.parametrize("seed", SEEDS)
def test_an_edited_plan_lowers_to_what_was_simulated(seed):
    model = Placements(seed).model()
    plan = edited(lift(load_graph(model)), random.Random(seed))
    lowered = lower(plan).model.proto
    assert_alike(simulated(plan, model), run(lowered), 1e-5)

    before = {tensor.name: tensor for tensor in model.graph.initializer}
    assert all(before.get(tensor.name, tensor) == tensor for tensor in lowered.graph.initializer)
    nodes = {n.output[0]: n for g in constants.nested_graphs(lowered.graph) for n in g.node}
    lifted = set(plan.model.quantizers.values())
    for site in (plan.model.sites[each.site] for each in plan.edges if each in lifted):
        if site.first.key in nodes:
            assert tuple(nodes[site.first.key].input[1:]) == site.first.inputs[1:]


@pytest.mark.parametrize("seed", SEEDS[:30])
def test_a_plan_in_fp16_lowers_to_what_was_simulated(seed):
    model = Placements(seed).model()
    plan = with_halves(edited(lift(load_graph(model)), random.Random(seed)), {})
    lowered = lower(plan).model
    onnx.checker.check_model(lowered.proto, full_check=True)
    assert lowered.proto.graph.output == model.graph.output
    assert_alike(simulated(plan, model), simulated(lift(lowered), model), 1e-6)


def test_functions_stay_functions():
    model = function_model(lambda net, x: net.matmul(net.qdq(x), axis=1))
    plan = lift(load_graph(model))
    assert lower(plan).model.with_functions == model
    assert lower(plan.only([])).graph.with_functions.functions == model.functions


@pytest.mark.rtx
@pytest.mark.parametrize("seed", [0, 3, 5])
def test_pairs_that_are_written_anew_give_the_same_kernels(seed):
    placements = Placements(seed)
    net = placements.net
    model = net.model(placements.layer(net.relu(placements.layer(net.input(16, 16)))))
    anew = lower(written_anew(lift(load_graph(model)))).model.proto
    first, second = (trtregions.validate(each, RTX).kernels for each in (model, anew))
    assert [(k.kind, k.precision, k.bytes) for k in first] == [
        (k.kind, k.precision, k.bytes) for k in second
    ]


def test_every_shared_model_comes_back_as_it_was(shared):
    paths = [*(shared / "placement").glob("*.onnx"), *(shared / "zoo").glob("*.onnx")]
    for path in paths:
        graph = load_graph(path)
        assert lower(lift(graph)).graph.with_functions == graph.with_functions, path.name
    assert len(paths) > 100
