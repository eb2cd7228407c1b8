"""Fingerprints where a model's Q/DQ nodes stand, to tell two placements of it apart."""

import hashlib

from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.walks import parameter
from trtregions.qdq.pairs import scale_key, stored_type


def placement_digest(graph: Graph) -> dict[str, str | None]:
    """Return one hash of how the Q/DQ nodes are wired, and one of which scales are equal.

    New values for the scales change nothing, as long as the same ones are equal. The second hash is
    None where a scale's value is unknown.
    """
    nodes = sorted((node for node in graph.nodes if node.op in ops.QDQ), key=lambda n: n.output)
    wiring = [
        (
            node.output,
            node.input(0),
            stored_type(graph, node),
            graph.shape(node.input(1)),
            node.attrs.get("axis", 1) if graph.size(node.input(1)) != 1 else None,
            sorted(
                (user.output, user.inputs.count(node.output)) for user in graph.users(node.output)
            ),
        )
        for node in nodes
    ]
    working = [node for node in nodes if node.id in graph.working]
    classes: dict[object, int] = {}
    equal = [classes.setdefault(scale_key(graph, node), len(classes)) for node in working]
    has_scales = all(parameter(graph, node, 1) is not None for node in working)
    return {
        "wiring": _hashed((wiring, sorted(graph.outputs))),
        "scales": _hashed(equal) if has_scales else None,
    }


def _hashed(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
