"""Records what a search did and tried, for its report."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from trtregions.cost.totals import Costs
from trtregions.graph.node import Node
from trtregions.match.attribution import Attribution
from trtregions.metrics.scores import Scores
from trtregions.plan.float_model import Edge
from trtregions.search.records import KeptEdit, SkippedEdit


class Point(NamedTuple):
    """One model in the trade of accuracy against time."""

    label: str
    accuracy: float | None
    estimated_ms: float | None
    measured_ms: float | None = None
    is_built: bool = True

    @classmethod
    def of(cls, label: str, engine: Attribution, scores: Scores | None) -> "Point":
        latency, accuracy = engine.engine.latency, scores.accuracy if scores else None
        return cls(label, accuracy, Costs.of(engine).estimated_ms(), latency and latency.median)


class FallbackTrial(NamedTuple):
    """A choice of layers in float whose accuracy was measured. Nothing was built for it."""

    float_layers: int
    accuracy: float
    extra_ms: float  # estimated, over the choice that was kept


@dataclass
class SearchHistory:
    """The edits that were kept and skipped, and the models on the way to the result."""

    kept: list[KeptEdit] = field(default_factory=list)
    skipped: list[SkippedEdit] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def branch(self) -> "SearchHistory":
        """Return a copy, for a search that may be given up."""
        return SearchHistory(**{name: list(items) for name, items in vars(self).items()})

    def keep(
        self,
        kind: str,
        nodes: Iterable[Node],
        reason: str,
        purpose: str,
        edges: Iterable[Edge] = (),
    ) -> None:
        """Record an edit that is not for speed, with the edges whose pairs it changes."""
        names = tuple(dict.fromkeys(node.name for node in nodes))
        self.kept.append(KeptEdit(kind, names, reason, None, purpose, _edges=tuple(edges)))

    def credit(
        self, count: int, accuracy_change: float | None, extra_ms: float | None = None
    ) -> None:
        """Give the last `count` edits the changes that were found for them together."""
        for index in range(len(self.kept) - count, len(self.kept)):
            self.kept[index] = replace(
                self.kept[index],
                accuracy_change=accuracy_change,
                extra_ms=extra_ms,
                measured_with=count - 1,
            )

    def add_trials(self, trials: Sequence[FallbackTrial], kept: Point, wider: str) -> None:
        """Place the fall-back's trials around the model that it chose."""
        self.points += [
            Point(
                f"{n} returned to {wider}", accuracy, kept.estimated_ms + extra_ms, is_built=False
            )
            for n, accuracy, extra_ms in trials
            if kept.estimated_ms and extra_ms and kept.estimated_ms + extra_ms > 0
        ]
