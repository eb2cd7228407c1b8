"""The search: try many edits in one build, keep the winners, confirm the whole."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from trtregions.cost.ranking import Meter, judge
from trtregions.errors import BuildError
from trtregions.match.attribution import Attribution
from trtregions.optimize.builds import Builds
from trtregions.optimize.effects import effects, footprint
from trtregions.optimize.policy import Policy
from trtregions.regions.patterns import Signatures
from trtregions.rewrite.steps import Edit
from trtregions.rewrite.versions import Version
from trtregions.search.records import Effect, KeptEdit


class _Trial(NamedTuple):
    edits: list[Edit]
    version: Version
    built: Attribution
    effects: list[Effect]


class Tuner:
    """The loop. It knows no kind of edit: `policy` proposes and vets them."""

    def __init__(self, start: Version, builds: Builds, policy: Policy) -> None:
        self.current, self._builds, self._policy = start, builds, policy
        self.kept: list[KeptEdit] = []
        self._teamed: set[Hashable] = set()

    def search(self, base: Attribution) -> Attribution:
        while candidates := self._policy.candidates(base):
            if self._builds.left <= 0:
                for edit in candidates:
                    self._policy.skip(edit, "budget")
                break
            team = [edit for edit in candidates if edit.in_team and edit.key not in self._teamed]
            base = self._team_round(base, team) if len(team) > 1 else self._round(base, candidates)
        return base

    def _team_round(self, base: Attribution, team: list[Edit]) -> Attribution:
        """Edits that pay only together are judged together. If they lose, each is tried alone."""
        team = _disjoint(team, lambda edit: {node.id for node in edit.claims(base.graph)})
        self._teamed.update(edit.key for edit in team)
        trial = self._try(base, self._policy.accurate(self.current, team))
        if trial and _winner(base, trial) == "b":
            return self._keep(base, trial, {})
        return base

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
        ranked = sorted(candidates, key=lambda e: (e.long_shot, turns[e.key]))
        # The last build has to confirm what it tries, so it tries one edit.
        batch = _disjoint(ranked, lambda edit: footprint(base, edit))
        trial = self._try(base, batch if self._builds.left > 1 else batch[:1])
        if trial is None:
            return base
        batch, found = trial.edits, trial.effects
        winners = [
            edit for edit, effect in zip(batch, found, strict=True) if judge(*effect).winner == "b"
        ]
        self._policy.tried.update(edit.key for edit in batch if edit not in winners)
        won = {pattern(edit) for edit in winners}
        # A long shot that helped at no place of its pattern is not worth more builds.
        losses = Counter(pattern(e) for e in batch if e.long_shot and pattern(e) not in won)
        self._policy.tried.update(e.key for e in candidates if losses[pattern(e)] > 1)
        mates = [
            e
            for e in candidates
            if pattern(e) in won and e.key not in self._policy.tried and e not in batch
        ]
        mates = mates if self._builds.left > 1 else []
        chosen = _disjoint([*winners, *mates], lambda e: {n.id for n in e.claims(base.graph)})
        return self._confirm(base, winners, chosen, trial)

    def _confirm(
        self, base: Attribution, winners: list[Edit], chosen: list[Edit], trial: _Trial
    ) -> Attribution:
        """Keep `chosen` if the whole model wins; else the winners alone; else the best half."""
        alone = dict(zip((edit.key for edit in trial.edits), trial.effects, strict=True))
        chosen = self._policy.accurate(self.current, chosen)
        while chosen:
            attempt = trial if chosen == trial.edits else self._try(base, chosen)
            if attempt is None:
                break
            batch, found, whole = attempt.edits, attempt.effects, _winner(base, attempt)
            harmful = [
                e
                for e, f in zip(batch, found, strict=True)
                if judge(*f).winner == "a" and e not in winners
            ]
            if whole == "b" and not harmful:
                return self._keep(base, attempt, alone)
            proven = [edit for edit in batch if edit in winners]
            if len(proven) == len(batch) and (len(batch) == 1 or whole == "same"):
                self._policy.tried.update(edit.key for edit in batch)
                break
            chosen = self._policy.accurate(
                self.current, proven if len(proven) < len(batch) else batch[: len(batch) // 2]
            )
        return base

    def _keep(self, base: Attribution, trial: _Trial, alone: dict[Hashable, Effect]) -> Attribution:
        for edit, effect in zip(trial.edits, trial.effects, strict=True):
            names = tuple(node.name for node in edit.nodes(base.graph))
            self.kept.append(KeptEdit(edit.kind, names, edit.reason, alone.get(edit.key, effect)))
            self._policy.keep(edit)
        self.current = trial.version
        return trial.built

    def _try(self, base: Attribution, batch: list[Edit]) -> _Trial | None:
        """A batch that fails to build is narrowed until one edit is to blame."""
        while batch and self._builds.left > 0:
            version = self._policy.apply(self.current, batch)
            try:
                built = self._builds.measure(
                    version.graph, f"{len(batch)} edits" if batch[1:] else "1 edit"
                )
            except BuildError as error:
                named = [e for e in batch if any(n.name in str(error) for n in e.nodes(base.graph))]
                if len(batch) == 1 or len(named) == 1:
                    culprit = (named or batch)[0]
                    self._policy.skip(culprit, "build-failed")
                    batch = [edit for edit in batch if edit is not culprit]
                else:
                    batch = batch[: len(batch) // 2]
            else:
                return _Trial(batch, version, built, effects(base, built, batch))
        return None


def _winner(base: Attribution, trial: _Trial) -> str:
    return judge(Meter(base).whole(), Meter(trial.built).whole()).winner


def _disjoint(edits: Sequence[Edit], extent: Callable[[Edit], set[int]]) -> list[Edit]:
    taken: set[int] = set()
    chosen = []
    for edit in edits:
        if taken.isdisjoint(claimed := extent(edit)):
            taken |= claimed
            chosen.append(edit)
    return chosen
