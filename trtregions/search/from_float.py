"""Starts the search from a float model, as `quantize` does."""

from typing import NamedTuple

from trtregions.accuracy.reach import reach_of
from trtregions.accuracy.scores import Scores
from trtregions.calibrate.cache import Cache, ranges_for, read_cache
from trtregions.engine.deployment import target_for
from trtregions.engine.input_shapes import largest_shapes, shape_ranges, sized
from trtregions.engine.measurements import given_measurement
from trtregions.errors import InputError
from trtregions.files.inputs import PathLike
from trtregions.graph.load import ModelLike
from trtregions.match.attribution import Attribution
from trtregions.plan.lift import lift
from trtregions.plan.plan import Plan
from trtregions.plan.preparation import prepared
from trtregions.qdq.blockers import is_quantized
from trtregions.qdq.formats import (
    FIRST_OPSET_WITH_AXIS,
    FIRST_OPSET_WITH_HALF_SCALES,
    INT8,
    PRECISIONS,
    WRITABLE,
    Format,
)
from trtregions.search.context import Context
from trtregions.search.final_test import FinalTest
from trtregions.search.floor import USUAL_ACCURACY, Floor
from trtregions.search.fp16 import convert_float_model
from trtregions.search.judge import Judge
from trtregions.search.placement import Placement
from trtregions.search.request import Request
from trtregions.search.search import Outcome, Start
from trtregions.search.session import open_session
from trtregions.targets import facts
from trtregions.targets.target import Target


class Quantized(NamedTuple):
    """The outcome of a search from a float model, and the FP16 model that it has to beat."""

    outcome: Outcome
    test: FinalTest | None  # None without data
    fp16: Attribution | None  # None where the result is that model, or no build was left for it
    fp16_scores: Scores | None


def quantize_model(
    model: ModelLike, request: Request, precision: str, calib_cache: PathLike | None
) -> Quantized:
    """Prepare a float model, convert it to FP16, place quantizers in it, and search from there."""
    codes = _format_for(precision, request, calib_cache)
    graph = request.load(model, [calib_cache])
    if is_quantized(graph):
        raise InputError(
            f"{graph.label} is quantized already. `trtregions tune` improves such a model; "
            "`quantize` takes its float original."
        )
    target = target_for(request.options, graph, will_have_qdq=bool(codes))
    if codes:
        _require_support(codes, target)
    cached = None if calib_cache is None else read_cache(calib_cache, graph)
    kept = request.kept_nodes(graph)
    stays_fp32 = bool(codes) and not target.ask(facts.HALF_SCALES)
    opset = FIRST_OPSET_WITH_AXIS if stays_fp32 else FIRST_OPSET_WITH_HALF_SCALES

    with open_session(request, graph, target) as session:
        request.progress("folding constants")
        plan = lift(
            sized(prepared(graph, max(opset, codes.first_opset) if codes else 0), session.options)
        )
        evaluator, plan = session.evaluator(plan, graph)
        least = USUAL_ACCURACY if request.min_accuracy is None else request.min_accuracy
        floor = Floor.of(least, request.min_agreement, evaluator) if evaluator else None
        # Folding keeps a node's name or else its output.
        names, keys = {node.name for node in kept}, {node.key for node in kept}
        protected = [n.key for n in plan.graph.nodes if n.name in names or n.key in keys]
        context = session.context(Judge(evaluator, floor) if evaluator else None, protected)
        scores = None
        if not stays_fp32:
            plan, scores = convert_float_model(plan, () if codes else context.protected, context)
        if not codes:
            return Quantized(
                *session.run(Start(plan, "the FP16 model", scores), context), None, None
            )
        # It is built first, so that a model that cannot be built fails early.
        fp16 = (
            session.builds.build(plan, "the FP16 model").engine if request.max_builds > 1 else None
        )
        return Quantized(*session.run(_placed(plan, codes, cached, context), context), fp16, scores)


def _placed(plan: Plan, codes: Format, cached: Cache | None, context: Context) -> Start:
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

    placed = Placement(plan, largest, builds.target, codes, context.protected, lacks_range).plan()
    tensors = [each.tensor for each in placed.edges if graph.is_activation(each.tensor)]
    if ranges and judge and (missing := sum(tensor not in ranges for tensor in tensors)):
        context.history.notes.append(
            f"The cache lacks {missing} of {len(tensors)} ranges. The data gave them."
        )
    scores = judge.evaluator.score(placed) if judge and placed.is_calibrated else None
    return Start(placed, f"the {codes.label} model", scores, cache)


def _format_for(precision: str, request: Request, cache: PathLike | None) -> Format | None:
    """Return the format that `precision` names, or None for FP16, if the request can give it."""
    if precision not in PRECISIONS:
        raise InputError(f"Unknown precision {precision}. Choose from {', '.join(PRECISIONS)}.")
    codes = WRITABLE.get(precision)
    if cache is not None and codes != INT8:
        raise InputError("A calibration cache holds ranges for INT8. Leave out --calib-cache.")
    if codes and request.calib is None and cache is None:
        raise InputError(
            "Scales come from data. Give --calib data.npz with 32 or more real samples, or "
            "--calib-cache with a cache that TensorRT wrote."
        )
    if codes and request.max_builds < 2 and given_measurement(request.options):
        raise InputError("A latency needs a build of the FP16 model. Raise --max-builds.")
    if request.measure.metric is not None and request.min_accuracy is None:
        raise InputError("--metric has a scale of its own, so give its floor with --min-accuracy.")
    return codes


def _require_support(codes: Format, target: Target) -> None:
    sm, release = facts.FIRST_SM.get(codes.dtype, 0), facts.FIRST_RELEASE.get(codes.dtype, (0, 0))
    if (target.sm or sm) < sm or (target.release or release) < release:
        raise InputError(
            f"{codes.label} needs sm{sm} and TensorRT {release[0]} or later. Name such a GPU with "
            f"--gpu and such a --release, or use --precision {INT8.name}."
        )
