"""Finds the cells of a detector's head whose boxes are not decoded: YOLOX's, or CenterNet's."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from trtregions.data.spool import Batch
from trtregions.graph.constants import Array

Shapes = Mapping[str, tuple[int, ...]]  # of the inputs
CELLS = "\0cells"  # the key, among a sample's outputs, of each row's x, y and stride
_STRIDES = [2**power for power in range(8)]
_USUAL_SIZE = 4.0  # in cells, of an object whose head gives no size


class RowGrid(NamedTuple):
    """Rows for the cells of one or more grids over the image, from the finest to the coarsest."""

    image: str  # the input
    axis: int  # of its height, which the width follows
    strides: tuple[int, ...]

    def arranged(self, inputs: Shapes, outputs: Batch) -> Batch:
        """Return one sample's outputs with their cells."""
        height, width = inputs[self.image][self.axis :][:2]
        grids = [_cells(-(-height // step), -(-width // step), step) for step in self.strides]
        return outputs | {CELLS: np.vstack(grids)}


class MapGrid(NamedTuple):
    """Maps of the same height and width, which have a row for each position once flattened."""

    maps: tuple[str, ...]
    axis: int  # of their height, which the width follows

    def arranged(self, inputs: Shapes, outputs: Batch) -> Batch:
        """Return one sample's outputs with the maps flattened, and with their cells."""
        found, axis = dict(outputs), self.axis
        for name in self.maps:
            shape = outputs[name].shape
            found[name] = outputs[name].reshape(*shape[:axis], -1, *shape[axis + 2 :])
        return found | {CELLS: _cells(shape[axis], shape[axis + 1], 1)}


class Coding(NamedTuple):
    """How a row's columns give a box about its cell."""

    grid: RowGrid | MapGrid
    offsets: range  # two columns, or none
    sizes: range
    has_log_sizes: bool = True

    def centred_boxes(self, rows: Array, cells: Array) -> Array:
        """Return each row's centre and size."""
        centres = cells[:, :2] + (rows[:, self.offsets] if self.offsets else 0)
        sizes = rows[:, self.sizes] if self.sizes else np.full(centres.shape, _USUAL_SIZE)
        sizes = np.exp(sizes.clip(max=20)) if self.sizes and self.has_log_sizes else sizes
        return np.asarray(np.c_[centres, sizes] * cells[:, 2:])

    def are_peaks(self, scores: Array, cells: Array) -> Array:
        """Tell which rows may be objects. In a heat map, none has a higher neighbour."""
        if isinstance(self.grid, RowGrid):
            return np.ones(len(scores), bool)
        heat = scores.reshape(-1, int(cells[-1, 0]) + 1)
        return np.asarray(heat == ndimage.maximum_filter(heat, 3)).ravel()


def row_grid(shapes: Shapes, rows: int) -> RowGrid | None:
    """Return the grids over one of these inputs whose cells number `rows`. Each stride doubles."""
    images = (name for name, shape in shapes.items() if len(shape) == 4)
    spans = itertools.combinations(range(len(_STRIDES) + 1), 2)
    for name, axis, (first, end) in itertools.product(images, (2, 1), spans):
        height, width = shapes[name][axis:][:2]
        strides = tuple(_STRIDES[first:end])
        if sum(-(-height // step) * -(-width // step) for step in strides) == rows:
            return RowGrid(name, axis, strides)
    return None


def _cells(height: int, width: int, stride: int) -> Array:
    y, x = np.divmod(np.arange(height * width, dtype=np.float32), width)
    return np.column_stack([x, y, np.full_like(x, stride)])
