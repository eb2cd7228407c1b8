"""Words counts and lists for people to read."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 kernel" and "1,200 kernels"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(items: Sequence[str], most: int, separator: str = ", ") -> str:
    """Join the first `most` items, and say how many more there are."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + more
