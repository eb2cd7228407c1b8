"""Tells whether a plan meets the floor from as few batches as it takes.

A sample that one plan finds hard is hard for the next. So the losses on a few batches, against
those of a plan that ran on all, say what the others would lose, and their scatter says how surely.
"""

import numpy as np

from trtregions.accuracy.evaluator import Evaluator
from trtregions.accuracy.scores import MEASURED, Scores
from trtregions.accuracy.sensitivity import telling_batches
from trtregions.plan.plan import Plan
from trtregions.search.floor import Floor

_FIRST_LOOK, _NEXT_LOOK = 4, 1.4  # batches, and how each further look multiplies them
_STANDARD_ERRORS = 2.0


class Trials:
    """Runs plans that resemble the one whose scores are `like`."""

    def __init__(self, evaluator: Evaluator, floor: Floor, like: Scores) -> None:
        self._evaluator, self._floor, self._like = evaluator, floor, like
        self._was_fooled = False  # by a plan that passed on a few batches, and not on all
        self._hardness = _shares_of_loss(like)  # summed over the plans that ran on all batches

    def confirm(self, plan: Plan) -> Scores:
        """Score a plan that seems to pass on all batches. Later plans are compared with it."""
        self._was_fooled |= self._floor.gap(self._on_all(plan)) > 0
        return self._like

    def gap(self, plan: Plan) -> float:
        """Return a plan's gap, as an estimate where a few batches leave no doubt of its sign."""
        like, floor, count = self._like, self._floor, _FIRST_LOOK
        # A few batches say little of a metric or of a count, such as the task's figure.
        is_smooth = not like.metric and (like.labels <= MEASURED).all()
        may_pass_early = not self._was_fooled and not floor.open_task_demands(like)
        # Passing early takes a fair choice of batches. Failing shows first in the hardest.
        first = telling_batches(like) if may_pass_early else []
        hardest = sorted(self._hardness, key=self._hardness.__getitem__, reverse=True)
        every = list(dict.fromkeys([*first, *hardest]))
        while is_smooth and count * _NEXT_LOOK < len(every):
            few = self._evaluator.score(plan, every[:count], is_trial=True)
            best, likely, worst = (floor.gap(_extrapolated(few, like, side)) for side in (-1, 0, 1))
            if best > 0 or (worst <= 0 and may_pass_early):
                return likely
            count = 2 * round(count * _NEXT_LOOK / 2)
        return floor.gap(self._on_all(plan))

    def _on_all(self, plan: Plan) -> Scores:
        if (scores := self._evaluator.score(plan, is_trial=True)) is not self._like:
            self._like = scores
            for batch, share in _shares_of_loss(scores).items():
                self._hardness[batch] += share
        return scores


def _shares_of_loss(scores: Scores) -> dict[int, float]:
    """Return each batch's share of a plan's loss."""
    losses = np.bincount(scores.batches, 1 - scores.by_part.min(1))
    return {batch: losses[batch] / max(losses.sum(), 1e-12) for batch in scores.batches.tolist()}


def _extrapolated(few: Scores, like: Scores, side: int) -> Scores:
    """Return `few` with estimates for the other batches: the likely ones, or those at one end."""
    is_seen, before, seen = np.isin(like.batches, few.batches), 1 - like.by_part, 1 - few.by_part
    total = np.maximum(before[is_seen].sum(0), 1e-12)
    ratio = seen.sum(0) / total
    error = (seen - ratio * before[is_seen]).std(0, ddof=1) * np.sqrt(len(seen)) / total
    losses = before * np.maximum(ratio + side * _STANDARD_ERRORS * error, 0)
    losses[is_seen] = seen
    return Scores(like.batches, 1 - losses, like.labels, {})
