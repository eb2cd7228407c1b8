"""Measures plans against a reference, on the user's data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from trtregions.accuracy import faults, sensitivity
from trtregions.accuracy.options import MeasureOptions
from trtregions.accuracy.originals import original_weights
from trtregions.accuracy.plausibility import require_plausible
from trtregions.accuracy.ranges import Distribution, measure_distributions
from trtregions.accuracy.reference import ReferenceOutputs
from trtregions.accuracy.scores import MetricValues, Scores
from trtregions.accuracy.simulator import Simulator
from trtregions.data.samples import Samples
from trtregions.data.split import Split
from trtregions.errors import InputError
from trtregions.graph.model import Graph
from trtregions.plan.float_model import Quantizer
from trtregions.plan.lift import lift
from trtregions.plan.plan import Plan
from trtregions.qdq.blockers import is_quantized

_BATCHES_TO_VET = 4


class Store(Protocol):
    """Keeps measurements, so that a stopped run need not make them again."""

    def remembered(self, key: str, measure: Callable[[], Any]) -> Any:
        """Return what is stored under `key`, or else store what `measure` gives, which is JSON."""


class Evaluator:
    """Holds the data and the reference's outputs, and scores plans against them."""

    def __init__(self, reference: ReferenceOutputs, store: Store | None = None) -> None:
        self.reference, self.samples, self.split = reference, reference.samples, reference.split
        # Nothing shows whether a user's metric has changed since an earlier run.
        self._store = None if reference.metric else store
        self._latest: Simulator | None = None  # whose rounded weights the next plan may share

    def score(self, plan: Plan) -> Scores:
        """Score a plan on the batches that a search may see."""

        def measure() -> Scores:
            return self.reference.score(self.simulator(plan), self.split.search)

        if not self._store:
            return measure()
        return Scores.from_json(self._remembered(plan, "scores", lambda: measure().to_json()))

    def test(self, plan: Plan) -> Scores:
        """Score a plan for the report: on the test batches, or on the only one that there is."""
        self._latest = None
        return self.reference.score(Simulator(plan), self.split.test or self.split.search)

    def metric_of_reference(self) -> MetricValues | None:
        """Return what the reference itself gets from the user's metric, if that is defined."""
        reference, batches = self.reference, self.split.search
        if not reference.metric:
            return None
        try:
            return reference.score_outputs(batches, map(reference.expected, batches)).metric
        except InputError:  # PSNR, for one, is infinite there.
            return None

    def score_if_finite(self, plan: Plan) -> Scores | None:
        try:
            return self.score(plan)
        except faults.NotFiniteError:
            return None

    def simulator(self, plan: Plan) -> Simulator:
        self._latest = self._latest.for_plan(plan) if self._latest else Simulator(plan)
        return self._latest

    def distributions(self, plan: Plan, axes: Mapping[str, int | None]) -> dict[str, Distribution]:
        """Measure how tensors' float values are spread, on the batches that may set scales."""
        if not axes:
            return {}
        return measure_distributions(Simulator.exact(plan), self.samples, self.split.scales, axes)

    def losses(
        self,
        plan: Plan,
        groups: Sequence[Sequence[Quantizer]],
        scores: Scores,
        watched: Sequence[int] = (),
    ) -> list[sensitivity.Loss]:
        """Measure what each group of quantizers loses alone. `scores` are those of `plan`."""
        batches = sensitivity.telling_batches(scores, watched)

        def measure() -> list[Any]:
            found = sensitivity.losses(plan, self.reference, groups, batches, watched)
            return [loss[1:] for loss in found]

        edges = [[plan.edges[quantizer] for quantizer in group] for group in groups]
        values = self._remembered(plan, (batches, edges, watched), measure)
        return [sensitivity.Loss(group, *own) for group, own in zip(groups, values, strict=True)]

    def _remembered(self, plan: Plan, question: object, measure: Callable[[], Any]) -> Any:
        if not self._store:
            return measure()
        key = plan.fingerprint(), self.samples.digest, self.reference.digest, question
        return self._store.remembered(repr(key), measure)


def reference_for(
    plan: Plan, reference: Graph | None, samples: Samples, split: Split, options: MeasureOptions
) -> tuple[ReferenceOutputs, Plan, list[str]]:
    """Run the float model that `plan` is to be measured against.

    Without `reference`, that is the plan's own model with nothing rounded. The results are its
    outputs, the plan with the reference's weights where it has only codes, and notes for the user.
    """
    notes, has_codes = list(samples.notes), bool(plan.model.stored_weights)
    if plan.model.source.has_activation_qdq:
        seen = faults.extremes(Simulator.exact(plan), samples, split.scales[:_BATCHES_TO_VET])
        require_plausible(plan.model.source, seen, samples[split.scales[0]])
    simulator = Simulator.exact(lift(reference) if reference else plan)
    outputs = ReferenceOutputs(simulator, plan.graph, samples, split, options)
    if has_codes and reference:
        plan = _with_original_weights(plan, simulator.plan, outputs, split.scales[:2])
    elif has_codes:
        notes.append(
            "Weights are stored quantized, so what they have lost does not show. "
            "Give the float model with --reference."
        )
    if reference and is_quantized(reference):
        notes.append("The reference has Q/DQ itself, and was run without it.")
    return outputs, plan, notes


def _with_original_weights(
    plan: Plan, reference: Plan, outputs: ReferenceOutputs, batches: Sequence[int]
) -> Plan:
    """Adopt the reference's weights, unless that does harm, as where a quantizer rescaled them."""
    restored = replace(plan, weights=original_weights(plan, reference))
    if not restored.weights:
        return plan
    with_them, without = (
        outputs.score(Simulator.exact(each), batches).by_part.min() for each in (restored, plan)
    )
    return restored if with_them >= without else plan
