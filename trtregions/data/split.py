"""Splits the data once, so that the reported figures come from samples that steered nothing."""

import math
import random
from typing import NamedTuple

from trtregions.data.samples import Samples

TEST_SHARE = 1 / 4
_MOST_SAMPLES_FOR_SCALES = 128
_FEWEST_SAMPLES_TO_JUDGE = 16


class Split(NamedTuple):
    """The batches of the data, by what they are for."""

    scales: list[int]  # that calibration reads
    search: list[int]  # on which moves are judged; with little data, some set scales too
    test: list[int]  # that set no scale and steer no choice

    @property
    def steering(self) -> list[int]:
        return sorted({*self.scales, *self.search})

    @property
    def all(self) -> list[int]:
        return sorted({*self.steering, *self.test})


def split(samples: Samples) -> Split:
    """Set a quarter aside as test samples. Two thirds of the rest set scales."""
    order, rows = samples.sequences, samples.rows(samples[0])
    random.Random(0).shuffle(order)  # Data is often sorted, or cycles through its classes.
    tests = max(round(len(order) * TEST_SHARE), 1) if order[1:] else 0
    rest = order[: len(order) - tests]
    scales = min(math.ceil(len(rest) * 2 / 3), max(_MOST_SAMPLES_FOR_SCALES // rows, 1))
    judged = max(len(rest) - scales, math.ceil(_FEWEST_SAMPLES_TO_JUDGE / rows))
    parts = rest[:scales], rest[-judged:], order[len(rest) :]
    return Split(*(sorted(batch for sequence in part for batch in sequence) for part in parts))


def unsplit(samples: Samples) -> Split:
    """Use all batches for everything, where a model is only measured."""
    every = list(range(len(samples)))
    return Split(every, every, [])
