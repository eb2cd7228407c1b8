"""Defines the callback through which long steps report their progress."""

from collections.abc import Callable

Progress = Callable[[str], None]


def silent(_: str) -> None:
    """The progress callback of a caller who gave none."""
