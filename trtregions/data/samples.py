"""Turns the user's data into batches that fit a model's inputs.

It is read once, since a loader script may give other values on a second run.
"""

import bisect
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations, pairwise

import numpy as np
import onnx

from trtregions.data.copies import originals
from trtregions.data.decoding import DECODING_NOTE, Decoding
from trtregions.data.extras import by_sample, joined
from trtregions.data.sources import Column, Data, Group, groups
from trtregions.data.spool import Batch, Spool
from trtregions.errors import InputError
from trtregions.graph import dtypes
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.graph.tensor_types import Shape

Dims = tuple[int, ...]
Axis = tuple[str, int]  # of an input


class Samples:
    """The batches of the user's data, by index."""

    def __init__(
        self, data: Data, graph: Graph, keep_labels: bool = False, decoding: Decoding | None = None
    ) -> None:
        """Read all the data. With `keep_labels`, arrays that are no input stay in each batch.

        `decoding` completes the data of a decoder, where that lacks the KV cache.
        """
        self._graph, self._spool = graph, Spool()
        self.inputs = list(graph.inputs)
        self.notes: list[str] = []
        self.all_shapes: list[dict[str, Dims]] = []  # of each batch's inputs
        self._starts, self._labels = [0], list[str]()  # each batch's first sample, and its file
        self.cache_outputs: set[str] = set()  # of a cache that was filled here
        self._continuing: set[int] = set()  # the batches that go on from the one before
        short: Batch = {}
        for group in groups(data, graph, self.notes):
            if decoding and decoding.applies_to(group):
                self._add_decoded(decoding, group)
                continue
            for batch in _batches(group, graph, keep_labels):
                short = self._store(batch, short, group.label)
        self.notes += [DECODING_NOTE] if self.cache_outputs else []
        left = len(next(iter(short.values()))) if short else 0
        if not len(self):
            raise InputError(
                f"The data has {left or 'no'} samples, and {graph.label} takes "
                f"{self._batch_size() or 1} at a time. Give at least that many."
            )
        if left:
            self.notes.append(f"The last {left} samples fill no batch, and were left out.")
        if copies := len(self.originals) - len(set(self.originals)):
            self.notes.append(
                f"{copies} of the {len(self.originals)} samples are copies or near copies of "
                "others. Each counts once with its original."
            )

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, index: int) -> Batch:
        return self._spool[index]

    @functools.cached_property
    def digest(self) -> str:
        return self._spool.digest()

    @functools.cached_property
    def originals(self) -> Array:
        """For each sample, the number of the first that it is a copy or a near copy of."""
        return originals(
            [a[row] if a.shape[:1] == (rows,) else a for a in map(batch.__getitem__, self.inputs)]
            for batch in map(self.__getitem__, range(len(self)))
            for rows in [self.rows(batch)]
            for row in range(rows)
        )

    def content(self, batches: Iterable[int]) -> frozenset[int]:
        """Return the originals of these batches' samples."""
        return frozenset(self.originals[self.numbers(batches)].tolist())

    def groups(self, batches: Iterable[int]) -> list[int]:
        """Return a number for each batch, counted from 0. Batches of the same content share one."""
        found: dict[frozenset[int], int] = {}
        return [found.setdefault(self.content([index]), len(found)) for index in batches]

    @property
    def sequences(self) -> list[list[int]]:
        """The batches, with those together that share their tokens. Most data has one in each."""
        starts = [index for index in range(len(self)) if index not in self._continuing]
        return [list(range(*ends)) for ends in pairwise([*starts, len(self)])]

    @functools.cached_property
    def sums(self) -> dict[Axis, tuple[Axis, Axis]]:
        """The axes that are as long as two others together, like a mask of old and new tokens."""
        alike: dict[Dims, list[Axis]] = defaultdict(list)
        for name in self.inputs:
            for axis, lengths in enumerate(
                zip(*(own[name] for own in self.all_shapes), strict=False)
            ):
                alike[lengths].append((name, axis))
        varying = [lengths for lengths in alike if len(set(lengths)) > 1]
        return {
            axis: (alike[a][0], alike[b][0])
            for a, b in combinations(varying, 2)
            for axis in alike.get(tuple(map(operator.add, a, b)), ())
        }

    def numbers(self, batches: Iterable[int]) -> list[int]:
        """Return the places in the data, from 0, of these batches' samples."""
        return [n for index in batches for n in range(*self._starts[index : index + 2])]

    def name_of(self, number: int) -> str:
        """Return a sample's place in the data, with its file where there are several."""
        label = self._labels[bisect.bisect_right(self._starts, number) - 1]
        return f"{number} (in {label})" if len(set(self._labels)) > 1 else str(number)

    def shapes(self, names: Mapping[str, str] | None = None) -> dict[str, tuple[int, ...]]:
        """Return the first batch's shapes. `names` maps another model's inputs to those here."""
        pairs = names or {name: name for name in self._graph.inputs}
        return {name: self.all_shapes[0][own] for name, own in pairs.items()}

    def rows(self, batch: Batch) -> int:
        """Return how many samples a batch holds."""
        first = batch[next(iter(self._graph.inputs))] if self._graph.inputs else np.zeros(())
        return max(len(first), 1) if first.ndim > 1 else 1

    def _batch_size(self) -> int | None:
        return next((known.shape[0] for known in self._graph.inputs.values() if known.shape), None)

    def _add_decoded(self, decoding: Decoding, group: Group) -> None:
        self.cache_outputs.update(entry.output for entry in decoding.decoder.cache.values())
        for feeds in decoding.sequences(group):
            self._continuing.update(range(len(self) + 1, len(self) + len(feeds)))
            for batch in (batch for feed in feeds for batch in _batches(feed, self._graph, False)):
                self._append(batch, group.label)

    def _append(self, batch: Batch, label: str) -> None:
        self._spool.append(batch)
        self._starts.append(self._starts[-1] + self.rows(batch))
        self._labels.append(label)
        self.all_shapes.append({name: batch[name].shape for name in self.inputs})

    def _store(self, batch: Batch, waiting: Batch, label: str) -> Batch:
        """Store a full batch, and return the samples that wait for a fixed batch size to fill."""
        size, inputs = self._batch_size(), self._graph.inputs
        if not waiting and all(_fits(batch[n].shape, known.shape) for n, known in inputs.items()):
            self._append(batch, label)
            return {}
        lengths = {len(batch[name]) if batch[name].ndim else 0 for name in inputs}
        is_alike = all(waiting[n].shape[1:] == batch[n].shape[1:] for n in inputs if waiting)
        if not size or len(lengths) > 1 or not is_alike:
            shapes = ", ".join(f"{name} {batch[name].shape}" for name in inputs)
            raise InputError(
                f"{label} has samples that make no batch for {self._graph.label}: {shapes}. "
                "Give whole batches."
            )
        length = lengths.pop()
        batch = {name: by_sample(array, length) for name, array in batch.items()}
        if waiting:
            batch = {name: joined(waiting[name], batch[name]) for name in batch if name in waiting}
        total = len(batch[self.inputs[0]])
        if total >= size:
            self._append({name: array[:size] for name, array in batch.items()}, label)
        rest = {name: array[size if total >= size else 0 :] for name, array in batch.items()}
        return rest if total != size else {}


