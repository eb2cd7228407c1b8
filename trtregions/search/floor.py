"""Says what accuracy is due, and how far some scores are from it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trtregions.accuracy.evaluator import Evaluator
from trtregions.errors import InputError
from trtregions.metrics.bounds import Observations
from trtregions.metrics.scores import MetricValues, Scores
from trtregions.metrics.tasks.tally import FIGURES, ROUNDING, USUAL_FLOORS

USUAL_ACCURACY = 0.99
_LEAST_ROOM = 1e-3
_LARGE_TEST, _FEWEST_FRESH = 32, 4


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

    The search aims at a lower bound that meets them, since it picks what passed on its samples.
    """

    accuracy: float | None
    agreement: float | None = None  # None for the task's usual floor, unless there is a metric
    float_metric: MetricValues | None = None  # what the reference itself gets
    tests: float = 1.0  # the test samples for each one that the search has
    fresh: frozenset[int] = frozenset()  # where some of its batches set scales, the others

    @classmethod
    def of(cls, accuracy: float | None, agreement: float | None, evaluator: Evaluator) -> "Floor":
        """Return the floor, or raise an InputError if it is on a task that the model lacks."""
        if agreement and not evaluator.reference.measure.task:
            raise InputError(
                "--min-agreement needs a task, and the outputs are judged as plain values. Name "
                "one with --task, or use --min-accuracy alone."
            )
        scales, search, test = evaluator.split
        fresh = frozenset(search) - set(scales) if set(search) & set(scales) else frozenset()
        metric = evaluator.metric_of_reference()
        return cls(accuracy, agreement, metric, len(test) / len(search), fresh)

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

    def gap(self, scores: Scores) -> float:
        """Return how far the aim is missed, in units of accuracy. It is negative where passed."""
        gaps = (self._gap(demand, scores) * self.weight(demand) for demand in self.demands(scores))
        return max([*gaps, *self._fresh_gaps(scores)], default=self.least_gap)

    @property
    def least_gap(self) -> float:
        """The gap of a model that loses nothing."""
        return min((USUAL_ACCURACY if self.accuracy is None else self.accuracy) - 1, 0.0)

    def weight(self, demand: Demand) -> float:
        """Return what a loss of this figure is worth in accuracy, by the room that each has."""
        if demand.group is None:
            return 1.0
        return max(-self.least_gap, _LEAST_ROOM) / max(1 - demand.least, _LEAST_ROOM)

    def open_task_demands(self, scores: Scores) -> list[Demand]:
        """Return the demands on the task whose aim these scores miss."""
        on_task = (demand for demand in self.demands(scores) if demand.group is not None)
        return [demand for demand in on_task if self._gap(demand, scores) > 0]

    def is_bound_by_task(self, scores: Scores) -> bool:
        """Tell whether the task's figure is further from its aim than accuracy is."""
        return self.gap(scores) > self.gap(scores._replace(task=None))

    def _fresh_gaps(self, scores: Scores) -> Iterator[float]:
        """Yield the measure's gaps without the samples that set scales, which nothing clips."""
        fresh = self.fresh.intersection(scores.batches.tolist())
        if self.accuracy is None or scores.metric or len(fresh) < _FEWEST_FRESH:
            return
        for figure in scores.of_batches(fresh).parts():
            if figure.counts is None:
                yield self.accuracy - self._aim(figure, len(scores.batches))

    def _aim(self, figure: Observations, count: int) -> float:
        """Return the bound that a measured figure is held to, if the search has `count` samples.

        It is a little below what the test will likely give. For a small test that would cost too
        many layers, so it allows only for the spread that the search's own samples show.
        """
        if (tests := round(count * self.tests)) >= _LARGE_TEST:
            low = figure.lower(tests * 3 // 4)
        else:
            low = figure._replace(is_likeness=False).lower(min(count, _LARGE_TEST))
        return figure.mean if low is None else low

    def _gap(self, demand: Demand, scores: Scores) -> float:
        figure, plain = demand.figure, demand.shortfall
        if demand.is_usual:
            return plain
        has_metric = demand.group is None and scores.metric
        own = self.float_metric if has_metric else None
        if figure.counts is None:
            # The float model's own ups and downs are nothing that a plan can mend.
            if own and len(own.values) == len(figure.values) and np.ptp(own.values) > ROUNDING:
                figure = Observations(figure.values - own.values + own.values.mean())
            return max(plain, demand.least - self._aim(figure, len(figure.values)) - ROUNDING)
        # Few counts cannot show a high floor. The most to ask is that none is lost.
        ideal = own.observations() if own else figure.perfect()
        low, best = figure.lower() or 0.0, ideal.lower() or 0.0
        return plain if low >= best - ROUNDING else max(plain, min(demand.least, best) - low)
