"""Defines the floors, and the one test of whether a plan is accurate enough."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from trtregions.metrics.bounds import CONFIDENCE, Observations
from trtregions.metrics.scores import MetricValues, Scores
from trtregions.metrics.tasks.tally import FIGURES, ROUNDING, USUAL_FLOORS

USUAL_ACCURACY = 0.99
_LEAST_ROOM = 1e-3
_STANDARD_ERRORS = NormalDist().inv_cdf(CONFIDENCE)


class Demand(NamedTuple):
    """One figure, and the floor that it has to meet."""

    name: str  # of the figure, as it stands in a sentence
    flag: str  # that sets the floor
    figure: Observations
    least: float
    is_usual: bool = False  # a task's floor that the user did not set, which needs no margin
    group: int | None = None  # of the task's tally

    @property
    def shortfall(self) -> float:
        """How far the mean is below the floor. A usual floor has to be passed, not only met."""
        return self.least - self.figure.mean + (ROUNDING if self.is_usual else -ROUNDING)

    @property
    def label(self) -> str:
        return f"{'The default ' if self.is_usual else ''}{self.flag} {self.least:g}"


@dataclass(frozen=True)
class Floor:
    """--min-accuracy and --min-agreement.

    The search picks what passes on its own samples, so it asks for a margin: a 95% bound on each
    mean has to meet the floor.
    """

    accuracy: float | None
    agreement: float | None = None  # None for the task's usual floor, unless there is a metric
    float_metric: MetricValues | None = None  # what the reference itself gets

    def demands(self, scores: Scores) -> list[Demand]:
        """Return every figure of these scores that has a floor."""
        found, tally = [], scores.task
        if self.accuracy is not None:
            found += [
                Demand("accuracy", "--min-accuracy", f, self.accuracy) for f in scores.figures()
            ]
        is_usual = self.agreement is None and not scores.metric
        least = USUAL_FLOORS.get(tally.kind) if tally and is_usual else self.agreement
        if not tally or not least:
            return found
        figures = [(FIGURES[tally.kind], tally.agreement(group), group) for group in tally.groups]
        if is_usual and (recall := tally.recall()):
            figures.append(("the share of the objects that are kept", recall, 0))
        flag = "--min-agreement"
        return found + [Demand(name, flag, f, least, is_usual, g) for name, f, g in figures]

    def missed(self, scores: Scores) -> Demand | None:
        """Return the demand that is missed by most, if any is."""
        missed = (demand for demand in self.demands(scores) if demand.shortfall > 0)
        return max(missed, key=lambda demand: demand.shortfall, default=None)

    def objection(self, scores: Scores) -> str | None:
        """Say which figure is below its floor, if any is."""
        if not (worst := self.missed(scores)):
            return None
        return f"{worst.name} is {worst.figure.mean:.4f}, below {worst.flag} {worst.least:g}"

    def is_met(self, scores: Scores) -> bool:
        """Tell whether every figure meets its floor with the margin that so few samples need."""
        return not self.unmet(scores)

    def unmet(self, scores: Scores) -> list[tuple[Demand, float]]:
        """Return the demands that are not met with that margin, each with a floor that would be."""
        shown = ((demand, self._shown(demand, scores)) for demand in self.demands(scores))
        return [(d, low) for d, low in shown if d.shortfall > 0 or low < d.least - ROUNDING]

    def watched_groups(self, scores: Scores) -> tuple[list[int], float]:
        """Return the task's groups that need a ranking of their own, and what their loss weighs.

        Top-1 follows the built-in measure. A small class or a few objects need not.
        """
        demands = [demand for demand, _ in self.unmet(scores) if demand.group is not None]
        if not demands or not scores.task or scores.task.kind not in USUAL_FLOORS:
            return [], 0.0
        accuracy = USUAL_ACCURACY if self.accuracy is None or scores.metric else self.accuracy
        rooms = [max(1 - least, _LEAST_ROOM) for least in (accuracy, demands[0].least)]
        return sorted({demand.group or 0 for demand in demands}), rooms[0] / rooms[1]

    def _shown(self, demand: Demand, scores: Scores) -> float:
        """Return the highest floor that a figure meets with its margin."""
        figure = demand.figure
        if demand.is_usual:
            return figure.mean
        own = self.float_metric if demand.group is None and scores.metric else None
        if figure.counts is not None:
            # Few counts cannot show a high floor. The most to ask is that none is lost.
            ideal = own.observations() if own else figure.perfect()
            low, best = figure.lower() or 0.0, ideal.lower() or 0.0
            return figure.mean if low >= best - ROUNDING else low
        if not scores.metric:
            # A few samples tell little of how losses vary, and it is about as much as their mean.
            return 1 - (1 - figure.mean) * (1 + _STANDARD_ERRORS / math.sqrt(len(figure.values)))
        # The float model's own ups and downs are nothing that a plan can change.
        if own and len(own.values) == len(figure.values) and np.ptp(own.values) > ROUNDING:
            figure = Observations(figure.values - own.values + own.values.mean())
        bound = figure._replace(is_likeness=False).lower()
        return figure.mean if bound is None else bound
