"""Describes how nodes and regions match kernels. Each field is a released JSON key."""

from dataclasses import dataclass

from trtregions.regions.records import NodeInfo


@dataclass(frozen=True)
class Score:
    """The agreement of regions with kernels, over the pairs of nodes that each puts together."""

    precision: float
    recall: float
    f1: float
    kernels_exact: int
    kernels_split: int  # kernels that span several regions
    coverage: float  # the share of working nodes whose fate is known
    kernels_scored: int
    nodes_scored: int


@dataclass(frozen=True)
class Mismatch:
    """One pattern of disagreement between regions and kernels, with all its places.

    `split`: one region ran as several kernels. `merged`: one kernel spans several regions.
    """

    kind: str
    pattern: str
    count: int
    wrong_pairs: int  # over all places
    parts: tuple[tuple[str, ...], ...]  # of the first place: its nodes by kernel, or by region
    part_ops: tuple[tuple[str, ...], ...]
    rules: tuple[str, ...]  # that made the prediction
    regions: tuple[int, ...]  # of all places
    kernels: tuple[int, ...]


@dataclass(frozen=True)
class NodeFate(NodeInfo):
    """What became of one node in the engine, and in which kernel and precision it runs."""

    fate: str
    kernel: int | None
    precision: str | None
    weight_only: str | None = None  # the narrow type of weights that meet a float activation


@dataclass(frozen=True)
class OperatorCoverage:
    """The nodes of one operator type, counted by what became of them."""

    op: str
    total: int
    fused: int  # shares its kernel with another node
    alone: int
    no_kernel: int  # folded or free
    unknown: int  # opaque or unknown
    low_precision: int  # in a kernel that computes in 8 bits or fewer
    weight_only: int  # computes in float from 4-bit or 8-bit weights
