"""Names the Q/DQ pairs of a search's edits, before and after."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from trtregions.plan.float_model import Edge, Quantizer
from trtregions.plan.plan import Plan
from trtregions.qdq.sites import QdqSite
from trtregions.search.builds import Built
from trtregions.search.records import EditedPair, KeptEdit


def with_pairs(edits: Sequence[KeptEdit], first: Built, best: Built) -> list[KeptEdit]:
    """Give each edit its pairs: those of the user's model or the first build, and the result's."""
    model = first.plan.model
    # The first build lacks what the repairs took out.
    before = replace(first.plan, quantizers=model.quantizers or first.plan.quantizers)

    def site_before(quantizer: Quantizer) -> QdqSite | None:
        return model.sites.get(quantizer.site) or first.lowered.site_of(quantizer)

    had, has = (model.flat_source if model.quantizers else first.lowered.graph), best.lowered.graph

    def changes(edit: KeptEdit) -> Iterator[EditedPair]:
        old = _pairs(edit._edges, before, site_before)
        new = _pairs(edit._edges, best.plan, best.lowered.site_of)
        for nodes in (pair for pair in old if pair not in new):
            yield EditedPair(nodes, "bypassed" if nodes[0] in has.by_name else "removed")
        for nodes in new:
            is_known = nodes[0] in had.by_name
            yield EditedPair(
                nodes, "changed" if nodes in old else "reused" if is_known else "added"
            )

    return [replace(edit, pairs=tuple(changes(edit))) for edit in edits]


def _pairs(
    edges: Sequence[Edge], plan: Plan, site_of: Callable[[Quantizer], QdqSite | None]
) -> dict[tuple[str, ...], None]:
    found = (plan.quantized_ahead(edge) for edge in edges if edge.node in plan.graph.producers)
    sites = map(site_of, dict.fromkeys(plan.quantizers[edge] for edge in found if edge))
    return dict.fromkeys(tuple(node.name for node in site.nodes) for site in sites if site)
