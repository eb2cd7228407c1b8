"""Gives layers more bits until a floor is met: first those that lose most for what they save.

From 4 bits a layer goes to 8, and from there to float.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trtregions.accuracy.evaluator import Evaluator
from trtregions.errors import AccuracyError
from trtregions.metrics.scores import Scores
from trtregions.plan.plan import Plan, Reason
from trtregions.search.bracket import Bracket
from trtregions.search.context import Context
from trtregions.search.floor import Floor
from trtregions.search.forecast import forecast
from trtregions.search.history import FallbackTrial
from trtregions.search.tracker import Stage
from trtregions.search.trials import Trials
from trtregions.search.units import Unit, ranked, settled, units_of, with_their_attention

_MOST_SECOND_CHANCES, _FEWEST_AT_ONCE = 4, 3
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
        units = units_of(plan, context.protected)
        best = _FallbackSearch(best, units, evaluator, floor, context).run()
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
        context.say("trying each layer", Stage.RANKING)
        self._start, self._evaluator, self._wider = start, evaluator, wider
        self._target = context.builds.target
        self._forecast = forecast(start.plan, self._target)
        self._units = ranked(units, self._forecast, start.scores, evaluator, floor)
        self._floor, self._say, self._pruner = floor, context.say, context.pruner
        self._trials = Trials(evaluator, floor, start.scores)
        self._tried = [(start.plan, start.widened)]

    def run(self) -> Fallback:
        """Return the best choice. It has every unit widened, if nothing less meets the floor."""
        best = self._trimmed(self._pruned(*self._shortest_prefix()))
        gain, kept_ms = best.scores.accuracy - self._start.scores.accuracy, _saved_ms(best.widened)
        widened = settled(best.widened, self._forecast, forecast(best.plan, self._target), gain)
        scale = _saved_ms(widened) / kept_ms if kept_ms else 1.0
        trials = {
            FallbackTrial(_count(units), scores.accuracy, (_saved_ms(units) - kept_ms) * scale)
            for plan, units in self._tried
            if (scores := self._evaluator.known_scores(plan))
        }
        return Fallback(self._explained(best.plan, widened), best.scores, widened, sorted(trials))

    def _shortest_prefix(self) -> tuple[Fallback, list[Unit]]:
        """Find the fewest of the first units that meet the floor, and those that closed the gap."""
        units, floor = self._units, self._floor
        removed = np.cumsum([0.0, *(max(unit.loss, 1e-12) for unit in units)])
        price = np.cumsum([0.0, *(unit.price for unit in units)])
        gap = floor.gap(self._start.scores)
        bracket = Bracket(removed, price, 0, gap, len(units), floor.least_gap)

        def gap_at(count: int) -> float:
            plan, _ = self._widened(units[:count])
            if (gap := self._trials.gap(plan)) > 0 and self._pruner:
                self._pruner.require_gain(plan)  # What meets the floor has more in float.
            return gap

        while True:
            closed = bracket.closed(gap_at)
            count = closed.high
            best = self._confirmed(units[:count])
            if (gap := floor.gap(best.scores)) <= 0 or count == len(units):
                return best, units[closed.low : count]
            bracket = bracket.with_gap(count, gap)

    def _pruned(self, best: Fallback, last: Container[Unit]) -> Fallback:
        """Quantize some units again, since a large gain by the `last` can make others needless.

        All that fit into the room under the floor go at once. A loss may be overestimated, so
        until a trial fails, a single unit may have twice the room.
        """
        refused: set[Unit] = set()
        share, benefit = 1.0, 2.0
        for _ in range(_MOST_SECOND_CHANCES):
            room = -self._floor.gap(best.scores)
            free = [u for u in best.widened if u not in refused and self._is_free(u, best.widened)]
            chosen = _cheapest([unit for unit in free if unit not in last], share * room)
            if len(chosen) < _FEWEST_AT_ONCE:
                fitting = (unit for unit in free if unit.loss <= benefit * room)
                chosen = sorted(fitting, key=lambda unit: -unit.saved_ms)[:1]
            rest = [unit for unit in best.widened if unit not in chosen]
            if not chosen or not rest:
                break
            seems_fine = self._trials.gap(self._widened(rest)[0]) <= 0
            if seems_fine and self._floor.gap((trial := self._confirmed(rest)).scores) <= 0:
                best = trial
            elif chosen[1:]:
                share = sum(unit.loss for unit in chosen) / room / 2
            else:
                refused, benefit = refused | {*chosen}, 1.0
        return best

    def _trimmed(self, best: Fallback) -> Fallback:
        """Take out the pairs that no longer pay, unless that misses the floor."""
        lean = self._pruner.pruned(best.plan) if self._pruner and not self._wider else best.plan
        scores = self._evaluator.score(lean)
        is_fine = self._floor.gap(scores) <= max(self._floor.gap(best.scores), 0)
        return best._replace(plan=lean, scores=scores) if is_fine else best

    def _is_free(self, unit: Unit, widened: Sequence[Unit]) -> bool:
        """Tell whether a unit can be quantized while the others stay as they are."""
        rest = [other for other in widened if other is not unit]
        return len(with_their_attention(self._units, rest)) == len(rest)

    def _confirmed(self, units: Sequence[Unit]) -> Fallback:
        plan, widened = self._widened(units)
        scores = self._trials.confirm(plan)
        if self._floor.gap(scores) <= 0:
            self._say.reached(scores.accuracy)
        return Fallback(plan, scores, widened)

    def _widened(self, units: Sequence[Unit]) -> tuple[Plan, list[Unit]]:
        widened, wider = with_their_attention(self._units, units), self._wider
        step = f"trying {_count(widened)} operators in {'8 bits' if wider else 'float'}"
        self._say(step, Stage.FALLBACK)
        plan = self._start.plan.without(each for unit in widened for each in unit.quantizers)
        plan = self._explained(plan, widened)
        self._tried.append((plan, widened))
        return plan, widened

    def _explained(self, plan: Plan, widened: Sequence[Unit]) -> Plan:
        reasons = {n.key: Reason("accuracy", unit.reason) for unit in widened for n in unit.nodes}
        return plan.borrow(self._wider, reasons) if self._wider else plan.explain(reasons)


def _cheapest(units: Sequence[Unit], room: float) -> list[Unit]:
    """Return the units that save time for the least loss, as far as their losses fit `room`."""
    paying = sorted((u for u in units if u.saved_ms), key=lambda unit: unit.loss / unit.price)
    return paying[: np.searchsorted(np.cumsum([unit.loss for unit in paying]), room)]


def _count(units: Sequence[Unit]) -> int:
    return sum(len(unit.nodes) for unit in units)


def _saved_ms(units: Sequence[Unit]) -> float:
    return sum(unit.saved_ms for unit in units)
