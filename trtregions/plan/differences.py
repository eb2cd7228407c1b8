"""Stores how one plan differs from another as JSON: its quantizers, smoothing and corrections."""

import base64
import io
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from trtregions.graph.constants import Array
from trtregions.plan.float_model import Edge, Quantizer
from trtregions.plan.plan import BiasCorrection, Factors, Plan
from trtregions.qdq.formats import BY_DTYPE
from trtregions.qdq.scales import ScaleGroup

_T = TypeVar("_T")


class _Table(Generic[_T]):
    """Numbers objects by identity, so that what was shared is shared again."""

    def __init__(self, as_json: Callable[[_T], Any]) -> None:
        self.rows, self._numbers, self._as_json = list[Any](), dict[int, int](), as_json

    def number(self, item: _T | None) -> int | None:
        if item is not None and id(item) not in self._numbers:
            self._numbers[id(item)] = len(self.rows)
            self.rows.append(self._as_json(item))
        return self._numbers.get(id(item))


def difference(before: Plan, after: Plan) -> dict[str, Any]:
    """Return what `with_difference` needs. New quantizers are symmetric, and have no blocks."""
    arrays = _Table(_as_text)
    factors = _Table[Factors](lambda own: list(map(arrays.number, own)))
    groups = _Table[ScaleGroup](lambda g: [g.format.dtype, arrays.number(g.scale), g.axis])
    quantizers = _Table[Quantizer](
        lambda q: [q.tensor, groups.number(q.group), q.float_type, q.site]
    )
    edges = [
        [*edge, quantizers.number(after.quantizers.get(edge))]
        for edge in {**before.quantizers, **after.quantizers}
        if before.quantizers.get(edge) is not after.quantizers.get(edge)
    ]
    return {
        "edges": edges,
        "smoothing": [[*edge, factors.number(own)] for edge, own in after.smoothing.items()],
        "corrections": [
            [layer, *edge, arrays.number(shift)]
            for layer, (edge, shift) in after.bias_corrections.items()
        ],
        "quantizers": quantizers.rows,
        "factors": factors.rows,
        "groups": groups.rows,
        "arrays": arrays.rows,
    }


def with_difference(before: Plan, stored: dict[str, Any]) -> Plan:
    """Return the plan that `difference` was given as `after`."""
    arrays = dict(enumerate(np.load(io.BytesIO(base64.b64decode(t))) for t in stored["arrays"]))
    factors = [tuple(arrays[i] for i in own) for own in stored["factors"]]
    groups = [ScaleGroup(BY_DTYPE[kind], arrays.get(i), axis) for kind, i, axis in stored["groups"]]
    made = dict(enumerate(Quantizer(t, groups[i], *rest) for t, i, *rest in stored["quantizers"]))
    return replace(
        before.assign({Edge(node, position): made.get(i) for node, position, i in stored["edges"]}),
        smoothing={Edge(node, position): factors[i] for node, position, i in stored["smoothing"]},
        bias_corrections={
            layer: BiasCorrection(Edge(node, position), arrays[i])
            for layer, node, position, i in stored["corrections"]
        },
    )


def _as_text(array: Array) -> str:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return base64.b64encode(buffer.getvalue()).decode()
