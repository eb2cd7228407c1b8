"""Computes the built-in measure of one sample: Lin's concordance.

It equals the cosine of the centred values where gain and offset agree, and is lower otherwise.
It is taken about the sample's own mean, and about the mean of all samples. The lower one counts.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from trtregions.graph.constants import Array

_FEW_VALUES = 8  # too few to have a spread of their own
_MOST_WEIGHT = 8.0  # of one sample, over the upper quartile of all
_FEWEST_SAMPLES = 4  # that show what varies with the input
_ROUNDING = 1e-12  # A variance below this share of the mean square is float32's own noise.
# Even an output that follows its input wholly has about half of its spread in common with others.
_COMMON = 2.0


class Role(Enum):
    """What some values are, which says what their errors are measured against."""

    VALUES = auto()  # of which the part that is the same for every input is no signal
    WHOLE = auto()  # of objects, which have no fixed place, or class scores, whose prior counts too
    SCORES = auto()  # of every row of a detector, where an empty scene has no spread
    CONFIDENCES = auto()  # of found objects, which are all much alike
    CELLS = auto()  # offsets and log sizes, for which 1 is a whole cell or e times the size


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

    @property
    def mean_square(self) -> float:
        return self.variance + self.mean**2


class Template:
    """The mean of some samples' values, place by place. It is what does not follow the input."""

    def __init__(self, moments: Sequence[Moments]) -> None:
        """Begin with no sample. `moments` are those of all, and tell which are out of line."""
        self._most = _cap(np.array([each.mean_square for each in moments] or [0]))
        self._total, self._squares, self._count = np.zeros(()), 0.0, 0

    def add(self, values: Array) -> None:
        """Count one sample, unless it is so large that it would hide the others."""
        if values.size and (square := _mean_square(values)) <= self._most:
            total = _fitted(self._total, values) if self._count else np.zeros_like(values)
            self._total = total + _fitted(values, total)
            self._squares, self._count = self._squares + square, self._count + 1

    def opposite(self, values: Array) -> Array:
        """Return the mean in a shape that fits these values."""
        return np.asarray(_fitted(self._total, values) / self._count)

    @property
    def variance(self) -> float:
        """The mean square of the samples about it, or 0 if they show none."""
        if self._count < _FEWEST_SAMPLES:
            return 0.0
        square = self._squares / self._count
        variance = square - _mean_square(self._total) / self._count**2
        return variance if variance > _ROUNDING * square else 0.0


class Spread(NamedTuple):
    """What the errors of one part of an output are measured against."""

    least: float  # for a sample with little signal of its own
    template: Template | None = None
    variance: float = 0.0  # about the template; the least spread of a sample that lies near it

    def concordance(self, a: Array, b: Array) -> float:
        """Return 1 for equal values, and about 0 for unrelated ones. Labels count by equality."""
        if a.size and a.dtype.kind != "f":
            return float(np.mean(a == b))
        scratch = np.asarray(a - b)  # A language model's logits are too large for more copies.
        if not a.size or not (error := _mean_square(scratch)):
            return 1.0

        def about(*centres: Array) -> float:
            pairs = zip((a, b), centres, strict=True)
            return sum(_mean_square(np.subtract(x, centre, out=scratch)) for x, centre in pairs)

        loss = error / max(about(a.mean(), b.mean()) + float(a.mean() - b.mean()) ** 2, self.least)
        if self.template:
            across = error / max(about(*[self.template.opposite(a)] * 2), self.variance)
            # A small loss counts by half, and an output that ignores its input still scores 0.
            loss = max(loss, across / max(_COMMON - across, 1))
        return 1 - loss

    def of(self, values: Array) -> float:
        """Return what a small squared error of these values is divided by."""
        within = max(2 * float(values.var()), self.least)
        if not self.template:
            return within
        across = 2 * _mean_square(values - self.template.opposite(values))
        return min(within, _COMMON * max(across, self.variance))


def least_spread(samples: Sequence[Moments], role: Role) -> float:
    """Return the spread to measure a sample against if it has little signal, as an empty scene."""
    if role is Role.CELLS or not samples:
        return float(role is Role.CELLS)
    sizes, means, variances, are_probabilities = np.array(samples).T

    def typical(squares: Array) -> float:
        # One huge sample must not excuse the errors of all others. A probability is never huge.
        capped = squares if are_probabilities.all() else np.minimum(squares, _cap(squares))
        return float(np.mean(capped))

    if role is Role.CONFIDENCES:
        return typical(variances + means**2)
    if role is Role.SCORES:
        return 2 * typical(variances) or typical(means**2)
    if sizes.mean() >= _FEW_VALUES:
        return (typical(variances) or typical(means**2)) / 2
    between = typical((means - np.median(means)) ** 2)
    return 2 * (typical(variances) + between or typical(means**2))


def _cap(squares: Array) -> float:
    return float(_MOST_WEIGHT * np.quantile(squares, 0.75, method="lower")) or np.inf


def _fitted(array: Array, other: Array) -> Array:
    """Average an array along the axes on which its size differs from another's."""
    if array.ndim != other.ndim:
        return np.asarray(array.mean())
    axes = [axis for axis, size in enumerate(array.shape) if size not in (1, other.shape[axis])]
    return np.asarray(array.mean(tuple(axes), keepdims=True)) if axes else array


def _mean_square(values: Array) -> float:
    flat = values.ravel()
    return float(np.einsum("i,i", flat, flat)) / flat.size
