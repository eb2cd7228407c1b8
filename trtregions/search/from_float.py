"""Starts the search from a float model, as `quantize` does."""

from dataclasses import replace
from typing import NamedTuple

from trtregions.accuracy.reach import reach_of
from trtregions.accuracy.scores import Scores
from trtregions.calibrate.cache import Cache, ranges_for, read_cache
from trtregions.calibrate.cache_writer import cache_version, write_cache
from trtregions.engine.deployment import target_for
from trtregions.engine.input_shapes import largest_shapes, shape_ranges, sized
from trtregions.engine.measurements import given_measurement
from trtregions.errors import InputError
from trtregions.evidence.build import require_parsed
from trtregions.files.inputs import PathLike
from trtregions.graph.load import ModelLike
from trtregions.match.attribution import Attribution
from trtregions.plan.expansions import expanded_for
from trtregions.plan.lift import lift
from trtregions.plan.plan import Plan
from trtregions.plan.preparation import prepared
from trtregions.qdq.blockers import is_quantized
from trtregions.qdq.formats import (
    AUTO,
    FIRST_OPSET_WITH_AXIS,
    FIRST_OPSET_WITH_HALF_SCALES,
    FP16,
    INT8,
    PRECISIONS,
    WRITABLE,
    Format,
)
from trtregions.search.context import Context
from trtregions.search.floor import USUAL_ACCURACY, Floor
from trtregions.search.fp16 import convert_float_model
from trtregions.search.judge import Judge
from trtregions.search.placement import Placement
from trtregions.search.pruning import Pruner
from trtregions.search.race import Winner, fastest
from trtregions.search.request import Request
from trtregions.search.search import Outcome, Start, search
from trtregions.search.session import Finished, Session, open_session
from trtregions.targets import facts
from trtregions.targets.target import Target


class Settings(NamedTuple):
    """What `quantize` takes beyond a search's request."""

    precision: str
    calib_cache: PathLike | None = None  # to read
    save_calib_cache: PathLike | None = None


class Quantized(NamedTuple):
    """The outcome of a search from a float model, and the FP16 model that it has to beat."""

    finished: Finished
    precision: str  # of the result
    choice: str | None  # why that, where it was left to the search
    fp16: Attribution | None  # None where the result is that model, or no build was left for it
    fp16_scores: Scores | None


def quantize_model(model: ModelLike, request: Request, settings: Settings) -> Quantized:
    """Prepare a float model, convert it to FP16, place quantizers in it, and search from there."""
    _check(settings, request)
    graph = request.load(model, [settings.calib_cache], settings.save_calib_cache)
    if is_quantized(graph):
        raise InputError(
            f"{graph.label} is quantized already. `trtregions tune` improves such a model; "
            "`quantize` takes its float original."
        )
    target = target_for(request.options, graph, will_have_qdq=settings.precision != FP16)
    formats = _formats_for(settings, target)
    cached = None if settings.calib_cache is None else read_cache(settings.calib_cache, graph)
    version = settings.save_calib_cache and cache_version(request.options, target)
    stays_fp32 = bool(formats) and not target.ask(facts.HALF_SCALES)

    with open_session(request, graph, target) as session:
        start, context = _float_start(session, formats, stays_fp32)
        # FP16 is built first, so that a model that cannot be built fails early.
        fp16 = search(start, context) if not formats or request.max_builds > 1 else None

        def in_format(codes: Format, own: Context, to_beat: float | None = None) -> Outcome:
            return search(*_placed(start.plan, codes, cached, own, to_beat))

        if fp16 and settings.precision in (AUTO, FP16):
            winner = fastest(fp16, formats, in_format)
        else:
            winner = Winner(in_format(formats[0], context), formats[0], "")
        finished = session.finish(winner.outcome, is_narrowed=stays_fp32 and target.allows_fp16)
        if settings.save_calib_cache and version and session.samples:
            request.progress("writing the calibration cache")
            best, history = winner.outcome.best.plan, winner.outcome.context.history
            history.notes += write_cache(
                settings.save_calib_cache, graph, session.samples, best.float_reasons, version
            )
    choice = winner.reason if settings.precision == AUTO else None
    rival = fp16.best.engine if fp16 and winner.codes else None
    return Quantized(
        finished, winner.codes.name if winner.codes else FP16, choice, rival, start.scores
    )


