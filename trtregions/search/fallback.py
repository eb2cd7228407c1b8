"""Gives layers more bits until a floor is met: first those that lose most for what they save.

From 4 bits a layer goes to 8, and from there to float.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trtregions.accuracy.evaluator import Evaluator
from trtregions.accuracy.scores import Scores
from trtregions.accuracy.tasks.tally import USUAL_FLOORS
from trtregions.cost.gains import Gains
from trtregions.errors import AccuracyError
from trtregions.graph import dtypes, ops
from trtregions.graph.attention import attention_blocks
from trtregions.graph.disjoint import DisjointSets
from trtregions.graph.node import Node
from trtregions.graph.walks import origin
from trtregions.plan.float_model import Quantizer
from trtregions.plan.lower import outline
from trtregions.plan.plan import Plan, Reason
from trtregions.predict.deployed import predicted
from trtregions.search.context import Context
from trtregions.search.floor import Floor
from trtregions.search.history import FallbackTrial

_MOST_SECOND_CHANCES = 4
_LEAST_MS = 1e-6
_NO_RANGE = Reason("no-range", "The data gives their input no range, since it is always 0.")
_UNREACHED = Reason("no-range", "They lie in a branch that the data never takes.")


@dataclass(frozen=True, eq=False)
class Unit:
    """Quantizers that only pay together: of layers that share an input, or of attention."""

    quantizers: list[Quantizer]
    nodes: list[Node]
    follows: Node | None  # the 8-bit attention that cannot do without its pair
    loss: float = 0.0
    task_cost: str | None = None  # in words, where it harms the task
    saved_ms: float = 0.0

    @property
    def bits(self) -> int:
        return min(dtypes.bits(each.group.format.dtype) for each in self.quantizers)

    @property
    def reason(self) -> str:
        more = f", together with {len(self.nodes) - 1} more" if self.nodes[1:] else ""
        cost = self.task_cost or f"{self.loss:.2g} of accuracy"
        return (
            f"In {self.bits} bits, {self.nodes[0].name} cost {cost}{more}, "
            f"for {self.saved_ms:.2g} ms estimated."
        )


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

    units = _units(plan, ())
    floated = _with_their_attention(units, list(filter(lacks_data, units)))
    nodes = [node.key for unit in floated for node in unit.nodes]
    plan = plan.without(each for unit in floated for each in unit.quantizers)
    return plan.explain({key: _UNREACHED if key in unreached else _NO_RANGE for key in nodes})


def meet_floor(plan: Plan, evaluator: Evaluator, floor: Floor, context: Context) -> Fallback:
    """Return the fewest layers to float that meet the floor, or raise an AccuracyError."""
    best = Fallback(plan, evaluator.score(plan))
    if floor.gap(best.scores) > 0:
        context.say("trying each layer")
        units = _ranked(_units(plan, context.protected), best, evaluator, floor, context)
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
    units = [replace(unit, follows=None) for unit in _units(plan, ()) if unit.bits == 4]
    if floor.gap(best.scores) <= 0 or not units:
        return best
    context.say("trying each layer")
    units = _ranked(units, best, evaluator, floor, context)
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
        # Losses roughly add up, which says where to look; only a run decides.
        units, floor = self._units, self._floor
        removed = np.cumsum([0.0, *(max(unit.loss, 1e-12) for unit in units)])
        low, low_gap = 0, floor.gap(self._start.scores)
        high, high_gap, best = len(units), floor.least_gap, None
        for turn in range(len(units)):
            if high - low <= 1:
                break
            share = low_gap / max(low_gap - high_gap, low_gap)
            guess = int(
                np.searchsorted(removed, removed[low] + (removed[high] - removed[low]) * share)
            )
            count = min(
                max(guess if turn < 4 or turn % 2 else (low + high) // 2, low + 1), high - 1
            )
            trial = self._try(units[:count])
            if (gap := floor.gap(trial.scores)) <= 0:
                high, high_gap, best = count, gap, trial
            else:
                low, low_gap = count, gap
                if self._pruner:  # Whatever meets the floor will have more in float than this.
                    self._pruner.require_gain(trial.plan)
        return best or self._try(units)

    def _pruned(self, best: Fallback) -> Fallback:
        """Quantize some units again, since a late, large gain can make an earlier one needless."""
        chances = _MOST_SECOND_CHANCES
        for unit in sorted(best.widened, key=lambda unit: -unit.saved_ms):
            rest = [other for other in best.widened if other is not unit]
            fits = unit.loss <= -2 * self._floor.gap(best.scores)
            is_free = len(_with_their_attention(self._units, rest)) == len(rest)
            if chances and fits and rest and is_free:
                chances -= 1
                trial = self._try(rest)
                best = trial if self._floor.gap(trial.scores) <= 0 else best
        return best

    def _try(self, units: Sequence[Unit]) -> Fallback:
        widened, wider = _with_their_attention(self._units, units), self._wider
        count = sum(len(unit.nodes) for unit in widened)
        self._say(f"trying {count} operators in {'8 bits' if wider else 'float'}")
        reasons = {n.key: Reason("accuracy", unit.reason) for unit in widened for n in unit.nodes}
        plan = self._start.plan.without(each for unit in widened for each in unit.quantizers)
        plan = plan.borrow(wider, reasons) if wider else plan.explain(reasons)
        scores = self._evaluator.score(plan)
        self._seen.append((widened, scores.accuracy))
        return Fallback(plan, scores, widened)


def _saved_ms(units: Sequence[Unit]) -> float:
    return sum(unit.saved_ms for unit in units)


def _with_their_attention(every: Sequence[Unit], units: Sequence[Unit]) -> list[Unit]:
    """Add the attention blocks whose fused kernel needs one of these units' pairs."""
    needed, chosen = {unit.follows.id for unit in units if unit.follows}, set(units)
    return [u for u in every if u in chosen or any(node.id in needed for node in u.nodes)]


