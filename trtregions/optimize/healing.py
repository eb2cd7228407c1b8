"""Wins accuracy back: by removing pairs that gain nothing, by new scales, and by float layers."""

from collections.abc import Sequence
from typing import NamedTuple

from trtregions.accuracy.diagnosis import NOTICEABLE
from trtregions.accuracy.guard import Floor, Guard, is_worse
from trtregions.accuracy.measure import Reading
from trtregions.cost.gains import Gains
from trtregions.cost.ranking import judge
from trtregions.errors import AccuracyError, InputError
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.match.attribution import Attribution
from trtregions.optimize.builds import Builds
from trtregions.optimize.calibration import Calibrator
from trtregions.optimize.effects import effects
from trtregions.optimize.fallback import Unit, meet_floor
from trtregions.optimize.policy import Policy
from trtregions.optimize.story import Try
from trtregions.qdq.sites import qdq_sites
from trtregions.rewrite.editor import FIRST_OPSET_WITH_AXIS
from trtregions.rewrite.steps import Edit, RemovePair
from trtregions.rewrite.versions import Version
from trtregions.search.records import Effect, KeptEdit

_RUINOUS = 0.01
_REASONS = {
    "recalibrate": "Each range now has the least error on the data.",
    "requantize-weight": "Each output channel has its own scale, from the float weights.",
    "smooth-channels": "Their weights take up the range of outlier channels.",
    "correct-bias": "Their biases undo the mean error of rounding.",
}


class State(NamedTuple):
    version: Version
    built: Attribution
    reading: Reading


