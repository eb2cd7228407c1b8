"""Splits an output into the parts that have a range of their own, so that none drowns another."""

import itertools
import math
from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

import numpy as np

from trtregions.graph import ops
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.graph.walks import origin
from trtregions.metrics.concordance import Role
from trtregions.metrics.tasks.detections import Layout

_UNLIKE = 8.0  # the ratio between two ranges from which one drowns the other
_DEAD = 1e-5  # of the largest range; below it a channel holds only noise
_SAME_LAYOUT = ops.QDQ | ops.COPIES
OBJECTS = "at objects"


class Part(NamedTuple):
    """Some channels of an output, at all of its positions or at some."""

    output: str
    axis: int = 0
    channels: Array | None = None  # None for all
    role: Role = Role.VALUES
    where: str | None = None  # names the positions; None for all
    axis_of_positions: int = 1

    def of(self, array: Array, positions: Mapping[str, Array]) -> Array:
        """Return these values of one sample's output. `positions` has them for each `where`."""
        if self.where:
            array = array.take(positions[self.where], self.axis_of_positions)
        return array if self.channels is None else array.take(self.channels, self.axis)

    def at(self, where: str, axis: int) -> "Part":
        """Return this part at some positions only."""
        return self._replace(where=where, axis_of_positions=axis)

    @property
    def label(self) -> str | None:
        if self.channels is None:
            return self.where
        runs = np.split(self.channels, np.flatnonzero(np.diff(self.channels) > 1) + 1)
        spelled = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
        more = [*["..."] * (len(spelled) > 4), *filter(None, [self.where])]
        return f"axis {self.axis}: {', '.join([*spelled[:4], *more])}"


def parts_of_detections(
    layout: Layout, output: str, arrays: Iterable[Array], is_selected: bool
) -> list[Part]:
    """Return the boxes, the scores and the rest of one output. Labels are judged by the task.

    Of a raw head, only the scores that decide what is an object are judged at every row.
    """
    span, rows = layout.spans[output], layout.table.axes[output]
    example = next(arrays := iter(arrays))
    if example.dtype.kind != "f":
        return []
    axis = next((i for i, n in enumerate(example.shape) if n == len(span) and i != rows), None)
    deciding = layout.scores[:1] if layout.has_objectness else layout.scores
    rest = np.setdiff1d(span, [*layout.boxes, *layout.scores, *layout.labels])
    rests = [rest]
    if axis is not None and len(rest):
        extremes = _extremes(itertools.chain([example], arrays), {axis})[axis]
        rests = [rest[group] for group in _by_range(extremes[:, rest - span.start])]
    groups = [
        (layout.boxes, Role.CELLS if layout.coding else Role.WHOLE),
        (deciding, Role.CONFIDENCES if is_selected else Role.SCORES),
        *((group, Role.WHOLE) for group in (layout.scores[len(deciding) :], *rests)),
    ]
    found = []
    for group, role in groups:
        if columns := [column - span.start for column in group if column in span]:
            channels = None if axis is None or len(columns) == len(span) else np.array(columns)
            where = None if is_selected or role is Role.SCORES else OBJECTS
            found.append(Part(output, axis or 0, channels, role, where, rows))
    return found


def parts_of(
    graph: Graph, tensor: str, output: str, arrays: Iterable[Array], axes: Set[int]
) -> list[Part]:
    """Return the inputs of a Concat of channels, and within them the channels of unlike range.

    `arrays` are the output's values, and `axes` those along which it may have channels.
    """
    shape = (example := next(arrays := iter(arrays))).shape
    extremes = _extremes(itertools.chain([example], arrays), axes)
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


def _extremes(arrays: Iterable[Array], axes: Set[int]) -> dict[int, Array]:
    """Return how far each channel reaches below and above 0, for the axes of constant length."""
    extremes: dict[int, Array] = {}
    for number, values in enumerate(arrays):
        array, shape = np.nan_to_num(values.astype(np.float32), neginf=0), values.shape
        for axis in sorted(axes) if number == 0 else list(extremes):
            if number and (axis >= len(shape) or shape[axis] != extremes[axis].shape[1]):
                del extremes[axis]
                continue
            others = tuple(i for i in range(array.ndim) if i != axis)
            found = np.stack([(-array).max(others, initial=0), array.max(others, initial=0)])
            extremes[axis] = np.maximum(found, extremes.get(axis, found))
    return extremes


def _by_range(extremes: Array) -> list[Array]:
    """Group the channels of like range. `extremes` holds each one's reach below and above zero."""
    peaks = extremes.max(0).astype(np.float64)
    is_score = (extremes[0] == 0) & (peaks > 0)
    peaks[is_score] = np.maximum(peaks[is_score], 1)  # Rare classes have the same range as others.
    order = np.argsort(-peaks, kind="stable")
    ranked = peaks[order]
    cuts = np.flatnonzero(ranked[:-1] >= _UNLIKE * ranked[1:]) + 1
    groups = np.split(order, [cut for cut in cuts if ranked[cut] > _DEAD * ranked[0]])
    return sorted(map(np.sort, groups), key=lambda group: group[:1].tolist())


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
