"""Finds where regions and kernels disagree, and groups the repeats by pattern."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from trtregions.graph.node import Node
from trtregions.match.attribution import Attribution
from trtregions.match.records import Mismatch
from trtregions.regions.model import Region, leaves
from trtregions.regions.patterns import Signatures


@dataclass(frozen=True)
class _Place:
    kind: str
    pattern: str
    parts: list[list[Node]]
    regions: list[Region]
    kernels: list[int]

    @property
    def wrong_pairs(self) -> int:
        sizes = list(map(len, self.parts))
        return (sum(sizes) ** 2 - sum(size * size for size in sizes)) // 2


def find_mismatches(attribution: Attribution, regions: Sequence[Region]) -> list[Mismatch]:
    """Return the regions that were split and the kernels that span regions, the worst first."""
    graph, signatures = attribution.graph, Signatures(attribution.graph)
    scored = {node.id for node in graph.nodes if attribution.is_scored(node)}
    homes = {i: home for i in scored if (home := attribution.homes[i]) is not None}
    leaf_of = {i: leaf.id for leaf in leaves(regions) for i in leaf.nodes}
    covering = defaultdict(set)
    for leaf in leaves(regions):
        for i in leaf.nodes:
            covering[i].add(leaf.id)

    def parts(ids: Iterable[int], owner: Mapping[int, int]) -> dict[int, list[Node]]:
        found = defaultdict(list)
        for i in ids:
            if i in scored:
                found[owner.get(i, -1 - i)].append(graph.nodes[i])
        return found

    places = []
    for leaf in leaves(regions):
        if len(by_kernel := parts(leaf.nodes, homes)) > 1:
            places.append(
                _Place("split", leaf.pattern, list(by_kernel.values()), [leaf], list(by_kernel))
            )
    for kernel in attribution.kernels:
        by_leaf = parts(kernel.nodes, leaf_of)
        if len(by_leaf) > 1 and not set.intersection(
            *(covering[i] for i in kernel.nodes if i in scored)
        ):
            pattern = signatures.of(attribution.members(kernel))
            touched = [regions[i] for i in by_leaf if i >= 0]
            places.append(_Place("merged", pattern, list(by_leaf.values()), touched, [kernel.id]))

    groups: dict[Hashable, list[_Place]] = defaultdict(list)
    for place in places:
        groups[place.kind, place.pattern, tuple(map(len, place.parts))].append(place)
    return sorted(map(_summarize, groups.values()), key=lambda mismatch: -mismatch.wrong_pairs)


def _summarize(places: list[_Place]) -> Mismatch:
    first = places[0]
    return Mismatch(
        kind=first.kind,
        pattern=first.pattern,
        count=len(places),
        wrong_pairs=sum(place.wrong_pairs for place in places),
        parts=tuple(tuple(node.name for node in part) for part in first.parts),
        part_ops=tuple(tuple(node.op for node in part) for part in first.parts),
        rules=tuple(dict.fromkeys(rule for region in first.regions for rule in region.rules)),
        regions=tuple(region.id for place in places for region in place.regions),
        kernels=tuple(kernel for place in places for kernel in place.kernels),
    )
