"""Starts the search from a float model, as `quantize` does."""

import functools
from dataclasses import replace
from typing import NamedTuple

from trtregions.accuracy.faults import NotFiniteError
from trtregions.calibrate.cache import Cache, ranges_for, read_cache
from trtregions.calibrate.cache_writer import cache_version, write_cache
from trtregions.engine.deployment import target_for
from trtregions.engine.input_shapes import largest_shapes, shape_ranges, sized
from trtregions.errors import AccuracyError, InputError
from trtregions.evidence.build import require_parsed
from trtregions.graph.load import ModelLike
from trtregions.graph.model import Graph
from trtregions.graph.widening import without_halves
from trtregions.match.attribution import Attribution
from trtregions.metrics.scores import Scores
from trtregions.plan.half_precision import with_halves
from trtregions.plan.lift import lift
from trtregions.plan.opsets import with_opset
from trtregions.plan.plan import Plan
from trtregions.prepare.attention import with_fusable_attention
from trtregions.prepare.expansions import expanded_for
from trtregions.prepare.preparation import prepared
from trtregions.qdq.blockers import is_quantized
from trtregions.qdq.formats import (
    AUTO,
    BF16,
    FIRST_OPSET_WITH_AXIS,
    FIRST_OPSET_WITH_BF16_LAYERS,
    FIRST_OPSET_WITH_HALF_SCALES,
    FP16,
    Format,
)
from trtregions.search.blocks import place_blocks
from trtregions.search.context import Context
from trtregions.search.floor import USUAL_ACCURACY, Floor
from trtregions.search.fp16 import convert_float_model
from trtregions.search.judge import Judge
from trtregions.search.placement import Placement
from trtregions.search.pruning import Pruner
from trtregions.search.race import Contender, Winner, fastest
from trtregions.search.request import Request
from trtregions.search.search import Outcome, Start, search
from trtregions.search.session import Finished, Session, open_session
from trtregions.search.settings import Settings, lacking
from trtregions.search.tracker import Stage
from trtregions.simulate.reach import reach_of
from trtregions.targets import facts
from trtregions.targets.target import Target

# The causes for which BF16 may run in 16 bits what FP16 cannot.
_CAUSES_OF_RANGE = ("overflow", "underflow", "accuracy")


class Quantized(NamedTuple):
    """The outcome of a search from a float model, and the FP16 model that it has to beat."""

    finished: Finished
    precision: str  # of the result
    choice: str | None  # why that, where it was left to the search
    fp16: Attribution | None  # None where the result is that model, or no build was left for it
    fp16_scores: Scores | None


def quantize_model(model: ModelLike, request: Request, settings: Settings) -> Quantized:
    """Prepare a float model, convert it to FP16, place quantizers in it, and search from there."""
    settings.check(request)
    graph = request.load(model, [settings.calib_cache], settings.save_calib_cache)
    if is_quantized(graph):
        raise InputError(
            f"{graph.label} is quantized already. `trtregions tune` improves such a model; "
            "`quantize` takes its float original."
        )
    target = target_for(request.options, graph, will_have_qdq=settings.quantizes)
    formats = settings.formats(target)
    cached = None if settings.calib_cache is None else read_cache(settings.calib_cache, graph)
    version = settings.save_calib_cache and cache_version(request.options, target)
    stays_fp32 = bool(formats) and not target.ask(facts.HALF_SCALES)

    with open_session(request, graph, target, spills_source=True) as session:
        graph = session.graph
        plan, context = _float_plan(session, settings, formats, stays_fp32)
        in_16_bits = functools.partial(_in_16_bits, plan, context, settings, stays_fp32)
        start = in_16_bits(
            is_interim=bool(formats) and settings.precision != AUTO and not stays_fp32
        )
        try:
            winner, rival = _best_format(start, context, settings, cached)
        except (AccuracyError, NotFiniteError):
            # FP16 itself may be at fault, on a batch that its first check left out.
            interim, start = start, in_16_bits(is_interim=False)
            if start.plan.fingerprint() == interim.plan.fingerprint():
                raise
            winner, rival = _best_format(start, context, settings, cached)
        finished = session.finish(winner.outcome, is_narrowed=stays_fp32 and target.allows_fp16)
        if settings.save_calib_cache and version and session.samples:
            session.say("writing the calibration cache")
            best, history = winner.outcome.best.plan, winner.outcome.context.history
            history.notes += write_cache(
                settings.save_calib_cache, graph, session.samples, best.float_reasons, version
            )
    choice = winner.reason if settings.precision == AUTO else None
    return Quantized(finished, winner.precision, choice, rival, start.scores)


