"""Defines what every step of a search works with."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from trtregions.accuracy.evaluator import Evaluator
from trtregions.graph.node import Node
from trtregions.metrics.scores import Scores
from trtregions.plan.lower import Lowered
from trtregions.search.builds import Builds
from trtregions.search.history import SearchHistory
from trtregions.search.judge import Judge
from trtregions.search.pruning import Pruner
from trtregions.search.tracker import Tracker


@dataclass(frozen=True)
class Context:
    """The compiler, the judge and the record of one search."""

    builds: Builds
    judge: Judge | None  # None without data
    protected: frozenset[str]  # the keys of what --keep names, and of what lies in a function
    history: SearchHistory
    say: Tracker
    pruner: Pruner | None = None  # None where someone else placed the pairs

    @property
    def evaluator(self) -> Evaluator | None:
        return self.judge.evaluator if self.judge else None

    def starting_from(self, scores: Scores) -> "Context":
        """Return the context whose judge holds further moves to these scores."""
        return replace(self, judge=self.judge and self.judge.starting_from(scores))

    def protects(self, lowered: Lowered, nodes: Iterable[Node]) -> bool:
        return any(lowered.source_key(node) in self.protected for node in nodes)
