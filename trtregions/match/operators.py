"""Counts what became of the nodes of each operator type."""

from collections import Counter, defaultdict

from trtregions.match.attribution import Attribution
from trtregions.match.records import OperatorCoverage


def operator_coverage(attribution: Attribution) -> tuple[list[OperatorCoverage], OperatorCoverage]:
    """Return one row of counts for each operator type, the commonest first, and their total."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for node in attribution.nodes:
        if kernel := attribution.kernel_of(node):
            column = "fused" if len(kernel.nodes) > 1 else "alone"
        else:
            column = "no_kernel" if attribution.fates[node.id] in ("folded", "free") else "unknown"
        low, narrow = attribution.is_low_precision(node), bool(attribution.weight_only(node))
        counts[node.op].update({"total": 1, column: 1, "low": int(low), "weights": int(narrow)})
    rows = [_row(op, count) for op, count in counts.items()]
    rows.sort(key=lambda row: (-row.total, row.op))
    return rows, _row("Total", sum(counts.values(), Counter()))


def _row(op: str, count: Counter[str]) -> OperatorCoverage:
    columns = ("total", "fused", "alone", "no_kernel", "unknown", "low", "weights")
    return OperatorCoverage(op, *(count[column] for column in columns))
