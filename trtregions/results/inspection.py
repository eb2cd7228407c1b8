"""Defines and assembles the result of `inspect`, apart from the others, which import slowly."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.regions.model import Region
from trtregions.regions.options import SearchOptions
from trtregions.regions.records import NodeInfo, RegionInfo, RegionSummary
from trtregions.regions.search import find_regions
from trtregions.results.json_form import Result


@dataclass(frozen=True)
class Inspection(Result):
    """The result of `inspect`: a graph's nodes and regions, with a summary."""

    model: str
    search: str
    rules: str | None
    nodes: Sequence[NodeInfo]
    regions: Sequence[RegionInfo]
    summary: RegionSummary


def describe_regions(graph: Graph, regions: Sequence[Region]) -> list[RegionInfo]:
    """Describe regions for a result, with their nodes by name."""
    nodes = graph.nodes
    return [
        RegionInfo(
            region.id,
            region.kind,
            region.parent,
            region.pattern,
            [nodes[i].name for i in region.nodes],
            region.inputs,
            region.outputs,
            region.rules,
            any(nodes[i].op in ops.QUANTIZABLE and i in graph.working for i in region.nodes),
        )
        for region in regions
    ]


def inspection_of(
    graph: Graph, search: SearchOptions | None, include_all_regions: bool
) -> Inspection:
    """Find a graph's regions, and summarize those that are shown."""
    regions, method, rules = find_regions(graph, search, "structural")
    infos = describe_regions(graph, regions)
    shown = [info for info in infos if include_all_regions or info.quantizable]
    leaves = [info for info in shown if info.kind == "leaf"]
    sizes = [len(leaf.nodes) for leaf in leaves]
    covered = sum(i in graph.working for leaf in leaves for i in regions[leaf.id].nodes)
    summary = RegionSummary(
        leaves=len(leaves),
        composites=len(shown) - len(leaves),
        hidden=len(infos) - len(shown),
        patterns=len({leaf.pattern for leaf in leaves}),
        nodes=len(graph.nodes),
        working_nodes=len(graph.working),
        coverage=covered / len(graph.working) if graph.working else 1.0,
        min_size=min(sizes, default=0),
        max_size=max(sizes, default=0),
        mean_size=sum(sizes) / len(sizes) if sizes else 0.0,
        histogram={str(size): count for size, count in sorted(Counter(sizes).items())},
    )
    nodes = [NodeInfo(node.name, node.op) for node in graph.nodes]
    return Inspection(graph.label, method, rules, nodes, infos, summary)
