"""Gives layers more bits until a floor is met: first those that lose most for what they save.

From 4 bits a layer goes to 8, and from there to float.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trtregions.accuracy.evaluator import Evaluator
from trtregions.accuracy.scores import MEASURED, Scores
from trtregions.accuracy.sensitivity import telling_batches
from trtregions.errors import AccuracyError
from trtregions.plan.plan import Plan, Reason
from trtregions.search.bracket import Bracket
from trtregions.search.context import Context
from trtregions.search.floor import Floor
from trtregions.search.history import FallbackTrial
from trtregions.search.tracker import Stage
from trtregions.search.units import Unit, ranked, units_of, with_their_attention

_MOST_SECOND_CHANCES, _MOST_GUIDED_TRIALS = 4, 4
_FEWEST_BATCHES, _SHARE_OF_BATCHES = 4, 8  # An estimate takes one in so many.
_NO_RANGE = Reason("no-range", "The data gives their input no range, since it is always 0.")
_UNREACHED = Reason("no-range", "They lie in a branch that the data never takes.")


class Fallback(NamedTuple):
    """A plan with some units in more bits."""

    plan: Plan
    scores: Scores
    widened: Sequence[Unit] = ()
    trials: Sequence[FallbackTrial] = ()


def without_uncalibrated(plan: Plan, unreached: Container[str]) -> Plan:
    """Return to float the new 8-bit layers that have no range, or that the data never reaches."""

    def lacks_data(unit: Unit) -> bool:
        is_unseen = any(node.key in unreached for node in unit.nodes)
        activations = [q for q in unit.quantizers if plan.graph.is_activation(q.tensor)]
        new = (each for each in activations or unit.quantizers if not each.site)
        return any(is_unseen or each.group.scale is None for each in new)

    units = units_of(plan, ())
    floated = with_their_attention(units, list(filter(lacks_data, units)))
    nodes = [node.key for unit in floated for node in unit.nodes]
    plan = plan.without(each for unit in floated for each in unit.quantizers)
    return plan.explain({key: _UNREACHED if key in unreached else _NO_RANGE for key in nodes})


def meet_floor(plan: Plan, evaluator: Evaluator, floor: Floor, context: Context) -> Fallback:
    """Return the fewest layers to float that meet the floor, or raise an AccuracyError."""
    best = Fallback(plan, evaluator.score(plan))
    if floor.gap(best.scores) > 0:
        context.say("trying each layer", Stage.RANKING)
        units = ranked(
            units_of(plan, context.protected), plan, best.scores, evaluator, floor, context
        )
        best = _FallbackSearch(best, units, evaluator, floor, context).run()
        if context.pruner and (lean := context.pruner.pruned(best.plan)) is not best.plan:
            scores = evaluator.score(lean)
            if floor.gap(scores) <= max(floor.gap(best.scores), 0):
                best = best._replace(plan=lean, scores=scores)
    if missed := floor.missed(best.scores):
        raise AccuracyError(
            f"{missed.label} cannot be met: with every layer that may be edited in float, "
            f"{missed.name} is {missed.figure.mean:.6g}. No model was written. Check that the "
            "reference is this model's float original, loosen --keep, or ask for less."
        )
    return best


def meet_floor_in_4_bits(
    plan: Plan, in_8_bits: Plan, evaluator: Evaluator, floor: Floor, context: Context
) -> Fallback:
    """Return the fewest 4-bit layers to what they have in `in_8_bits`, which meets the floor."""
    best = Fallback(plan, evaluator.score(plan))
    units = [replace(unit, follows=None) for unit in units_of(plan, ()) if unit.bits == 4]
    if floor.gap(best.scores) <= 0 or not units:
        return best
    context.say("trying each layer", Stage.RANKING)
    units = ranked(units, plan, best.scores, evaluator, floor, context)
    return _FallbackSearch(best, units, evaluator, floor, context, in_8_bits).run()


class _FallbackSearch:
    """Finds the units to take out of a plan. They go to float, or to what they have in `wider`."""

    def __init__(
        self,
        start: Fallback,
        units: list[Unit],
        evaluator: Evaluator,
        floor: Floor,
        context: Context,
        wider: Plan | None = None,
    ) -> None:
        self._start, self._units, self._evaluator, self._wider = start, units, evaluator, wider
        self._floor, self._say, self._pruner = floor, context.say, context.pruner
        self._seen = [(start.widened, start.scores.accuracy)]
        self._few = _few_batches(start.scores)

    def run(self) -> Fallback:
        """Return the best choice. It has every unit widened, if nothing less meets the floor."""
        best = self._pruned(self._shortest_prefix())
        kept_ms = _saved_ms(best.widened)
        trials = [
            FallbackTrial(sum(len(u.nodes) for u in units), accuracy, _saved_ms(units) - kept_ms)
            for units, accuracy in self._seen
        ]
        return best._replace(trials=trials)

    def _shortest_prefix(self) -> Fallback:
        """Find the fewest of the first units that meet the floor.

        Estimates from a few batches say where to look, and only a run on all of them decides.
        """
        units, floor = self._units, self._floor
        removed = np.cumsum([0.0, *(max(unit.loss, 1e-12) for unit in units)])
        bracket = Bracket(removed, 0, floor.gap(self._start.scores), len(units), floor.least_gap)
        tried, latest = {0: self._start}, self._start.scores

        def measured(count: int) -> float:
            tried[count] = self._try(units[:count])
            if (gap := floor.gap(tried[count].scores)) > 0 and self._pruner:
                # Whatever meets the floor will have more in float than this.
                self._pruner.require_gain(tried[count].plan)
            return gap

        def estimated(count: int) -> float:
            return self._estimated_gap(units[:count], latest)

        for _ in range(_MOST_GUIDED_TRIALS if self._few else 0):
            count = bracket.closed(estimated).high
            if count in tried:
                return tried[count]
            bracket, latest = bracket.with_gap(count, measured(count)), tried[count].scores
            if floor.gap(latest) > 0 >= floor.gap(latest._replace(task=None)):
                break  # The task is what falls short, and a few batches say little of that.
        count = bracket.closed(measured).high
        return tried.get(count) or self._try(units)

    def _pruned(self, best: Fallback) -> Fallback:
        """Quantize some units again, since a late, large gain can make an earlier one needless."""
        chances, gap, steps = _MOST_SECOND_CHANCES, self._floor.gap(best.scores), [best.widened]
        for unit in sorted(best.widened, key=lambda unit: -unit.saved_ms):
            rest = [other for other in steps[-1] if other is not unit]
            if not chances or unit.loss > -2 * gap or not rest:
                continue
            if len(with_their_attention(self._units, rest)) == len(rest):
                chances -= 1
                if (new := self._estimated_gap(rest, best.scores)) <= 0:
                    gap = new
                    steps.append(rest)
        while count := len(steps) - 1:
            if self._floor.gap((trial := self._try(steps[count])).scores) <= 0:
                return trial
            del steps[count // 2 + 1 :]
        return best

    def _estimated_gap(self, units: Sequence[Unit], like: Scores) -> float:
        """Return the gap with these units widened: from a few batches, where those can tell."""
        plan, _ = self._widened(units)
        if not self._few:
            return self._floor.gap(self._evaluator.score(plan))
        return self._floor.gap(like.scaled_to(self._evaluator.glance(plan, self._few)))

    def _try(self, units: Sequence[Unit]) -> Fallback:
        plan, widened = self._widened(units)
        scores = self._evaluator.score(plan)
        self._seen.append((widened, scores.accuracy))
        if self._floor.gap(scores) <= 0:
            self._say.reached(scores.accuracy)
        return Fallback(plan, scores, widened)

    def _widened(self, units: Sequence[Unit]) -> tuple[Plan, list[Unit]]:
        widened, wider = with_their_attention(self._units, units), self._wider
        count = sum(len(unit.nodes) for unit in widened)
        self._say(f"trying {count} operators in {'8 bits' if wider else 'float'}", Stage.FALLBACK)
        reasons = {n.key: Reason("accuracy", unit.reason) for unit in widened for n in unit.nodes}
        plan = self._start.plan.without(each for unit in widened for each in unit.quantizers)
        return plan.borrow(wider, reasons) if wider else plan.explain(reasons), widened


def _few_batches(scores: Scores) -> list[int]:
    """Return the batches to estimate from. A metric or a count of labels needs them all."""
    count = len(set(scores.batches.tolist()))
    few = max(count // _SHARE_OF_BATCHES, _FEWEST_BATCHES)
    is_smooth = not scores.metric and (scores.labels <= MEASURED).all()
    return telling_batches(scores)[:few] if is_smooth and count >= 2 * few else []


def _saved_ms(units: Sequence[Unit]) -> float:
    return sum(unit.saved_ms for unit in units)
