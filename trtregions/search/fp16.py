"""Converts a plan's FP32 nodes to FP16 or BF16, as far as accuracy allows."""

from collections import deque
from collections.abc import Callable, Container

from trtregions.accuracy.growth import at_largest_shapes
from trtregions.engine.command import typing_flags
from trtregions.engine.input_shapes import largest_shapes, shape_ranges
from trtregions.errors import AccuracyError, InputError
from trtregions.findings.attention import unfused_attention
from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.match.attribution import Attribution
from trtregions.metrics.scores import Scores
from trtregions.plan.half_precision import with_halves
from trtregions.plan.opsets import with_opset
from trtregions.plan.plan import Plan, Reason
from trtregions.qdq.formats import FIRST_OPSET_WITH_HALF_SCALES, FP16
from trtregions.search.builds import Built
from trtregions.search.context import Context
from trtregions.search.floor import Floor
from trtregions.search.fp32_nodes import REASONS, needs_fp32
from trtregions.search.judge import speed_verdict
from trtregions.search.records import Effect, KeptEdit, SkippedEdit
from trtregions.search.tracker import Stage
from trtregions.targets import facts

_MOST_TRIALS = 48
_FEW_BATCHES = 4
_NEGLIGIBLE = 0.25  # of the loss that the floor allows, for the bound from so few
_KIND = "convert-to-fp16"


def convert_float_model(
    plan: Plan, protected: Container[str], context: Context, dtype: str, is_interim: bool = False
) -> tuple[Plan, Scores | None]:
    """Convert a float model so that it meets the floor. One in FP16 or BF16 stays as it is.

    With `is_interim`, later plans are judged with these types in them, so a few batches will do.
    """
    judge = context.judge
    half = plan
    if not _is_mixed_already(plan.graph):
        context.say(f"converting to {dtype.upper()}", Stage.HALVES)
        if dtype == FP16:
            half = _in_fp16(plan, protected, context)
        else:  # It has FP32's range.
            half = with_halves(plan, needs_fp32(plan, None, protected), dtype)
    if not judge or not judge.floor:
        return half, None
    evaluator, floor = judge.evaluator, judge.floor
    if is_interim and floor.agreement is None:
        few = evaluator.score_if_finite(half, evaluator.split.search[:_FEW_BATCHES])
        if few and floor.gap(few) <= (1 - _NEGLIGIBLE) * floor.least_gap < 0:
            return half, few
    scores = evaluator.score_if_finite(half)
    if scores and floor.gap(scores) <= 0:
        return half, scores
    best = _meeting(floor, evaluator.score(plan))
    if half is plan:
        return plan, best
    allowed = max(floor.gap(best) / 2, floor.gap(best))  # The other half is left for 8 bits.

    def is_fine(trial: Plan) -> bool:
        context.say(f"finding what {dtype.upper()} breaks")
        found = evaluator.score_if_finite(trial)
        return bool(found and not floor.missed(found) and floor.gap(found) <= allowed)

    half = _narrowed_by_halving(plan, dict(half.fp32_reasons), dtype, is_fine)
    return half, _meeting(floor, evaluator.score(half))


def nodes_to_pin(built: Built, context: Context) -> list[str]:
    """Return the nodes that must stay in FP32, if the build's flags let TensorRT narrow them."""
    plan = built.plan
    if "--fp16" not in typing_flags(built.lowered.model, built.options, built.engine.target):
        return []
    if not plan.fp32_reasons and not plan.float_types:
        plan = _in_fp16(plan, (), context)
    nodes = map(plan.model.node, plan.fp32_reasons)
    written = built.lowered.graph.by_name
    return [n.name for n in nodes if plan.graph.dtype(n.output) == "fp32" and n.name in written]


