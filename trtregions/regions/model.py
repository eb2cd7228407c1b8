"""Defines a region, and turns a search's groups of nodes into regions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.regions.patterns import Signatures


class Region(NamedTuple):
    """A set of nodes that a search put together: a leaf, or a composite of several leaves."""

    id: int
    kind: str  # "leaf" or "composite"
    parent: int | None
    pattern: str
    nodes: tuple[int, ...]  # a composite lists the nodes of all its leaves
    inputs: tuple[str, ...]  # activations only
    outputs: tuple[str, ...]
    rules: tuple[str, ...] = ()  # the fusion rules that formed it


def leaves(regions: Iterable[Region]) -> list[Region]:
    """Return the regions that are not composites."""
    return [region for region in regions if region.kind == "leaf"]


def make_regions(
    graph: Graph,
    groups: Sequence[Sequence[int]],
    composite_of: Mapping[int, int] | None = None,
    rules: Mapping[int, tuple[str, ...]] | None = None,
) -> list[Region]:
    """Make a leaf of each group of node ids, and a composite for leaves that share one.

    Both mappings are keyed by a group's position.
    """
    families: dict[tuple[bool, int], list[int]] = defaultdict(list)
    for index in range(len(groups)):
        composite = (composite_of or {}).get(index)
        families[(False, index) if composite is None else (True, composite)].append(index)

    signatures = Signatures(graph)
    regions: list[Region] = []

    def add(kind: str, parent: int | None, ids: Iterable[int], formed: tuple[str, ...]) -> int:
        ordered = tuple(sorted(ids, key=graph.rank.__getitem__))
        nodes = [graph.nodes[i] for i in ordered]
        inputs, outputs = boundary(graph, nodes)
        pattern = signatures.of(nodes)
        regions.append(
            Region(len(regions), kind, parent, pattern, ordered, inputs, outputs, formed)
        )
        return regions[-1].id

    for family in families.values():
        parent = None
        if len(family) > 1:
            parent = add("composite", None, (i for index in family for i in groups[index]), ())
        for index in family:
            add("leaf", parent, groups[index], (rules or {}).get(index, ()))
    return regions


def boundary(graph: Graph, nodes: Sequence[Node]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the activations that enter these nodes, and the tensors that leave them."""
    inside = {node.id for node in nodes}
    written = dict.fromkeys(tensor for node in nodes for tensor in node.outputs if tensor)
    read = dict.fromkeys(tensor for node in nodes for tensor in node.reads)
    return (
        tuple(t for t in read if t not in written and graph.is_activation(t)),
        tuple(
            t
            for t in written
            if t in graph.outputs or any(user.id not in inside for user in graph.consumers(t))
        ),
    )


def with_qdq_and_weights(graph: Graph, groups: Sequence[Sequence[int]]) -> list[list[int]]:
    """Add what the skeleton left out: Q joins its producer; DQ and weight nodes, their user.

    `groups` is in dependency order, and each node lands between its producers and its
    consumers in that order, so no cycle can arise.
    """
    full = [list(group) for group in groups]
    place = {node: index for index, group in enumerate(groups) for node in group}
    working = graph.working
    others = [node for node in graph.order if node.id not in place and node.op != "Constant"]

    for node in others:
        if node.id in working and _joins_producer(graph, node):
            homes = [place.get(p.id, -1) for p in graph.parents(node) if p.id in working]
            if homes and min(homes) >= 0:
                place[node.id] = max(homes)
                full[max(homes)].append(node.id)

    listed = set(place)
    for node in reversed(others):
        if node.id in place:
            continue
        users = [child for child in graph.children(node) if child.id in place]
        if users:
            place[node.id] = min(place[user.id] for user in users)
        elif node.id in working:
            place[node.id] = len(full)
            full.append([])
        if node.id in working or (
            node.id not in graph.varying
            and any(user.id in listed and _feeds_data(node, user) for user in users)
        ):
            listed.add(node.id)
            full[place[node.id]].append(node.id)
    return full


def _joins_producer(graph: Graph, node: Node) -> bool:
    if node.op in ops.QUANTIZE:
        return True
    onward = [child.op for child in graph.children(node)]
    return not onward or not ops.QUANTIZE.isdisjoint(onward)


def _feeds_data(node: Node, user: Node) -> bool:
    shape_inputs = ops.SHAPE_INPUTS.get(user.op, ())
    return any(t in node.outputs for i, t in enumerate(user.reads) if i not in shape_inputs)
