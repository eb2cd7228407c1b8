"""Computes the built-in measure of one sample: Lin's concordance.

It equals the cosine of the centred values where gain and offset agree, and is lower otherwise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtregions.graph.constants import Array

_FEW_VALUES = 8  # too few to have a spread of their own
_MOST_WEIGHT = 8.0  # of one sample, over the upper quartile of all


class Moments(NamedTuple):
    """A summary of one sample's values."""

    size: int
    mean: float
    variance: float
    is_probability: bool

    @classmethod
    def of(cls, values: Array) -> "Moments":
        is_probability = bool(values.min() >= 0 and values.max() <= 1)
        return cls(values.size, float(values.mean()), float(values.var()), is_probability)


def concordance(a: Array, b: Array, least_spread: float) -> float:
    """Return 1 for equal values, and about 0 for unrelated ones. Labels count by equality."""
    if not a.size:
        return 1.0
    if a.dtype.kind != "f":
        return float(np.mean(a == b))
    scratch = np.asarray(a - b)  # A language model's logits are too large for more copies.
    error = _mean_square(scratch)
    spread = float(a.mean() - b.mean()) ** 2
    spread += sum(_mean_square(np.subtract(x, x.mean(), out=scratch)) for x in (a, b))
    return 1 - error / max(spread, least_spread) if error else 1.0


def _mean_square(values: Array) -> float:
    flat = values.ravel()
    return float(np.einsum("i,i", flat, flat)) / flat.size


def least_spread(samples: Sequence[Moments], from_zero: bool) -> float:
    """Return the spread to measure a sample against if it has little signal, as an empty scene.

    With `from_zero`, the values' size counts as spread.
    """
    if not samples:
        return 0.0
    sizes, means, variances, are_probabilities = np.array(samples).T

    def typical(squares: Array) -> float:
        # One huge sample must not excuse the errors of all others. A probability is never huge.
        most = _MOST_WEIGHT * np.quantile(squares, 0.75, method="lower")
        is_capped = most and not are_probabilities.all()
        return float(np.mean(np.minimum(squares, most) if is_capped else squares))

    if from_zero:
        return typical(variances + means**2)
    if sizes.mean() >= _FEW_VALUES:
        return (typical(variances) or typical(means**2)) / 2
    between = typical((means - np.median(means)) ** 2)
    return 2 * (typical(variances) + between or typical(means**2))