def _batches(group: Group, graph: Graph, keep_labels: bool) -> Iterator[Batch]:
    columns = dict(group.columns)
    if len(columns) == len(graph.inputs) == 1:
        columns = dict(zip(graph.inputs, columns.values(), strict=True))
    if missing := [name for name in graph.inputs if name not in columns]:
        raise InputError(
            f"{group.label} has no array for the input {', '.join(missing)}. "
            f"It has: {', '.join(columns) or 'nothing'}."
        )
    shapes = {
        name: _batch_shapes(group, name, columns[name].shape, known.shape)
        for name, known in graph.inputs.items()
    }
    count = max(map(len, shapes.values()), default=0)
    if any(len(found) not in (1, count) for found in shapes.values()):
        sizes = ", ".join(f"{len(found)} for {name}" for name, found in shapes.items())
        raise InputError(f"{group.label} has unequal numbers of batches: {sizes}.")
    for name in columns if keep_labels and shapes else ():
        if name not in shapes:
            shapes[name] = _label_shapes(columns[name], max(shapes.values(), key=len))
    batch: Batch = {}
    for index in range(count):
        for name, found in shapes.items():
            if index < len(found):  # An input with a single batch is the same in all.
                array = columns[name].take(math.prod(found[index])).reshape(found[index])
                batch[name] = _typed(group, name, array, graph) if name in graph.inputs else array
        yield dict(batch)


def _batch_shapes(group: Group, name: str, given: Dims, declared: Shape | None) -> list[Dims]:
    """Return each batch's shape.

    Samples lie along the batch axis, along one more axis ahead of it, or alone without one.
    """
    if declared is None or (_fits(given, declared) and (group.is_feed or not given)):
        return [given]
    if given and _fits(given[1:], declared):
        return [given[1:]] * given[0]
    if declared and given and _fits(given[1:], declared[1:]):
        size = declared[0] or 1
        return [(min(size, given[0] - i), *given[1:]) for i in range(0, given[0], size)]
    if declared and _fits(given, declared[1:]):
        return [(1, *given)]
    advice = "Stack samples of that shape along the first axis."
    if declared and len(declared) > 3 and len(given) > 2:
        tail = given[1 - len(declared) :]
        if _fits((tail[-1], *tail[:-1]), declared[1:]):
            advice = "It looks like NHWC: use numpy.moveaxis(array, -1, -3) for NCHW."
        elif _fits((*tail[1:], tail[0]), declared[1:]):
            advice = "The model takes NHWC: use numpy.moveaxis(array, -3, -1)."
    raise InputError(
        f"{group.label} for {name} has the shape {given}, and the input has {declared}. {advice}"
    )


def _label_shapes(labels: Column, batches: list[Dims]) -> list[Dims]:
    rows = [shape[0] if shape else 1 for shape in batches]
    if labels.shape[:1] == (sum(rows),):
        return [(count, *labels.shape[1:]) for count in rows]
    if labels.shape[:1] == (len(batches),):
        return [labels.shape[1:]] * len(batches)
    return [labels.shape]


def _fits(given: Dims, declared: Shape | None) -> bool:
    return declared is None or (
        len(given) == len(declared)
        and all(b in (None, a) for a, b in zip(given, declared, strict=True))
    )


def _typed(group: Group, name: str, array: Array, graph: Graph) -> Array:
    """Convert to the input's type. Half types are rounded, and kept in FP32 for the simulator."""
    dtype = graph.inputs[name].dtype or "fp32"
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InputError(f"{group.label} for {name} must hold finite numbers only.")
    with np.errstate(all="ignore"):
        typed = array.astype(onnx.helper.tensor_dtype_to_np_dtype(dtypes.TO_ONNX[dtype]))
    if dtype in dtypes.FLOAT:
        typed = typed if dtype == "fp64" else typed.astype(np.float32, copy=False)
    if not (np.isfinite(typed).all() if dtype in dtypes.FLOAT else np.array_equal(typed, array)):
        raise InputError(
            f"{group.label} for {name} has {array.dtype} values from {array.min():.6g} to "
            f"{array.max():.6g}, which the input's type, {dtype}, cannot hold. Give the values "
            "that the model gets in use."
        )
    return typed
