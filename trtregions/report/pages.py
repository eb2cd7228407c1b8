"""Assembles the data that the HTML page of each result shows."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from trtregions.accuracy.records import Sensitivity
from trtregions.cost.changes import Part, changes
from trtregions.cost.difference import counterparts
from trtregions.cost.records import Signals, Time
from trtregions.engine.records import Evidence, Latency
from trtregions.errors import InputError
from trtregions.match.attribution import Attribution
from trtregions.regions.fusion.rules import RULE_SETS
from trtregions.regions.model import leaves
from trtregions.report import editing_words, wording
from trtregions.report.pane import finding_card, pane
from trtregions.report.wording import visible
from trtregions.results.json_form import plain
from trtregions.results.types import (
    AccuracyReport,
    Comparison,
    EngineReport,
    HasPage,
    Quantization,
    Tuning,
    Validation,
)
from trtregions.text.phrases import count, listing, rounded_down

Page = dict[str, Any]
Figure = tuple[str, str, str]  # a value, its label, and "measured", "estimated" or ""
_LOSSES_IN_VIEW = 5


def page_of(result: HasPage) -> Page:
    """Return the JSON that the page's script draws."""
    if isinstance(result, EngineReport):
        return _engine(result)
    if isinstance(result, Comparison):
        return _comparison(result)
    if isinstance(result, AccuracyReport):
        return _accuracy(result)
    return _validation(result) if isinstance(result, Validation) else _editing(result)


def _validation(result: Validation) -> Page:
    kernels = result.deployed_kernels or result.kernels
    notes = [f"Deploys {wording.deployment(result.deployment, len(kernels))}."]
    notes += [*result.time.notes, *wording.engine_notes(result)]
    leaf_of = {i: leaf.id for leaf in leaves(result._regions) for i in leaf.nodes}
    return {
        **_header(result.model, result.evidence, notes),
        "figures": _engine_figures(result, len(kernels)),
        "panes": [pane(result._deployed, result.findings, leaf_of)],
        "regions": {
            r.id: [r.pattern, len(r.nodes), r.rules] for r in result.regions if r.kind == "leaf"
        },
        "reasons": {rule.name: rule.reason for rule in RULE_SETS.get(result.rules or "", ())},
        "score": _score(result),
    }


def _score(result: Validation) -> Page | None:
    score, graph = result.score, result._attribution.graph
    if score is None:
        return None
    return {
        "figures": [
            (f"{score.f1:.3f}", "F1", ""),
            (f"{score.coverage:.1%}", "of nodes traced", ""),
            (f"{score.kernels_exact:,}", "kernels equal a region", ""),
            (f"{score.kernels_split:,}", "span several", ""),
        ],
        "text": f"The {result.search} regions, against the {count(len(result.kernels), 'kernel')} "
        f"of the {'RTX build' if result.deployed_kernels else 'engine'}. This grades the regions, "
        "and not your model.",
        "histogram": sorted(
            Counter(len(r.nodes) for r in result.regions if r.kind == "leaf").items()
        ),
        "mismatches": [
            {
                "text": visible(wording.mismatch(found)),
                "count": found.count,
                "nodes": [graph.by_name[name].id for part in found.parts for name in part],
                "regions": found.regions,
            }
            for found in result.mismatches
        ],
    }


def _engine(result: EngineReport) -> Page:
    return {
        **_header(result.evidence.file or "", result.evidence, result.time.notes),
        "figures": _engine_figures(result, len(result.kernels)),
        "time": plain(result.time),
        "kernels": [
            vars(kernel)
            | {
                "name": visible(kernel.name),
                "nodes": None,
                "group": group,
                "inputs": wording.tensors(kernel.inputs),
                "outputs": wording.tensors(kernel.outputs),
                "reason": kernel.reason and visible(kernel.reason),
            }
            for kernel, group in zip(result.kernels, result._groups, strict=True)
        ],
        "findings": [finding_card(found) | {"kernels": found.kernels} for found in result.findings],
    }


