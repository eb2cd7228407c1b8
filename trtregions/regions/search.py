"""Runs the region search that the options name."""

from trtregions.graph.model import Graph
from trtregions.regions.model import Region
from trtregions.regions.options import SearchOptions
from trtregions.targets.target import Target


def find_regions(
    graph: Graph, options: SearchOptions | None, default: str, target: Target | None = None
) -> tuple[list[Region], str, str | None]:
    """Run a region search, and return the regions, the search's name and its rule set."""
    options = options or SearchOptions()
    method = options.search or ("fusion" if options.rules else default)
    if method == "structural":
        from trtregions.regions.structural import structural_search

        return structural_search(graph, options.max_sequence_size, options.max_steps), method, None
    from trtregions.regions.fusion.search import fusion_search

    if target is None or options.rules not in (None, target.compiler):
        target = Target(options.rules or "tensorrt")
    return fusion_search(graph, target), method, target.compiler
