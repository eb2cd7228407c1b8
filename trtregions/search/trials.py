"""Tells whether a plan meets the floor from as few batches as it takes.

A sample that one plan finds hard is hard for the next. So the losses on a few batches, against
those of a plan that ran on all, say what the others would lose, and their scatter says how surely.
"""

from collections.abc import Sequence

import numpy as np

from trtregions.accuracy.evaluator import Evaluator
from trtregions.accuracy.sensitivity import telling_batches
from trtregions.metrics.scores import MEASURED, Scores
from trtregions.plan.plan import Plan
from trtregions.search.floor import Floor

_FIRST_LOOK, _NEXT_LOOK = 4, 1.4  # batches, and how each further look multiplies them
_STANDARD_ERRORS = 2.0


class Trials:
    """Runs plans that resemble the one whose scores are `like`.

    Without `may_pass_early`, only a plan that fails is spared the other batches.
    """

    def __init__(
        self, evaluator: Evaluator, floor: Floor, like: Scores, may_pass_early: bool = True
    ) -> None:
        self._evaluator, self._floor, self._like = evaluator, floor, like
        self._may_pass_early = may_pass_early

    def confirm(self, plan: Plan) -> Scores:
        """Score a plan that seems to pass on all batches. Later plans are compared with it."""
        if self._floor.gap(self._on_all(plan)) > 0:
            self._may_pass_early = False  # A few batches have misled once.
        return self._like

    def gap(self, plan: Plan) -> float:
        """Return a plan's gap, as an estimate where a few batches leave no doubt of its sign."""
        like, floor, count = self._like, self._floor, _FIRST_LOOK
        # A few batches say little of a metric or of a count, such as the task's figure.
        is_smooth = not like.metric and (like.labels <= MEASURED).all()
        may_pass_early = self._may_pass_early and not floor.open_task_demands(like)
        # Passing early takes a fair choice of batches. Failing shows first in the hardest.
        first = telling_batches(like) if may_pass_early else []
        every = list(dict.fromkeys([*first, *_hardest_first(self._evaluator.complete_scores())]))
        while is_smooth and count * _NEXT_LOOK < len(every):
            few = self._evaluator.score(plan, every[:count], is_trial=True)
            best, likely, worst = (floor.gap(_extrapolated(few, like, side)) for side in (-1, 0, 1))
            if best > 0 or (worst <= 0 and may_pass_early):
                return likely
            count = 2 * round(count * _NEXT_LOOK / 2)
        return floor.gap(self._on_all(plan))

    def _on_all(self, plan: Plan) -> Scores:
        self._like = self._evaluator.score(plan, is_trial=True)
        return self._like


def _hardest_first(plans: Sequence[Scores]) -> list[int]:
    """Order the batches by their shares of these plans' losses."""
    losses = [np.bincount(scores.batches, 1 - scores.by_part.min(1)) for scores in plans]
    shares = np.sum([own / max(own.sum(), 1e-12) for own in losses], axis=0)
    return sorted(set(plans[0].batches.tolist()), key=lambda batch: (-shares[batch], batch))


def _extrapolated(few: Scores, like: Scores, side: int) -> Scores:
    """Return `few` with estimates for the other batches: the likely ones, or those at one end."""
    is_seen, before, seen = np.isin(like.batches, few.batches), 1 - like.by_part, 1 - few.by_part
    total = np.maximum(before[is_seen].sum(0), 1e-12)
    ratio = seen.sum(0) / total
    error = (seen - ratio * before[is_seen]).std(0, ddof=1) * np.sqrt(len(seen)) / total
    losses = before * np.maximum(ratio + side * _STANDARD_ERRORS * error, 0)
    losses[is_seen] = seen
    return Scores(like.batches, 1 - losses, like.labels, {})
