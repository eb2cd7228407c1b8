"""Estimates a kernel's time on a GPU, by a roofline with three fitted numbers.

scripts/benchmark_cost.py fits them, and measures the error on engines that it left out.
"""

from typing import NamedTuple

from trtregions.cost.work import Work
from trtregions.targets.gpus import Gpu


class Roofline(NamedTuple):
    """The fitted numbers of the time model: a launch cost, and factors on the two ideal times."""

    launch_ms: float
    compute: float  # time over that at the GPU's peak
    memory: float  # time over that at its full bandwidth


FITTED = Roofline(0.00284, 1.11, 1.22)
# The median error of an engine's total, with its GPU and its family left out of the fit.
ERROR = 0.21

_PADDED_CHANNELS = {"int8": 32, "fp8": 32, "fp16": 8, "bf16": 8, "fp32": 4}
_TILE = 64 * 64  # the results that one multiprocessor computes, in the commonest tactics
_MIN_USES_OF_A_WEIGHT_BYTE = 8  # below this, as at batch 1, a kernel splits its weights instead


def estimate_ms(work: Work, gpu: Gpu, model: Roofline = FITTED) -> float | None:
    """Return a kernel's estimated time, or None if some of its work is unknown."""
    if (terms := bounds_ms(work, gpu)) is None:
        return None
    return model.launch_ms + model.compute * terms[0] + model.memory * terms[1]


def bounds_ms(work: Work, gpu: Gpu) -> tuple[float, float] | None:
    """Return the times of a kernel's arithmetic and of its memory traffic, at the GPU's peak."""
    if work.macs is None or work.bytes is None or work.weight_bytes is None:
        return None
    is_depthwise = work.channels == 1  # which leaves Tensor Cores nothing to sum over
    operations = 2.0 * work.macs
    if work.channels and not is_depthwise:
        group = _PADDED_CHANNELS.get(work.precision or "", 1)
        operations *= -(-work.channels // group) * group / work.channels
    if not is_depthwise and work.macs > _MIN_USES_OF_A_WEIGHT_BYTE * work.weight_bytes:
        # Too few tiles leave multiprocessors idle.
        operations *= max(1, gpu.multiprocessors / max(work.results / _TILE, 1))
    moved = work.bytes + work.weight_bytes
    return 1e3 * operations / gpu.peak(work.precision, not is_depthwise), moved / gpu.gb_per_s / 1e6


def peak_shares(work: Work, gpu: Gpu, ms: float | None) -> tuple[float | None, float | None]:
    """Return the shares of the GPU's arithmetic peak and bandwidth that a timed kernel reached."""
    if not ms or work.bytes is None:
        return None, None
    arithmetic = 2e3 * work.macs / gpu.peak(work.precision) / ms if work.macs else None
    return arithmetic, (work.bytes + (work.weight_bytes or 0)) / gpu.gb_per_s / 1e6 / ms
