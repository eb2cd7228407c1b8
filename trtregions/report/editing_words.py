"""Phrases accuracy and edits, for the terminal and the page alike."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trtregions.report import wording
from trtregions.results.types import Quantization, Tuning
from trtregions.text.phrases import count

if TYPE_CHECKING:
    from trtregions.accuracy.records import OutputAccuracy
    from trtregions.cost.records import Signals
    from trtregions.search.records import KeptEdit

_UNTIMED = "nothing was timed; only edits that clearly improve the engine were kept"
_TIMINGS = {
    "a": "the tuned model is faster than the FP16 model without Q/DQ",
    "b": "the tuned model is slower than the FP16 model without Q/DQ",
    "same": "the tuned model is as fast as the FP16 model without Q/DQ",
    None: "measured, but there is no build of the FP16 model to compare with",
}
SKIP_REASONS = {
    "needs-calib": "they need the range of a tensor, which --calib data.npz would give",
    "no-range": "the calibration data leaves a tensor at zero or infinite, so it has no range",
    "accuracy": "they would cost accuracy; a lower --min-accuracy allows that",
    "similarity": "the outputs would fall below --min-similarity",
    "protected": "--keep protects the nodes, or they lie inside a function",
    "build-failed": "the build failed",
    "budget": "no build was left; raise --max-builds",
}


def outcome(result: Tuning | Quantization) -> str:
    """Return the headline: what was written, and after how many builds."""
    builds = count(result.builds, "build")
    if isinstance(result, Tuning):
        if not result.edits:
            return (
                f"Nothing helped in {builds}. Wrote {result.output}, with the placement unchanged."
            )
        return f"Kept {count(len(result.edits), 'edit')} in {builds}. Wrote {result.output}."
    name, layers = result.precision.upper(), result.after.low_precision_ops
    share = f", with {layers} of {layers + len(result.float_nodes)} Conv and MatMul in {name}"
    return f"Wrote {result.output}{' in FP16' if name == 'FP16' else share}, after {builds}."


def fields(result: Tuning | Quantization) -> list[tuple[str, str]]:
    """Return what is known of time and accuracy, as labels and texts."""
    if isinstance(result, Quantization):
        return _quantization_fields(result)
    found = [("Timing", _TIMINGS[result.fp16_verdict] if result.timed else _UNTIMED)]
    if close := result.closeness:
        text = (
            f"{close.to_float_after:.4f}, from {close.to_float_before:.4f} (limit "
            f"{close.least_accuracy:.4f}), against {reference(result.reference)} on "
            f"{count(close.samples or 0, 'held-out sample')}"
        )
        found.append(("Accuracy", text))
        if close.top1_after is not None:
            found.append(("Top-1", f"{close.top1_after:.1%} agree, from {close.top1_before:.1%}"))
    return found


def _quantization_fields(result: Quantization) -> list[tuple[str, str]]:
    found = []
    if result.accuracy is not None:
        text = (
            f"{result.accuracy:.4f} (floor {result.min_accuracy:g}) against {result.model}, on "
            f"{count(result.samples or 0, 'held-out sample')}"
        )
        top1 = "" if result.top1 is None else f"; top-1 agrees on {result.top1:.1%}"
        found.append(("Accuracy", text + top1))
    if result.reason:
        found.append(("Time", result.reason))
    notes = result.estimate.notes if result.estimate and not result.timed else ()
    return found + [("Note", note) for note in notes]


def columns(result: Tuning | Quantization) -> dict[str, Signals]:
    """Return the engines to show side by side, by their labels."""
    named: dict[str, Signals | None]
    if isinstance(result, Tuning):
        named = {"Before": result.before, "Repaired": result.repaired, "After": result.after}
    else:
        named = {result.precision.upper(): result.after}
    return {name: signals for name, signals in (named | {"FP16": result.fp16}).items() if signals}


def part(output: OutputAccuracy) -> str:
    """Return the label of an output, or of a part of it."""
    return f"{output.name} ({output.part})" if output.part else output.name


def reference(name: str | None) -> str:
    """Return what accuracy was measured against."""
    return name or "the model without its Q/DQ, in FP32"


def effect(edit: KeptEdit) -> str:
    """Return what an edit changed in the engine, or what else it is for."""
    if edit.effect is None:
        purpose = "needed to build" if edit.purpose == "build" else f"for {edit.purpose}"
        return f"{count(len(edit.nodes), 'node')}; {purpose}" if edit.nodes else purpose
    before, after = edit.effect
    changes = {
        "kernels": after.kernels - before.kernels,
        "8-bit operators": after.low_precision_ops - before.low_precision_ops,
        "wasted Q/DQ": after.wasted_qdq - before.wasted_qdq,
        "fused attention": after.attention_fused - before.attention_fused,
    }
    parts = [f"{change:+d} {name}" for name, change in changes.items() if change]
    if moved := (after.bytes or 0) - (before.bytes or 0):
        parts.append(f"{'+' if moved > 0 else '-'}{wording.size(abs(moved))}")
    if before.kernel_ms is not None and after.kernel_ms is not None:
        parts.append(f"{after.kernel_ms - before.kernel_ms:+.3g} ms")
    elif gap := (after.estimated_ms or 0) - (before.estimated_ms or 0):
        parts.append(f"{gap:+.2g} ms estimated")
    return ", ".join(parts) or "no change of its own"
