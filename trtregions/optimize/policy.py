"""Which edits the search may try, and which the data allows it to keep."""

from collections.abc import Hashable, Iterator, Sequence

from trtregions.accuracy.guard import Guard
from trtregions.accuracy.ranges import Spread, best_limit
from trtregions.engine.progress import Progress
from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.match.attribution import Attribution
from trtregions.optimize.remedies import Remedies
from trtregions.qdq.pairs import stored_type
from trtregions.rewrite.steps import Edit
from trtregions.rewrite.versions import Version
from trtregions.search.records import SkippedEdit


class Policy:
    def __init__(self, guard: Guard | None, locked: set[str], progress: Progress) -> None:
        self._guard, self._locked, self._progress = guard, locked, progress
        self._limits: dict[str, float | None] = {}
        self._peaks: dict[str, float] = {}  # the ranges to try where clipping loses accuracy
        self.doubts_every_pair = True  # and not only those that a finding names
        self.tried: set[Hashable] = set()
        self.floated: set[str] = set()  # the layers that are in float for accuracy
        self._made: set[tuple[str, tuple[str, ...]]] = set()
        self._wanted: set[Hashable] = set()
        self._skipped: dict[Hashable, SkippedEdit] = {}

    def apply(self, version: Version, edits: Sequence[Edit]) -> Version:
        return version.with_edits(edits, self._limits.get)

    def is_protected(self, graph: Graph, edit: Edit) -> bool:
        return any(node.output in self._locked for node in edit.affects(graph))

    def skip(self, edit: Edit, why: str, for_good: bool = True) -> None:
        if for_good:
            self.tried.add(edit.key)
        names = tuple(node.name for node in edit.about)
        self._skipped[edit.key] = SkippedEdit(edit.kind, names, edit.reason, why)

    def still_skipped(self) -> list[SkippedEdit]:
        """Without those that a later round made or no longer needed."""
        left = (
            skipped
            for key, skipped in self._skipped.items()
            if key in self._wanted or skipped.why in ("accuracy", "similarity", "build-failed")
        )
        return [s for s in dict.fromkeys(left) if (s.kind, s.nodes) not in self._made]

    def keep(self, edit: Edit) -> None:
        self.tried.add(edit.key)
        self._made.add((edit.kind, tuple(node.name for node in edit.about)))

    def accurate(self, version: Version, edits: list[Edit]) -> list[Edit]:
        """The edits that keep the outputs close enough, found by halving. It costs no build."""
        if self._guard is None:
            return edits
        accepted: list[Edit] = []
        pending = [edits]
        while pending and (group := pending.pop()):
            self._progress("comparing outputs")
            if not (why := self._guard.refusal(self.apply(version, accepted + group).graph)):
                accepted += group
            elif len(group) == 1 and self._widen(group[0]):
                pending.append(group)
            elif len(group) == 1:
                self.skip(group[0], why)
            else:
                pending += [group[len(group) // 2 :], group[: len(group) // 2]]
        return accepted

    def _widen(self, edit: Edit) -> bool:
        wider = {t: self._peaks.pop(t) for t in edit.needs_range_of() if t in self._peaks}
        self._limits.update(wider)
        return bool(wider)

    def candidates(self, base: Attribution) -> list[Edit]:
        """For each place, the best edit that is still untried."""
        graph = base.graph
        places = [
            list(self._untried(choices)) for choices in Remedies(base).all(self.doubts_every_pair)
        ]
        self._wanted = {edit.key for choices in places for edit in choices}
        needed = {t for choices in places for edit in choices for t in edit.needs_range_of()}
        if self._guard and (missing := needed - self._limits.keys()):
            self._progress("calibrating")
            has_fp8 = any(stored_type(graph, q) == "fp8" for q in graph.working_nodes(ops.QUANTIZE))
            for tensor, spread in self._guard.lab.spreads(graph, dict.fromkeys(missing)).items():
                self._limits[tensor] = _limit(spread, has_fp8) if spread.is_usable else None
                if (self._limits[tensor] or spread.peak) < spread.peak:
                    self._peaks[tensor] = spread.peak
        found: dict[Hashable, Edit] = {}
        for choices in places:
            for edit in choices:
                why = self._obstacle(graph, edit)
                if why is None:
                    found.setdefault(edit.key, edit)
                    break
                self.skip(edit, why, for_good=False)
                if not edit.optional:
                    break
        return list(found.values())

    def _untried(self, choices: list[Edit]) -> Iterator[Edit]:
        was_refused = False
        for edit in choices:
            is_due = was_refused or not edit.retry
            if is_due and edit.key not in self.tried and not self._undoes_healing(edit):
                yield edit
            was_refused = edit.key in self._skipped and self._skipped[edit.key].why == "accuracy"

    def _undoes_healing(self, edit: Edit) -> bool:
        return edit.adds_pairs and any(node.output in self.floated for node in edit.about)

    def _obstacle(self, graph: Graph, edit: Edit) -> str | None:
        if self.is_protected(graph, edit):
            return "protected"
        if needed := edit.needs_range_of():
            if self._guard is None:
                return "needs-calib"
            if not all(map(self._limits.get, needed)):
                return "no-range"
        return None


def _limit(spread: Spread, has_fp8: bool) -> float:
    """The range of least error. FP8 gains nothing by clipping."""
    return spread.peak if has_fp8 else best_limit([(spread, None)])[0]
