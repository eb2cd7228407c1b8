"""Writes new scales, and the new constants that go with them, into a quantized model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trtregions.graph import ops
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import parameter
from trtregions.qdq.numerics import NUMPY_TYPES, largest_along, scale_for
from trtregions.qdq.pairs import stored_type
from trtregions.qdq.sites import QdqSite
from trtregions.rewrite.editor import Editor
from trtregions.rewrite.steps import RemovePair, float_type
from trtregions.rewrite.versions import Version

PortId = tuple[int, int]  # a node's id and the position of an input
_LARGEST_HALF = 65504.0


class WeightPair(NamedTuple):
    kind: str
    axis: int | None


class BiasShift(NamedTuple):
    port: PortId
    values: Array


@dataclass
class Calibration:
    """Every id is of one graph, which it can be written into any number of times."""

    limits: dict[int, float] = field(default_factory=dict)  # the range of each activation's Q
    multipliers: dict[int, Array] = field(default_factory=dict)  # ahead of a Q
    constants: dict[PortId, Array] = field(default_factory=dict)  # that were rescaled
    weights: dict[PortId, WeightPair] = field(default_factory=dict)
    shifts: dict[int, BiasShift] = field(default_factory=dict)  # by the layer that needs it


def calibrated(
    version: Version,
    plan: Calibration,
    values: Mapping[str, Array],
    sites: Collection[QdqSite],
    dropped: Collection[QdqSite] = (),
    with_shifts: bool = True,
) -> Version:
    """`values` has the float constants. The layers of the `dropped` sites return to float."""
    graph, editor = version.graph, Editor(*version)
    floated = {layer.id for site in dropped for layer in site.layers(graph)}
    products: dict[tuple[str, int], str] = {}
    for site in sites:
        if site.q and (factors := plan.multipliers.get(site.q.id)) is not None:
            source = site.q.input(0)
            if (source, id(factors)) not in products:
                constant = editor.constant(f"{source}_smoothing", _typed(graph, source, factors))
                products[source, id(factors)] = editor.node("Mul", source, [source, constant])
            editor.rewire(site.q, 0, products[source, id(factors)])
        if site.q and site.q.id in plan.limits:
            _set_limit(graph, editor, site, plan.limits[site.q.id])
    for site in dropped:
        layers = {layer.id for layer in site.layers(graph)}
        if site.first.id in graph.varying or not layers or not _are_planned(plan, layers):
            for old in site.pairs:
                RemovePair(old, original=values.get(old.dq.output)).apply(
                    graph, editor, lambda _: None
                )

    changed = dict(plan.constants)
    for layer, (port, shift) in plan.shifts.items() if with_shifts else ():
        if layer not in floated:
            tensor = graph.nodes[port[0]].input(port[1])
            changed[port] = shift + (changed.get(port, values[tensor]) if tensor else 0)
    shared: dict[tuple[str, WeightPair | None], str] = {}
    for port in sorted({*changed, *plan.weights}):
        node, position = graph.nodes[port[0]], port[1]
        tensor, pair = node.input(position), None if node.id in floated else plan.weights.get(port)
        if port in changed or (tensor, pair) not in shared:
            written = _constant(
                graph, editor, node, position, changed.get(port, values.get(tensor)), pair
            )
            if port not in changed:
                shared[tensor, pair] = written
        editor.rewire(node, position, written if port in changed else shared[tensor, pair])
    return version.edited(editor)


def _are_planned(plan: Calibration, layers: set[int]) -> bool:
    return all((layer, 0) in plan.weights or (layer, 1) in plan.weights for layer in layers)


def _constant(
    graph: Graph,
    editor: Editor,
    node: Node,
    position: int,
    values: Array | None,
    pair: WeightPair | None,
) -> str:
    like = node.input(position) or node.output
    typed = _typed(graph, like, np.asarray(values))
    role = "weight" if node.op in ops.CONV_MATMUL and position < 2 else f"input_{position}"
    name = editor.constant(f"{node.name}_{role}", typed)
    if not pair:
        return name
    scale = scale_for(largest_along(typed, pair.axis), pair.kind, float_type(graph, like))
    return editor.pair(name, scale, pair.kind, pair.axis)


def _typed(graph: Graph, like: str, values: Array) -> Array:
    dtype = float_type(graph, like)
    if dtype == "fp16":
        values = np.asarray(values.clip(-_LARGEST_HALF, _LARGEST_HALF))
    return values.astype(NUMPY_TYPES[dtype], copy=False)


def _set_limit(graph: Graph, editor: Editor, site: QdqSite, limit: float) -> None:
    kind = (stored_type(graph, site.first) or "int8").removeprefix("u")
    scale = scale_for(limit, kind, float_type(graph, site.first.input(1)))
    name = editor.constant(f"{site.first.name}_scale", scale)
    for node in site.nodes:
        editor.rewire(node, 1, name)
        zero = parameter(graph, node, 2)
        if zero is not None and zero.ndim:
            editor.rewire(node, 2, editor.constant(f"{node.name}_zero", np.zeros((), zero.dtype)))
        editor.set_attribute(node, "axis", None)
