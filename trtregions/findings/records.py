"""Describes a finding in results. Each field is a released JSON key."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """One place of a finding, with the fix that applies there."""

    message: str
    fix: str
    nodes: tuple[str, ...]
    qdq: tuple[str, ...]
    kernels: tuple[int, ...]  # of the deployed engine
    tensor: str | None  # that has the fault, where the Q/DQ nodes do not show it
    gain_ms: float | None


@dataclass(frozen=True)
class Finding:
    """One kind of fault, with its fix and every place where it occurs."""

    code: str
    severity: str
    nodes: tuple[str, ...]  # of every place
    message: str  # about the costliest place
    fix: str
    cause: str
    qdq: tuple[str, ...]  # the Q and DQ nodes responsible
    count: int
    ms: float | None  # measured time of the kernels involved: a bound on the gain, not the gain
    bytes: int | None
    kernels: tuple[int, ...]
    basis: str  # evidence, predicted, graph or data
    gain_ms: float | None  # an estimate of what the fix saves
    gain_share: float | None  # the same, as a share of the engine's time
    gain_for: str | None = None  # the GPU and the shapes that the gain is estimated for
    places: tuple[Place, ...] = ()  # the costliest first
