"""Gives a plan the accuracy that is due: by new scales, fewer pairs and layers in float."""

from trtregions.accuracy.evaluator import Evaluator
from trtregions.calibrate.cache import Cache
from trtregions.calibrate.calibration import Calibration, calibrate
from trtregions.calibrate.compensation import compensate
from trtregions.errors import AccuracyError, InputError
from trtregions.metrics.scores import Scores
from trtregions.plan.float_model import Edge
from trtregions.plan.lower import Lowered
from trtregions.plan.opsets import with_opset
from trtregions.plan.plan import Plan
from trtregions.qdq.formats import FIRST_OPSET_WITH_AXIS
from trtregions.search.blocks import Blocks
from trtregions.search.builds import Built
from trtregions.search.context import Context
from trtregions.search.fallback import (
    Fallback,
    meet_floor,
    meet_floor_in_4_bits,
    without_uncalibrated,
)
from trtregions.search.floor import USUAL_ACCURACY, Floor
from trtregions.search.forecast import extra_ms
from trtregions.search.history import Point
from trtregions.search.idle_pairs import remove_costly_pairs, remove_harmless_pairs
from trtregions.search.judge import Judge, is_worse
from trtregions.search.tracker import Stage

_REASONS = {
    "recalibrate": "Each range now has the least error on the data.",
    "requantize-weight": "Each output channel has its own scale, from the float weights.",
    "smooth-channels": "Their weights take up the range of outlier channels.",
    "compensate-rounding": "Each weight's rounding makes up for that of the others, on the data.",
    "correct-bias": "Their biases undo the mean error of rounding.",
}


def calibrate_to_floor(
    plan: Plan,
    what: str,
    context: Context,
    cache: Cache | None = None,
    blocks: Blocks | None = None,
) -> tuple[Built, Scores | None]:
    """Calibrate a plan, return layers to float until it meets the floor, and build it as `what`.

    As many of `blocks` as the floor allows then take the place of its 8-bit quantizers.
    Without data, the cache's ranges are all that there is, and nothing is checked.
    """
    judge, history = context.judge, context.history
    context.say("calibrating", Stage.CALIBRATION)
    calibration = calibrate(plan, context.evaluator, context.protected, cache)
    context.builds.wait()  # A model that does not build fails ahead of the long part.
    history.warnings += filter(None, [calibration.warning])
    given, plan = plan, without_uncalibrated(calibration.plan, calibration.unreached)
    steps = []
    if judge and judge.floor:
        if not blocks:
            plan = _compensated_if_due(plan, calibration, judge.evaluator, judge.floor, context)
        steps = _to_floor(plan, blocks, judge.evaluator, judge.floor, context)
    built = _build_if_similar(steps[-1].plan if steps else plan, what, context)
    edits = _record(calibration, built.lowered, context)
    if not steps:
        return built, None
    if judge and given.is_calibrated:
        _credit(edits, given, plan, judge.evaluator, context)
    for unit in (unit for step in steps for unit in step.widened):
        kind = "return-to-float" if unit.bits >= 8 else "return-to-8-bits"
        history.keep(kind, unit.nodes, unit.reason, "accuracy", unit.edges)
        history.credit(1, None if unit.task_cost else unit.loss, unit.saved_ms)
    chosen = Point.of(what, built.engine, steps[-1].scores)
    history.add_trials(steps[-1].trials, chosen, "8 bits" if blocks else "float")
    return built, steps[-1].scores


def _compensated_if_due(
    plan: Plan, calibration: Calibration, evaluator: Evaluator, floor: Floor, context: Context
) -> Plan:
    """Try 8-bit weights with error compensation if the floor is missed, and keep it if it helps.

    It can take as long as all the rest. INT8 gains less, so there the floor has to be a high one.
    """
    is_high = (floor.accuracy or 0) > USUAL_ACCURACY
    found = (plan.quantizers.get(Edge.of(layer, 1)) for layer in calibration.weights)
    weights = [each for each in found if each and (is_high or not each.group.format.is_integer)]
    if not weights or (gap := floor.gap(evaluator.score(plan))) <= 0:
        return plan
    context.say("rounding weights", Stage.CALIBRATION)
    compensated = compensate(plan, weights, evaluator)
    scores = evaluator.score_if_finite(compensated)
    return compensated if scores and floor.gap(scores) < gap else plan


