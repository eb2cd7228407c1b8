"""The tuner's builds: counted against a budget, and replayed from the journal."""

from collections.abc import Callable
from dataclasses import dataclass

from trtregions.engine.layers import EngineInfo
from trtregions.engine.progress import Progress
from trtregions.errors import BackendError, BuildError, UnfinishedBuildError
from trtregions.graph.model import Graph
from trtregions.match.attribute import attribute
from trtregions.match.attribution import Attribution
from trtregions.optimize.journal import Journal
from trtregions.predict.deployed import as_deployed
from trtregions.targets.target import Target


@dataclass
class Builds:
    build: Callable[[Graph, Progress, bool], EngineInfo]  # The first failure is explained.
    target: Target
    journal: Journal
    progress: Progress
    left: int
    made: int = 0

    def attempt(self, graph: Graph, what: str) -> Attribution | None:
        try:
            return self.measure(graph, what)
        except BuildError:
            return None

    def measure(self, graph: Graph, what: str) -> Attribution:
        self.made, self.left = self.made + 1, self.left - 1
        step, key = f"build {self.made}: {what}", graph.fingerprint()
        self.progress(step)
        outcome = self.journal.recall(key)
        if outcome is None:
            try:
                outcome = self.build(graph, lambda _: self.progress(step), self.made == 1)
            except UnfinishedBuildError as error:
                if self.made == 1:
                    raise
                # Callers take a BuildError for a verdict on the edits, so this must not be one.
                raise BackendError(
                    f"{error}\nNo edit is blamed for that. Run it again to go on from here."
                ) from None
            except BuildError as error:
                if self.made == 1:
                    raise
                outcome = error
            self.journal.record(key, outcome)
        if isinstance(outcome, BuildError):
            raise outcome
        if outcome.evidence.unbuilt:
            graph = graph.with_input_shapes(outcome.input_shapes)
        return as_deployed(attribute(graph, outcome, self.target))
