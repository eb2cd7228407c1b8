"""What the public functions return. `to_dict` gives the JSON of the matching command."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trtregions.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from trtregions.engine.layers import Evidence, Latency
    from trtregions.match.coverage import OperatorCoverage
    from trtregions.match.kernels import Attribution
    from trtregions.match.mismatches import Mismatch
    from trtregions.match.score import Score
    from trtregions.qdq.compare import PrecisionChange
    from trtregions.qdq.findings import Finding
    from trtregions.qdq.signals import Signals
    from trtregions.qdq.tuning.accuracy import Closeness
    from trtregions.qdq.tuning.versions import KeptEdit, SkippedEdit
    from trtregions.qdq.units import OperatorCount, Unit
    from trtregions.regions.model import Region

SCHEMA = 1


class _Result:
    def to_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **plain(self)}


def plain(value: Any) -> Any:
    """Dictionaries, lists and scalars only, without the fields that equality ignores."""
    if value is None or isinstance(value, str | int | float):
        return value
    if dataclasses.is_dataclass(value):
        kind: Any = type(value)
        value = {key: getattr(value, key) for key in _keys(kind)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value]


@functools.cache
def _keys(kind: Any) -> list[str]:
    return [entry.name for entry in dataclasses.fields(kind) if entry.compare]


@dataclass(frozen=True)
class NodeInfo:
    name: str
    op: str


@dataclass(frozen=True)
class NodeFate(NodeInfo):
    fate: str
    kernel: int | None
    precision: str | None


@dataclass(frozen=True)
class KernelInfo:
    name: str
    type: str | None
    nodes: Sequence[str]
    precision: str | None
    ms: float | None
    bytes: int | None
    ops: Sequence[str]  # of `nodes`


@dataclass(frozen=True)
class RegionInfo:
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
    """Of the regions that the terminal shows."""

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


@dataclass(frozen=True)
class Inspection(_Result):
    model: str
    search: str
    rules: str | None
    nodes: Sequence[NodeInfo]
    regions: Sequence[RegionInfo]
    summary: RegionSummary


@dataclass(frozen=True)
class Validation(_Result):
    model: str
    evidence: Evidence
    search: str  # structural, fusion or external
    rules: str | None
    score: Score
    latency: Latency | None
    findings: Sequence[Finding]
    mismatches: Sequence[Mismatch]
    nodes: Sequence[NodeFate]
    kernels: Sequence[KernelInfo]
    regions: Sequence[RegionInfo]
    _attribution: Attribution = field(repr=False, compare=False)
    _regions: Sequence[Region] = field(repr=False, compare=False)


@dataclass(frozen=True)
class QdqReport(_Result):
    model: str
    quantized_ops: Mapping[str, int]
    operators: Sequence[OperatorCount]
    schemes: Mapping[str, int]  # DQ nodes by type and granularity
    units: Sequence[Unit]
    findings: Sequence[Finding]


@dataclass(frozen=True)
class Coverage(_Result):
    model: str
    evidence: Evidence
    kernels: int
    operators: Sequence[OperatorCoverage]
    total: OperatorCoverage

    def to_dataframe(self) -> pd.DataFrame:
        """One row for each operator type, and a last row named Total."""
        try:
            import pandas as pd
        except ImportError:
            raise InputError("A DataFrame needs pandas: pip install pandas.") from None
        return pd.DataFrame(plain([*self.operators, self.total]))


@dataclass(frozen=True)
class Comparison(_Result):
    a: str
    b: str
    evidence: Evidence
    evidence_b: Evidence
    verdict: str  # a, b, same or needs-timing
    reason: str
    signals: Mapping[str, Signals]  # keyed "a" and "b"
    kernels_lost: Sequence[KernelInfo]  # only A has them
    kernels_gained: Sequence[KernelInfo]
    precisions: Sequence[PrecisionChange]
    _sides: Sequence[Validation] = field(repr=False, compare=False)
    _changed: Sequence[Sequence[int]] = field(repr=False, compare=False)


@dataclass(frozen=True)
class Tuning(_Result):
    model: str
    output: str
    evidence: Evidence
    timed: bool
    builds: int
    edits: Sequence[KeptEdit]
    skipped: Sequence[SkippedEdit]
    before: Signals | None  # None where TensorRT rejects the original
    repaired: Signals | None  # after the repairs alone, where there were any
    after: Signals
    fp16: Signals | None  # of the model without Q/DQ, in timed runs
    fp16_verdict: str | None  # a is the tuned model, b the FP16 one
    similarity: float | None  # to the original, on the calibration data
    closeness: Closeness | None
