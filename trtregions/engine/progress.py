"""Defines the callback through which long steps report their progress."""

from collections.abc import Callable

Progress = Callable[[str], None]


def silent(_: str) -> None:
    """Ignore a step. This is the progress callback of a caller who gave none."""
