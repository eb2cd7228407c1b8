"""Measures the signals that rank two placements, and gives the verdict that they support."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

from trtregions.cost.ranges import ratio_range
from trtregions.cost.records import Signals
from trtregions.cost.totals import Costs
from trtregions.engine.kernels import Kernel
from trtregions.engine.records import Latency
from trtregions.graph import dtypes, ops
from trtregions.graph.attention import attention_blocks
from trtregions.match.attribution import Attribution

# Two builds of one model differ by about this much, however steady each one's runs are.
MIN_NOISE = 0.02
# Per-layer times include the profiler's own overhead, so their sum gets a wider margin.
KERNEL_TIME_NOISE = 0.05
# A saved kernel outweighs this share of extra bytes.
BYTES_SLACK = 0.02
# Scales and biases count among the weights, so equal operators can differ by this share.
SIZE_SLACK = 0.05
# Reading this share more bytes of weights may cost more than any count saves.
WEIGHT_SLACK = 0.25


class Verdict(NamedTuple):
    """The outcome of ranking two engines: which is better, why, and on what basis."""

    winner: str  # a, b, same or needs-timing
    reason: str
    basis: str = "counts"  # or latency, profile or estimate


class Meter:
    """A source of ranking signals for a whole engine, or for any set of its kernels."""

    def __init__(self, attribution: Attribution) -> None:
        self._attribution, self._costs = attribution, Costs.of(attribution)
        blocks = attention_blocks(attribution.graph)
        self._blocks = {block.scores.id: attribution.is_fused(block) for block in blocks}
        self._in_attention = {node.id for b in blocks for node in (b.scores, b.context)}
        self._wasted = {node.id for node in attribution.wasted_operators()}

    def whole(self) -> Signals:
        """Return the signals of the whole engine, with its latency if that was measured."""
        signals = self.of(self._attribution.kernels, self._attribution.engine.latency)
        # The error was measured on whole engines, so it does not hold for a few kernels.
        (low, high), gaps = self._costs.likely_ms(), tuple(self._costs.kernel_gaps)
        return dataclasses.replace(
            signals, estimate_is_checked=not gaps, low_ms=low, high_ms=high, unmeasured=gaps
        )

    def of(self, chosen: Iterable[Kernel], latency: Latency | None = None) -> Signals:
        """Return the signals of the chosen kernels. Their estimate counts as unchecked."""
        attribution, kernels = self._attribution, list(chosen)
        nodes = [node for kernel in kernels for node in attribution.members(kernel)]
        low = [
            n.id for n in nodes if n.op in ops.HAS_8_BIT_KERNELS and attribution.is_low_precision(n)
        ]
        times = [kernel.layer.ms for kernel in kernels if kernel.layer.ms is not None]
        works = [self._costs.works[kernel.id] for kernel in kernels]
        visible = not any(kernel.layer.is_opaque for kernel in kernels)
        narrow = [work.macs for work in works if work.precision in dtypes.LOW_PRECISION]
        return Signals(
            kernels=len(kernels),
            bytes=_total([work.bytes for work in works]) if visible else None,
            low_precision_ops=len(low),
            low_precision_in_attention=len(self._in_attention.intersection(low)),
            wasted_qdq=sum(node.id in self._wasted for node in nodes),
            attention_fused=sum(bool(self._blocks.get(node.id)) for node in nodes),
            attention_blocks=sum(node.id in self._blocks for node in nodes),
            kernel_ms=sum(times) if times else None,
            latency=latency,
            estimated_ms=self._costs.estimated_ms(kernels),
            low_precision_macs=_total(narrow),
            weight_bytes=_total([work.weight_bytes for work in works if work.macs != 0]),
        )


def _total(parts: list[int | None]) -> int | None:
    return None if None in parts else sum(filter(None, parts))


def judge(a: Signals, b: Signals) -> Verdict:
    """Rank two engines by the best evidence that both have.

    That is their latency, else their kernel times, else an estimate or the counts.
    """
    if a.latency and b.latency:
        spread = max(a.latency.high - a.latency.low, b.latency.high - b.latency.low)
        noise = max(spread, MIN_NOISE * min(a.latency.median, b.latency.median))
        return _by_time("latency", a.latency.median, b.latency.median, noise)
    if a.kernel_ms is not None and b.kernel_ms is not None:
        noise = KERNEL_TIME_NOISE * min(a.kernel_ms, b.kernel_ms)
        return _by_time("profile", a.kernel_ms, b.kernel_ms, noise)
    counted = _by_counts(a, b)
    if ratio := estimated_ratio(a, b):
        _, low, high = ratio
        winner = "a" if high < 1 else "b" if low > 1 else None
        # An estimate of unknown error can settle a conflict of the counts, but not overrule them.
        is_checked = a.estimate_is_checked and b.estimate_is_checked
        if winner and (is_checked or counted.winner in (winner, "needs-timing")):
            return Verdict(
                winner, f"A is estimated at {low:.2f} to {high:.2f} of B's time.", "estimate"
            )
    return counted


def _by_counts(a: Signals, b: Signals) -> Verdict:
    if a.bytes is None or b.bytes is None:
        return Verdict("needs-timing", "The layer info hides some kernels or their tensors.")
    for name, winner, loser in (("a", a, b), ("b", b, a)):
        if advantage := _advantage(winner, loser):
            return Verdict(name, f"{name.upper()} {advantage}.")
    if _counts(a) == _counts(b):
        return _by_sizes(a, b)
    return Verdict("needs-timing", f"The signals conflict. {_leads('A', a, b)} {_leads('B', b, a)}")


def estimated_ratio(a: Signals, b: Signals) -> tuple[float, float, float] | None:
    """Return A's estimated time over B's, and the two ends of its range."""
    if not a.estimated_ms or not b.estimated_ms:
        return None
    ratio = a.estimated_ms / b.estimated_ms
    return ratio, *ratio_range(ratio, bool(a.unmeasured or b.unmeasured))


def _by_time(basis: str, a: float, b: float, noise: float) -> Verdict:
    winner = "same" if abs(a - b) <= noise else "a" if a < b else "b"
    what = "Measured latency" if basis == "latency" else "The sum of measured kernel times"
    reason = f"{what} is {a:.4g} ms for A and {b:.4g} ms for B; noise is {noise:.2g} ms."
    return Verdict(winner, reason, basis)


def _by_sizes(a: Signals, b: Signals) -> Verdict:
    """Rank two engines with equal counts by their 8-bit multiply-adds and bytes of weights.

    Equal counts can hide unequal operators: a 7x7 Conv in 8 bits for a 1x1, or 4-bit weights.
    """

    def leads(x: Signals, y: Signals) -> list[str]:
        sizes = {
            "more multiply-adds in 8 bits": (x.low_precision_macs, y.low_precision_macs),
            "fewer bytes of weights": (y.weight_bytes, x.weight_bytes),
        }
        return [
            name
            for name, (more, less) in sizes.items()
            if more is not None and less is not None and more > less * (1 + SIZE_SLACK)
        ]

    first, second = _in_words(leads(a, b)), _in_words(leads(b, a))
    if first and second:
        return Verdict("needs-timing", f"The signals conflict. A has {first}. B has {second}.")
    if first or second:
        return Verdict("a" if first else "b", f"{'A' if first else 'B'} has {first or second}.")
    return Verdict("same", "Both have as many kernels, bytes and 8-bit operators.")


def _counts(signals: Signals) -> dict[str, int]:
    """Return the counts by their descriptions, signed so that more is better."""
    return {
        "more fused attention": signals.attention_fused,
        "fewer operators with wasted Q/DQ": -signals.wasted_qdq,
        "fewer kernels": -signals.kernels,
        "more 8-bit operators": signals.low_precision_ops,
        "fewer bytes moved": -(signals.bytes or 0),
    }


def _gains(x: Signals, y: Signals) -> list[str]:
    other = _counts(y)
    return [name for name, count in _counts(x).items() if count > other[name]]


def _in_words(items: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def _leads(name: str, x: Signals, y: Signals) -> str:
    lighter = ["fewer bytes of weights"] if _has_heavier_weights(y, x) else []
    return f"{name} has {_in_words(_gains(x, y) + lighter)}."


def _has_heavier_weights(x: Signals, y: Signals) -> bool:
    """Tell whether `y` saves weights in a way that no count shows, as 4-bit weights do."""
    is_heavier = (x.weight_bytes or 0) > (y.weight_bytes or math.inf) * (1 + WEIGHT_SLACK)
    return is_heavier and not y.wasted_qdq and x.low_precision_ops == y.low_precision_ops


def _advantage(x: Signals, y: Signals) -> str | None:
    """Return why `x` is clearly better than `y`, or None if it is not.

    Bytes alone reward a fall back to FP16, and 8-bit operators alone reward unfused attention.
    """
    outside_attention = (x.low_precision_ops - x.low_precision_in_attention) - (
        y.low_precision_ops - y.low_precision_in_attention
    )
    # An operator that now uses its Q/DQ may bring one kernel to requantize its result.
    redeemed = max(0, min(y.wasted_qdq - x.wasted_qdq, outside_attention))
    if (
        x.kernels > y.kernels + redeemed
        or x.attention_fused < y.attention_fused
        or outside_attention < 0
        or _has_heavier_weights(x, y)
    ):
        return None
    if x.attention_fused == y.attention_fused:
        if x.wasted_qdq > y.wasted_qdq or x.low_precision_ops < y.low_precision_ops:
            return None
        allowed = (y.bytes or 0) * (1 + BYTES_SLACK * (x.kernels < y.kernels))
        if x.wasted_qdq == y.wasted_qdq and (x.bytes or 0) > allowed:
            return None
    gains = _gains(x, y)
    return f"has {_in_words(gains)}" if gains else None