class Healer:
    def __init__(self, guard: Guard, builds: Builds, policy: Policy, locked: set[str]) -> None:
        self._guard, self._lab, self._builds = guard, guard.lab, builds
        self._policy, self._locked, self._progress = policy, locked, builds.progress
        self.kept: list[KeptEdit] = []
        self.tries: Sequence[Try] = ()

    def heal(self, state: State) -> State:
        floor = self._guard.floor
        if floor and not floor.is_met(state.reading):
            return self._restore(state, floor)
        state = self._shed(state)
        if is_worse(state.reading, self._guard.before) and self._builds.left > 0:
            state = self._recalibrate(state)
        return state

    def _useless_pairs(self, state: State) -> list[Edit]:
        graph, gains, edits = state.version.graph, Gains(state.built), []
        for site in qdq_sites(graph):
            steps = [RemovePair(p, original=self._lab.weights.get(p.dq.output)) for p in site.pairs]
            if gains.is_needed(site):
                idle = ((pair, gains.idle_ports(site, pair.dq)) for pair in site.pairs if pair.q)
                steps = [RemovePair(pair, ports) for pair, ports in idle if ports]
            edit = Edit("remove-pair", "", [site.first], steps)
            if edit.is_possible(graph) and not self._policy.is_protected(graph, edit):
                edits.append(edit)
        return edits

    def _without(self, state: State, edits: list[Edit]) -> tuple[list[Edit], Version, Reading]:
        """Less those that do harm: a pair's clipping may be what the model was trained with."""
        self._progress("removing pairs that gain no time")
        version = self._policy.apply(state.version, edits)
        reading = self._lab.read_if_finite(version.graph)
        if reading and not is_worse(reading, state.reading) and self._is_similar(version.graph):
            return edits, version, reading
        edits = self._policy.accurate(state.version, edits)
        version = self._policy.apply(state.version, edits)
        return edits, version, self._lab.read(version.graph)

    def _shed(self, state: State) -> State:
        """The pairs go together, if that helps accuracy, except those that a build shows to pay."""
        edits = self._useless_pairs(state)
        while edits and self._builds.left > 0:
            edits, version, reading = self._without(state, edits)
            gain = reading.judged.mean(0) - state.reading.judged.mean(0)
            if gain.max() < NOTICEABLE or not (
                built := self._builds.attempt(version.graph, "fewer pairs")
            ):
                break
            found = effects(state.built, built, edits)
            slow = [edit for edit, effect in zip(edits, found, strict=True) if _slows(effect)]
            if not (paying := self._affordable(state, slow)):
                self._note_removals(edits, state.version.graph, state.reading, reading)
                return State(version, built, reading)
            edits = [edit for edit in edits if edit.about[0].id not in paying]
        return state

    def _affordable(self, state: State, removals: list[Edit]) -> set[int]:
        """The pairs among them that do no grave harm. No saved copy is worth a ruined output."""
        graph, firsts = state.version.graph, {edit.about[0].id for edit in removals}
        groups = [[site] for site in qdq_sites(graph) if site.first.id in firsts]
        losses = self._lab.losses(graph, groups, state.reading) if groups else []
        return {found.sites[0].first.id for found in losses if found.loss < _RUINOUS}

    def _recalibrate(self, state: State) -> State:
        """After a repair that lost accuracy. It keeps every pair."""
        self._progress("calibrating")
        calibrator = Calibrator(state.version, self._lab, self._locked)
        version = calibrator.write()
        reading = self._lab.read_if_finite(version.graph)
        if (
            not reading
            or reading.accuracy <= state.reading.accuracy
            or is_worse(reading, state.reading)
        ):
            return state
        if not self._is_similar(version.graph) or not (
            built := self._builds.attempt(version.graph, "new scales")
        ):
            return state
        self.kept += calibration_edits(calibrator, state.version.graph)
        return State(version, built, reading)

    def _restore(self, state: State, floor: Floor) -> State:
        version, reading = state.version, state.reading
        if edits := self._useless_pairs(state):
            edits, version, reading = self._without(state, edits)
            self._note_removals(edits, state.version.graph, state.reading, reading)
        if floor.gap(reading) > 0:
            self._progress("calibrating")
            version = self._with_channel_scales(version)
            calibrator = Calibrator(version, self._lab, self._locked)
            outcome = meet_floor(calibrator, version.graph, self._lab, floor, self._builds)
            self.tries = outcome.tries
            self.kept += calibration_edits(calibrator, version.graph)
            self.kept += map(returned_to_float, outcome.floated)
            self._policy.floated.update(n.output for unit in outcome.floated for n in unit.nodes)
            version, reading = outcome.version, outcome.reading
        if not self._is_similar(version.graph):
            raise AccuracyError(
                "A model that reaches --min-accuracy is further from the original than "
                "--min-similarity allows, so none was written. Leave out --min-similarity."
            )
        return State(version, self._builds.measure(version.graph, "the restored model"), reading)

    def _with_channel_scales(self, version: Version) -> Version:
        """Older opsets have one scale for a whole weight, which cannot meet most floors."""
        if version.graph.opset >= FIRST_OPSET_WITH_AXIS or version.model.functions:
            return version
        from trtregions.rewrite.simplify import simplified  # ONNX Script is slow to import.

        try:
            raised = simplified(version.graph, FIRST_OPSET_WITH_AXIS, fold=False)
        except InputError:
            return version
        reason = f"A scale for each channel needs opset {FIRST_OPSET_WITH_AXIS}."
        self.kept.append(_kept("raise-opset", [], reason))
        return raised

    def _is_similar(self, graph: Graph) -> bool:
        least = self._guard.min_similarity
        return least is None or self._guard.similarity(graph) >= least

    def _note_removals(
        self, edits: Sequence[Edit], graph: Graph, before: Reading, after: Reading
    ) -> None:
        if edits:
            reason = (
                f"No Conv or MatMul needs these pairs. Without them, accuracy goes from "
                f"{before.accuracy:.4f} to {after.accuracy:.4f}."
            )
            nodes = [node for edit in edits for node in edit.nodes(graph)]
            self.kept.append(_kept("remove-pair", nodes, reason))


def calibration_edits(calibrator: Calibrator, graph: Graph) -> list[KeptEdit]:
    plan, nodes = calibrator.plan, graph.nodes
    changed = {
        "recalibrate": [nodes[i] for i in plan.limits],
        "requantize-weight": [nodes[i] for i, _ in plan.weights],
        "smooth-channels": calibrator.smoothed,
        "correct-bias": [nodes[i] for i in plan.shifts],
    }
    return [_kept(kind, own, _REASONS[kind]) for kind, own in changed.items() if own]


def returned_to_float(unit: Unit) -> KeptEdit:
    reason = f"In 8 bits, {unit.nodes[0].name} cost {unit.loss:.2g} of accuracy"
    if len(unit.nodes) > 1:
        reason += f", together with {len(unit.nodes) - 1} more"
    return _kept("return-to-float", unit.nodes, f"{reason}, for {unit.saved_ms:.2g} ms estimated.")


def _kept(kind: str, nodes: Sequence[Node], reason: str) -> KeptEdit:
    return KeptEdit(
        kind, tuple(dict.fromkeys(node.name for node in nodes)), reason, None, "accuracy"
    )


def _slows(effect: Effect) -> bool:
    before, after = effect
    if before.kernel_ms is not None and after.kernel_ms is not None:
        return judge(before, after).winner == "a"
    return (
        after.kernels > before.kernels
        or after.low_precision_ops < before.low_precision_ops
        or after.attention_fused < before.attention_fused
    )
