"""Compares two models' outputs for one batch: by the built-in measure, and by their task."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from trtregions.data.samples import Samples
from trtregions.data.spool import Batch
from trtregions.errors import InputError
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.metrics.concordance import Moments, concordance, least_spread
from trtregions.metrics.examples import Examples
from trtregions.metrics.padding import has_tokens, padding_mask
from trtregions.metrics.parts import Part, parts_of, parts_of_detections
from trtregions.metrics.scores import MEASURED, REPEATED, Scores
from trtregions.metrics.sets import pair_rows
from trtregions.metrics.tasks.detections import DetectionTask
from trtregions.metrics.tasks.inference import Meaning, meaning_of
from trtregions.metrics.tasks.tally import Tally

Runs = Callable[[], Iterator[tuple[Batch, Batch]]]  # each batch, with the float model's outputs
_MOST_EXAMPLES, _MOST_EXAMPLE_BYTES = 64, 1 << 21
_TINY = 1e-20


class Measure:
    """How one model's outputs are judged. It is fixed once, from the float model's own.

    `tensors` gives each output's name in `graph`, and `task` is the value of --task.
    """

    def __init__(
        self, graph: Graph, tensors: Mapping[str, str], samples: Samples, runs: Runs, task: str
    ) -> None:
        self._label, self._samples, self._meaning = graph.label, samples, Meaning()
        self._mask = padding_mask((batch for batch, _ in runs()), samples.inputs)
        examples = Examples(graph, tensors, *self._first_few(runs))
        self._meaning = meaning_of(examples, task)
        self.outputs, self.task = list(examples.samples[0]), self._meaning.task
        self._classes = {each.name: each for each in self._meaning.class_outputs}
        self.parts = [
            part for name in self.outputs for part in self._parts(graph, name, tensors[name], runs)
        ]
        self._least_spreads = self._spreads(runs)

    def compare(self, index: int, batch: Batch, expected: Batch, actual: Batch) -> Scores:
        """Score each sample of the batch at `index`."""
        self._require_alike(expected, actual)
        actual = {name: actual[name] for name in expected}
        sides = zip(self._by_sample(batch, expected), self._by_sample(batch, actual), strict=True)
        scores = Scores.joined([self._sample(index, *pair) for pair in sides])
        shared = self._shared(batch, expected)
        scores.labels[1:, [part.output in shared for part in self.parts]] = REPEATED
        if self.task and scores.task and shared.issuperset(self.task.outputs):
            scores.task.counts[1:] = 0
        return scores

    def probe(
        self, batch: Batch, outputs: Batch, rng: np.random.Generator, objects_only: bool = False
    ) -> Batch:
        """Return a random direction in the outputs, as a gradient.

        The square of a small error along it is, on average, what the parts lose by that error,
        summed over the batch's samples. With `objects_only`, a detector's other rows have none.
        """
        found = {name: np.zeros(outputs[name].shape, np.float32) for name in self.outputs}
        numbered = {
            name: np.arange(a.size, dtype=float).reshape(a.shape) for name, a in found.items()
        }
        sides = (
            self._by_sample(batch, {n: side[n] for n in found}) for side in (outputs, numbered)
        )
        for sample, places in zip(*sides, strict=True):
            if isinstance(self.task, DetectionTask) and (objects_only or self._has_object_set):
                rows, table = self.task.objects(sample).rows, self.task.layout.table
                sample, places = table.take(sample, rows), table.take(places, rows)
            for part, least in zip(self.parts, self._least_spreads, strict=True):
                values, own = self._values(part, sample), part.of(places[part.output]).ravel()
                is_measured = values.size and values.dtype.kind == "f"
                spread = max(2 * float(values.var()), least) if is_measured else 1.0
                size = np.float32(max(spread * values.size, _TINY) ** -0.5)
                found[part.output].flat[own.astype(int)] = np.where(
                    rng.random(own.size) < 0.5, size, -size
                )
        for name, reader in self._classes.items():
            if reader.ignores_offset:
                found[name] -= found[name].mean(reader.axis, keepdims=True)
        return found

    def _sample(self, index: int, expected: Batch, actual: Batch) -> Scores:
        a, b = self._paired(expected, actual)
        by_part, labels, top1 = [], [], {}
        for part, spread in zip(self.parts, self._least_spreads, strict=True):
            own, other = self._values(part, a), self._values(part, b)
            by_part.append(concordance(own, other, spread))
            labels.append(MEASURED if own.dtype.kind == "f" else max(own.size, 1))
        for name, reader in self._classes.items():
            if reader.axis is not None and reader.classes > 1:
                is_same = reader.labels(a[name]) == reader.labels(b[name])
                top1[name] = np.array([is_same.mean() if is_same.size else 1.0])
        tally = None
        if self.task:
            is_whole = isinstance(self.task, DetectionTask)
            sides = (expected, actual) if is_whole else _padded(expected, actual)
            tally = Tally(self.task.kind, self.task.tally(*sides)[None].astype(np.float64))
        return Scores(np.array([index]), np.array([by_part]), np.array([labels]), top1, tally)

    @property
    def _has_object_set(self) -> bool:
        task = self.task
        return isinstance(task, DetectionTask) and task.layout.table in self._meaning.sets

    def _paired(self, expected: Batch, actual: Batch) -> tuple[Batch, Batch]:
        """Put each value opposite the one that it is to be compared with."""
        for table in self._meaning.sets:
            if isinstance(self.task, DetectionTask) and self.task.layout.table is table:
                expected, actual = self.task.pair_rows(expected, actual)
            else:
                expected, actual = pair_rows(table, expected, actual)
        return _padded(expected, actual)

    def _values(self, part: Part, sample: Batch) -> Array:
        array, reader = sample[part.output], self._classes.get(part.output)
        if array.dtype.kind == "f":
            array = array.astype(np.float64)
            if not (finite := np.isfinite(array)).all():
                array[~finite] = 0
            if reader and reader.ignores_offset:
                count = np.maximum(np.count_nonzero(finite, reader.axis, keepdims=True), 1)
                np.subtract(
                    array, array.sum(reader.axis, keepdims=True) / count, array, where=finite
                )
        return part.of(array)

    def _by_sample(self, batch: Batch, outputs: Batch) -> list[Batch]:
        """Split outputs into samples, without the positions that are padding."""
        mask, shared = batch[self._mask] if self._mask else None, self._shared(batch, outputs)

        def of(row: int, name: str) -> Array:
            array = outputs[name]
            if name in shared:
                return array
            if mask is not None and has_tokens(array, mask) and not mask[row].all():
                return array[row : row + 1, mask[row] != 0]
            return array[row : row + 1]

        return [{n: of(row, n) for n in outputs} for row in range(self._samples.rows(batch))]

    def _shared(self, batch: Batch, outputs: Batch) -> set[str]:
        """Return the outputs that have no axis of samples."""
        flat = {name for table in self._meaning.sets for name, a in table.axes.items() if a == 0}
        rows = self._samples.rows(batch)
        return flat | {name for name, array in outputs.items() if array.shape[:1] != (rows,)}

    def _first_few(self, runs: Runs) -> tuple[list[Batch], bool]:
        """Return the outputs of a few samples, and whether their inputs had the same shapes."""
        found: list[Batch] = []
        shapes, size = set(), 0
        for batch, outputs in runs():
            found += self._by_sample(batch, outputs)
            shapes.add(tuple(batch[name].shape[1:] for name in self._samples.inputs))
            size += sum(array.nbytes for array in outputs.values())
            if len(found) >= _MOST_EXAMPLES or (size >= _MOST_EXAMPLE_BYTES and found[1:]):
                break
        return found, len(shapes) == 1

    def _parts(self, graph: Graph, name: str, tensor: str, runs: Runs) -> list[Part]:
        batch, outputs = next(runs())
        example = outputs[name]
        table = next((table for table in self._meaning.sets if name in table.axes), None)
        if isinstance(self.task, DetectionTask) and self.task.layout.table is table:
            return parts_of_detections(self.task.layout, name, example)
        if name in self._classes or example.dtype.kind != "f":
            return [Part(name)]
        axes = {1, example.ndim - 1} if example.ndim > 1 else set()
        axes -= {table.axes[name]} if table else set()
        axes -= {1} if self._mask and has_tokens(example, batch[self._mask]) else set()
        return parts_of(graph, tensor, name, (outputs[name] for _, outputs in runs()), axes)

    def _spreads(self, runs: Runs) -> list[float]:
        moments: list[list[Moments]] = [[] for _ in self.parts]
        for sample in (sample for run in runs() for sample in self._by_sample(*run)):
            own = self._paired(sample, sample)[0]
            for found, part in zip(moments, self.parts, strict=True):
                if (values := self._values(part, own)).size:
                    found.append(Moments.of(values))
        return [least_spread(m, p.is_confidence) for m, p in zip(moments, self.parts, strict=True)]

    def _require_alike(self, expected: Batch, actual: Batch) -> None:
        for name, a in expected.items():
            b = actual[name]
            if a.ndim != b.ndim or sum(x != y for x, y in zip(a.shape, b.shape, strict=True)) > 1:
                raise InputError(
                    f"The output {name} has the shape {b.shape}, and {a.shape} in {self._label}. "
                    "The reference must be the float model that this one was made from."
                )


def _padded(expected: Batch, actual: Batch) -> tuple[Batch, Batch]:
    """Where the data decides an output's size, fill what one side lacks with zeros."""
    sizes = {n: np.maximum(a.shape, actual[n].shape) for n, a in expected.items()}

    def filled(array: Array, size: Array) -> Array:
        missing = size - array.shape
        return np.pad(array, [(0, n) for n in missing]) if missing.any() else array

    a, b = ({n: filled(side[n], size) for n, size in sizes.items()} for side in (expected, actual))
    return a, b
