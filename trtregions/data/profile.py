"""Takes the optimization profile from the data, for the inputs that no flag sizes."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from trtregions.data.samples import Samples
from trtregions.engine.input_shapes import Dims, shape_ranges
from trtregions.engine.options import BuildOptions
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.text.phrases import listing, spelled_shape

_MOST_NAMED = 5


def with_data_shapes(
    options: BuildOptions, graph: Graph, samples: Samples
) -> tuple[BuildOptions, list[str]]:
    """Return options whose profile spans the data and is tuned for its median, and a note.

    A smallest or largest shape that the user gave stands.
    """
    plain = replace(options, min_shapes={}, max_shapes={})
    sized = shape_ranges(graph, plain)
    names = [n for n, t in graph.inputs.items() if t.static_shape is None and n not in sized]
    if not names:
        return options, []
    lows = shape_ranges(graph, replace(plain, min_shapes=options.min_shapes))
    highs = shape_ranges(graph, replace(plain, max_shapes=options.max_shapes))
    seen = sorted(samples.all_shapes, key=lambda own: sum(np.prod(own[name]) for name in names))
    least, usual, most = dict[str, Dims](), dict[str, Dims](), dict[str, Dims]()
    for name in names:
        middle = seen[len(seen) // 2][name]
        own = np.array([shapes[name] for shapes in seen if len(shapes[name]) == len(middle)], int)
        high = np.array(highs[name].max) if name in highs else own.max(0)
        low = np.array(lows[name].min) if name in lows else np.minimum(own.min(0), high)
        high = high if name in highs else np.maximum(low, high)
        usual[name] = _dims(np.clip(middle, low, high))
        if (low != high).any():
            least[name], most[name] = _dims(low), _dims(high)
    least, most = _consistent(least, samples, lows), _consistent(most, samples, highs)

    def described(name: str) -> str:
        size = f"{name} {spelled_shape(usual[name])}"
        if name not in most:
            return size
        return f"{size} (from {spelled_shape(least[name])} to {spelled_shape(most[name])})"

    spelled = listing(list(map(described, names)), _MOST_NAMED)
    return replace(
        options,
        shapes={**usual, **options.shapes},
        min_shapes={**least, **options.min_shapes},
        max_shapes={**most, **options.max_shapes},
    ), [f"The engine is for the data's sizes: {spelled}. --shape sets others."]


def _consistent(ends: dict[str, Dims], samples: Samples, given: Container[str]) -> dict[str, Dims]:
    """Keep the data's sums of lengths at one end of a profile, where TensorRT checks them too."""
    found = dict(ends)
    for (name, axis), terms in samples.sums.items():
        if name not in given and ends.keys() >= {name, *(other for other, _ in terms)}:
            total = sum(ends[other][own] for other, own in terms)
            found[name] = (*found[name][:axis], total, *found[name][axis + 1 :])
    return found


def _dims(sizes: Array) -> Dims:
    return tuple(map(int, sizes))
