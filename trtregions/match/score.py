"""Scores regions against kernels, by the pairs of nodes that they put together."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from trtregions.match.attribution import Attribution
from trtregions.match.records import Score
from trtregions.regions.model import Region, leaves

_T = TypeVar("_T")


def score_regions(attribution: Attribution, regions: Sequence[Region]) -> Score:
    """Score the leaf regions against an engine's kernels."""
    graph = attribution.graph.unflattened
    scored = {node.id for node in graph.nodes if attribution.is_scored(node)}
    predicted = [[i for i in leaf.nodes if i in scored] for leaf in leaves(regions)]
    real = [[i for i in kernel.nodes if i in scored] for kernel in attribution.kernels]
    real = [kernel for kernel in real if kernel]
    precision, recall, f1 = pair_score(predicted, real)

    exact = set(map(frozenset, predicted))
    owners = _owners(predicted)
    unseen = sum(attribution.fates[i] in ("opaque", "unknown", "unbuilt") for i in graph.working)
    return Score(
        precision,
        recall,
        f1,
        kernels_exact=sum(frozenset(kernel) in exact for kernel in real),
        kernels_split=sum(
            len(kernel) > 1 and not frozenset.intersection(*(owners[i] for i in kernel))
            for kernel in real
        ),
        coverage=1 - unseen / len(graph.working) if graph.working else 1.0,
        kernels_scored=len(real),
        nodes_scored=len(scored),
    )


def pair_score(
    regions: Sequence[Sequence[_T]], kernels: Sequence[Sequence[_T]]
) -> tuple[float, float, float]:
    """Return the precision, recall and F1 of the node pairs in regions, against those in kernels.

    Regions may overlap; kernels may not. The pairs are counted without being listed.
    """
    owners = _owners(regions)
    region_pairs = _pairs_sharing(list(owners.values()))
    kernel_pairs = sum(len(kernel) * (len(kernel) - 1) // 2 for kernel in kernels)
    both = sum(_pairs_sharing([owners[node] for node in kernel]) for kernel in kernels)
    if not region_pairs and not kernel_pairs:
        return 1.0, 1.0, 1.0
    return (
        both / region_pairs if region_pairs else 0.0,
        both / kernel_pairs if kernel_pairs else 0.0,
        2 * both / (region_pairs + kernel_pairs),
    )


def _owners(regions: Iterable[Iterable[_T]]) -> dict[_T, frozenset[int]]:
    lists = defaultdict(list)
    for index, region in enumerate(regions):
        for node in region:
            lists[node].append(index)
    return defaultdict(frozenset, {node: frozenset(found) for node, found in lists.items()})


def _pairs_sharing(memberships: Sequence[frozenset[int]]) -> int:
    """Count the pairs of nodes that have a region in common. Equal memberships form one class."""
    sizes = Counter(filter(None, memberships))
    classes_in = defaultdict(list)
    for membership in sizes:
        for region in membership:
            classes_in[region].append(membership)
    twice = 0
    for membership, size in sizes.items():
        partners = {other for region in membership for other in classes_in[region]}
        twice += size * (sum(sizes[other] for other in partners) - 1)
    return twice // 2
