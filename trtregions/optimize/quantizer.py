"""The steps from a prepared float model to a calibrated one that meets the floor."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from trtregions.accuracy.calibration_cache import ranges_for
from trtregions.accuracy.guard import Floor, Guard
from trtregions.accuracy.lab import Lab
from trtregions.accuracy.measure import Reading
from trtregions.graph import ops
from trtregions.match.attribution import Attribution
from trtregions.optimize import selection
from trtregions.optimize.builds import Builds
from trtregions.optimize.calibration import Calibrator
from trtregions.optimize.fallback import Outcome, meet_floor
from trtregions.optimize.healing import calibration_edits, returned_to_float
from trtregions.optimize.policy import Policy
from trtregions.optimize.search import Tuner
from trtregions.optimize.story import Try
from trtregions.rewrite.versions import Version
from trtregions.search.records import Exemption, KeptEdit, SkippedEdit


class Request(NamedTuple):
    kind: str  # int8 or fp8
    protected: Collection[str]  # by name
    cached: dict[str, float] | None  # the ranges of a calibration cache
    largest_shapes: Mapping[str, tuple[int, ...]]


class Quantized(NamedTuple):
    version: Version
    built: Attribution
    reading: Reading | None
    edits: list[KeptEdit]
    skipped: list[SkippedEdit]
    exemptions: list[Exemption]
    notes: list[str]
    tries: Sequence[Try] = ()


def quantized(
    model: Version, request: Request, lab: Lab | None, floor: Floor | None, builds: Builds
) -> Quantized:
    say, notes = builds.progress, list[str]()
    say("placing pairs")
    ranges = None if request.cached is None else ranges_for(model.graph, request.cached)
    placed, causes = selection.Selection(
        model,
        model.graph.with_input_shapes(request.largest_shapes),
        builds.target,
        request.kind,
        request.protected,
        lambda tensor: lab is not None or tensor in (ranges or ()),
    ).placement()
    graph = placed.graph
    locked = {node.output for node in graph.nodes if node.name in request.protected}
    say("calibrating")
    calibrator = Calibrator(placed, lab, locked, ranges.get if ranges else None)
    edits, floated, guard = calibration_edits(calibrator, graph), [], None
    tries: Sequence[Try] = ()
    if ranges and lab:
        tensors = [q.input(0) for q in graph.working_nodes(ops.QUANTIZE)]
        if missing := sum(tensor not in ranges for tensor in tensors):
            notes.append(f"The cache lacks {missing} of {len(tensors)} ranges. The data gave them.")
    if lab and floor:
        outcome: Outcome = meet_floor(calibrator, graph, lab, floor, builds)
        version, floated, tries = outcome.version, outcome.floated, outcome.tries
        guard = Guard(lab, version.graph, floor, before=outcome.reading)
    else:
        version = calibrator.write()
    del calibrator  # It holds all the weights.

    policy = Policy(guard, locked, say)
    policy.doubts_every_pair = False
    policy.floated.update(node.output for unit in floated for node in unit.nodes)
    policy.floated.update(graph.by_name[name].output for name in causes)
    tuner = Tuner(version, builds, policy)
    built = tuner.search(builds.measure(version.graph, f"the {request.kind.upper()} model"))
    reading = None
    if guard:
        reading = guard.lab.read(tuner.current.graph) if tuner.kept else guard.before
    edits += [*map(returned_to_float, floated), *tuner.kept]
    exemptions = _float_layers(built, causes, edits)
    return Quantized(
        tuner.current, built, reading, edits, policy.still_skipped(), exemptions, notes, tries
    )


def _float_layers(
    built: Attribution, causes: dict[str, str], edits: list[KeptEdit]
) -> list[Exemption]:
    reasons = {name: (cause, selection.REASONS[cause]) for name, cause in causes.items()}
    for edit in edits:
        if edit.kind.endswith("-to-float"):
            cause = "accuracy" if edit.purpose == "accuracy" else "build"
            reasons.update(dict.fromkeys(edit.nodes, (cause, edit.reason)))
    groups = defaultdict(list)
    for layer in built.graph.working_nodes(ops.CONV_MATMUL):
        if not built.is_low_precision(layer):
            unexplained = "build", "They have their pairs, and the build shows no 8-bit kernel."
            groups[reasons.get(layer.name, unexplained)].append(layer.name)
    return [Exemption(tuple(names), *why) for why, names in groups.items()]
