"""Assembles the result of `quantize`."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from trtregions.cost.difference import difference
from trtregions.cost.totals import Costs
from trtregions.findings.sites import group_sites
from trtregions.graph import ops
from trtregions.plan.plan import Reason
from trtregions.qdq.formats import BY_DTYPE, FP16, WRITABLE
from trtregions.results.descriptions import describe_deployment
from trtregions.results.edits import with_pairs
from trtregions.results.search_picture import SearchPicture
from trtregions.results.shipping import command_notes, speed_warnings, time_sentence
from trtregions.results.tested import describe_test
from trtregions.results.types import Quantization
from trtregions.search.builds import Built
from trtregions.search.decisions import remaining_sites
from trtregions.search.from_float import Quantized
from trtregions.search.history import Point
from trtregions.search.records import Exemption, Ship

_UNEXPLAINED = Reason("build", "They have their pairs, and the build shows no 8-bit kernel.")
_UNCHECKED = "Accuracy was not checked, and neither were overflows of FP16. Give --calib."


def quantization_result(quantized: Quantized, output: Path) -> Quantization:
    """Compare the model that a search ended with to its FP16 version."""
    finished, precision = quantized.finished, quantized.precision
    best, context = finished.outcome.best, finished.outcome.context
    judge, history, engine, name = context.judge, context.history, best.engine, precision.upper()
    is_quantized, after = precision in WRITABLE, best.signals()
    found = difference(engine, quantized.fp16, (name, "FP16")) if quantized.fp16 else None
    floor, tested = judge.min_accuracy if judge else None, describe_test(finished.test, judge)
    asked = Reason("precision", f"--precision {precision} quantizes nothing.")
    in_fp16 = Reason("not-faster", quantized.choice) if quantized.choice else asked
    formats = Counter(BY_DTYPE[dtype].name for dtype in engine.narrow_layers.values())
    float_layers = _float_layers(best, _UNEXPLAINED if is_quantized else in_fp16)
    reason = time_sentence(found, name) if found else None
    fp32_nodes = ((best.plan.model.node(k).name, why) for k, why in best.plan.fp32_reasons.items())
    points = [Point.of("FP16", quantized.fp16, quantized.fp16_scores)] if quantized.fp16 else []
    points += [
        *history.points,
        Point.of(name, engine, finished.test.scores if finished.test else None),
    ]
    evidence, is_chosen = engine.engine.evidence, quantized.choice is not None
    in_doubt = None if is_chosen else found  # The choice has its own words for the time.
    notes = (*evidence.notes, *history.notes, *command_notes(finished))
    return Quantization(
        model=best.plan.graph.label,
        output=str(output),
        precision=precision,
        evidence=dataclasses.replace(evidence, cached=False, notes=notes),
        deployment=describe_deployment(engine),
        timed=context.builds.options.time,
        builds=context.builds.made,
        accuracy=tested.accuracy,
        top1=tested.top1,
        samples=tested.samples,
        min_accuracy=floor,
        float_nodes=[node for group in float_layers for node in group.nodes],
        float_layers=float_layers,
        fp32_nodes=_by_reason(fp32_nodes),
        after=after,
        fp16=found.signals[1] if found else after if precision == FP16 else None,
        verdict=found.verdict.winner if found else None,
        reason=reason,
        estimate=found.estimate if found else None,
        edits=with_pairs(history.kept, finished.outcome.first, best),
        skipped=history.skipped,
        findings=group_sites(remaining_sites(finished.outcome), Costs.of(engine)),
        warnings=(
            *tested.warnings,
            *history.warnings,
            *(speed_warnings(formats, precision, in_doubt) if is_quantized else ()),
            *([] if judge else [_UNCHECKED]),
            *filter(None, [tested.too_few]),
        ),
        accuracy_low=tested.low,
        task=tested.task,
        min_agreement=tested.min_agreement,
        samples_needed=tested.samples_needed,
        ship=Ship(
            precision, quantized.choice or reason or f"{name} was asked for.", finished.command
        ),
        layers=dict(formats.most_common()),
        fallback_layers=_fallback_layers(best),
        _was_chosen=is_chosen,
        _too_few=tested.too_few,
        _picture=SearchPicture(quantized.fp16, engine, points, floor),
    )


def _float_layers(built: Built, default: Reason) -> list[Exemption]:
    """Return the Conv and MatMul nodes that have nothing in 8 bits or 4, by reason."""
    return _by_reason(
        (layer.name, built.plan.float_reasons.get(built.lowered.source_key(layer), default))
        for layer in built.engine.graph.working_nodes(ops.CONV_MATMUL)
        if layer.key not in built.engine.narrow_layers
    )


def _fallback_layers(built: Built) -> list[Exemption]:
    """Return the layers that have 8 bits and not 4, by reason."""
    layers = map(built.engine.graph.producers.__getitem__, built.engine.narrow_layers)
    reasons = (
        (n.name, built.plan.fallback_reasons.get(built.lowered.source_key(n))) for n in layers
    )
    return _by_reason((name, reason) for name, reason in reasons if reason)


def _by_reason(nodes: Iterable[tuple[str, Reason]]) -> list[Exemption]:
    groups = defaultdict(list)
    for name, reason in nodes:
        groups[reason].append(name)
    return [Exemption(tuple(names), *reason) for reason, names in groups.items()]