def _comparison(result: Comparison) -> Page:
    a, b = result.signals["a"], result.signals["b"]
    notes = [f"Deploys {wording.deployment(result.deployment, a.kernels)}."]
    notes += [*(result.estimate.notes if result.estimate else ())]
    notes += wording.compiler_notes(result.deployment) * (result.verdict != "same")
    if result.evidence_b.file:
        notes.insert(0, f"B: {wording.evidence(result.evidence_b)}.")
    rows = wording.signal_rows(a, b) + wording.accuracy_rows(result)
    return {
        **_header(wording.VERDICTS[result.verdict], result.evidence, notes),
        "lead": visible(result.reason),
        "figures": [*_time_of(a, "A"), *_time_of(b, "B")],
        "signals": [["", "A", "B"], *rows],
        **_two_sides(result._sides[0], result._sides[1], ("A", "B")),
    }


def _editing(result: Tuning | Quantization) -> Page:
    picture, columns = result._picture, editing_words.columns(result)
    fields = (*editing_words.answer(result), *editing_words.background(result))
    notes = [f"{label}: {text}".removeprefix("Note: ") for label, text in fields]
    notes.append(f"Deploys {wording.deployment(result.deployment, result.after.kernels)}.")
    labels = (
        ("Before", "After") if isinstance(result, Tuning) else ("FP16", result.precision.upper())
    )
    figures = [f for label, signals in columns.items() for f in _time_of(signals, label)]
    figures += _accuracy_figures(result)
    exempt = (
        (*result.fallback_layers, *result.float_layers, *result.fp32_nodes)
        if isinstance(result, Quantization)
        else ()
    )
    sides = (
        _two_sides(picture.before, picture.after, labels)
        if picture.before
        else {"panes": [pane(picture.after)]}
    )
    sides["panes"][-1]["model"] = visible(result.output)
    return {
        **_header(editing_words.outcome(result), result.evidence, notes),
        "warnings": list(map(visible, result.warnings)),
        "figures": figures,
        "signals": [["", *columns], *wording.signal_rows(*columns.values())],
        **sides,
        "trade": _trade(result),
        "lists": {
            "Edits": [
                [f"{edit.kind} ({editing_words.effect(edit)})", visible(edit.reason), edit.nodes]
                for edit in result.edits
            ],
            "Skipped": [
                [f"{s.kind}: {editing_words.SKIP_REASONS[s.why]}", visible(s.reason), s.nodes]
                for s in result.skipped
            ],
            "Left in a wider type": [
                [visible(f"{e.cause} ({listing(e.nodes, 2)})"), visible(e.reason), e.nodes]
                for e in exempt
            ],
        },
    }


def _trade(result: Tuning | Quantization) -> Page | None:
    """Return the plot of accuracy against time. Estimates are left out where there are timings."""
    points = [p for p in result._picture.points if p.accuracy is None or math.isfinite(p.accuracy)]
    is_measured = any(point.measured_ms for point in points)
    rows = [
        [point.label, ms, point.accuracy, point.is_built]
        for point in points
        if (ms := point.measured_ms if is_measured else point.estimated_ms)
    ]
    if result.accuracy is None or not rows:
        return None
    return {"points": rows, "measured": is_measured, "floor": result._picture.floor}


