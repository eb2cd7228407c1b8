"""The choice of units to widen, against a search of all sets."""

import itertools

import numpy as np
import pytest

from trtregions.search.widening import NEVER, Prices, best_set, best_sets

COUNT = 8
EVERY = np.array(list(itertools.product([False, True], repeat=COUNT)))


def problem(seed):
    rng = np.random.default_rng(seed)
    wide, narrow = np.transpose([rng.choice(COUNT, 2, replace=False) for _ in range(14)])
    prices = Prices(rng.normal(1, 1, COUNT), wide, narrow, rng.exponential(1, 14))
    return prices, rng.lognormal(0, 1.5, COUNT)


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_is_the_best_of_all_sets(seed):
    prices, gains = problem(seed)
    least, most = EVERY[seed % 2], EVERY[-1 - seed % 3 * 2]
    allowed = [each for each in EVERY if (least <= each).all() and (each <= most).all()]
    best = min(allowed, key=lambda each: prices.of(each) - gains[each].sum())
    assert best_set(prices, gains, least, most).tolist() == best.tolist()


@pytest.mark.parametrize("seed", range(20))
def test_the_sets_have_the_best_one_at_every_price_of_accuracy(seed):
    prices, losses = problem(seed)
    found = best_sets(prices, losses, 0)
    assert not found[0].any() and found[-1].all()
    assert (np.diff([losses[~each].sum() for each in found]) < 0).all()
    for price in np.geomspace(0.01, 100, 30):
        ours, best = (
            min(prices.of(each) + price * losses[~each].sum() for each in sets)
            for sets in (found, EVERY)
        )
        assert ours == pytest.approx(best)


def chain_of(count, own, border):
    ends = np.arange(count - 1), np.arange(1, count)
    return Prices(
        np.full(count, own), np.r_[ends], np.r_[ends[::-1]], np.full(2 * count - 2, border)
    )


def test_a_run_goes_whole_where_its_borders_would_cost_more():
    found = best_sets(chain_of(12, 1.0, 1.0), np.r_[[0.01] * 5, 1, 0.01, 1, [0.01] * 4], 0)
    first = next(each for each in found if each[5] and each[7])
    assert np.flatnonzero(first).tolist() == [5, 6, 7]


def test_one_large_loss_is_also_offered_without_the_cheap_ones_before_it():
    none = np.zeros(0, int)
    prices = Prices(np.array([0.1, 1.0, 5.0]), none, none, np.zeros(0))
    found = [each.tolist() for each in best_sets(prices, np.array([1.0, 5.0, 1.0]), 0)]
    assert [False, True, False] in found


def test_a_unit_never_goes_without_the_one_that_it_needs():
    prices = Prices(np.ones(3), np.array([0]), np.array([2]), np.array([NEVER]))
    assert all(each[2] for each in best_sets(prices, np.array([9, 1, 0.1]), 0) if each[0])
