"""Counts how far a model agrees with its float version on a task."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trtregions.graph.constants import Array
from trtregions.metrics.bounds import Observations

# A task counts as damaged at these figures, or below.
USUAL_FLOORS = {"classes": 0.9, "tokens": 0.85, "masks": 0.8, "detections": 0.9}
USUAL_KL = 0.05  # nats for each token, from which it does too
KL = "the KL divergence"
FIGURES = {
    "classes": "top-1 agreement",
    "tokens": "top-1 agreement",
    "masks": "the worst class's IoU",
    "detections": "the F1 of matched boxes",
}
ROUNDING = 1e-9  # so that a figure of just 0.9 counts as that, however it was summed
_FEWEST_POSITIONS = 10


class Counts(NamedTuple):
    """What one sample adds to one group: to a class of a mask, or else to a whole output."""

    agreed: float  # equal labels, the intersection of two masks, or twice the matched boxes
    total: float  # all labels, the union, or the boxes of both sides
    found: float  # the labels, positions or boxes of the float model
    clear: float = 0  # of those positions, the ones that were no close call
    distance: float = 0  # the sum of the tokens' KL divergence, or of the matched scores' drift


class Limit(NamedTuple):
    """A figure of one group, and the value that it has to stay above. A divergence is negated."""

    name: str
    figure: Observations
    least: float
    group: int


class Tally(NamedTuple):
    """A task's counts on some samples. Its figure is the worst group's `agreed / total`."""

    kind: str
    counts: Array  # by sample, group and field of `Counts`

    def field(self, name: str) -> Array:
        """Return one field of `Counts`, by sample and group."""
        return self.counts[..., Counts._fields.index(name)]

    @property
    def groups(self) -> list[int]:
        """The groups that are judged. Of a mask, a stray speck of close calls is not."""
        found = self.field("found")
        is_judged = self.field("total").sum(0) > 0
        if self.kind == "masks":
            is_regular = ((found > 0).mean(0) >= 0.5) & (found.sum(0) >= _FEWEST_POSITIONS)
            is_judged = is_regular | (self.field("clear").sum(0) >= _FEWEST_POSITIONS)
            is_judged = is_judged if is_judged.any() else found.sum(0) > 0
        return np.flatnonzero(is_judged).tolist()

    @property
    def worst(self) -> int | None:
        """The group that agrees least, or None where neither model finds anything."""
        sizes = self.field("total").sum(0)
        return min(self.groups, key=lambda g: (self.agreement(g).mean, sizes[g]), default=None)

    def agreement(self, group: int) -> Observations:
        """Return a group's top-1 agreement, IoU or F1."""
        return _shares(self.field("agreed")[:, group], self.field("total")[:, group])

    def recall(self) -> Observations | None:
        """Return the share of the float model's objects that are still found, if it has any."""
        found = self.field("found")[:, 0]
        is_defined = self.kind == "detections" and found.any()
        return _shares(self.field("agreed")[:, 0] / 2, found) if is_defined else None

    def errors(self, groups: Sequence[int]) -> Array:
        """Return how much each sample disagrees in these groups."""
        return np.asarray((self.field("total") - self.field("agreed"))[:, list(groups)].sum(1))

    def loss(self, groups: Sequence[int]) -> float:
        """Return what the worst of these groups lacks of full agreement."""
        seen = (group for group in groups if self.field("total")[:, group].any())
        return max((1 - self.agreement(group).mean for group in seen), default=0.0)

    def usual_limits(self) -> Iterator[Limit]:
        """Yield each figure that says whether the task is damaged."""
        least = USUAL_FLOORS[self.kind]
        for group in self.groups:
            yield Limit(FIGURES[self.kind], self.agreement(group), least, group)
            if self.kind == "tokens":
                kl = _shares(-self.field("distance")[:, group], self.field("found")[:, group])
                yield Limit(KL, kl, -USUAL_KL, group)
        if recall := self.recall():
            yield Limit("the share of the objects that are kept", recall, least, 0)

    @property
    def damaged_groups(self) -> list[int]:
        """The groups that miss a usual limit of their kind."""
        limits = self.usual_limits()
        return sorted({each.group for each in limits if each.figure.mean < each.least + ROUNDING})


def _shares(parts: Array, totals: Array) -> Observations:
    return Observations(parts[totals > 0] / totals[totals > 0], totals[totals > 0])
