import dataclasses

import numpy as np
import pytest

from tests.graphs import Net, branching_model, conv_chain
from tests.mistakes import MISTAKES
from tests.runtime import run
from trtregions.findings.checks import placement_sites
from trtregions.graph.load import load_graph
from trtregions.plan.float_model import Edge, Quantizer
from trtregions.plan.lift import lift
from trtregions.plan.lower import lower, outline
from trtregions.plan.moves import Move, apply_moves
from trtregions.plan.pair_writer import UncalibratedError
from trtregions.plan.plan import BiasCorrection
from trtregions.plan.steps import Steps
from trtregions.predict.deployed import predicted
from trtregions.qdq.formats import INT8
from trtregions.qdq.precision import expect
from trtregions.qdq.scales import ScaleGroup
from trtregions.targets.target import Target


def test_a_float_model_has_an_empty_plan():
    assert lift(load_graph(branching_model())).quantizers == {}


def test_a_scale_that_was_never_calibrated_cannot_be_written():
    plan = lift(load_graph(MISTAKES["no activation pair"][0]))
    edge = Edge("conv_out", 0)
    plan = plan.assign({edge: Quantizer(plan.model.tensor(edge), ScaleGroup(INT8), "fp16")})
    with pytest.raises(UncalibratedError):
        lower(plan)
    engine = predicted(outline(plan).graph, Target())
    assert engine.precision_of(engine.graph.by_name["conv"]) == "int8"


def test_only_pairs_on_the_same_values_share_a_group():
    plan = lift(load_graph(conv_chain(lambda n, x: n.op("Add", n.qconv(x, name="conv"), n.qdq(x)))))
    group = {edge: each.group for edge, each in plan.quantizers.items()}
    assert group[Edge("conv_out", 0)] is group[Edge("add1_out", 1)]
    assert group[Edge("conv_out", 0)] is not group[Edge("head_out", 0)]
    assert group[Edge("conv_out", 0)].scale == group[Edge("head_out", 0)].scale


def test_sharing_is_predicted_before_there_are_scales():
    plan = lift(load_graph(MISTAKES["two scales"][0]))
    rivals = [each for each in plan.edges if each.tensor == "relu1_out"]

    def codes(groups):
        lowered = outline(plan.regroup(dict(zip(rivals, groups, strict=True))))
        return {site.code for site in placement_sites(predicted(lowered.graph, Target()))}

    assert "multiple-scales" in codes([each.group for each in rivals])
    assert "multiple-scales" not in codes([ScaleGroup(INT8)] * 2)


def test_an_edit_leaves_the_plan_that_it_came_from():
    plan = lift(load_graph(conv_chain()))
    before = dict(plan.quantizers)
    assert not plan.without(plan.edges).quantizers and plan.quantizers == before


def test_a_pair_is_placed_without_an_engine():
    lowered = lower(lift(load_graph(MISTAKES["no weight pair"][0])))
    steps = Steps(lowered).complete_operand((lowered.graph.by_name["conv"], 1), INT8)
    edited = lower(apply_moves(lowered.plan, [Move("", "", [], steps)])).graph
    assert expect(edited, edited.by_name["conv"], Target()).precision == "int8"


def test_branches_that_use_the_same_names_are_edited_apart():
    model = branching_model()
    for branch in model.graph.node[1].attribute:
        branch.g.node[0].output[0] = branch.g.output[0].name = "result"
    plan = lift(load_graph(model))
    (tanh,) = plan.graph.working_nodes({"Tanh"})
    group = ScaleGroup(INT8, np.array(0.5, np.float32))
    lowered = lower(plan.assign({Edge.of(tanh, 0): Quantizer("relu1_out", group, "fp16")}))
    sizes = {a.name: len(a.g.node) for a in lowered.model.proto.graph.node[1].attribute}
    assert sizes == {"then_branch": 3, "else_branch": 1}
    assert len(np.unique(run(lowered.model.proto)[0])) < len(np.unique(run(model)[0]))


def test_a_dq_with_another_scale_than_its_q_keeps_it():
    net = Net(np.float32)
    codes = net.op("QuantizeLinear", net.input(4, 4), net.const(0.1), net.const(0, np.int8))
    plan = lift(load_graph(net.model(net.relu(net.op("DequantizeLinear", codes, net.const(0.3))))))
    (quantizer,) = plan.edges
    assert (quantizer.group.scale, quantizer.dq_group.scale) == pytest.approx((0.1, 0.3))


def test_a_fingerprint_covers_smoothing_and_corrected_biases():
    plan = lift(load_graph(conv_chain()))
    key = plan.graph.by_name["conv"].key

    def smoothed(factor):
        return plan.with_smoothing({Edge(key, 1): (np.full((32, 1, 1), factor),)})

    def corrected(shift):
        correction = BiasCorrection(Edge(key, 2), np.full(32, shift))
        return dataclasses.replace(plan, bias_corrections={key: correction})

    plans = plan, smoothed(2.0), smoothed(3.0), corrected(1.0), corrected(2.0)
    assert len({each.fingerprint() for each in plans}) == len(plans)
    assert smoothed(2.0).fingerprint() == plans[1].fingerprint()