def _best_format(
    start: Start, context: Context, settings: Settings, cached: Cache | None
) -> tuple[Winner, Attribution | None]:
    """Search in each format that is asked for. Return the winner, and its FP16 rival's engine."""
    target, precision = context.builds.target, settings.precision
    contenders: dict[str, Contender] = {
        codes.name: functools.partial(_in_format, start.plan, codes, settings, cached)
        for codes in settings.formats(target)
    }
    if not contenders:
        return Winner(search(start, context), precision, ""), None
    if precision == AUTO:
        half = search(start, context)
        winner = fastest(half, contenders | _bf16_contender(start.plan, target))
        return winner, None if winner.outcome is half else half.best.engine
    if context.builds.left < 2:
        return Winner(contenders[precision](context, None), precision, ""), None
    with context.builds.meanwhile(start.plan, start.name) as fp16:
        return Winner(contenders[precision](context, None), precision, ""), fp16().engine


def _float_plan(
    session: Session, settings: Settings, formats: list[Format], stays_fp32: bool
) -> tuple[Plan, Context]:
    """Return the prepared model, and the context of every search from it."""
    request, graph = session.request, session.graph
    kept = request.kept_nodes(graph)
    session.say.expect(Stage.HALVES, Stage.BUILD, *[Stage.CALIBRATION, Stage.BUILD] * bool(formats))
    session.say("folding constants")
    ready = _ready(session, settings, formats, stays_fp32)
    evaluator, plan = session.evaluator(lift(ready), graph, is_twin=True)
    least = USUAL_ACCURACY if request.min_accuracy is None else request.min_accuracy
    floor = Floor.of(least, request.min_agreement, evaluator) if evaluator else None
    # Folding keeps a node's name or else its output.
    names, keys = {node.name for node in kept}, {node.key for node in kept}
    protected = [n.key for n in plan.graph.nodes if n.name in names or n.key in keys]
    return plan, session.context(Judge(evaluator, floor) if evaluator else None, protected)


def _in_16_bits(
    plan: Plan, context: Context, settings: Settings, stays_fp32: bool, is_interim: bool
) -> Start:
    """Convert the prepared model.

    With `stays_fp32` the builder does the converting, and the plan only names the exceptions.
    """
    has_formats = bool(settings.formats(context.builds.target))
    half, protected = (FP16, ()) if has_formats else (settings.precision, context.protected)
    narrow, scores = convert_float_model(plan, protected, context, half, is_interim)
    plan = replace(plan, fp32_reasons=narrow.fp32_reasons) if stays_fp32 else narrow
    return Start(plan, f"the {half.upper()} model", scores)


def _ready(session: Session, settings: Settings, formats: list[Format], stays_fp32: bool) -> Graph:
    """Return the model in a form that the target parses, and whose layers can be quantized."""
    graph, target, options = session.graph, session.builds.target, session.options
    if formats:
        # `auto` raises the opset for 4 bits only once they may win.
        due = [codes.in_8_bits for codes in formats] if settings.precision == AUTO else formats
        least = FIRST_OPSET_WITH_AXIS if stays_fp32 else FIRST_OPSET_WITH_HALF_SCALES
        opset = max(least, *(codes.first_opset for codes in due))
    else:
        graph = without_halves(graph, FP16 if settings.precision == BF16 else BF16)
        opset = FIRST_OPSET_WITH_BF16_LAYERS if settings.precision == BF16 else 0
    ready = sized(prepared(graph, opset, einsums_as_matmuls=bool(formats)), options)
    in_8_bits = [codes.in_8_bits for codes in formats if codes.covers_activations]
    ready = sized(expanded_for(with_fusable_attention(ready, in_8_bits, target), target), options)
    require_parsed(ready, target)
    return ready


