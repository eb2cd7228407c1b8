"""Bounds a mean from few samples: one-sided, at 95% confidence.

A sample that is simply right or wrong gets the exact Clopper-Pearson bound. Other losses are
skewed, and a few samples tend to lack the worst, so Student's bound fails too often. Their sum is
bounded as a gamma variable, with one more bad sample than was seen, as Fay and Feuer do for rates.
"""

import bisect
import math
from typing import NamedTuple

import numpy as np
from scipy import special

from trtregions.graph.constants import Array

CONFIDENCE = 0.95
# From this few samples, the unseen one is taken to be twice as far out as the worst that was seen.
_FEW = 10
_MOST_TIMES_THE_MEAN = 8  # that the unseen sample is taken to lose, if none was seen to
_MOST_SAMPLES = 10**6


class Observations(NamedTuple):
    """One figure's value on each of some independent samples. Higher is better."""

    values: Array
    counts: Array | None = None  # where each value is a share of so many labels, pixels or boxes
    whole: float = 1.0  # the value of a share in which all agree: 100 for a percentage
    is_likeness: bool = False  # whether measured values are 1 less an error, which has a long tail

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.counts))

    def lower(self, size: int | None = None) -> float | None:
        """Return the bound, or the one that `size` samples like these would give.

        It is None where a single measured value says nothing of the others.
        """
        size, is_alone = size or len(self.values), len(self.values) < 2
        if self.counts is None:
            best, equal = float(self.values.max()), np.ones(len(self.values))
            # Samples that happen to be much alike do not rule that tail out.
            tail = min(math.sqrt(size) + 0.5, _MOST_TIMES_THE_MEAN) * (1 - self.mean)
            unseen = min(tail, 1) if self.is_likeness else 0
            if is_alone:
                return None
            return best - _highest_rate(best - self.values, equal, unseen, size)
        counts = self.counts.astype(np.float64)
        # At worst, all of a sample's labels fail together.
        independent = size * counts.mean() ** 2 / np.mean(counts**2)
        share = _clopper_pearson(self.mean / self.whole, independent)
        if counts.max() > 1 and not is_alone:
            errors = (1 - self.values / self.whole) * counts
            share = max(share, 1 - _highest_rate(errors, counts, math.sqrt(counts.mean()), size))
        return share * self.whole

    def upper(self) -> float | None:
        """Return the bound on the other side."""
        loss = self._replace(values=self.whole - self.values, is_likeness=False).lower()
        return None if loss is None else self.whole - loss

    def perfect(self) -> "Observations":
        """Return these counts as they would be if all agreed."""
        return self._replace(values=np.full(len(self.values), self.whole))

    def needed_for(self, floor: float) -> int | None:
        """Return how many samples like these would lift the bound to `floor`, if any would."""
        if self.lower() is None:
            return 2
        sizes = range(len(self.values), _MOST_SAMPLES)
        place = bisect.bisect_left(sizes, floor, key=lambda size: self.lower(size) or 0.0)
        return sizes[place] if place < len(sizes) else None


def lowest_bound(figures: list[Observations]) -> float | None:
    """Return a bound on the worst figure. It holds whenever that figure's own bound does."""
    bounds = [figure.lower() for figure in figures]
    return None if None in bounds else min((b for b in bounds if b is not None), default=None)


def highest_mean(totals: Array, counts: Array) -> float | None:
    """Return an upper bound on a loss for each item, from each sample's total over its items."""
    if len(counts) < 2:
        return None
    least = float((totals / counts).min())
    return least + _highest_rate(totals - least * counts, counts, 0, len(counts))


def _clopper_pearson(share: float, size: float) -> float:
    right, wrong = share * size, max(1 - share, 0) * size
    return float(special.betaincinv(right, wrong + 1, 1 - CONFIDENCE)) if right > 0 else 0.0


def _highest_rate(losses: Array, weights: Array, least_unseen: float, size: int) -> float:
    """Return an upper bound on the loss for each unit of weight, from `size` such samples."""
    rate = float(losses.sum() / weights.sum())
    excess, weight = losses - rate * weights, float(weights.mean()) * size
    unseen = max((1 + _FEW / size) * float(excess.max()), least_unseen)
    widening = (special.stdtrit(size - 1, CONFIDENCE) / special.ndtri(CONFIDENCE)) ** 2
    total = rate * weight + unseen
    variance = size * widening * float(excess @ excess) / (len(losses) - 1) + unseen**2
    if not variance:
        return rate
    return float(special.gammaincinv(total**2 / variance, CONFIDENCE) * variance / total / weight)
