import dataclasses

import numpy as np
import pytest

import trtregions
from tests.graphs import conv_chain, float_cnn, renamed
from tests.layers import RTX, float_cnn_layers, profile
from tests.mistakes import MISTAKES
from tests.runtime import cosine, run
from trtregions import InputError, Recording
from trtregions.cost.ranking import judge
from trtregions.cost.records import Signals
from trtregions.engine.records import Latency
from trtregions.graph.load import load_graph
from trtregions.plan.float_baseline import float_baseline


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("other", "verdicts"),
    [
        (MISTAKES["wrong axis"][0], ("a", "b")),
        (conv_chain(lambda n, x: n.qdq(n.qconv(x, name="conv"))), ("same", "same")),
        (MISTAKES["float island"][0], ("needs-timing", "needs-timing")),
    ],
    ids=["worse", "same", "conflict"],
)
def test_the_verdict_holds_in_either_order(other, verdicts):
    pair = conv_chain(), other
    assert (
        tuple(trtregions.compare(*order, RTX).verdict for order in (pair, pair[::-1])) == verdicts
    )


@pytest.mark.rtx
def test_changes_are_aligned_even_without_names():
    bad, good = (
        renamed(model, lambda _: "") for model in (MISTAKES["no weight pair"][0], conv_chain())
    )
    result = trtregions.compare(bad, good, RTX)
    assert [(change.op, change.a, change.b) for change in result.precisions] == [
        ("Conv", "fp16", "int8")
    ]
    assert 0 < len(result.kernels_lost) == len(result.kernels_gained) < result.signals["a"].kernels


@pytest.mark.rtx
@pytest.mark.parametrize("weights", [True, False])
def test_one_model_is_compared_with_its_fp16_self(weights, save, tmp_path):
    path = save(conv_chain(dtype=np.float32), save_as_external_data=True, location="w")
    if not weights:
        (tmp_path / "w").unlink()
    result = trtregions.compare(path, source=dataclasses.replace(RTX, weights=weights))
    assert [(change.a, change.b) for change in result.precisions] == [("int8", "fp16")] * 3


def test_the_fp16_baseline_computes_the_same_function():
    model = conv_chain(dtype=np.float32)
    baseline = float_baseline(load_graph(model), real_weights=True, builder_narrows=False)
    assert {node.op for node in baseline.nodes} == {"Cast", "Conv", "Relu"}
    assert cosine(run(baseline.proto)[0], run(model)[0]) > 0.99


def test_latency_overrules_the_plan_outside_the_noise():
    lean = Signals(5, 100, 3, 0, 0, 0, 0, None, Latency(2.0, 1.9, 2.1, 200))

    def bloated(median):
        return dataclasses.replace(lean, kernels=9, latency=Latency(median, median, median, 200))

    assert [judge(lean, bloated(ms)).winner for ms in (1.7, 1.9, 2.3)] == ["b", "same", "a"]


def test_recorded_kernel_times_decide(save):
    layers = save({"Layers": float_cnn_layers()}, "l.json")
    sources = [
        Recording(layers, save(profile(float_cnn_layers(), [ms] * 3), f"{ms}.json"))
        for ms in (2, 1)
    ]
    assert trtregions.compare(float_cnn(), float_cnn(), tuple(sources)).verdict == "b"


def test_two_different_models_are_refused():
    with pytest.raises(InputError, match="not two placements of one model"):
        trtregions.compare(float_cnn(), conv_chain())
