"""Splits an output into the parts that have a range of their own, so that none drowns another."""

import itertools
import math
from collections.abc import Iterable, Set
from typing import NamedTuple

import numpy as np

from trtregions.graph import ops
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.graph.walks import origin
from trtregions.metrics.tasks.detections import Layout

_UNLIKE = 8.0  # the ratio between two ranges from which one drowns the other
_DEAD = 1e-5  # of the largest range; below it a channel holds only noise
_MIN_SIGNED_SHARE = 0.1
_SAME_LAYOUT = ops.QDQ | ops.COPIES


class Part(NamedTuple):
    """Some channels of an output."""

    output: str
    axis: int = 0
    channels: Array | None = None  # None for the whole output
    is_confidence: bool = False  # the scores of found objects, which are all much alike

    def of(self, array: Array) -> Array:
        """Return these channels of the output's values."""
        return array if self.channels is None else array.take(self.channels, self.axis)

    @property
    def label(self) -> str | None:
        if self.channels is None:
            return None
        runs = np.split(self.channels, np.flatnonzero(np.diff(self.channels) > 1) + 1)
        spelled = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
        return f"axis {self.axis}: {', '.join(spelled[:4])}{', ...' if spelled[4:] else ''}"


def parts_of_detections(layout: Layout, output: str, example: Array) -> list[Part]:
    """Return the boxes, the scores and the rest of one output. Labels are judged by the task."""
    span = layout.spans[output]
    taken = {*layout.boxes, *layout.scores, *layout.labels}
    groups = (layout.boxes, layout.scores, [column for column in span if column not in taken])
    own = [[column - span.start for column in group if column in span] for group in groups]
    axes = (axis for axis, size in enumerate(example.shape) if size == len(span))
    axis = next((axis for axis in axes if axis != layout.table.axes[output]), None)
    return [
        Part(output, is_confidence=group is layout.scores)
        if axis is None or len(columns) == len(span)
        else Part(output, axis, np.array(columns), group is layout.scores)
        for group, columns in zip(groups, own, strict=True)
        if columns and example.dtype.kind == "f"
    ]


def parts_of(
    graph: Graph, tensor: str, output: str, arrays: Iterable[Array], axes: Set[int]
) -> list[Part]:
    """Return the inputs of a Concat of channels, and within them the channels of unlike range.

    `arrays` are the output's values, and `axes` those along which it may have channels.
    """
    extremes: dict[int, Array] = {}
    shape: tuple[int, ...] = ()
    for number, values in enumerate(arrays):
        array, shape = np.nan_to_num(values.astype(np.float32), neginf=0), values.shape
        for axis in sorted(axes) if number == 0 else list(extremes):
            if number and (axis >= len(shape) or shape[axis] != extremes[axis].shape[1]):
                del extremes[axis]
                continue
            others = tuple(i for i in range(array.ndim) if i != axis)
            found = np.stack([(-array).max(others, initial=0), array.max(others, initial=0)])
            extremes[axis] = np.maximum(found, extremes.get(axis, found))
    splits = {axis: _by_range(found) for axis, found in extremes.items()}
    joined = _concatenated(graph, tensor, shape)
    if joined and joined[0] in extremes:
        axis, ends = joined
        groups = [
            start + group
            for start, end in itertools.pairwise(ends)
            for group in _by_range(extremes[axis][:, start:end])
        ]
    else:
        axis = max(splits, key=lambda axis: (len(splits[axis]) > 1, -shape[axis]), default=0)
        groups = splits.get(axis, [])
    return [Part(output, axis, group) for group in groups] if groups[1:] else [Part(output)]


def _by_range(extremes: Array) -> list[Array]:
    """Group the channels of like range. `extremes` holds each one's reach below and above zero."""
    peaks = extremes.max(0).astype(np.float64)
    is_score = (extremes[0] == 0) & (peaks > 0)
    peaks[is_score] = np.maximum(peaks[is_score], 1)  # Rare classes have the same range as others.
    order = np.argsort(-peaks, kind="stable")
    ranked = peaks[order]
    cuts = [
        cut
        for cut in np.flatnonzero(ranked[:-1] >= _UNLIKE * ranked[1:]) + 1
        if ranked[cut] > _DEAD * ranked[0]
        and (is_score[order[cut:]].any() or len(order) - cut >= _MIN_SIGNED_SHARE * len(order))
    ]
    return sorted(map(np.sort, np.split(order, cuts)), key=lambda group: group[:1].tolist())


def _concatenated(
    graph: Graph, output: str, shape: tuple[int, ...]
) -> tuple[int, list[int]] | None:
    """Return the axis along which a Concat joins channels, and where each input ends."""
    axes = list(range(len(shape)))  # where each axis of the current tensor ends up
    node = origin(graph, output, _SAME_LAYOUT)
    while node and node.op == "Transpose":
        order = node.attrs.get("perm") or range(len(axes))[::-1]
        axes = [axes[order.index(i)] for i in range(len(axes))]
        node = origin(graph, node.input(0), _SAME_LAYOUT)
    if not node or node.op != "Concat" or not shape:
        return None
    own = node.attrs.get("axis", 0)
    widths = [(graph.shape(tensor) or (None,) * len(axes))[own] or 0 for tensor in node.inputs]
    axis, others = axes[own], math.prod(shape[1:]) // max(shape[axes[own]], 1)
    # Along a longer axis, a Concat joins positions, such as a detector's scales.
    if not all(widths) or sum(widths) != shape[axis] or 1 < others < shape[axis]:
        return None
    return axis, [0, *itertools.accumulate(widths)]
