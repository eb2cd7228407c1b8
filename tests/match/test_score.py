import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.cluster import pair_confusion_matrix

import trtregions
from tests.graphs import float_cnn
from tests.layers import float_cnn_layers
from trtregions.match.score import pair_score


def groups(labels):
    return [[i for i, label in enumerate(labels) if label == wanted] for wanted in set(labels)]


def expected(both, only_regions, only_kernels):
    if not both:
        return (0.0,) * 3 if only_regions or only_kernels else (1.0,) * 3
    f1 = 2 * both / (2 * both + only_regions + only_kernels)
    return both / (both + only_regions), both / (both + only_kernels), f1


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), min_size=1, max_size=40))
def test_partitions_agree_with_scikit_learn(labels):
    regions, kernels = zip(*labels, strict=True)
    (_, only_regions), (only_kernels, both) = pair_confusion_matrix(kernels, regions)
    assert pair_score(groups(regions), groups(kernels)) == pytest.approx(
        expected(both, only_regions, only_kernels)
    )


@given(
    st.lists(st.sets(st.integers(0, 9)), max_size=6),
    st.lists(st.integers(0, 3), min_size=10, max_size=10),
)
def test_overlapping_regions_count_each_pair_once(regions, kernels):
    predicted, real = (
        {pair for g in side for pair in itertools.combinations(sorted(g), 2)}
        for side in (regions, groups(kernels))
    )
    wanted = expected(len(predicted & real), len(predicted - real), len(real - predicted))
    assert pair_score(list(map(list, regions)), groups(kernels)) == pytest.approx(wanted)


def test_exact_and_split_kernels_and_their_mismatches(save):
    source = trtregions.Recording(save({"Layers": float_cnn_layers()}, "l.json"))
    regions = [["conv1", "relu1"], ["conv2"], ["add1", "relu2", "maxpool1"]]
    result = trtregions.validate(float_cnn(), source, regions=regions)
    assert (result.score.f1, result.score.kernels_exact, result.score.kernels_split) == (0.5, 1, 1)
    assert {m.kind: m.parts for m in result.mismatches} == {
        "split": (("add1", "relu2"), ("maxpool1",)),
        "merged": (("conv2",), ("add1", "relu2")),
    }
