"""Finds the outputs that are sets of rows, as after TopK or NMS, and pairs their rows.

Near ties change the order of such rows, which is no loss.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from trtregions.data.spool import Batch
from trtregions.graph import ops
from trtregions.graph.constants import Array
from trtregions.graph.node import Node
from trtregions.metrics.examples import Examples

_MOST_ROWS = 4096  # Pairing takes their cube in time.
_MOST_COLUMNS = 512


class Table(NamedTuple):
    """Outputs that have one row for each of the same things."""

    axes: Mapping[str, int]  # each output's axis of rows

    def block(self, sample: Batch, output: str) -> Array:
        """Return one output of a sample as rows and columns."""
        array = np.moveaxis(sample[output], self.axes[output], 0)
        return array.reshape(len(array), math.prod(array.shape[1:]))

    def rows(self, sample: Batch) -> Array:
        """Return all its outputs side by side."""
        return np.hstack([self.block(sample, name) for name in self.axes], dtype=np.float32)

    def take(self, sample: Batch, rows: Array) -> Batch:
        """Return the sample with these rows only, in this order."""
        return sample | {name: sample[name].take(rows, axis) for name, axis in self.axes.items()}


def find_sets(examples: Examples) -> list[Table]:
    """Return the tables whose rows a TopK, an NMS or a threshold has chosen."""
    by_lengths: dict[tuple[int, ...], dict[str, int]] = defaultdict(dict)
    for name in examples.samples[0]:
        if (axis := _axis_of_rows(examples, name)) is not None:
            by_lengths[tuple(array.shape[axis] for array in examples.arrays(name))][name] = axis
    return [Table(axes) for lengths, axes in by_lengths.items() if set(lengths) != {1}]


def pair_rows(table: Table, expected: Batch, actual: Batch) -> tuple[Batch, Batch]:
    """Order both sides so that the most alike rows meet. Rows without a partner come last."""
    a, b = (table.rows(side)[:, :_MOST_COLUMNS].astype(np.float64) for side in (expected, actual))
    if a.shape[1] != b.shape[1] or not all(0 < len(side) <= _MOST_ROWS for side in (a, b)):
        return expected, actual
    mean, spread = a.mean(0), np.where(a.std(0) > 0, a.std(0), 1)
    x, y = (np.nan_to_num((side - mean) / spread, posinf=0, neginf=0) for side in (a, b))
    squares = (x**2).sum(1)[:, None] + (y**2).sum(1) - 2 * x @ y.T
    # The root favours exact partners over many near ones.
    own, other = best_pairs(-(np.maximum(squares, 0) ** 0.25))
    return (
        table.take(expected, np.r_[own, np.setdiff1d(range(len(a)), own)]),
        table.take(actual, np.r_[other, np.setdiff1d(range(len(b)), other)]),
    )


def best_pairs(gains: Array) -> tuple[Array, Array]:
    """Return the rows and the columns of the one-to-one pairs with the greatest sum."""
    from scipy.optimize import linear_sum_assignment  # It takes half a second to import.

    rows, columns = linear_sum_assignment(gains, maximize=True)
    return rows, columns


def _axis_of_rows(examples: Examples, name: str) -> int | None:
    graph, tensor = examples.graph, examples.tensors[name]
    choosers = [
        node
        for node in graph.ancestors([tensor])
        if node.id in graph.working and node.op in ops.FINDS_ITS_SIZE | {"TopK"}
    ]
    shapes = [array.shape for array in examples.arrays(name)]
    if not choosers or not shapes[0] or len(set(map(len, shapes))) > 1:
        return None
    varying = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    usual = int(len(shapes[0]) > 1 and all(shape[0] == 1 for shape in shapes))
    if any(node.op == "NonMaxSuppression" for node in choosers):
        unknown = [axis for axis, size in enumerate(graph.shape(tensor) or ()) if size is None]
        return varying[0] if varying else unknown[0] if len(unknown) == 1 else usual
    if varying:
        return varying[0] if examples.has_fixed_inputs else None
    is_kept = any(_keeps(examples, node, shapes[0][usual]) for node in choosers)
    return usual if is_kept and (len(shapes[0]) > 2 or _is_selection(examples, tensor)) else None


def _keeps(examples: Examples, node: Node, rows: int) -> bool:
    """Tell whether a node is a TopK that keeps so many rows, as far as that is known."""
    if node.op != "TopK":
        return False
    shape = examples.graph.shape(node.output)
    return not shape or shape[node.attrs.get("axis", -1)] in (rows, None)


def _is_selection(examples: Examples, tensor: str) -> bool:
    """Tell whether a TopK reaches a tensor through no layer, unlike one that chooses experts."""
    graph, pending, seen = examples.graph, [tensor], {tensor}
    while pending:
        node = graph.producers.get(pending.pop())
        if node and node.op == "TopK":
            return True
        if node and node.op in ops.MOVES | ops.ELEMENTWISE | ops.SOFTMAX:
            pending += set(node.inputs) - seen
            seen.update(node.inputs)
    return False
