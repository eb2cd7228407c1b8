"""Finds how many of a ranked list's first items it takes to close a gap, in few trials."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trtregions.graph.constants import Array

_INTERPOLATIONS = 2  # after which every other trial bisects, in case the losses mislead
_NEGLIGIBLE = 0.04  # of what the items beyond the bracket are worth


class Bracket(NamedTuple):
    """A count that leaves a gap, and a higher one that does not."""

    removed: Array  # the loss that each count is expected to remove
    price: Array  # what each count gives up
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
        """Return the bracket once no count inside it could keep noticeably more."""
        bracket, turn = self, 0
        while bracket._is_open():
            count = bracket._next(is_bisecting=turn >= _INTERPOLATIONS and not turn % 2)
            bracket, turn = bracket.with_gap(count, gap_at(count)), turn + 1
        return bracket

    def _is_open(self) -> bool:
        _, price, low, _, high, _ = self
        kept = price[-1] - price[high]
        return high - low > 1 and bool(price[high] - price[low + 1] > _NEGLIGIBLE * kept)

    def _next(self, is_bisecting: bool) -> int:
        removed, price, low, low_gap, high, high_gap = self
        share = 0.5 if is_bisecting else low_gap / max(low_gap - high_gap, low_gap)
        along = price if is_bisecting else removed
        guess = np.searchsorted(along, along[low] + (along[high] - along[low]) * share)
        return min(max(int(guess), low + 1), high - 1)
