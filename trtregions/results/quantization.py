"""Assembles the result of `quantize`."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from trtregions.cost.difference import Difference, difference
from trtregions.cost.records import Signals
from trtregions.cost.totals import Costs
from trtregions.findings.checks import placement_sites
from trtregions.findings.sites import group_sites
from trtregions.graph import ops
from trtregions.plan.plan import Reason
from trtregions.qdq.formats import WRITABLE
from trtregions.results.descriptions import describe_deployment
from trtregions.results.search_picture import SearchPicture
from trtregions.results.tested import describe_test
from trtregions.results.types import Quantization
from trtregions.search.builds import Built
from trtregions.search.context import Context
from trtregions.search.from_float import Quantized
from trtregions.search.history import Point
from trtregions.search.records import Exemption
from trtregions.targets import facts

_UNEXPLAINED = Reason("build", "They have their pairs, and the build shows no 8-bit kernel.")
_ONLY_FP16 = Reason("precision", "--precision fp16 quantizes nothing.")


def quantization_result(quantized: Quantized, precision: str, output: Path) -> Quantization:
    """Compare the model that a search ended with to its FP16 version."""
    _, best, _, _, context = quantized.outcome
    judge, history, engine, name = context.judge, context.history, best.engine, precision.upper()
    is_quantized, after = precision in WRITABLE, best.signals()
    found = difference(engine, quantized.fp16, (name, "FP16")) if quantized.fp16 else None
    floor, tested = judge.min_accuracy if judge else None, describe_test(quantized.test, judge)
    float_layers = _float_layers(best, _UNEXPLAINED if is_quantized else _ONLY_FP16)
    fp32_nodes = ((best.plan.model.node(k).name, why) for k, why in best.plan.fp32_reasons.items())
    points = [Point.of("FP16", quantized.fp16, quantized.fp16_scores)] if quantized.fp16 else []
    points += [
        *history.points,
        Point.of(name, engine, quantized.test.scores if quantized.test else None),
    ]
    evidence = engine.engine.evidence
    return Quantization(
        model=best.plan.graph.label,
        output=str(output),
        precision=precision,
        evidence=dataclasses.replace(
            evidence, cached=False, notes=(*evidence.notes, *history.notes)
        ),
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
        fp16=found.signals[1] if found else None if is_quantized else after,
        verdict=found.verdict.winner if found else None,
        reason=_with_names(found.verdict.reason, name) if found else None,
        estimate=found.estimate if found else None,
        edits=history.kept,
        skipped=history.skipped,
        findings=group_sites(placement_sites(engine), Costs.of(engine)),
        warnings=(
            *tested.warnings,
            *history.warnings,
            *(_speed_warnings(after, found) if is_quantized else ()),
            *_cautions(best, context),
            *filter(None, [tested.too_few]),
        ),
        accuracy_low=tested.low,
        task=tested.task,
        min_agreement=tested.min_agreement,
        samples_needed=tested.samples_needed,
        _too_few=tested.too_few,
        _picture=SearchPicture(quantized.fp16, engine, points, floor),
    )


def _float_layers(built: Built, default: Reason) -> list[Exemption]:
    """Return the Conv and MatMul nodes that do not run in 8 bits, by reason."""
    return _by_reason(
        (layer.name, built.plan.float_reasons.get(built.lowered.source_key(layer), default))
        for layer in built.engine.graph.working_nodes(ops.CONV_MATMUL)
        if not built.engine.is_low_precision(layer)
    )


def _by_reason(nodes: Iterable[tuple[str, Reason]]) -> list[Exemption]:
    groups = defaultdict(list)
    for name, reason in nodes:
        groups[reason].append(name)
    return [Exemption(tuple(names), *reason) for reason, names in groups.items()]


def _with_names(reason: str, name: str) -> str:
    """Put the formats' names where the ranking speaks of A and B."""
    for letter, label in (("A", name), ("B", "FP16")):
        reason = re.sub(rf"(?<![\w-]){letter}(?![\w-])", label, reason)
    return reason


def _speed_warnings(after: Signals, found: Difference | None) -> list[str]:
    if not after.low_precision_ops:
        return ["No layer is in 8 bits, so the result is as fast as FP16 at best."]
    if not found or found.verdict.winner == "a":
        return []
    if found.verdict.winner == "needs-timing":
        return ["FP16 may be as fast here. Time both, and consider --precision fp16."]
    return ["FP16 is as fast here. Consider --precision fp16."]


def _cautions(built: Built, context: Context) -> list[str]:
    found, target = [], context.builds.target
    if not context.judge:
        found.append("Accuracy was not checked, and neither were overflows of FP16. Give --calib.")
    if built.plan.fp32_reasons and target.compiler == "tensorrt" and target.ask(facts.HALF_SCALES):
        found.append(
            "Some nodes have to stay in FP32. Build with --stronglyTyped: --fp16 and --best let "
            "TensorRT narrow them."
        )
    return found
