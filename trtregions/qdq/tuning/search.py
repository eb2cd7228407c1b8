"""The search: try many edits in one build, keep the winners, confirm the whole."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from trtregions.engine.layers import Plan
from trtregions.errors import BuildError
from trtregions.graph.model import Graph
from trtregions.match.attribute import attribute
from trtregions.match.kernels import Attribution
from trtregions.options import Progress
from trtregions.qdq.editor import Editor
from trtregions.qdq.signals import Meter, judge
from trtregions.qdq.tuning.accuracy import AccuracyGuard
from trtregions.qdq.tuning.candidates import Candidates
from trtregions.qdq.tuning.effects import Effect, effects, footprint
from trtregions.qdq.tuning.journal import Journal
from trtregions.qdq.tuning.steps import Edit
from trtregions.qdq.tuning.versions import KeptEdit, SkippedEdit, Version
from trtregions.regions.patterns import Signatures

Builder = Callable[[Graph, Progress], Plan]


class _Trial(NamedTuple):
    edits: list[Edit]
    version: Version
    built: Attribution
    effects: list[Effect]


class Tuner:
    def __init__(
        self,
        start: Version,
        build: Builder,
        journal: Journal,
        guard: AccuracyGuard | None,
        *,
        locked: set[str],
        max_builds: int,
        progress: Progress,
    ) -> None:
        self.current = start
        self.builds = 0
        self.kept: list[KeptEdit] = []
        self._skipped: dict[Hashable, SkippedEdit] = {}
        self._build, self._journal, self._guard = build, journal, guard
        self._calibration = guard.calibration if guard else None
        self._max_builds = max_builds
        self._progress = progress
        self._tried: set[Hashable] = set()
        self._wanted: set[Hashable] = set()
        self._locked = locked

    def measure(self, graph: Graph, what: str) -> Attribution:
        self.builds += 1
        step = f"build {self.builds}: {what}"
        self._progress(step)
        key = hashlib.sha256(graph.proto.SerializeToString(deterministic=True)).hexdigest()
        outcome = self._journal.recall(key)
        if outcome is None:
            try:
                outcome = self._build(graph, lambda _: self._progress(step))
            except BuildError as error:
                if self.builds == 1:
                    raise
                outcome = error
            self._journal.record(key, outcome)
        if isinstance(outcome, BuildError):
            raise outcome
        return attribute(graph, outcome)

    def search(self, base: Attribution) -> Attribution:
        while candidates := self._candidates(base):
            if self.builds >= self._max_builds:
                for edit in candidates:
                    self._skip(edit, "budget")
                break
            base = self._round(base, candidates)
        return base

    def still_skipped(self) -> list[SkippedEdit]:
        """Without those that a later round made or no longer needed."""
        return [
            skipped
            for key, skipped in self._skipped.items()
            if key in self._wanted or skipped.why in ("similarity", "build-failed")
        ]

    def _round(self, base: Attribution, candidates: list[Edit]) -> Attribution:
        patterns = Signatures(base.graph)

        def pattern(edit: Edit) -> Hashable:
            nodes = sorted(edit.nodes(base.graph), key=lambda node: base.graph.rank[node.id])
            return edit.kind, patterns.of(nodes)

        # Every pattern gets a place in the build before any gets a second.
        seen: Counter[Hashable] = Counter()
        turns = {}
        for edit in candidates:
            turns[edit.key] = seen[pattern(edit)]
            seen[pattern(edit)] += 1
        ranked = sorted(candidates, key=lambda e: (e.kind == "remove-pair", turns[e.key]))
        # The last build has to confirm what it tries, so it tries one edit.
        batch = _disjoint(ranked, lambda edit: footprint(base, edit))
        trial = self._try(base, batch if self._max_builds - self.builds > 1 else batch[:1])
        if trial is None:
            return base
        batch, found = trial.edits, trial.effects
        winners = [edit for edit, effect in zip(batch, found, strict=True) if effect.winner == "b"]
        self._tried.update(edit.key for edit in batch if edit not in winners)
        won = {pattern(edit) for edit in winners}
        # A removal that helped at no place of its pattern is not worth more builds.
        losses = Counter(
            pattern(e) for e in batch if e.kind == "remove-pair" and pattern(e) not in won
        )
        self._tried.update(e.key for e in candidates if losses[pattern(e)] > 1)
        mates = [
            e
            for e in candidates
            if pattern(e) in won and e.key not in self._tried and e not in batch
        ]
        mates = mates if self._max_builds - self.builds > 1 else []
        chosen = _disjoint([*winners, *mates], lambda e: {n.id for n in e.claims(base.graph)})
        return self._confirm(base, winners, chosen, trial)

    def _confirm(
        self,
        base: Attribution,
        winners: list[Edit],
        chosen: list[Edit],
        trial: _Trial,
    ) -> Attribution:
        """Keep `chosen` if the whole model wins; else the winners alone; else the best half."""
        alone = dict(zip((edit.key for edit in trial.edits), trial.effects, strict=True))
        chosen = self._accurate(chosen)
        while chosen:
            attempt = trial if chosen == trial.edits else self._try(base, chosen)
            if attempt is None:
                break
            batch, version, built, found = attempt
            whole = judge(Meter(base).whole(), Meter(built).whole()).winner
            harmful = [
                e for e, f in zip(batch, found, strict=True) if f.winner == "a" and e not in winners
            ]
            if whole == "b" and not harmful:
                for edit, effect in zip(batch, found, strict=True):
                    names = tuple(node.name for node in edit.nodes(base.graph))
                    self.kept.append(
                        KeptEdit(edit.kind, names, edit.reason, alone.get(edit.key, effect))
                    )
                    self._tried.add(edit.key)
                self.current = version
                return built
            proven = [edit for edit in batch if edit in winners]
            if len(proven) == len(batch) and (len(batch) == 1 or whole == "same"):
                self._tried.update(edit.key for edit in batch)
                break
            chosen = self._accurate(
                proven if len(proven) < len(batch) else batch[: len(batch) // 2]
            )
        return base

    def _try(self, base: Attribution, batch: list[Edit]) -> _Trial | None:
        """A batch that fails to build is narrowed until one edit is to blame."""
        while batch and self.builds < self._max_builds:
            version = self._apply(batch)
            try:
                built = self.measure(
                    version.graph, f"{len(batch)} edits" if batch[1:] else "1 edit"
                )
            except BuildError as error:
                named = [e for e in batch if any(n.name in str(error) for n in e.nodes(base.graph))]
                if len(batch) == 1 or len(named) == 1:
                    culprit = (named or batch)[0]
                    self._skip(culprit, "build-failed")
                    batch = [edit for edit in batch if edit is not culprit]
                else:
                    batch = batch[: len(batch) // 2]
            else:
                return _Trial(batch, version, built, effects(base, built, batch))
        return None

    def _accurate(self, edits: list[Edit]) -> list[Edit]:
        """The edits that keep the outputs close enough, found by halving. It costs no build."""
        if self._guard is None:
            return edits
        accepted: list[Edit] = []
        pending = [edits]
        while pending and (group := pending.pop()):
            self._progress("comparing outputs")
            if self._guard.allows(self._apply(accepted + group).graph):
                accepted += group
            elif len(group) == 1:
                self._skip(group[0], "similarity")
            else:
                pending += [group[len(group) // 2 :], group[: len(group) // 2]]
        return accepted

    def _candidates(self, base: Attribution) -> list[Edit]:
        """For each place, the best edit that is still untried."""
        graph = base.graph
        places = [
            [e for e in choices if e.key not in self._tried] for choices in Candidates(base).all()
        ]
        self._wanted = {edit.key for choices in places for edit in choices}
        if self._calibration:
            self._progress("calibrating")
            wanted = (t for choices in places for edit in choices for t in edit.needs_range_of())
            self._calibration.measure(graph, wanted)
        found: dict[Hashable, Edit] = {}
        for choices in places:
            for edit in choices:
                why = self._obstacle(graph, edit)
                if why is None:
                    found.setdefault(edit.key, edit)
                    break
                self._skipped[edit.key] = _describe(edit, why)
                # Giving up on 8 bits is no answer to a lack of data, except to fuse attention.
                if edit.kind != "complete-attention":
                    break
        return list(found.values())

    def _obstacle(self, graph: Graph, edit: Edit) -> str | None:
        if any(node.output in self._locked for node in edit.affects(graph)):
            return "protected"
        if needed := edit.needs_range_of():
            if self._calibration is None:
                return "needs-calib"
            if not all(map(self._calibration.largest, needed)):
                return "no-range"
        return None

    def _apply(self, edits: Sequence[Edit]) -> Version:
        model, graph = self.current
        editor = Editor(model, graph)
        ranges = self._calibration.largest if self._calibration else lambda _: None
        for edit in edits:
            for step in edit.steps:
                step.apply(graph, editor, ranges)
        return self.current.edited(editor)

    def _skip(self, edit: Edit, why: str) -> None:
        self._tried.add(edit.key)
        self._skipped[edit.key] = _describe(edit, why)


def _describe(edit: Edit, why: str) -> SkippedEdit:
    return SkippedEdit(edit.kind, tuple(node.name for node in edit.about), edit.reason, why)


def _disjoint(edits: Sequence[Edit], extent: Callable[[Edit], set[int]]) -> list[Edit]:
    taken: set[int] = set()
    chosen = []
    for edit in edits:
        if taken.isdisjoint(claimed := extent(edit)):
            taken |= claimed
            chosen.append(edit)
    return chosen