def convert_remainder(base: Built, context: Context) -> Built:
    """Try a quantized model's FP32 nodes in FP16, and keep that if it is accurate and faster."""
    plan, builds, (names, reason) = base.plan, context.builds, _losers_by_fp32(base.engine)
    if not names or (plan.quantizers and not builds.target.ask(facts.HALF_SCALES)):
        return base

    def skip(why: str) -> Built:
        context.history.skipped.append(SkippedEdit(_KIND, names, reason, why))
        return base

    if plan.model.source.with_functions.functions:
        return skip("protected")
    if not context.judge:
        return skip("needs-calib")
    if builds.left <= 0:
        return skip("budget")
    context.say("converting to FP16")
    try:
        opset = FIRST_OPSET_WITH_HALF_SCALES if plan.quantizers else 0
        raised = with_opset(plan, opset, finite_masks=True)
    except InputError:
        return skip("build-failed")
    half = _in_fp16(raised, context.protected, context)
    if why := context.judge.refusal(half):
        return skip(why)
    if not (built := builds.attempt(half, "the model in FP16")):
        return skip("build-failed")
    effect = Effect(base.signals(), built.signals())
    if speed_verdict(effect) != "faster":
        return base
    context.history.kept.append(KeptEdit(_KIND, names, reason, effect))
    before, after = (context.judge.evaluator.score(each).accuracy for each in (plan, half))
    context.history.credit(1, after - before)
    return built


def _in_fp16(plan: Plan, protected: Container[str], context: Context) -> Plan:
    """Convert all but the nodes whose kind or values need FP32, at any shape of the profile."""
    if not (evaluator := context.evaluator):
        return with_halves(plan, needs_fp32(plan, {}, protected))
    seen = evaluator.extremes(plan)
    largest = largest_shapes(shape_ranges(plan.model.source, context.builds.options))
    try:
        seen = at_largest_shapes(seen, lambda: evaluator.exact(plan), evaluator.samples, largest)
    except InputError:
        context.history.warnings.append(
            "The model does not run on repeated samples, so FP16's range was checked only up to "
            "the data's sizes. Add a sample of the largest shape."
        )
    return with_halves(plan, needs_fp32(plan, seen, protected))


def _is_mixed_already(graph: Graph) -> bool:
    """Tell whether nothing is FP32, or whoever made the layers FP16 left the rest on purpose."""
    computing = graph.working_nodes((ops.COMPUTES | ops.HEAVY | {"Einsum", "Attention"}) - ops.CAST)
    types = {graph.dtype(node.output) for node in graph.working_nodes(ops.CONV_MATMUL)}
    has_fp32 = any(graph.dtype(node.output) == "fp32" for node in computing)
    return not has_fp32 or not types.isdisjoint({"fp16", "bf16"})


def _meeting(floor: Floor, scores: Scores) -> Scores:
    if missed := floor.missed(scores):
        raise AccuracyError(
            f"{missed.label} cannot be met: before anything is quantized, {missed.name} is "
            f"{missed.figure.mean:.6g}. No model was written. Ask for less. If the "
            "model is FP16 already, it may overflow: start from its FP32 export."
        )
    return scores


def _narrowed_by_halving(
    plan: Plan, reasons: dict[str, Reason], half: str, is_fine: Callable[[Plan], bool]
) -> Plan:
    """Start with all in FP32, and convert ever smaller runs of nodes while the result `is_fine`."""
    graph = plan.graph
    nodes = [n.key for n in graph.order if n.id in graph.working and n.key not in reasons]
    left = dict.fromkeys(nodes, REASONS["accuracy"])
    pending = deque([nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]])
    for _ in range(_MOST_TRIALS):
        if not pending:
            break
        run = pending.popleft()
        converted = set(run)
        fewer = {key: reason for key, reason in left.items() if key not in converted}
        if is_fine(with_halves(plan, reasons | fewer, half)):
            left = fewer
        elif len(run) > 1:
            pending += run[: len(run) // 2], run[len(run) // 2 :]
    return with_halves(plan, reasons | left, half)


def _losers_by_fp32(engine: Attribution) -> tuple[tuple[str, ...], str]:
    """Return the nodes that lose by FP32, and why. None do where the builder may narrow them."""
    graph = engine.graph
    layers = graph.working_nodes(ops.CONV_MATMUL)
    if any(graph.dtype(layer.output) == "bf16" for layer in layers):
        return (), ""
    if blocks := [site for site in unfused_attention(engine) if site.cause == "fp32"]:
        return tuple(node.name for site in blocks for node in site.nodes), blocks[0].message
    wide = [] if engine.target.allows_fp16 else layers
    names = tuple(node.name for node in wide if graph.dtype(node.output) == "fp32")
    return names, "The builder takes every type from the model, whose float type is FP32."
