"""Returns layers to float until a floor is met: first those that lose most for what they save."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtregions.accuracy.guard import Floor
from trtregions.accuracy.lab import Lab
from trtregions.accuracy.measure import Reading
from trtregions.cost.gains import Gains
from trtregions.engine.progress import Progress
from trtregions.errors import AccuracyError
from trtregions.graph import ops
from trtregions.graph.attention import attention_blocks
from trtregions.graph.disjoint import DisjointSets
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import origin
from trtregions.optimize.builds import Builds
from trtregions.optimize.calibration import Calibrator
from trtregions.optimize.story import Try
from trtregions.predict.deployed import predicted
from trtregions.qdq.sites import QdqSite, qdq_sites
from trtregions.rewrite.steps import RemovePair
from trtregions.rewrite.versions import Version

_MOST_SECOND_CHANCES = 4
_LEAST_MS = 1e-6


class Unit(NamedTuple):
    """Pairs that only pay together: of the layers that share an input, or of an attention block."""

    sites: list[QdqSite]
    nodes: list[Node]
    follows: Node | None  # the 8-bit attention that cannot do without its pair
    loss: float = 0.0
    saved_ms: float = 0.0


class Outcome(NamedTuple):
    version: Version
    reading: Reading
    floated: list[Unit]
    tries: Sequence[Try] = ()


def meet_floor(
    calibrator: Calibrator, graph: Graph, lab: Lab, floor: Floor, builds: Builds
) -> Outcome:
    version = calibrator.write()
    outcome = Outcome(version, lab.read(version.graph), [])
    if floor.gap(outcome.reading) > 0:
        gains = Gains(predicted(graph, builds.target._replace(compiler="tensorrt")))
        search = _Fallback(graph, calibrator, lab, floor, builds.progress)
        search.seen.append(([], outcome.reading.accuracy))
        outcome = search.search(outcome, gains)
        kept_ms = sum(unit.saved_ms for unit in outcome.floated)
        tries = [
            Try(
                sum(len(u.nodes) for u in units), accuracy, sum(u.saved_ms for u in units) - kept_ms
            )
            for units, accuracy in search.seen
        ]
        outcome = outcome._replace(tries=tries)
    if not floor.is_met(outcome.reading):
        raise AccuracyError(
            f"--min-accuracy {floor.accuracy:g} cannot be met: with every layer that may be edited "
            f"in float, accuracy is {outcome.reading.accuracy:.6g}. No model was written. Check "
            "that the reference is this model's float original, loosen --keep, or ask for less."
        )
    return outcome


class _Fallback:
    def __init__(
        self, graph: Graph, calibrator: Calibrator, lab: Lab, floor: Floor, progress: Progress
    ) -> None:
        self._graph, self._calibrator, self._lab = graph, calibrator, lab
        self._floor, self._progress = floor, progress
        self._units: list[Unit] = []
        self.seen: list[tuple[list[Unit], float]] = []

    def search(self, start: Outcome, gains: Gains) -> Outcome:
        """The outcome with every unit in float, if nothing less meets the floor."""
        self._progress("trying each layer")
        self._units = units = self._ranked(start.reading, gains)
        # Losses roughly add up, which says where to look; only a run decides.
        removed = np.cumsum([0.0, *(max(unit.loss, 1e-12) for unit in units)])
        low, low_gap = 0, self._floor.gap(start.reading)
        high, high_gap, best = len(units), None, None
        for turn in range(len(units)):
            if high - low <= 1:
                break
            drop = low_gap - (high_gap if high_gap is not None else self._floor.least_gap)
            wanted = removed[low] + (removed[high] - removed[low]) * low_gap / max(drop, low_gap)
            guess = (
                int(np.searchsorted(removed, wanted)) if turn < 4 or turn % 2 else (low + high) // 2
            )
            count = min(max(guess, low + 1), high - 1)
            outcome = self._try(units[:count])
            if (gap := self._floor.gap(outcome.reading)) <= 0:
                high, high_gap, best = count, gap, outcome
            else:
                low, low_gap = count, gap
        return self._pruned(best or self._try(units))

    def _pruned(self, best: Outcome) -> Outcome:
        """A late, large gain in accuracy can make an earlier, small one needless."""
        chances = _MOST_SECOND_CHANCES
        for unit in sorted(best.floated, key=lambda unit: -unit.saved_ms):
            rest = [other for other in best.floated if other is not unit]
            fits = unit.loss <= -2 * self._floor.gap(best.reading)
            if chances and fits and rest and len(self._closed(rest)) == len(rest):
                chances -= 1
                outcome = self._try(rest)
                best = outcome if self._floor.gap(outcome.reading) <= 0 else best
        return best

    def _closed(self, units: Sequence[Unit]) -> list[Unit]:
        needed = {unit.follows.id for unit in units if unit.follows}
        chosen = set(map(id, units))
        return [u for u in self._units if id(u) in chosen or any(n.id in needed for n in u.nodes)]

    def _try(self, units: Sequence[Unit]) -> Outcome:
        floated = self._closed(units)
        self._progress(f"trying {sum(len(unit.nodes) for unit in floated)} operators in float")
        version = self._calibrator.write([site for unit in floated for site in unit.sites])
        reading = self._lab.read(version.graph)
        self.seen.append((floated, reading.accuracy))
        return Outcome(version, reading, floated)

    def _ranked(self, reading: Reading, gains: Gains) -> list[Unit]:
        units = _units(self._graph, self._calibrator.sites)
        # A corrected bias would be an error of its own in a layer whose pairs are switched off.
        written = self._calibrator.write(with_shifts=False).graph
        homes = {
            n.output: i
            for i, u in enumerate(units)
            for n in (*u.nodes, *(s.first for s in u.sites))
        }
        groups: list[list[QdqSite]] = [[] for _ in units]
        for site in qdq_sites(written):
            places = [homes.get(node.output) for node in (site.first, *site.layers(written))]
            if (home := next((place for place in places if place is not None), None)) is not None:
                groups[home].append(site)
        ranked = [
            unit._replace(
                loss=max(found.loss, found.distortion),
                saved_ms=gains.saved_ms(n for s in unit.sites for n in gains.serves(s)) or 0.0,
            )
            for unit, found in zip(units, self._lab.losses(written, groups, reading), strict=True)
        ]
        return sorted(ranked, key=lambda unit: -unit.loss / max(unit.saved_ms, _LEAST_MS))


def _units(graph: Graph, sites: Sequence[QdqSite]) -> list[Unit]:
    sets, blocks = DisjointSets[int](), attention_blocks(graph)
    for block in blocks:
        sets.join([block.scores.id, block.context.id])
    for site in sites:
        sets.join([site.first.id, *(layer.id for layer in site.layers(graph))])
    members = defaultdict(list)
    for site in sites:
        members[sets.of(site.first.id)].append(site)
    contexts, units = {block.context.id for block in blocks}, []
    for own in members.values():
        if all(RemovePair(pair).is_possible(graph) for site in own for pair in site.pairs):
            nodes = [n for site in own for n in site.layers(graph)] or own[0].readers(graph)
            makers = (origin(graph, site.first.input(0), ops.COMMUTING) for site in own)
            follows = next((maker for maker in makers if maker and maker.id in contexts), None)
            units.append(Unit(own, list({node.id: node for node in nodes}.values()), follows))
    return units
