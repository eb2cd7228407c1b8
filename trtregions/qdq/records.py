"""Describes a model's Q/DQ in results. Each field is a released JSON key."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Unit:
    """A node unit, as in onnxruntime: an operator with the DQs before it and the Qs after it."""

    target: str
    op: str
    dq: tuple[str, ...]
    q: tuple[str, ...]
    redundant: str | None  # a Relu or Clip that the Q's own saturation already does
    schemes: tuple[str, ...]  # of each DQ, such as "int8 per-channel"


@dataclass(frozen=True)
class OperatorCount:
    """The number of nodes of one operator type that are quantized, and that are not."""

    op: str
    quantized: int  # between a DQ and a Q
    unquantized: int
    fed_by_dq: int  # every operand comes from a DQ
