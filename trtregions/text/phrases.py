"""Words counts and lists for people to read."""

import math
import re
from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 kernel" and "1,200 kernels"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def rounded_down(bound: float, spec: str) -> str:
    """Format a lower bound, with a `spec` such as .4f or .1%, so that it stays one."""
    steps = 10 ** (int(spec[1:-1]) + 2 * spec.endswith("%"))
    return f"{math.floor(bound * steps + 1e-6) / steps:{spec}}"


def natural_order(text: str) -> list[str | int]:
    """Return a sort key under which numbers count as numbers, so that 8.6 comes before 10.16."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", text))]


def alternatives(items: Sequence[object]) -> str:
    """Join choices, as in "16, 32 or 64"."""
    *rest, last = map(str, items)
    return f"{', '.join(rest)} or {last}" if rest else last


def spelled_shape(dims: Sequence[int | None]) -> str:
    """Write a shape as in 1x3x?x?, with ? for an unknown or dynamic size."""
    return "x".join("?" if dim is None or dim < 0 else str(dim) for dim in dims)


def listing(items: Sequence[str], most: int, separator: str = ", ") -> str:
    """Join the first `most` items, and say how many more there are."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + more