def _float_start(
    session: Session, formats: list[Format], stays_fp32: bool
) -> tuple[Start, Context]:
    """Return the prepared model in FP16, and the context of every search from it.

    With `stays_fp32` the builder does the converting, and the plan only names the exceptions.
    """
    request, graph, target = session.request, session.graph, session.builds.target
    kept = request.kept_nodes(graph)
    request.progress("folding constants")
    least_opset = FIRST_OPSET_WITH_AXIS if stays_fp32 else FIRST_OPSET_WITH_HALF_SCALES
    opset = max((max(least_opset, codes.first_opset) for codes in formats), default=0)
    ready = sized(
        expanded_for(sized(prepared(graph, opset), session.options), target), session.options
    )
    require_parsed(ready, target)
    evaluator, plan = session.evaluator(lift(ready), graph)
    least = USUAL_ACCURACY if request.min_accuracy is None else request.min_accuracy
    floor = Floor.of(least, request.min_agreement, evaluator) if evaluator else None
    # Folding keeps a node's name or else its output.
    names, keys = {node.name for node in kept}, {node.key for node in kept}
    protected = [n.key for n in plan.graph.nodes if n.name in names or n.key in keys]
    context = session.context(Judge(evaluator, floor) if evaluator else None, protected)
    half, scores = convert_float_model(plan, () if formats else context.protected, context)
    plan = replace(plan, fp32_reasons=half.fp32_reasons) if stays_fp32 else half
    return Start(plan, "the FP16 model", scores), context


def _placed(
    plan: Plan, codes: Format, cached: Cache | None, context: Context, to_beat: float | None
) -> tuple[Start, Context]:
    context.say("placing pairs")
    graph, builds, judge = plan.graph, context.builds, context.judge
    cache = cached and cached._replace(ranges=ranges_for(graph, cached.ranges))
    ranges = cache.ranges if cache else None
    largest = largest_shapes(shape_ranges(plan.model.source, builds.options))
    blocked = reach_of(graph).blocked if judge else frozenset()

    def lacks_range(tensor: str) -> str | None:
        if tensor in (ranges or ()):
            return None
        if tensor in graph.producers and graph.producers[tensor].key in blocked:
            return "plugin"
        return None if judge else "no-range"

    placement = Placement(plan, largest, builds.target, codes, context.protected, lacks_range)
    pruner, placed = Pruner(placement, plan, builds.target, to_beat), placement.plan()
    placed = placed if to_beat is None else pruner.pruned(placed)
    tensors = [each.tensor for each in placed.edges if graph.is_activation(each.tensor)]
    if ranges and judge and (missing := sum(tensor not in ranges for tensor in tensors)):
        context.history.notes.append(
            f"The cache lacks {missing} of {len(tensors)} ranges. The data gave them."
        )
    scores = judge.evaluator.score(placed) if judge and placed.is_calibrated else None
    return Start(placed, f"the {codes.label} model", scores, cache), replace(context, pruner=pruner)


def _check(settings: Settings, request: Request) -> None:
    """Raise InputError unless the request can give what the settings ask."""
    precision, cache = settings.precision, settings.calib_cache
    if precision not in PRECISIONS:
        raise InputError(f"Unknown precision {precision}. Choose from {', '.join(PRECISIONS)}.")
    if cache is not None and precision not in (INT8.name, AUTO):
        raise InputError("A calibration cache holds ranges for INT8. Leave out --calib-cache.")
    if settings.save_calib_cache is not None and request.calib is None:
        raise InputError("--save-calib-cache takes its ranges from data. Give --calib too.")
    if precision != FP16 and request.calib is None and cache is None:
        raise InputError(
            "Scales come from data. Give --calib data.npz with 32 or more real samples, or "
            "--calib-cache with a cache that TensorRT wrote."
        )
    needs_fp16 = precision == AUTO or (precision != FP16 and given_measurement(request.options))
    if needs_fp16 and request.max_builds < 2:
        raise InputError(
            "--precision auto and --latency need a build of the FP16 model too. Raise --max-builds."
        )
    if request.measure.metric is not None and request.min_accuracy is None:
        raise InputError("--metric has a scale of its own, so give its floor with --min-accuracy.")


def _formats_for(settings: Settings, target: Target) -> list[Format]:
    """Return the formats to quantize to: the one that was asked for, or all that the target has."""
    if settings.precision == AUTO:
        offered = [INT8] if settings.calib_cache else WRITABLE.values()
        return [codes for codes in offered if not _lacking(codes, target)]
    codes = WRITABLE.get(settings.precision)
    if codes and (needs := _lacking(codes, target)):
        raise InputError(
            f"{codes.label} needs {needs}. Name such a GPU with --gpu and such a --release, or use "
            f"--precision {INT8.name}."
        )
    return [codes] if codes else []


def _lacking(codes: Format, target: Target) -> str | None:
    """Return what a format needs, in words, if the target does not have it."""
    sm, release = facts.FIRST_SM.get(codes.dtype, 0), facts.FIRST_RELEASE.get(codes.dtype, (0, 0))
    is_lacking = (target.sm or sm) < sm or (target.release or release) < release
    return f"sm{sm} and TensorRT {release[0]} or later" if is_lacking else None