def _in_format(
    plan: Plan,
    codes: Format,
    settings: Settings,
    cached: Cache | None,
    context: Context,
    to_beat: float | None,
) -> Outcome:
    """Search in one format. Give up once `to_beat`, a share of FP16's time, is out of reach."""
    context.say("placing pairs")
    graph, judge = plan.graph, context.judge
    cache = cached and cached._replace(ranges=ranges_for(graph, cached.ranges))
    placement, target = _placement(plan, codes, cache, context), context.builds.target
    pruner = Pruner(placement, plan, target, None if codes.block_size else to_beat)
    placed, blocks = placement.plan(), None
    if codes.block_size:
        task = judge and judge.evaluator.reference.measure.task
        logits = task.outputs if task and task.kind == "tokens" else ()
        blocks = place_blocks(placed, codes, settings.block_sizes(codes, target), logits)
        if to_beat is not None:
            pruner.require_faster(blocks.in_plan(placed), placed, to_beat)
        if graph.opset < codes.first_opset:
            raised = _at_opset(plan, codes.first_opset)
            return _in_format(raised, codes, settings, cached, context, None)
    elif to_beat is not None:
        placed = pruner.pruned(placed)
    tensors = [each.tensor for each in placed.edges if graph.is_activation(each.tensor)]
    if cache and judge and (missing := sum(tensor not in cache.ranges for tensor in tensors)):
        context.history.notes.append(
            f"The cache lacks {missing} of {len(tensors)} ranges. The data gave them."
        )
    scores = judge.evaluator.score(placed) if judge and placed.is_calibrated else None
    start = Start(placed, f"the {codes.label} model", scores, cache, blocks)
    return search(start, replace(context, pruner=pruner))


def _placement(plan: Plan, codes: Format, cache: Cache | None, context: Context) -> Placement:
    graph, builds, judge = plan.graph, context.builds, context.judge
    blocked = reach_of(graph).blocked if judge else frozenset()

    def lacks_range(tensor: str) -> str | None:
        if cache and tensor in cache.ranges:
            return None
        if tensor in graph.producers and graph.producers[tensor].key in blocked:
            return "plugin"
        return None if judge else "no-range"

    largest = largest_shapes(shape_ranges(plan.model.source, builds.options))
    return Placement(plan, largest, builds.target, codes, context.protected, lacks_range)


def _at_opset(plan: Plan, opset: int) -> Plan:
    """Return a float plan on a model that has at least `opset`, narrowed as it was."""
    raised = with_opset(Plan(plan.model), opset)
    reasons = {key: why for key, why in plan.fp32_reasons.items() if key in raised.graph.producers}
    return with_halves(raised, reasons, plan.half) if plan.float_types else raised


def _bf16_contender(fp16: Plan, target: Target) -> dict[str, Contender]:
    """Return the search in BF16, if FP16's range left nodes in FP32. Else it can be no faster."""

    def in_bf16(context: Context, _: float | None) -> Outcome:
        wide = with_opset(Plan(fp16.model), FIRST_OPSET_WITH_BF16_LAYERS)
        plan, scores = convert_float_model(wide, (), context, BF16)
        return search(Start(plan, "the BF16 model", scores), context)

    may_win = any(reason.cause in _CAUSES_OF_RANGE for reason in fp16.fp32_reasons.values())
    return {BF16: in_bf16} if may_win and not lacking(BF16, target) else {}