def _accuracy(result: AccuracyReport) -> Page:
    if result._attribution is None or result.accuracy is None:
        raise InputError(
            "The outputs are not finite, so there is nothing to draw. Mend that first."
        )
    graph = result._attribution.graph

    def ids(names: Sequence[str]) -> list[int]:
        return [graph.by_name[name].id for name in names if name in graph.by_name]

    def card(found: Sensitivity) -> Page:
        return {
            "loss": found.loss,
            "saves": found.estimated_gain_ms,
            "nodes": ids(found.nodes),
            "qdq": ids(found.qdq),
        }

    worst = [i for found in result.sensitivity[:_LOSSES_IN_VIEW] for i in ids(found.nodes)]
    classes = editing_words.class_rows(result.task)
    notes = [
        f"Against {editing_words.reference(result.reference)}, on "
        f"{count(result.samples, 'sample')}, by {result.metric or 'the worst output part'}.",
        *(f"{label}: {text}" for label, text in editing_words.task_fields(result.task)),
        *([f"Engine: {editing_words.engine_check(result.engine)}"] if result.engine else []),
        f"Kernels are predicted for classic TensorRT, and times estimated for {result.gpu}.",
    ]
    return {
        "title": visible(result.model),
        "notes": list(map(visible, (*notes, *result.notes))),
        "warnings": list(map(visible, result.warnings)),
        "figures": _accuracy_figures(result),
        "signals": [["Output", "Mean", "Worst"]]
        + [
            [visible(editing_words.part(o)), f"{o.accuracy:.4f}", f"{o.worst:.4f}"]
            for o in sorted(result.outputs, key=lambda found: found.accuracy)
        ]
        + [[visible(f"IoU of {name}"), iou, ""] for name, iou, *_ in classes],
        "panes": [pane(result._attribution, result.findings, notable=worst)],
        "losses": list(map(card, result.sensitivity)),
    }


def _accuracy_figures(result: AccuracyReport | Tuning | Quantization) -> list[Figure]:
    def figure(value: float, low: float | None, label: str, spec: str) -> Figure:
        bound = "" if low is None else f", at least {rounded_down(low, spec)}"
        return f"{value:{spec}}", label + bound, ""

    if result.accuracy is None:
        return []
    figures = [figure(result.accuracy, result.accuracy_low, "accuracy", ".4f")]
    if task := result.task:
        label, _, spec = wording.TASK_FIGURES[task.kind]
        figures.append(figure(task.agreement, task.low, label, spec))
    return figures


def _two_sides(a: Attribution, b: Attribution, labels: tuple[str, str]) -> Page:
    found, is_measured = changes(a, b)
    twins = counterparts(a.graph, b.graph)

    def described(side: Attribution, part: Part) -> Page:
        return {
            "kernels": [kernel.id for kernel in part.kernels],
            "nodes": [node.id for node in part.nodes],
            "precision": side.precision_of(part.nodes[0]) if part.nodes else None,
            "ms": part.ms,
        }

    return {
        "panes": [
            pane(side, changed={k.id for parts in found for k in parts[i].kernels})
            | {"label": labels[i]}
            for i, side in enumerate((a, b))
        ],
        "twins": [[i, twin.id] for i, twin in twins.items()],
        "changes": [[described(a, first), described(b, second)] for first, second in found],
        "changesMeasured": is_measured,
    }


def _header(title: str, evidence: Evidence, notes: Sequence[str]) -> Page:
    return {
        "title": visible(title),
        "evidence": visible(wording.evidence(evidence)),
        "notes": [visible(note) for note in (evidence.command, *evidence.notes, *notes) if note],
        "mock": evidence.is_mock,
    }


def _engine_figures(result: Validation | EngineReport, kernels: int) -> list[Figure]:
    findings = len(result.findings)
    return [
        *_time_figures(result.time, result.latency),
        (f"{kernels:,}", "kernel" if kernels == 1 else "kernels", ""),
        (str(findings), "finding" if findings == 1 else "findings", ""),
    ]


def _time_figures(time: Time, latency: Latency | None) -> list[Figure]:
    figures: list[Figure] = []
    if latency:
        spread = f"latency, quartiles {latency.low:.4g} to {latency.high:.4g}"
        figures.append((f"{latency.median:.4g} ms", spread, "measured"))
    if time.measured_ms is not None:
        figures.append((f"{time.measured_ms:.4g} ms", "in kernels", "measured"))
    if time.estimated_ms is not None:
        label = f"for {time.gpu}, {wording.time_range(time)}"
        figures.append((f"~{time.estimated_ms:.3g} ms", label, "estimated"))
    return figures


def _time_of(signals: Signals, label: str) -> list[Figure]:
    if measured := signals.latency.median if signals.latency else signals.kernel_ms:
        return [(f"{measured:.4g} ms", label, "measured")]
    return [(f"~{signals.estimated_ms:.3g} ms", label, "estimated")] if signals.estimated_ms else []
