"""Decides whether a move is kept: it has to be faster, and to keep the accuracy that is due."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trtregions.accuracy.evaluator import Evaluator
from trtregions.accuracy.reference import ReferenceOutputs, Scores
from trtregions.cost import ranking
from trtregions.graph.constants import Array
from trtregions.plan.plan import Plan
from trtregions.search.records import Effect

TOLERANCE = 0.001  # Any new pair rounds a little, so a smaller change counts as none.
_SOUND = 0.99  # Accuracy that was won back is not spent on speed below this.
_STANDARD_ERRORS = 2.0


class Floor(NamedTuple):
    """--min-accuracy. The search aims above it, since it picks what passed on these samples."""

    accuracy: float

    def gap(self, scores: Scores) -> float:
        """Return how far the aim is missed. That is negative where it is passed."""
        return self.accuracy - scores.lower_bound(_STANDARD_ERRORS * (scores.metric is None))

    @property
    def least_gap(self) -> float:
        return min(self.accuracy - 1, 0.0)

    def is_met(self, scores: Scores) -> bool:
        return scores.accuracy >= self.accuracy


@dataclass(frozen=True)
class Judge:
    """Holds plans to a floor, or else to the accuracy of the user's model."""

    evaluator: Evaluator
    floor: Floor | None
    before: Scores | None = None  # of the user's quantized model
    original: ReferenceOutputs | None = None  # that model's outputs
    min_similarity: float | None = None
    start: Scores | None = None  # of the plan that moves for speed begin from

    def starting_from(self, scores: Scores) -> "Judge":
        """Return the judge of further moves, once repairs and new scales have had their turn."""
        return replace(self, start=scores)

    @property
    def least_accuracy(self) -> float:
        return self.floor.accuracy if self.floor else float(self._limits().min())

    def similarity(self, plan: Plan) -> float:
        """Return the built-in measure of a plan against the user's quantized model."""
        assert self.original
        return self.original.score(self.evaluator.simulator(plan), self.evaluator.held_out).accuracy

    def is_similar(self, plan: Plan) -> bool:
        return self.min_similarity is None or self.similarity(plan) >= self.min_similarity

    def refusal(self, plan: Plan) -> str | None:
        """Return "similarity" or "accuracy" for a plan that loses too much of that."""
        if not self.is_similar(plan):
            return "similarity"
        scores = self.evaluator.score_if_finite(plan)
        return None if scores and self._is_accurate(scores) else "accuracy"

    def _is_accurate(self, scores: Scores) -> bool:
        assert self.start
        if self.floor:
            allowed = max(self.floor.gap(self.start), 0)
            return self.floor.is_met(scores) and self.floor.gap(scores) <= allowed
        keeps_parts = bool((scores.judged.mean(0) >= self._limits()).all())
        return keeps_parts and not _loses_top1(scores, self._baseline())

    def _baseline(self) -> Scores:
        """Return the scores to keep. Where repairs lost accuracy for good, it is what they left."""
        assert self.before and self.start
        return self.start if is_worse(self.start, self.before) else self.before

    def _limits(self) -> Array:
        assert self.before and self.start
        limits = _lowest_allowed(self.before)
        if self._baseline() is not self.before:
            limits = np.minimum(limits, self.start.judged.mean(0))
        if self.start.metric is None:
            limits = np.maximum(limits, np.minimum(_lowest_allowed(self.start), _SOUND))
        return limits


def speed_verdict(effect: Effect) -> str:
    """Return "faster", "slower", "same" or "needs-timing", for a change to some kernels or all."""
    winner = ranking.judge(effect.before, effect.after).winner
    return {"a": "slower", "b": "faster"}.get(winner, winner)


def is_worse(scores: Scores, baseline: Scores) -> bool:
    """Tell whether any part of an output, or the top-1 agreement, has noticeably fallen."""
    has_fallen = bool((scores.judged.mean(0) < _lowest_allowed(baseline)).any())
    return has_fallen or _loses_top1(scores, baseline)


def _lowest_allowed(scores: Scores) -> Array:
    """Return the limit for each part, or for the user's metric, whose scale is its own."""
    means = scores.judged.mean(0)
    return np.asarray(means - TOLERANCE * np.maximum(np.abs(means), 1))


def _loses_top1(scores: Scores, baseline: Scores) -> bool:
    """Tell whether more is lost than the close calls that any rounding flips, either way."""
    for name, before in baseline.top1.items() if scores.metric is None else ():
        change = scores.top1[name] - before
        noise = _STANDARD_ERRORS * math.sqrt(float(change @ change))
        if -change.sum() > max(noise, TOLERANCE * len(change)):
            return True
    return False
