"""Builds a search's plans, against a budget, and replays those that the journal has."""

from typing import NamedTuple

from trtregions.cost.anchor import anchor_to, on_anchor
from trtregions.cost.ranking import Meter
from trtregions.cost.records import Signals
from trtregions.engine.deployment import for_baseline, typed_for
from trtregions.engine.layers import EngineInfo
from trtregions.engine.measurements import given_measurement
from trtregions.engine.options import BuildOptions
from trtregions.errors import BackendError, BuildError, UnfinishedBuildError
from trtregions.evidence import build as evidence
from trtregions.graph.model import Graph
from trtregions.match.attribute import attribute
from trtregions.match.attribution import Attribution
from trtregions.plan.lower import Lowered, lower
from trtregions.plan.plan import Plan
from trtregions.predict.deployed import as_deployed
from trtregions.search.journal import Journal
from trtregions.search.tracker import Stage, Tracker
from trtregions.targets.target import Target


class Built(NamedTuple):
    """A plan as a model, with the engine that the deployed compiler makes of it."""

    lowered: Lowered
    engine: Attribution
    options: BuildOptions  # that it was built with

    @property
    def plan(self) -> Plan:
        return self.lowered.plan

    def signals(self) -> Signals:
        return Meter(self.engine).whole()


class Builds:
    """Lowers and builds plans. It is the only place where a search writes ONNX."""

    def __init__(
        self, options: BuildOptions, target: Target, journal: Journal, say: Tracker, budget: int
    ) -> None:
        self.options, self.target, self.left, self.made = options, target, budget, 0
        self._journal, self._say = journal, say
        self._measured = given_measurement(options)

    def attempt(self, plan: Plan, what: str) -> Built | None:
        """Build a plan, or return None if the compiler rejects it."""
        try:
            return self.build(plan, what)
        except BuildError:
            return None

    def build(self, plan: Plan, what: str) -> Built:
        """Build a plan, which the progress calls `what`. Raise a BuildError if it is rejected."""
        self.made, self.left = self.made + 1, self.left - 1
        step = f"build {self.made}: {what}"
        self._say(step, Stage.BUILD)
        lowered = lower(plan)
        graph, key = lowered.graph, lowered.model.fingerprint()
        options = self.options if plan.quantizers else for_baseline(self.options)
        target = typed_for(lowered.model, options, self.target)
        if (outcome := self._journal.recall(key)) is None:
            outcome = self._outcome(lowered.model, options, target, step)
            self._journal.record(key, outcome)
        if isinstance(outcome, BuildError):
            raise outcome
        if outcome.evidence.unbuilt:
            graph = graph.with_input_shapes(outcome.input_shapes)
        engine = as_deployed(attribute(graph, outcome, target))
        if self._measured and self.made == 1:  # It is the model that the user measured.
            engine = on_anchor(engine, anchor_to(self._measured, engine))
            self.target = self.target._replace(anchor=engine.target.anchor)
        return Built(lowered, engine, options)

    def _outcome(
        self, graph: Graph, options: BuildOptions, target: Target, step: str
    ) -> EngineInfo | BuildError:
        """Run the compiler. The first build has to succeed, and its failure is explained."""
        is_first = self.made == 1
        try:
            return evidence.build(
                graph,
                options,
                target,
                lambda _: self._say(step, Stage.BUILD),
                is_first,
                around_plugins=True,
            )
        except BuildError as error:
            if is_first:
                raise
            if isinstance(error, UnfinishedBuildError):
                # Callers take a BuildError for a verdict on the edits, so this must not be one.
                raise BackendError(
                    f"{error}\nNo edit is blamed for that. Run it again to go on from here."
                ) from None
            return error
