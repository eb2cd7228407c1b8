"""`quantize`: from a float model to an INT8, FP8 or FP16 one."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from trtregions.accuracy.calibration_cache import read_ranges
from trtregions.accuracy.guard import Floor
from trtregions.accuracy.lab import Lab
from trtregions.accuracy.metric import Metric
from trtregions.api import editing
from trtregions.cost.difference import difference
from trtregions.cost.ranking import Meter
from trtregions.cost.totals import Costs
from trtregions.data.sources import Data
from trtregions.engine.deployment import target_for
from trtregions.engine.input_shapes import shape_ranges, sized
from trtregions.engine.options import BuildOptions
from trtregions.engine.progress import Progress, silent
from trtregions.engine.workspace import workspace
from trtregions.errors import AccuracyError, InputError
from trtregions.files.inputs import PathLike
from trtregions.findings.checks import placement_sites
from trtregions.findings.sites import group_sites
from trtregions.graph import ops
from trtregions.graph.load import ModelLike
from trtregions.graph.model import Graph
from trtregions.graph.save import save_model
from trtregions.match.attribution import Attribution
from trtregions.optimize import fp16
from trtregions.optimize.builds import Builds
from trtregions.optimize.preparation import prepared
from trtregions.optimize.quantizer import Quantized, Request, quantized
from trtregions.optimize.story import Point, Story, tried_points
from trtregions.qdq.blockers import is_quantized
from trtregions.qdq.formats import PRECISIONS
from trtregions.results.descriptions import describe_deployment
from trtregions.results.types import Quantization
from trtregions.rewrite.editor import FIRST_OPSET_WITH_AXIS, FIRST_OPSET_WITH_HALF_SCALES
from trtregions.rewrite.versions import Version
from trtregions.search.records import Exemption
from trtregions.targets import facts
from trtregions.targets.target import Target

_DEFAULT_FLOOR = 0.99


@workspace()
def quantize(
    model: ModelLike,
    output: PathLike,
    build: BuildOptions | None = None,
    *,
    calib: Data | None = None,
    calib_cache: PathLike | None = None,
    precision: str = "int8",
    min_accuracy: float | None = None,
    metric: Metric | None = None,
    keep: Sequence[str] = (),
    max_builds: int = 5,
    progress: Progress | None = None,
) -> Quantization:
    """Quantize a float model for the TensorRT that `build` describes, and confirm it by a build.

    With `calib`, the result meets `min_accuracy` (0.99 by default) on samples that set no scale.
    Progress is stored beside `output` until the run ends, so the same call resumes.
    """
    options, say, path = build or BuildOptions(), progress or silent, Path(output)
    _check_request(precision, calib, calib_cache, min_accuracy, metric)
    given = editing.open_for_editing(model, path, options, max_builds, [calib, calib_cache, metric])
    graph = given.graph
    if is_quantized(graph):
        raise InputError(
            f"{graph.label} is quantized already. `trtregions tune` improves such a model; "
            "`quantize` takes its float original."
        )
    target = target_for(options, graph, will_have_qdq=precision != "fp16")
    _check_target(precision, target)
    cached = None if calib_cache is None else read_ranges(calib_cache, graph)
    patterns = [keep] if isinstance(keep, str) else keep
    kept = Version.inlined(graph).locked_nodes(patterns)
    if calib is None:
        editing.with_data_shapes(graph, options, None)

    with editing.room_for(graph, path):
        say("folding constants")
        stays_fp32 = precision != "fp16" and not target.ask(facts.HALF_SCALES)
        opset = FIRST_OPSET_WITH_AXIS if stays_fp32 else FIRST_OPSET_WITH_HALF_SCALES
        version = prepared(graph, 0 if precision == "fp16" else opset)
        lab = floor = None
        if calib is not None:
            say("running the float model")
            lab = Lab(calib, version.graph, graph, metric)
            floor = editing.floor_for(lab, min_accuracy) or Floor(_DEFAULT_FLOOR)
        options, notes = editing.with_data_shapes(graph, options, lab)
        version = version._replace(graph=sized(version.graph, options))
        names = {graph.producers[tensor].name for tensor in kept}
        protected = {n.name for n in version.graph.nodes if n.name in names or n.output in kept}
        builds = editing.open_builds(graph, path, options, target, max_builds, say)
        if lab:
            lab.memory = builds.journal.remembered
        try:
            half = fp16.Halved(version, {}, None)
            if not stays_fp32:
                wide = protected if precision == "fp16" else ()
                half = fp16.converted(version, lab, floor, wide, say)
            ranges = shape_ranges(version.graph, options).items()
            largest = {name: own.max for name, own in ranges if not own.holds_values}
            request = Request(precision, protected, cached, largest)
            result, baseline = _built(half, request, lab, floor, builds)
        except AccuracyError:
            builds.journal.close()
            raise
        save_model(result.version.model, path, graph)
        builds.journal.close()
        notes += [*result.notes, *(lab.notes if lab else ())]
        story = _story(precision, result, baseline, half, floor)
        report = _report(graph, path, precision, result, story, builds, notes)
        return dataclasses.replace(
            report,
            timed=options.time,
            min_accuracy=floor.accuracy if floor else None,
            fp32_nodes=fp16.exemptions(half.causes),
            warnings=(*report.warnings, *_cautions(half, lab, target)),
        )


def _check_request(
    precision: str, calib: object, cache: object, min_accuracy: float | None, metric: object
) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"Unknown precision {precision}. Choose from {', '.join(PRECISIONS)}.")
    if cache is not None and precision != "int8":
        raise InputError("A calibration cache holds ranges for INT8. Leave out --calib-cache.")
    if calib is None and cache is None and precision != "fp16":
        raise InputError(
            "Scales come from data. Give --calib data.npz with 32 or more real samples, or "
            "--calib-cache with a cache that TensorRT wrote."
        )
    if calib is None and (min_accuracy is not None or metric is not None):
        raise InputError("--min-accuracy and --metric need data to run the model on. Give --calib.")
    if metric is not None and min_accuracy is None:
        raise InputError("--metric has a scale of its own, so give its floor with --min-accuracy.")


def _check_target(precision: str, target: Target) -> None:
    if precision != "fp8":
        return
    sm, release = facts.FIRST_SM["fp8"], facts.FIRST_RELEASE["fp8"]
    if (target.sm or sm) < sm or (target.release or release) < release:
        raise InputError(
            f"FP8 needs sm{sm} and TensorRT {release[0]} or later. Name such a GPU with --gpu and "
            "such a --release, or use --precision int8."
        )


def _built(
    half: fp16.Halved, request: Request, lab: Lab | None, floor: Floor | None, builds: Builds
) -> tuple[Quantized, Attribution | None]:
    """Also gives the FP16 engine. It is built first, so that a model that cannot be fails early."""
    graph = half.version.graph
    if request.kind == "fp16":
        layers = tuple(node.name for node in graph.working_nodes(ops.CONV_MATMUL))
        floats = [Exemption(layers, "precision", "--precision fp16 quantizes nothing.")]
        built = builds.measure(graph, "the FP16 model")
        return Quantized(half.version, built, half.reading, [], [], floats * bool(layers), []), None
    baseline = builds.measure(graph, "the FP16 model") if builds.left > 1 else None
    return quantized(half.version, request, lab, floor, builds), baseline


def _story(
    precision: str,
    result: Quantized,
    baseline: Attribution | None,
    half: fp16.Halved,
    floor: Floor | None,
) -> Story:
    kept = Point.of(precision.upper(), result.built, result.reading)
    points = [Point.of("FP16", baseline, half.reading)] if baseline else []
    points += [*tried_points(result.tries, kept), kept]
    return Story(baseline, result.built, points, floor.accuracy if floor else None)


def _report(
    graph: Graph,
    path: Path,
    precision: str,
    result: Quantized,
    story: Story,
    builds: Builds,
    notes: list[str],
) -> Quantization:
    baseline = story.before
    built, reading, name = result.built, result.reading, precision.upper()
    found = difference(built, baseline, (name, "FP16")) if baseline else None
    after, warnings = Meter(built).whole(), []
    reason = _in_words(found.verdict.reason, name) if found else None
    if precision != "fp16" and not after.low_precision_ops:
        warnings.append("No layer is in 8 bits, so the result is as fast as FP16 at best.")
    elif found and found.verdict.winner != "a":
        is_settled = found.verdict.winner != "needs-timing"
        warnings.append(
            f"FP16 {'is' if is_settled else 'may be'} as fast here. "
            f"{'Consider' if is_settled else 'Time both, and consider'} --precision fp16."
        )
    if built.engine.evidence.source == "predicted":
        notes.append("No compiler has built the result. Check it with `trtregions validate`.")
    own = built.engine.evidence
    return Quantization(
        model=graph.label,
        output=str(path),
        precision=precision,
        evidence=dataclasses.replace(own, cached=False, notes=(*own.notes, *notes)),
        deployment=describe_deployment(built),
        timed=False,
        builds=builds.made,
        accuracy=reading.accuracy if reading else None,
        top1=reading.agreement if reading else None,
        samples=len(reading.scores) if reading else None,
        min_accuracy=None,
        float_nodes=[node for group in result.exemptions for node in group.nodes],
        float_layers=result.exemptions,
        fp32_nodes=[],
        after=after,
        fp16=found.signals[1] if found else after if precision == "fp16" else None,
        verdict=found.verdict.winner if found else None,
        reason=reason,
        estimate=found.estimate if found else None,
        edits=result.edits,
        skipped=result.skipped,
        findings=group_sites(placement_sites(built), Costs.of(built)),
        warnings=tuple(warnings),
        _story=story,
    )


def _in_words(reason: str, name: str) -> str:
    """The ranking speaks of A and B."""
    for letter, label in (("A", name), ("B", "FP16")):
        reason = re.sub(rf"(?<![\w-]){letter}(?![\w-])", label, reason)
    return reason


def _cautions(half: fp16.Halved, lab: Lab | None, target: Target) -> list[str]:
    found = []
    if lab is None:
        found.append("Accuracy was not checked, and neither were overflows of FP16. Give --calib.")
    elif len(lab.samples) == 1:
        found.append("The data is one batch, so no sample was held out. Give more.")
    if half.causes and target.compiler == "tensorrt" and target.ask(facts.HALF_SCALES):
        found.append(
            "Some nodes have to stay in FP32. Build with --stronglyTyped: --fp16 and --best let "
            "TensorRT narrow them."
        )
    return found
