"""Keeps a new quantization to the parts that pay, and gives it up once it cannot win.

It only predicts kernels, so it needs neither scales, nor data, nor a build.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from trtregions.cost.changes import changes
from trtregions.cost.ranking import MIN_NOISE
from trtregions.graph import ops
from trtregions.plan.plan import Plan
from trtregions.search.forecast import Forecast, forecast
from trtregions.search.placement import REASONS, Placement
from trtregions.targets.target import Target

_MOST_ROUNDS, _MOST_SINGLE_TRIALS = 3, 6


class CannotWinError(Exception):
    """A format is estimated to be too slow, even with only the parts that pay."""

    def __init__(self, ratio: float) -> None:
        super().__init__(ratio)
        self.ratio = ratio  # of its time to FP16's


class _Run(NamedTuple):
    """Neighbouring 8-bit layers, and the time that they take more than in FP16."""

    layers: list[str]
    extra_ms: float


class Pruner:
    """Takes pairs out of the plans that come from one placement.

    `to_beat` is the share of FP16's time that a plan has to stay under. Without it, the format was
    asked for, so only the pairs go that no longer serve a layer.
    """

    def __init__(
        self, placement: Placement, fp16: Plan, target: Target, to_beat: float | None
    ) -> None:
        self._placement, self._fp16_plan, self._to_beat = placement, fp16, to_beat
        self._target = target

    def pruned(self, plan: Plan) -> Plan:
        """Return the plan without what does not pay. Raise CannotWinError if that is too slow."""
        plan = self._placement.trimmed(plan)
        if self._to_beat is None or not self._fp16.ms:
            return plan
        best = forecast(plan, self._target)
        for _ in range(_MOST_ROUNDS):
            if (better := self._without_losers(best)) is best:
                break
            best = better
        ratio = best.ms / self._fp16.ms
        if ratio >= self._to_beat or not best.lowered.plan.quantizers:
            raise CannotWinError(ratio)
        return best.lowered.plan

    def require_gain(self, plan: Plan) -> None:
        """Raise CannotWinError if neither this plan nor one with fewer pairs can win."""
        if self._to_beat is not None:
            self.pruned(plan)

    def require_faster(self, in_4_bits: Plan, in_8_bits: Plan, to_beat: float) -> None:
        """Raise CannotWinError unless a plan stays under this share of FP16's time, by its 4 bits.

        What its 8-bit layers can gain has been tried with that format.
        """
        if fp16_ms := self._fp16.ms:
            narrow, wide = (
                forecast(plan, self._target).ms / fp16_ms for plan in (in_4_bits, in_8_bits)
            )
            if narrow >= to_beat:
                raise CannotWinError(narrow)
            if wide - narrow < MIN_NOISE:
                raise CannotWinError(1.0)

    @cached_property
    def _fp16(self) -> Forecast:
        return forecast(self._fp16_plan, self._target)

    def _without_losers(self, start: Forecast) -> Forecast:
        """Return losing runs to float: the worst one by one, and then the rest at once.

        A cut through a chain of 8-bit kernels adds conversions, so each is predicted anew.
        """
        runs = sorted(_losing_runs(self._by_layer(start)), key=lambda run: -run.extra_ms)
        rest = [layer for run in runs[_MOST_SINGLE_TRIALS:] for layer in run.layers]
        best = start
        for layers in filter(None, [*(run.layers for run in runs[:_MOST_SINGLE_TRIALS]), rest]):
            plan = best.lowered.plan
            slow = {key: REASONS["not-faster"] for key in layers if key not in plan.float_reasons}
            trial = forecast(self._placement.trimmed(plan.explain(slow)), self._target)
            best = trial if trial.ms < best.ms else best
        return best

    def _by_layer(self, found: Forecast) -> list[_Run]:
        """Charge each difference from the FP16 engine to the nearest 8-bit layer."""
        engine, graph = found.engine, found.engine.graph
        layers = list(filter(engine.is_low_precision, graph.working_nodes(ops.CONV_MATMUL)))
        ranks, extra = [graph.rank[layer.id] for layer in layers], [0.0] * len(layers)
        for ours, theirs in changes(engine, self._fp16.engine)[0] if layers else ():
            at = graph.rank[ours.nodes[0].id] if ours.nodes else 0
            extra[min(range(len(layers)), key=lambda i: abs(ranks[i] - at))] += ours.ms - theirs.ms
        keys = map(found.lowered.source_key, layers)
        return [_Run([key], ms) for key, ms in zip(keys, extra, strict=True)]


def _losing_runs(steps: Sequence[_Run]) -> Iterator[_Run]:
    """Yield the stretches of consecutive steps that lose time together, none inside another."""
    pending = [steps]
    for part in pending:
        worst, start, total = (0.0, 0, 0), 0, 0.0
        for end, step in enumerate(part, 1):
            total += step.extra_ms
            if total <= 0:
                start, total = end, 0.0
            worst = max(worst, (total, start, end), key=lambda found: found[0])
        extra_ms, start, end = worst
        if extra_ms:
            yield _Run([layer for step in part[start:end] for layer in step.layers], extra_ms)
            pending += part[:start], part[end:]
