import numpy as np
import pytest
from scipy import stats

from trtregions.metrics.bounds import Observations
from trtregions.metrics.scores import MetricValues


def labels(right, wrong):
    return Observations(np.r_[np.ones(right), np.zeros(wrong)], np.ones(right + wrong))


@pytest.mark.parametrize(("right", "wrong"), [(8, 0), (7, 1), (95, 5), (0, 3), (1, 0)])
def test_labels_get_the_exact_binomial_bound(right, wrong):
    interval = stats.binomtest(right, right + wrong, alternative="greater").proportion_ci()
    assert labels(right, wrong).lower() == pytest.approx(interval.low, abs=1e-9)


def test_it_takes_299_agreeing_labels_to_show_99_percent():
    assert labels(8, 0).needed_for(0.99) == 299 and labels(7, 1).needed_for(0.99) is None


def test_one_measured_value_has_no_bound():
    assert Observations(np.array([0.999])).lower() is None


@pytest.mark.parametrize("whole", [1, 100])
def test_a_metric_that_counts_samples_is_bounded_as_a_count(whole):
    metric = MetricValues(np.array([1, 0.75]) * whole, np.array([4, 4]))
    assert metric.observations().lower() == pytest.approx(labels(7, 1).lower() * whole)


def skewed_losses(rng, size):
    return Observations(1 - 0.01 * rng.lognormal(0, 0.8, size))


def rare_large_losses(rng, size):
    """As a classifier's are: most samples lose little, and one in ten several times the mean."""
    losses = rng.lognormal(0, 0.3, size) * np.where(rng.random(size) < 0.1, 8, 1)
    return Observations(1 - 0.003 * losses, is_likeness=True)


def tokens_that_fail_together(rng, size):
    return Observations(rng.binomial(64, rng.beta(9, 1, size)) / 64, np.full(size, 64))


def objects_of_unlike_number(rng, size):
    found = 1 + rng.poisson(2, size)
    return Observations(rng.binomial(found, 0.93) / found, found)


@pytest.mark.parametrize("size", [3, 8, 64])
@pytest.mark.parametrize(
    "draw", [skewed_losses, rare_large_losses, tokens_that_fail_together, objects_of_unlike_number]
)
def test_the_bound_holds_and_is_of_use(draw, size):
    rng = np.random.default_rng(0)
    truth = draw(rng, 200_000).mean
    bounds = np.array([draw(rng, size).lower() for _ in range(400)])
    assert np.mean(bounds <= truth) >= 0.93
    assert size < 64 or 1 - np.median(bounds) < 1.7 * (1 - truth)
