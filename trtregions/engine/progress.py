"""Defines the callback through which long steps report their progress."""

from collections.abc import Callable
from typing import NamedTuple

Progress = Callable[[str], None]


class Status(NamedTuple):
    """How far a search has come. Each part is None until it is known."""

    seconds_left: float | None = None  # a rough estimate
    accuracy: float | None = None  # of the best model so far, on the search's own samples
    ms: float | None = None  # of that model's engine
    is_timed: bool = False


class SearchStep(str):
    """A step's description, from which a display can also get the search's current status."""

    status: Callable[[], Status]


def silent(_: str) -> None:
    """Ignore a step. This is the progress callback of a caller who gave none."""
