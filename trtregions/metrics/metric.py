"""Calls the user's own measure of accuracy, on each batch or on all the data at once."""

import inspect
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtregions.data.scripts import function_in, users_code
from trtregions.data.spool import Batch
from trtregions.errors import InputError
from trtregions.files.inputs import PathLike
from trtregions.metrics.scores import MetricValues

Metric = PathLike | Callable[..., float]
_MOST_FOLDS = 16


class Case(NamedTuple):
    """What a metric gets of one batch."""

    expected: Batch
    actual: Batch
    data: Batch


class UserMetric:
    """The user's `metric(expected, actual)`, which may take the data as a third argument.

    With `sees_all`, each argument is a list of all batches, as a ranking or mAP needs.
    """

    def __init__(self, metric: Metric, sees_all: bool) -> None:
        if callable(metric):
            self._function, self.name = metric, getattr(metric, "__name__", "the metric")
        else:
            self.name = os.fspath(metric)
            self._function = function_in(self.name, "metric")
        parameters = inspect.signature(self._function).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        self.takes_data, self.sees_all = len(required) > 2, sees_all

    def of_batch(self, case: Case) -> float:
        """Return the metric of one batch."""
        return self._call([_copy(side) for side in case])

    def change(self, before: Case, after: Case) -> float:
        """Return how much the metric of a batch rises. It is 0 where that is not defined."""
        try:
            return self.of_batch(after) - self.of_batch(before)
        except InputError:  # PSNR, for one, is infinite for equal outputs.
            return 0.0

    def of_all(self, cases: Sequence[Case], groups: Sequence[int]) -> MetricValues:
        """Return values whose mean is the metric of all batches, and whose spread is its error.

        They are the jackknife's pseudo-values: each leaves one fold of the batches out. Copies
        have the same number in `groups`, which count from 0.
        """
        whole, count = self._on(cases), min(max(groups) + 1, _MOST_FOLDS)
        sizes, numbered = (
            np.bincount(np.unique(groups) % count),
            list(zip(groups, cases, strict=True)),
        )
        rests = [[case for i, case in numbered if i % count != n] for n in range(count)]
        try:
            without = np.array([self._on(rest) for rest in rests if rest])
        except InputError:  # It is undefined on less, as AUC is without a positive: no bound.
            without = np.zeros(0)
        if not len(without):
            return MetricValues(np.array([whole]), sizes.sum(keepdims=True))
        values = whole + (sizes.sum() / sizes - 1) * (whole - without)
        found = MetricValues(values, sizes)
        is_centred = math.isclose(found.observations().mean, whole, abs_tol=1e-9)
        return found if is_centred else MetricValues(values + whole - values.mean(), sizes)

    def _on(self, cases: Sequence[Case]) -> float:
        sides = zip(*cases, strict=True)
        return self._call([list(map(_copy, side)) for side in sides])

    def _call(self, arguments: list[Any]) -> float:
        try:
            with users_code(self.name):
                value = float(self._function(*arguments[: 2 + self.takes_data]))
        except InputError as error:
            each = "a list with one dictionary for each batch" if self.sees_all else "a dictionary"
            raise InputError(
                f"{error}\nA metric takes the reference's outputs and the model's, each {each} "
                "of arrays by name, and returns a number. Higher is better."
            ) from error.__cause__
        if not math.isfinite(value):
            raise InputError(f"{self.name} returned {value}. It must give a finite number.")
        return value


def _copy(batch: Batch) -> Batch:
    """Return a copy, which the metric may change. What is no array comes back as it was given."""
    return {
        name: array[()] if array.dtype.hasobject and not array.ndim else array.copy()
        for name, array in batch.items()
    }
