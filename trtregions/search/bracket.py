"""Finds how many of a ranked list's first items it takes to close a gap, in few trials."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trtregions.graph.constants import Array

_INTERPOLATIONS = 4  # after which every other trial bisects, in case the losses mislead


class Bracket(NamedTuple):
    """A count that leaves a gap, and a higher one that does not."""

    removed: Array  # the loss that each count is expected to remove
    low: int
    low_gap: float
    high: int
    high_gap: float

    def with_gap(self, count: int, gap: float) -> "Bracket":
        """Return the bracket after a trial."""
        if gap <= 0:
            return self._replace(high=count, high_gap=gap)
        return self._replace(low=count, low_gap=gap)

    def closed(self, gap_at: Callable[[int], float]) -> "Bracket":
        """Return the bracket once its counts are neighbours."""
        bracket, turn = self, 0
        while bracket.high - bracket.low > 1:
            is_bisecting = turn >= _INTERPOLATIONS and not turn % 2
            count = (bracket.low + bracket.high) // 2 if is_bisecting else bracket._interpolated()
            bracket, turn = bracket.with_gap(count, gap_at(count)), turn + 1
        return bracket

    def _interpolated(self) -> int:
        removed, low, low_gap, high, high_gap = self
        share = low_gap / max(low_gap - high_gap, low_gap)
        guess = np.searchsorted(removed, removed[low] + (removed[high] - removed[low]) * share)
        return min(max(int(guess), low + 1), high - 1)
