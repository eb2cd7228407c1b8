"""Refuses data that a quantized model was plainly not calibrated for."""

from collections.abc import Mapping

import numpy as np

from trtregions.accuracy.faults import Extremes
from trtregions.errors import InputError
from trtregions.graph import ops
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.qdq.pairs import reach_of

_TOO_LARGE, _TOO_SMALL = 8.0, 1 / 32  # the data's peak over a pair's range


def require_plausible(
    graph: Graph, seen: Mapping[str, Extremes], example: Mapping[str, Array]
) -> None:
    """Raise an InputError if the data does not fit the first pairs' ranges.

    Wrong data misfits the pairs after the first too. One misfit alone is that pair's fault.
    """
    for name, declared in graph.inputs.items():
        is_mask = np.isin(example[name], (0, 1)).all() or example[name].max() == 0
        if is_mask or not (declared.dtype or "").startswith(("fp", "bf", "uint8")):
            continue
        first = _next_quantizer(graph, name)
        near = _misfit(graph, first, seen)
        if not first or not near or _TOO_SMALL < near < _TOO_LARGE:
            continue
        is_large, values = near > 1, example[name]
        is_pixels = values.min() >= 0 and 32 < values.max() <= 255
        is_unit = values.min() >= 0 and values.max() <= 1
        far = _misfit(graph, _next_quantizer(graph, first.output), seen)
        fits_later = far and (far < _TOO_LARGE / 4 if is_large else far > _TOO_SMALL * 4)
        if fits_later and not (is_pixels if is_large else is_unit):
            continue
        hint = "Preprocess it as for the model's own calibration."
        if is_pixels and is_large:
            hint = "It looks like raw pixels: scale and normalize them as in training."
        raise InputError(
            f"The data for {name} does not fit {graph.label}: it reaches "
            f"{seen[first.input(0)].peak:.4g} at {first.name}, whose scale covers "
            f"{reach_of(graph, first):.4g}. {hint}"
        )


def _next_quantizer(graph: Graph, tensor: str) -> Node | None:
    reached = {tensor}
    for node in graph.order:
        if node.id in graph.working and not reached.isdisjoint(node.reads):
            if node.op in ops.QUANTIZE and reach_of(graph, node):
                return node
            reached.update(node.outputs)
    return None


def _misfit(graph: Graph, q: Node | None, seen: Mapping[str, Extremes]) -> float | None:
    reach = reach_of(graph, q) if q else None
    return seen[q.input(0)].peak / reach if q and reach and q.input(0) in seen else None
