"""Finds the input that masks positions, and whether they are padding, which nobody reads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trtregions.data.spool import Batch
from trtregions.graph.constants import Array

Runs = Callable[[], Iterator[tuple[Batch, Batch]]]  # each batch, with the float model's outputs
_UNCHANGED = 1e-4  # of an output's largest value


class Mask(NamedTuple):
    """An input that is 1 or 0 at each position of a sequence."""

    name: str
    is_padding: bool  # False where the model makes use of the positions that are 0

    def covers(self, output: Array, batch: Batch) -> bool:
        """Tell whether an output has a vector, or a label, for each position of the mask."""
        rank = 3 if output.dtype.kind == "f" else 2
        return output.ndim == rank and output.shape[:2] == batch[self.name].shape

    def positions(self, batch: Batch, row: int) -> dict[str, Array]:
        """Return one sample's positions of each value, by their description."""
        own = batch[self.name][row]
        return {f"where {self.name} is {value}": np.flatnonzero(own == value) for value in (1, 0)}


def find_mask(runs: Runs, inputs: Sequence[str], run: Callable[[Batch], Batch]) -> Mask | None:
    """Return the mask, if the data hides positions that an output has. `run` is the float model."""
    if (name := _likeliest((batch for batch, _ in runs()), inputs)) is None:
        return None
    mask = Mask(name, is_padding=True)
    for batch, outputs in runs():
        if not batch[name].all() and any(mask.covers(a, batch) for a in outputs.values()):
            is_likely = _looks_padded(batch[name], [batch[other] for other in inputs])
            return Mask(name, is_likely and _is_unread(mask, batch, outputs, inputs, run))
    return None


def _looks_padded(mask: Array, inputs: Sequence[Array]) -> bool:
    if (np.diff(mask.astype(np.int8)) <= 0).all():
        return True
    # Padding on the left looks like segment ids or an inverted mask, but hides one value only.
    beside = (each for each in inputs if each.shape[:2] == mask.shape and each.max() > 1)
    return any(len(np.unique(each[mask == 0])) == 1 for each in beside)


def _is_unread(
    mask: Mask, batch: Batch, outputs: Batch, inputs: Sequence[str], run: Callable[[Batch], Batch]
) -> bool:
    """Tell whether other values at the hidden positions change their own outputs, and no other.

    Outputs that do not follow their own position's input are the model's answer for it.
    """
    hidden, changed = batch[mask.name] == 0, dict(batch)
    for name in inputs:
        if name != mask.name and (array := batch[name]).shape[:2] == hidden.shape:
            changed[name] = array.copy()
            changed[name][hidden] = np.resize(array[~hidden][::-1], array[hidden].shape)
    follows_own = False
    for name, new in run(changed).items():
        if (old := outputs[name]).shape != new.shape:
            return False
        a, b = (np.nan_to_num(each.astype(np.float32), neginf=0) for each in (old, new))
        differs = np.abs(a - b) > _UNCHANGED * np.abs(a).max(initial=0)
        if (differs[~hidden] if mask.covers(old, batch) else differs).any():
            return False
        follows_own |= bool(differs.any())
    return follows_own


def _likeliest(batches: Iterable[Batch], inputs: Sequence[str]) -> str | None:
    kept = dict.fromkeys(inputs, 0)
    for batch in batches:
        kept = {n: k + int(batch[n].sum()) for n, k in kept.items() if _is_mask(batch[n])}
        if not kept:
            break
    return max(kept, key=kept.__getitem__, default=None)


def _is_mask(array: Array) -> bool:
    return bool(array.ndim == 2 and np.isin(array, (0, 1)).all() and array.any(1).all())
