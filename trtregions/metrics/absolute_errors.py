"""Collects the errors of an output in its own units, in memory that does not grow with the data."""

import numpy as np

from trtregions.graph.constants import Array

_DROPPED_BITS = 16  # of a float32. Those that are left make bins that are under 1% wide.


class AbsoluteErrors:
    """The distribution of the absolute differences between two models' values."""

    def __init__(self) -> None:
        self._counts = np.zeros(1 << (31 - _DROPPED_BITS), np.int64)
        self._total, self.largest = 0.0, 0.0

    def add(self, expected: Array, actual: Array) -> None:
        """Count these values' errors. A logit that both sides mask with -inf has none."""
        with np.errstate(invalid="ignore"):
            errors = np.abs(np.subtract(actual, expected, dtype=np.float32, casting="unsafe"))
        errors = errors.ravel()
        if not np.isfinite(total := float(errors.sum())):
            errors = np.nan_to_num(errors, posinf=0)
            total = float(errors.sum(dtype=np.float64))
        bins = np.bincount(errors.view(np.int32) >> _DROPPED_BITS)
        self._counts[: len(bins)] += bins
        self._total += total
        self.largest = max(self.largest, float(errors.max(initial=0)))

    @property
    def mean(self) -> float:
        return self._total / max(int(self._counts.sum()), 1)

    def quantile(self, share: float) -> float:
        """Return the error that this share of the values stay within, to 1%."""
        place = np.searchsorted(self._counts.cumsum(), share * self._counts.sum())
        return float(np.int32(place << _DROPPED_BITS).view(np.float32))
