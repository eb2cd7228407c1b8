"""What a model's outputs are: class scores or not, and which parts have a range of their own."""

import itertools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trtregions.data.spool import Batch
from trtregions.graph import ops
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.graph.walks import origin

_UNLIKE = 8.0  # the ratio between two ranges from which one drowns the other
_DEAD = 1e-5  # of the largest range; below it a channel holds only noise
_MIN_SIGNED_SHARE = 0.1
_SAME_LAYOUT = ops.QDQ | ops.COPIES
_CLASS_WORDS, _FEATURE_WORDS = "logit|prob|class", "embed|feat|hidden|pool|box|latent"


class Part(NamedTuple):
    output: str
    axis: int = 0
    channels: Array | None = None  # None for the whole output

    @property
    def label(self) -> str | None:
        if self.channels is None:
            return None
        runs = np.split(self.channels, np.flatnonzero(np.diff(self.channels) > 1) + 1)
        spelled = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
        return f"axis {self.axis}: {', '.join(spelled[:4])}{', ...' if spelled[4:] else ''}"


class Classes(NamedTuple):
    axis: int
    are_logits: bool  # to which an offset that all classes share makes no difference


def classes_of(graph: Graph, output: str, example: Array) -> Classes | None:
    if example.dtype.kind != "f" or not example.ndim:
        return None
    maker = origin(graph, output, _SAME_LAYOUT)
    head = origin(graph, output, _SAME_LAYOUT | ops.VIEW | {"Add"})
    found = None
    if maker and maker.op in ops.SOFTMAX:
        found = Classes(maker.attrs.get("axis", -1) % example.ndim, maker.op == "LogSoftmax")
    elif not re.search(_FEATURE_WORDS, output, re.IGNORECASE):
        is_named = re.search(_CLASS_WORDS, output, re.IGNORECASE)
        is_head = example.ndim == 2 and head and head.op in ops.CONV_MATMUL | ops.GLOBAL_POOL
        if is_named or is_head:
            # A few unnamed values may as well be coordinates, which an offset does move.
            are_logits = "logit" in output.lower() or bool(is_head and example.shape[-1] > 8)
            found = Classes(1 if example.ndim > 3 else example.ndim - 1, are_logits)
    return found if found and example.shape[found.axis] > 1 else None


def parts_of(graph: Graph, output: str, batches: Iterable[Batch]) -> list[Part]:
    """The inputs of a Concat of channels, and within them the channels of unlike range."""
    extremes: dict[int, Array] = {}
    shape: tuple[int, ...] = ()
    for number, batch in enumerate(batches):
        array = np.nan_to_num(batch[output].astype(np.float32), neginf=0)
        shape, axes = array.shape, {1, array.ndim - 1} if array.ndim > 1 else set()
        for axis in sorted(axes) if number == 0 else list(extremes):
            if axis not in axes or (number and shape[axis] != extremes[axis].shape[1]):
                del extremes[axis]
                continue
            others = tuple(i for i in range(array.ndim) if i != axis)
            found = np.stack([(-array).max(others, initial=0), array.max(others, initial=0)])
            extremes[axis] = np.maximum(found, extremes.get(axis, found))
    splits = {axis: _by_range(found) for axis, found in extremes.items()}
    joined = _concat_borders(graph, output, shape)
    if joined and joined[0] in extremes:
        axis, borders = joined
        groups = [
            start + group
            for start, end in itertools.pairwise(borders)
            for group in _by_range(extremes[axis][:, start:end])
        ]
    else:
        axis = max(splits, key=lambda axis: (len(splits[axis]) > 1, -shape[axis]), default=0)
        groups = splits.get(axis, [])
    return [Part(output, axis, group) for group in groups] if groups[1:] else [Part(output)]


def _by_range(extremes: Array) -> list[Array]:
    """`extremes` holds each channel's reach below zero and above it."""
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


def _concat_borders(
    graph: Graph, output: str, shape: tuple[int, ...]
) -> tuple[int, list[int]] | None:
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