def _to_floor(
    plan: Plan, blocks: Blocks | None, evaluator: Evaluator, floor: Floor, context: Context
) -> list[Fallback]:
    """Return the fall-back from each width that the plan has. The last one has the result."""
    if not blocks:
        return [meet_floor(plan, evaluator, floor, context)]
    context.say("rounding weights", Stage.CALIBRATION)
    narrow = blocks.in_plan(plan)
    narrow = compensate(narrow, [q for q in narrow.edges if q.group.block_size], evaluator)
    if floor.gap(scores := evaluator.score(narrow)) <= 0:
        return [Fallback(narrow, scores)]
    wide = meet_floor(plan, evaluator, floor, context)
    rounded = {edge: q for edge, q in narrow.quantizers.items() if q.group.block_size}
    narrow = blocks._replace(quantizers=rounded).in_plan(wide.plan)
    return [wide, meet_floor_in_4_bits(narrow, wide.plan, evaluator, floor, context)]


def restore_accuracy(
    built: Built, scores: Scores, judge: Judge, context: Context
) -> tuple[Built, Scores | None]:
    """Win back what a quantized model lacks of the floor, or what its repairs have cost."""
    if judge.floor and judge.floor.missed(scores):
        plan, scores = remove_harmless_pairs(built, scores, judge, context)
        if judge.floor.gap(scores) <= 0:
            return _build_if_similar(plan, "the restored model", context), scores
        return calibrate_to_floor(
            _with_channel_scales(plan, context), "the restored model", context
        )
    built, scores = remove_costly_pairs(built, scores, judge, context)
    if judge.before and is_worse(scores, judge.before) and context.builds.left > 0:
        return _recalibrated(built, scores, judge, context)
    return built, scores


def _recalibrated(
    built: Built, scores: Scores, judge: Judge, context: Context
) -> tuple[Built, Scores]:
    """Try new scales for every pair, and keep them if they are more accurate."""
    context.say("calibrating", Stage.CALIBRATION)
    calibration = calibrate(built.plan, judge.evaluator, context.protected)
    new = judge.evaluator.score_if_finite(calibration.plan)
    if not new or new.accuracy <= scores.accuracy or is_worse(new, scores):
        return built, scores
    is_allowed = judge.is_similar(calibration.plan)
    if not (rebuilt := is_allowed and context.builds.attempt(calibration.plan, "new scales")):
        return built, scores
    edits = _record(calibration, rebuilt.lowered, context)
    _credit(edits, built.plan, rebuilt.plan, judge.evaluator, context)
    return rebuilt, new


def _with_channel_scales(plan: Plan, context: Context) -> Plan:
    """Raise an opset that has one scale for a whole weight, which cannot meet most floors."""
    if plan.graph.opset >= FIRST_OPSET_WITH_AXIS or plan.graph.inside_functions:
        return plan
    try:
        raised = with_opset(plan, FIRST_OPSET_WITH_AXIS)
    except InputError:
        return plan
    reason = f"A scale for each channel needs opset {FIRST_OPSET_WITH_AXIS}."
    context.history.keep("raise-opset", [], reason, "accuracy")
    return raised


def _build_if_similar(plan: Plan, what: str, context: Context) -> Built:
    if context.judge and not context.judge.is_similar(plan):
        raise AccuracyError(
            "A model that reaches the floor is further from the original than "
            "--min-similarity allows, so none was written. Leave out --min-similarity."
        )
    return context.builds.build(plan, what)


def _record(calibration: Calibration, lowered: Lowered, context: Context) -> int:
    """Record a calibration as an edit for each of its steps, and return how many those are."""
    plan = lowered.plan
    sites = (lowered.site_of(each) for each in calibration.rescaled if each in lowered.pairs)
    inputs = [edge for each in calibration.rescaled for edge in calibration.plan.edges[each]]
    weights = [
        Edge.of(layer, position)
        for layer in calibration.weights
        for position in (0, 1)
        if plan.graph.is_constant(layer.input(position))
        if Edge.of(layer, position) in plan.quantizers
    ]
    rounded = [edge for edge, quantizer in plan.quantizers.items() if quantizer.codes is not None]
    changed = {
        "recalibrate": ([site.first for site in sites if site], inputs),
        "requantize-weight": ([plan.model.node(edge.node) for edge in weights], weights),
        "smooth-channels": (calibration.smoothed, [Edge.of(n, 0) for n in calibration.smoothed]),
        "compensate-rounding": ([plan.model.node(edge.node) for edge in rounded], rounded),
        "correct-bias": (list(map(plan.model.node, plan.bias_corrections)), []),
    }
    edits = [(kind, nodes, edges) for kind, (nodes, edges) in changed.items() if nodes]
    for kind, nodes, edges in edits:
        context.history.keep(kind, nodes, _REASONS[kind], "accuracy", edges)
    return len(edits)


def _credit(edits: int, before: Plan, after: Plan, evaluator: Evaluator, context: Context) -> None:
    """Give the last edits what they did together."""
    change = evaluator.score(after).accuracy - evaluator.score(before).accuracy
    context.history.credit(edits, change, extra_ms(before, after, context.builds.target))
