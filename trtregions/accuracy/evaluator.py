"""Measures plans against a reference, on the user's data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from trtregions.accuracy import faults, sensitivity
from trtregions.accuracy.reference import ReferenceOutputs
from trtregions.accuracy.screening import Stakes, screened_losses
from trtregions.errors import InputError
from trtregions.metrics.scores import MetricValues, Scores
from trtregions.plan.float_model import Quantizer
from trtregions.plan.plan import Plan
from trtregions.simulate.ranges import Distribution, measure_distributions
from trtregions.simulate.simulator import Simulator


class Store(Protocol):
    """Keeps measurements, so that a stopped run need not make them again."""

    def remembered(self, key: str, measure: Callable[[], Any]) -> Any:
        """Return what is stored under `key`, or else store what `measure` gives, which is JSON."""


class Evaluator:
    """Holds the data and the reference's outputs, and scores plans against them."""

    def __init__(
        self,
        reference: ReferenceOutputs,
        store: Store | None = None,
        survey: faults.Survey | None = None,
    ) -> None:
        self.reference, self.samples, self.split = reference, reference.samples, reference.split
        self._store, self._survey = store, survey
        self._scores: dict[str, Scores] = {}  # by the plan's fingerprint
        self._latest: Simulator | None = None  # whose rounded weights the next plan may share

    def score(
        self, plan: Plan, batches: Sequence[int] | None = None, is_trial: bool = False
    ) -> Scores:
        """Score a plan on the batches that a search may see, or on at least these of them.

        No batch runs twice for one plan. With a metric, all run at once. A trial is one of many
        plans that are much alike, so it runs from the checkpoints of those before it.
        """
        key, is_whole = plan.fingerprint(), batches is None or self.reference.metric
        known = self._scores.get(key)
        wanted = set(self.split.search if is_whole else batches or ())
        missing = sorted(wanted - set(known.batches.tolist() if known else ()))

        def measure() -> Scores:
            return self.reference.score(self.simulator(plan), missing, resumes=is_trial)

        if missing and self.reference.metric:  # It may have changed since an earlier run.
            self._scores[key] = measure()
        elif missing:
            new = Scores.from_json(self.remembered(plan, missing, lambda: measure().to_json()))
            self._scores[key] = Scores.joined([known, new]).in_order() if known else new
        return self._scores[key]

    def known_scores(self, plan: Plan) -> Scores | None:
        """Return a plan's scores, if it has run on all of those batches."""
        known = self._scores.get(plan.fingerprint())
        return known if known and self._is_complete(known) else None

    def complete_scores(self) -> list[Scores]:
        """Return the scores of every plan that has run on all of those batches."""
        return list(filter(self._is_complete, self._scores.values()))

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

    def score_if_finite(self, plan: Plan, batches: Sequence[int] | None = None) -> Scores | None:
        try:
            return self.score(plan, batches)
        except faults.NotFiniteError:
            return None

    def simulator(self, plan: Plan) -> Simulator:
        """Return a simulator of a plan. It holds only until the next call, which may change it."""
        latest, self._latest = self._latest, None
        if latest and latest.can_become(plan):
            latest.become(plan)
        else:
            latest = None  # Its weights go before the new ones come.
        self._latest = latest or Simulator(plan)
        return self._latest

    def exact(self, plan: Plan) -> Simulator:
        """Return a simulator that rounds nothing, and let go of the rounded weights meanwhile."""
        self._latest = None
        return Simulator.exact(plan)

    def extremes(self, plan: Plan) -> dict[str, faults.Extremes]:
        """Return the extremes of a float model's tensors.

        Test samples count too: one overflow is a fault, and no matter of chance.
        """
        if self._survey and self._is_twin(plan):
            return self._survey.extremes
        return faults.extremes(self.exact(plan), self.samples, self.split.all)

    def distributions(self, plan: Plan, axes: Mapping[str, int | None]) -> dict[str, Distribution]:
        """Measure how tensors' float values are spread, on the batches that may set scales."""
        if not axes:
            return {}
        return measure_distributions(self.exact(plan), self.samples, self.split.scales, axes)

    def losses(
        self,
        plan: Plan,
        groups: Sequence[Sequence[Quantizer]],
        scores: Scores,
        watched: Sequence[int] = (),
        stakes: Stakes | None = None,
    ) -> list[sensitivity.Loss]:
        """Estimate what each group of quantizers loses alone. `scores` are those of `plan`."""
        batches = sensitivity.telling_batches(scores, watched)

        def measure() -> list[Any]:
            exact, is_twin = self.exact(plan), self._is_twin(plan)
            experiment = sensitivity.Experiment(plan, exact, self.reference, watched, is_twin)
            found = screened_losses(experiment, groups, batches, stakes)
            return [loss[1:] for loss in found]

        edges = [[plan.edges[quantizer] for quantizer in group] for group in groups]
        question = batches, edges, watched, stakes
        values = measure() if self.reference.metric else self.remembered(plan, question, measure)
        return [sensitivity.Loss(group, *own) for group, own in zip(groups, values, strict=True)]

    def remembered(self, plan: Plan, question: object, measure: Callable[[], Any]) -> Any:
        """Return what `measure` gives, which is JSON, or what it gave an earlier run."""
        if not self._store:
            return measure()
        key = plan.fingerprint(), self.samples.digest, self.reference.digest, question
        return self._store.remembered(repr(key), measure)

    def _is_complete(self, scores: Scores) -> bool:
        return set(scores.batches.tolist()) == set(self.split.search)

    def _is_twin(self, plan: Plan) -> bool:
        """Tell whether a plan's model is the one that stood in for the reference."""
        return bool(self._survey and self._survey.model is plan.model)
