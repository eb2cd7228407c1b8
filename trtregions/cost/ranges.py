"""Gives an estimate the range that its evidence supports, which holds four real times in five."""

import math
from collections.abc import Collection, Sequence

from trtregions.cost.fitted import FITTED, Fit
from trtregions.qdq.formats import INT8
from trtregions.targets.gpus import Gpu

_UNMEASURED_TYPES = ("bf16", "fp8", "int4", "fp4")


def gpu_gaps(gpu: Gpu, fit: Fit = FITTED) -> list[str]:
    """Return what few or no measurements cover of a GPU. It shifts all its engines alike."""
    gaps = [f"{gpu.family} GPUs"] * (gpu.family not in fit.families)
    return gaps + ["capped power modes"] * gpu.is_power_capped


def kernel_gaps(
    gpu: Gpu, types: Collection[str | None], compiler: str, fit: Fit = FITTED
) -> list[str]:
    """Return the kinds of kernels in an engine that no measured engine had."""
    gaps = [name.upper() for name in _UNMEASURED_TYPES if name in types]
    if INT8.dtype in types and gpu.sm not in fit.int8_sms:
        gaps.append(f"INT8 on SM {gpu.sm}")
    return gaps + ["TensorRT-RTX"] * (compiler == "rtx")


def ratio_range(ratio: float, has_kernel_gaps: bool, fit: Fit = FITTED) -> tuple[float, float]:
    """Return the range of the ratio of two estimates for one GPU."""
    return likely_range(ratio, "unmeasured-ratio" if has_kernel_gaps else "ratio", (), fit)


def likely_range(
    estimate: float, basis: str, gaps: Sequence[str], fit: Fit = FITTED
) -> tuple[float, float]:
    """Return the range of an estimate, by the error of its basis and the gaps in its evidence.

    Each gap counts as one more independent error.
    """
    factors = (fit.errors[basis].factor, *(fit.gap_factor for _ in gaps))
    factor = math.exp(math.hypot(*map(math.log, factors)))
    return estimate / factor, estimate * factor
