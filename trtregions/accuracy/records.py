"""Describes measured accuracy in results. Each field is a released JSON key."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OutputAccuracy:
    """The accuracy of one output, or of one part of it."""

    name: str
    part: str | None  # the channels that have a range of their own; None for the whole output
    accuracy: float  # the mean over the samples
    worst: float  # of one sample
    top1: float | None


@dataclass(frozen=True)
class Sensitivity:
    """What one pair, or one layer's pairs, cost in accuracy and save in time."""

    nodes: tuple[str, ...]  # that read the pair
    qdq: tuple[str, ...]
    loss: float  # of accuracy, when nothing else is quantized
    estimated_gain_ms: float | None  # against FP16, for the predicted kernels that need the pair
