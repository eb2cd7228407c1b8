"""Keeps batches' activations, so that the next plan runs only from its first changed node."""

from collections.abc import Mapping
from typing import Any

_MOST_BYTES = 1 << 26
_CUTS = 32


class Checkpoints:
    """The live tensors of each batch at evenly spaced positions of a program."""

    def __init__(self, length: int) -> None:
        self._cuts = sorted({length * cut // _CUTS for cut in range(1, _CUTS + 1)})
        self._stored: dict[int, dict[int, dict[str, Any]]] = {}  # by batch and position

    def cuts_after(self, position: int) -> list[int]:
        """Return where a run from `position` stops for a checkpoint. The last is its end."""
        return [cut for cut in self._cuts if cut > position]

    def latest(self, batch: int) -> tuple[int, dict[str, Any]] | None:
        """Return the furthest position that a batch can resume from, and its tensors there."""
        own = self._stored.get(batch)
        return (max(own), dict(own[max(own)])) if own else None

    def keep(self, batch: int, position: int, tensors: Mapping[str, Any], batches: int) -> None:
        """Store a checkpoint. Where a batch's share of the memory is full, its largest go."""
        own = self._stored.setdefault(batch, {})
        own[position] = dict(tensors)
        sizes = {cut: sum(map(_size, found.values())) for cut, found in own.items()}
        while sum(sizes.values()) > _MOST_BYTES / batches:
            largest = max(sizes, key=sizes.__getitem__)
            del sizes[largest], own[largest]

    def drop_after(self, position: int) -> None:
        """Forget what depends on the node at `position`."""
        self._stored = {
            batch: {cut: tensors for cut, tensors in own.items() if cut <= position}
            for batch, own in self._stored.items()
        }


def _size(value: Any) -> int:
    return sum(map(_size, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)
