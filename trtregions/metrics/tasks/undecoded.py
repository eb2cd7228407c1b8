"""Recognises the two common heads whose boxes are not decoded: YOLOX's and CenterNet's."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage, special

from trtregions.graph import ops
from trtregions.graph.constants import Array
from trtregions.metrics.examples import Examples
from trtregions.metrics.sets import Table
from trtregions.metrics.tasks.detections import THRESHOLD, DetectionTask, Layout, spans_of
from trtregions.metrics.tasks.grids import Coding, MapGrid, row_grid

_PEAK = 0.3  # the score from which CenterNet's own examples draw a box
_LARGEST_SPOT = 128  # cells around a peak that score as much. A mask's regions are larger.
_EMPTY = 0.05  # the score of most cells
_LARGEST_LOG = 6.0  # of a size in cells; a map with larger values holds the sizes themselves
_LARGEST_OFFSET = 2.0  # in cells, on average


def undecoded_heads(examples: Examples, tables: Sequence[Table]) -> Iterator[DetectionTask]:
    """Yield the ways to read the outputs, or one of these tables of them, as such a head."""
    for layout in filter(None, (_grid_layout(examples, t) for t in tables if len(t.axes) == 1)):
        reason = f"its rows are the cells of a grid; those above {THRESHOLD:g} count, after NMS"
        yield DetectionTask(layout, reason, THRESHOLD, needs_nms=True)
    if heat_map := _heat_map_layout(examples):
        reason = f"a heat map lies beside maps of boxes; its peaks above {_PEAK:g} count"
        yield DetectionTask(heat_map, reason, _PEAK, needs_nms=True)


def _grid_layout(examples: Examples, table: Table) -> Layout | None:
    """Return YOLOX's layout: offsets and log sizes in cells, an objectness, and class scores."""
    tables = [table.rows(sample) for sample in examples.samples]
    grids = set(map(row_grid, examples.inputs, map(len, tables)))
    if len(grids) > 1 or not (grid := grids.pop()) or len({t.shape[1] for t in tables}) > 1:
        return None
    is_unit = np.all([((rows >= 0) & (rows <= 1)).all(0) for rows in tables], 0)
    count = len(list(itertools.takewhile(bool, is_unit[4:])))
    if not count or is_unit[:4].all():
        return None
    spans, coding = spans_of(table, examples.samples[0]), Coding(grid, range(2), range(2, 4))
    scores = range(4, 4 + count)
    return Layout(table, spans, range(4), True, scores, has_objectness=count > 1, coding=coding)


def _heat_map_layout(examples: Examples) -> Layout | None:
    """Return CenterNet's layout: a heat map with a peak at each object, beside maps of its box."""
    shapes = {name: a.shape for name, a in examples.samples[0].items() if a.ndim == 4}
    for axis, channels in ((2, 1), (1, 3)):
        if len({shape[axis : axis + 2] for shape in shapes.values()}) != 1:
            continue
        for name in shapes:
            pairs = [other for other in shapes if other != name and shapes[other][channels] == 2]
            is_logits = not _has_sigmoid(examples, name)
            heats = [np.moveaxis(a[0], channels - 1, 0) for a in examples.arrays(name)]
            if pairs and _has_peaks(heats, is_logits):
                return _with_boxes(examples, MapGrid(tuple(shapes), axis), name, pairs, is_logits)
    return None


def _has_sigmoid(examples: Examples, name: str) -> bool:
    maker = examples.maker(name, ops.SAME_VALUES | {"Clip"})
    return bool(maker and maker.op == "Sigmoid")


def _has_peaks(heats: list[Array], is_logits: bool) -> bool:
    """Tell whether maps are near 0, except for small spots. Without one, logits may be anything."""
    heats = list(map(special.expit, heats)) if is_logits else heats
    spots = (ndimage.label(heat.max(0) > _PEAK)[0] for heat in heats)
    sizes = np.concatenate([np.bincount(each.ravel())[1:] for each in spots])
    is_empty = np.median([np.quantile(heat, 0.75) for heat in heats]) < _EMPTY
    are_small = np.average(sizes, weights=sizes) <= _LARGEST_SPOT if len(sizes) else not is_logits
    return bool(is_empty and are_small)


def _with_boxes(
    examples: Examples, grid: MapGrid, heat: str, pairs: list[str], is_logits: bool
) -> Layout:
    """Tell offsets from sizes by their values at the best cells. Offsets are the smaller."""
    table, samples = Table(dict.fromkeys(grid.maps, grid.axis)), examples.samples
    flat = [grid.arranged({}, sample) for sample in samples]
    best = [int(table.block(sample, heat).max(1).argmax()) for sample in flat]
    at_peaks = {
        name: np.abs([table.block(s, name)[row] for s, row in zip(flat, best, strict=True)])
        for name in pairs
    }
    ranked, spans = sorted(pairs, key=lambda name: at_peaks[name].mean()), spans_of(table, flat[0])
    has_offsets = len(pairs) > 1 or at_peaks[ranked[0]].mean() < _LARGEST_OFFSET
    offsets = spans[ranked[0]] if has_offsets else range(0)
    sizes = spans[ranked[-1]] if len(pairs) > 1 or not has_offsets else range(0)
    coding = Coding(grid, offsets, sizes, bool(at_peaks[ranked[-1]].max() < _LARGEST_LOG))
    activation = "sigmoid" if is_logits else None
    return Layout(
        table, spans, (*offsets, *sizes), True, spans[heat], (), activation, coding=coding
    )
