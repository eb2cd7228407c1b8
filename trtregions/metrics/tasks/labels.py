"""Judges the tasks that give each sample or position a label: classes, masks, tags and tokens."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from trtregions.data.spool import Batch
from trtregions.graph.constants import Array
from trtregions.metrics.tasks.tally import Counts

_CLEAR_LEAD = math.log(2)  # The winner is twice as likely as the next.
_LEAST_PROBABILITY = 1e-30


class ClassOutput(NamedTuple):
    """An output that holds class scores or labels, and how to read it."""

    name: str
    kind: str  # classes, masks or tokens
    reason: str
    form: str  # logits, probabilities, labels, or ranking for labels with the best first
    classes: int
    axis: int | None = None  # of the classes; None for labels, and for one score at each position
    is_exclusive: bool = True  # False where each class is a yes or no of its own
    is_sure: bool = True  # False where they may as well be coordinates or an embedding

    @property
    def ignores_offset(self) -> bool:
        """Whether a number that is added to all classes changes nothing."""
        return self.form == "logits" and self.is_exclusive and self.is_sure

    def scores(self, array: Array) -> Array:
        """Return the values by position and class."""
        if self.axis is None:
            return array.reshape(-1, 1)
        return np.moveaxis(array, self.axis, -1).reshape(-1, array.shape[self.axis])

    def logits(self, array: Array) -> Array:
        """Return the logits by position and class."""
        scores = self.scores(array)
        if self.form == "logits":
            return scores
        logs = np.log(np.maximum(scores, _LEAST_PROBABILITY))
        return logs if self.is_exclusive else logs - np.log(np.maximum(1 - scores, 1e-7))

    def labels(self, array: Array) -> Array:
        """Return the winning class at each position."""
        if self.form in ("labels", "ranking"):
            return (array if self.form == "labels" else array[..., 0]).astype(np.int64).ravel()
        if self.axis is None or array.shape[self.axis] == 1:
            return (self.logits(array)[:, 0] > 0).astype(np.int64)
        return np.asarray(array.argmax(self.axis).ravel())

    def holds(self, array: Array, index: int) -> Array:
        """Tell, for each position, whether it has the class at `index`."""
        is_there = (
            self.labels(array) == index if self.is_exclusive else self.logits(array)[:, index] > 0
        )
        return np.asarray(is_there)


class LabelTask(NamedTuple):
    """Counts equal labels, or for masks the overlap of each class."""

    kind: str
    sources: Sequence[ClassOutput]

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(source.name for source in self.sources)

    @property
    def reason(self) -> str:
        return self.sources[0].reason

    @property
    def groups(self) -> list[tuple[str, int]]:
        """Each group's output and class."""
        sizes = ((s.name, s.classes if self.kind == "masks" else 1) for s in self.sources)
        return [(name, index) for name, size in sizes for index in range(size)]

    @property
    def has_kl(self) -> bool:
        return self.kind == "tokens" and all(source.axis is not None for source in self.sources)

    def tally(self, expected: Batch, actual: Batch) -> Array:
        """Return one sample's `Counts` for each group."""
        count = _overlaps if self.kind == "masks" else self._equal_labels
        return np.vstack([count(s, expected[s.name], actual[s.name]) for s in self.sources])

    def finds_any(self, samples: Iterable[Batch]) -> bool:
        """Tell whether masks hold more than their background. Other tasks always have an answer."""
        seen = defaultdict[str, set[int]](set)
        for sample in samples if self.kind == "masks" else ():
            for source in self.sources:
                array = sample[source.name]
                if source.is_exclusive:
                    seen[source.name].update(np.unique(source.labels(array)).tolist())
                if (
                    len(seen[source.name]) > 1
                    if source.is_exclusive
                    else (source.logits(array) > 0).any()
                ):
                    return True
        return self.kind != "masks"

    def probe(
        self, expected: Batch, actual: Batch, groups: Sequence[int], rng: np.random.Generator
    ) -> Batch:
        """Return a random direction along the errors that changed the labels of these groups.

        Each group has the same weight in it, however few its positions are.
        """
        found, every = {}, self.groups
        for source in (s for s in self.sources if expected[s.name].shape == actual[s.name].shape):
            a, b = expected[source.name], actual[source.name]
            classes = [every[group][1] for group in groups if every[group][0] == source.name]
            changes = (
                source.holds(a, index) != source.holds(b, index)
                if self.kind == "masks"
                else source.labels(a) != source.labels(b)
                for index in classes
            )
            weights = sum(own / max(own.sum(), 1) for own in changes)
            error = np.nan_to_num(np.subtract(b, a, dtype=np.float32), posinf=0, neginf=0)
            axes = () if source.axis is None else source.axis
            power = np.square(error).sum(axes, keepdims=True)
            sizes = (np.sqrt(weights) * rng.choice([-1, 1], power.size)).reshape(power.shape)
            found[source.name] = (error * sizes / np.where(power > 0, power, 1)).astype(np.float32)
        return found

    def _equal_labels(self, source: ClassOutput, expected: Array, actual: Array) -> Array:
        a, b = source.labels(expected), source.labels(actual)
        divergence = _kl(source.logits(expected), source.logits(actual)) if self.has_kl else 0.0
        return np.array(Counts(float((a == b).sum()), len(a), len(a), distance=divergence))


def _kl(expected: Array, actual: Array) -> float:
    """Return the sum of the positions' KL divergence from the float model."""
    with np.errstate(invalid="ignore"):
        a, b = special.log_softmax(expected, -1), special.log_softmax(actual, -1)
        return max(float(np.nansum(np.exp(a) * (a - b), dtype=np.float64)), 0.0)


def _overlaps(source: ClassOutput, expected: Array, actual: Array) -> Array:
    if not source.is_exclusive:
        logits = source.logits(expected)
        own, new = logits > 0, source.logits(actual) > 0
        chosen = [np.nonzero(x)[1] for x in (own & new, own, new, logits > _CLEAR_LEAD)]
    else:
        a, b = source.labels(expected), source.labels(actual)
        chosen = [a[a == b], a, b, a[_is_clear(source, expected)]]
    last = source.classes - 1
    both, found, other, clear = (np.bincount(x.clip(0, last), minlength=last + 1) for x in chosen)
    return np.column_stack([both, found + other - both, found, clear, np.zeros(len(both))])


def _is_clear(source: ClassOutput, array: Array) -> Array:
    """Tell, for each position, whether its label is no close call. A bare label never is one."""
    if source.axis is None or array.shape[source.axis] == 1:
        return np.ones(source.labels(array).size, bool)
    second, first = np.partition(source.logits(array), -2, axis=1)[:, -2:].T
    return np.asarray(first - second > _CLEAR_LEAD)
