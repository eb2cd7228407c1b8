"""Describes nodes and regions in results. Each field is a released JSON key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class NodeInfo:
    """A node's name and operator type."""

    name: str
    op: str


@dataclass(frozen=True)
class RegionInfo:
    """A leaf or composite region, with its nodes and tensors by name."""

    id: int
    kind: str
    parent: int | None
    pattern: str
    nodes: Sequence[str]
    inputs: Sequence[str]
    outputs: Sequence[str]
    rules: Sequence[str]
    quantizable: bool


@dataclass(frozen=True)
class RegionSummary:
    """Counts and sizes of the regions that the terminal shows."""

    leaves: int
    composites: int
    hidden: int
    patterns: int
    nodes: int
    working_nodes: int
    coverage: float  # the share of working nodes in these leaves
    min_size: int
    max_size: int
    mean_size: float
    histogram: Mapping[str, int]  # leaves by their number of nodes
