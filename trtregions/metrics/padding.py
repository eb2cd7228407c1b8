"""Finds the input that marks padding, so that nobody is judged on outputs that nobody reads."""

from collections.abc import Iterable, Sequence

import numpy as np

from trtregions.data.spool import Batch
from trtregions.graph.constants import Array


def padding_mask(batches: Iterable[Batch], inputs: Sequence[str]) -> str | None:
    """Return the input that is 1 at each real token and 0 at padding, by its values alone."""
    kept = dict.fromkeys(inputs, 0)
    for batch in batches:
        kept = {n: k + int(batch[n].sum()) for n, k in kept.items() if _is_mask(n, batch, inputs)}
        if not kept:
            break
    return max(kept, key=kept.__getitem__, default=None)


def has_tokens(output: Array, mask: Array) -> bool:
    """Tell whether an output has a vector, or a label, for each position of the mask."""
    rank = 3 if output.dtype.kind == "f" else 2
    return output.ndim == rank and output.shape[:2] == mask.shape


def _is_mask(name: str, batch: Batch, inputs: Sequence[str]) -> bool:
    mask = batch[name]
    if mask.ndim != 2 or not np.isin(mask, (0, 1)).all() or not mask.any(1).all():
        return False
    if (np.diff(mask.astype(np.int8)) <= 0).all():
        return True
    # Padding on the left looks like segment ids or an inverted mask, but hides one value only.
    beside = (batch[other] for other in inputs if batch[other].shape[:2] == mask.shape)
    return any(len(np.unique(each[mask == 0])) == 1 for each in beside if each.max() > 1)