def _ranked(
    units: list[Unit], start: Fallback, evaluator: Evaluator, floor: Floor, context: Context
) -> list[Unit]:
    """Return the units, first those that lose the most accuracy for the time that they save."""
    plan, scores, lowered = start.plan, start.scores, outline(start.plan)
    gains = Gains(predicted(lowered.graph, context.builds.target._replace(compiler="tensorrt")))
    # Top-1 follows the built-in measure. A small class or a few objects need not.
    has_rare_things = scores.task and scores.task.kind in USUAL_FLOORS
    demands = floor.open_task_demands(scores) if has_rare_things else []
    watched = sorted({demand.group for demand in demands if demand.group is not None})
    losses = evaluator.losses(plan, [unit.quantizers for unit in units], scores, watched)
    weight = max(map(floor.weight, demands), default=0.0)
    ranked = []
    for unit, found in zip(units, losses, strict=True):
        sites = filter(None, map(lowered.site_of, unit.quantizers))
        saved_ms = gains.saved_ms(node for site in sites for node in gains.serves(site))
        loss = max(found.loss, found.distortion, weight * found.task_loss)
        cost = f"{found.task_loss:.2g} of {demands[0].name}" if found.task_loss else None
        ranked.append(replace(unit, loss=loss, task_cost=cost, saved_ms=saved_ms or 0.0))
    return sorted(ranked, key=lambda unit: -unit.loss / max(unit.saved_ms, _LEAST_MS))


def _units(plan: Plan, protected: Container[str]) -> list[Unit]:
    graph, sets, blocks = plan.graph, DisjointSets[object](), attention_blocks(plan.graph)
    quantizers = [each for each in plan.edges if not plan.touches(each, protected)]
    for block in blocks:
        sets.join([block.scores.id, block.context.id])
    for each in quantizers:
        sets.join([each, *(layer.id for layer in plan.layers(each))])
    members = defaultdict(list)
    for each in quantizers:
        members[sets.of(each)].append(each)
    contexts, units = {block.context.id for block in blocks}, []
    for own in members.values():
        nodes = [layer for each in own for layer in plan.layers(each)] or plan.readers(own[0])
        nodes = nodes or [plan.model.node(plan.edges[own[0]][0].node)]  # It is a model's output.
        writers = (origin(graph, each.tensor, ops.COMMUTING) for each in own)
        follows = next((writer for writer in writers if writer and writer.id in contexts), None)
        units.append(Unit(own, list({node.id: node for node in nodes}.values()), follows))
    return units
