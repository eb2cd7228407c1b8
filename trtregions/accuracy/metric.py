"""The user's own measure of accuracy."""

import inspect
import math
import os
from collections.abc import Callable

from trtregions.data.scripts import function_in, users_code
from trtregions.data.spool import Batch
from trtregions.errors import InputError
from trtregions.files.inputs import PathLike

Metric = PathLike | Callable[..., float]


class UserMetric:
    """Called for each batch as `metric(expected, actual)`, or with the batch's data third."""

    def __init__(self, metric: Metric) -> None:
        if callable(metric):
            self._function, self.name = metric, getattr(metric, "__name__", "the metric")
        else:
            self.name = os.fspath(metric)
            self._function = function_in(self.name, "metric")
        parameters = inspect.signature(self._function).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        self.takes_data = len(required) > 2

    def __call__(self, expected: Batch, actual: Batch, data: Batch) -> float:
        # It gets copies, which it may change.
        given = [{name: a.copy() for name, a in side.items()} for side in (expected, actual, data)]
        try:
            with users_code(self.name):
                value = float(self._function(*given[: 2 + self.takes_data]))
        except InputError as error:
            raise InputError(
                f"{error}\nA metric takes the reference's outputs and the model's, each a "
                "dictionary of arrays by name, and returns a number. Higher is better."
            ) from error.__cause__
        if not math.isfinite(value):
            raise InputError(f"{self.name} returned {value}. It must give a finite number.")
        return value
