"""How close outputs are to a reference's, for each sample and each part of an output.

The measure is Lin's concordance. It equals the cosine of the centred values where gain and offset
agree, and is lower where they do not.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtregions.accuracy.faults import NotFiniteError
from trtregions.accuracy.metric import UserMetric
from trtregions.accuracy.parallel import parallel_map
from trtregions.accuracy.parts import Part, classes_of, parts_of
from trtregions.accuracy.records import OutputAccuracy
from trtregions.accuracy.simulator import Simulator
from trtregions.data.samples import Samples
from trtregions.data.spool import Batch, Spool
from trtregions.errors import InputError
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph

_FEW_VALUES = 8  # too few to have a spread of their own


class Scores(NamedTuple):
    batches: Array  # of each sample
    by_part: Array  # by sample and part
    top1: dict[str, Array]  # by sample, for each output of class scores
    metric: Array | None  # the user's, by batch

    @property
    def judged(self) -> Array:
        """One column for each thing that has to stay accurate."""
        return self.by_part if self.metric is None else self.metric[:, None]

    @property
    def accuracy(self) -> float:
        return float(self.judged.mean(0).min())

    @property
    def agreement(self) -> float | None:
        return min((float(shares.mean()) for shares in self.top1.values()), default=None)

    def to_json(self) -> list[Any]:
        top1 = {name: shares.tolist() for name, shares in self.top1.items()}
        metric = None if self.metric is None else self.metric.tolist()
        return [self.batches.tolist(), self.by_part.tolist(), top1, metric]

    @classmethod
    def from_json(cls, stored: list[Any]) -> "Scores":
        rows, scores, top1, metric = stored
        top1 = {name: np.array(shares) for name, shares in top1.items()}
        return cls(np.array(rows), np.array(scores), top1, metric and np.array(metric))

    def lower_bound(self, errors: float) -> float:
        """The accuracy less so many standard errors, which other samples will likely reach."""
        table = self.judged
        return float((table.mean(0) - errors * table.std(0) / math.sqrt(len(table))).min())


class ReferenceOutputs:
    """The reference's outputs on the data, under the names that `model` gives them."""

    def __init__(
        self,
        reference: Simulator,
        model: Graph,
        samples: Samples,
        metric: UserMetric | None = None,
        batches: Sequence[int] | None = None,
    ) -> None:
        self._samples, self.metric, self._spool = samples, metric, Spool()
        self._places = {index: i for i, index in enumerate(batches or range(len(samples)))}
        self._label = reference.plan.graph.label
        inputs = _matched(
            "input", list(reference.plan.graph.inputs), list(model.inputs), self._label
        )
        outputs = _matched(
            "output", list(model.outputs), list(reference.plan.graph.outputs), model.label
        )

        def run(index: int) -> Batch:
            batch = samples[index]
            own = {name: batch[other] for name, other in inputs.items()}
            found = reference.run(own)
            if any(_is_broken(array, array) for array in found.values()):
                raise NotFiniteError(reference, own)
            return {name: found[other] for name, other in outputs.items() if other in found}

        for found in parallel_map(run, self._places):
            self._spool.append(found)
        if not (first := self._spool[0]):
            raise InputError(f"{model.label} has no output of numbers, so it has no accuracy.")
        source = reference.plan.graph.with_input_shapes(samples.shapes(inputs))
        self._classes = {n: classes_of(source, outputs[n], array) for n, array in first.items()}
        self.parts = [
            part._replace(output=name)
            for name in first
            for part in (
                [Part(name)]
                if self._classes[name] or first[name].dtype.kind != "f"
                else parts_of(source, outputs[name], self._renamed(name, outputs[name]))
            )
        ]
        self._floors = self._typical_spreads()

    @functools.cached_property
    def digest(self) -> str:
        return self._spool.digest()

    def score(self, simulator: Simulator, batches: Sequence[int]) -> Scores:
        def run(index: int) -> Batch:
            return simulator.run(self._samples[index])

        readings = []
        for index, outputs in zip(batches, parallel_map(run, batches), strict=True):
            expected = self._expected(index)
            if any(_is_broken(outputs[name], array) for name, array in expected.items()):
                raise NotFiniteError(simulator, self._samples[index])
            readings.append(self.compare(index, outputs, expected))
        columns = list(zip(*readings, strict=True))
        return Scores(
            np.concatenate(columns[0]),
            np.concatenate(columns[1]),
            {name: np.concatenate([top1[name] for top1 in columns[2]]) for name in columns[2][0]},
            np.concatenate(columns[3]) if self.metric else None,
        )

    def compare(self, index: int, outputs: Batch, expected: Batch | None = None) -> Scores:
        """One batch. `expected` takes the place of the reference's outputs."""
        batch, own = self._samples[index], self._expected(index)
        expected = {name: expected[name] for name in own} if expected else own
        aligned = {name: self._aligned(name, a, outputs[name]) for name, a in expected.items()}
        rows, scores = self._samples.rows(batch), []
        for part, floor in zip(self.parts, self._floors, strict=True):
            sides = (self._values(part, array, batch) for array in aligned[part.output])
            scores.append([_concordance(a, b, floor) for a, b in zip(*sides, strict=True)])
        top1 = {}
        for name, classes in self._classes.items():
            if classes:
                a, b = (array.argmax(classes.axis, keepdims=True) for array in aligned[name])
                same = self._rows(a == b, batch)
                top1[name] = np.array([row.mean() if row.size else 1.0 for row in same])
        metric = np.array([self.metric(own, outputs, batch)]) if self.metric else None
        return Scores(np.full(rows, index), np.array(scores).T, top1, metric)

    def describe(self, reading: Scores) -> list[OutputAccuracy]:
        return [
            OutputAccuracy(
                part.output,
                part.label,
                float(column.mean()),
                float(column.min()),
                float(reading.top1[part.output].mean()) if part.output in reading.top1 else None,
            )
            for part, column in zip(self.parts, reading.by_part.T, strict=True)
        ]

    def _expected(self, index: int) -> Batch:
        return self._spool[self._places[index]]

    def _renamed(self, name: str, other: str) -> Iterator[Batch]:
        return ({other: self._expected(index)[name]} for index in self._places)

    def _aligned(self, name: str, a: Array, b: Array) -> tuple[Array, Array]:
        """Where the data decides a size, as of detections, what one side lacks counts as zeros."""
        if a.ndim != b.ndim or sum(x != y for x, y in zip(a.shape, b.shape, strict=True)) > 1:
            raise InputError(
                f"The output {name} has the shape {b.shape}, and {a.shape} in {self._label}. "
                "The reference must be the float model that this one was made from."
            )
        if a.shape == b.shape:
            return a, b
        size = np.maximum(a.shape, b.shape)
        a, b = (np.pad(x, [(0, n) for n in size - x.shape]) for x in (a, b))
        return a, b

    def _values(self, part: Part, array: Array, batch: Batch) -> list[Array]:
        if array.dtype.kind == "f":
            array = array.astype(np.float64)
            if not (finite := np.isfinite(array)).all():
                array = np.where(finite, array, 0)
            if (classes := self._classes[part.output]) and classes.are_logits:
                count = np.maximum(finite.sum(classes.axis, keepdims=True), 1)
                array = finite * (array - array.sum(classes.axis, keepdims=True) / count)
        if part.channels is not None:
            array = array.take(part.channels, part.axis)
        return self._rows(array, batch)

    def _rows(self, array: Array, batch: Batch) -> list[Array]:
        """One for each sample, without the positions that an attention mask leaves out."""
        count = self._samples.rows(batch)
        if array.shape[:1] != (count,):
            return [array] * count
        for name, mask in batch.items():
            is_mask = "mask" in name.lower() and mask.ndim == 2 and mask.dtype.kind in "biu"
            if is_mask and "attention" in name.lower() and mask.shape == array.shape[:-1]:
                return [row[kept != 0] for row, kept in zip(array, mask, strict=True)]
        return list(array)

    def _typical_spreads(self) -> list[float]:
        """A sample with little signal, such as an empty scene, is measured against these."""
        sums = np.zeros((len(self.parts), 5))
        for index in self._places:
            batch, expected = self._samples[index], self._expected(index)
            for total, part in zip(sums, self.parts, strict=True):
                for row in self._values(part, expected[part.output], batch):
                    if row.size:
                        total += 1, row.size, row.var(), row.mean(), row.mean() ** 2
        spreads = []
        for _, size, within, mean, square in sums / np.maximum(sums[:, :1], 1):
            pooled = within + max(square - mean**2, 0.0)
            spreads.append(2 * (pooled or square) if size < _FEW_VALUES else (within or square) / 2)
        return spreads


def _concordance(a: Array, b: Array, floor: float) -> float:
    if not a.size:
        return 1.0
    if a.dtype.kind != "f":  # labels, indices or flags
        return float(np.mean(a == b))
    error = float(np.mean((a - b) ** 2))
    spread = float(a.var() + b.var() + (a.mean() - b.mean()) ** 2)
    return 1 - error / max(spread, floor) if error else 1.0


def _is_broken(array: Array, expected: Array) -> bool:
    """A logit that the reference too masks with -inf is sound."""
    if array.dtype.kind != "f" or (finite := np.isfinite(array)).all():
        return False
    if array.shape != expected.shape or not finite.any():
        return True
    return not (finite | (np.isneginf(array) & np.isneginf(expected))).all()


def _matched(kind: str, wanted: list[str], offered: list[str], label: str) -> dict[str, str]:
    """By name, or else by position."""
    if set(wanted) <= set(offered):
        return {name: name for name in wanted}
    if len(wanted) == len(offered):
        return dict(zip(wanted, offered, strict=True))
    raise InputError(
        f"{label} has the {kind}s {', '.join(wanted)}, and the other model {', '.join(offered)}. "
        "The reference must be the float model that the quantized one was made from."
    )
