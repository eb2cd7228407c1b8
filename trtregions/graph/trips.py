"""Works out how often the nodes inside an If, a Loop or a Scan run in one inference."""

import math

from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.subgraphs import bodies_around, own_inputs
from trtregions.graph.walks import origin, parameter

_ENDLESS = 2**31 - 1  # Exporters write this, or more, for a loop that only its condition ends.


def trips(graph: Graph, owner: Node) -> int | None:
    """Return the most trips that a Loop or Scan makes, or None if the graph does not show it."""
    if owner.op == "Scan":
        scanned = own_inputs(graph, owner)[-owner.attrs.get("num_scan_inputs", 1) :][0]
        shape = graph.shape(scanned)
        return shape[owner.attrs.get("scan_input_axes", (0,))[0]] if shape else None
    value = parameter(graph, owner, 0) if owner.input(0) else None
    if value is not None and value.size == 1:
        return max(int(value.item()), 0) if value.item() < _ENDLESS else None
    return _dimension(graph, owner.input(0))


def runs_of_body(graph: Graph, owner: Node) -> float:
    """Return how often each body runs for one run of its owner. A branch is taken half the time."""
    if owner.op == "If":
        return 0.5
    count = trips(graph, owner)
    return 1 if count is None else count


def runs_of(graph: Graph, node: Node) -> float:
    """Return how often a node of a flattened graph runs."""
    owners = (graph.producers[body.owner] for body in bodies_around(graph, node))
    return math.prod(runs_of_body(graph, owner) for owner in owners)


def _dimension(graph: Graph, tensor: str) -> int | None:
    """Return the size that a tensor holds, if it is one dimension of another's shape."""
    pick = origin(graph, tensor, ops.VIEW | ops.CAST)
    source = origin(graph, pick.input(0), ops.CAST) if pick and pick.op == "Gather" else pick
    if not pick or not source or source.op != "Shape":
        return None
    shape = (graph.shape(source.input(0)) or ())[
        source.attrs.get("start") : source.attrs.get("end")
    ]
    if pick is source:
        return shape[0] if len(shape) == 1 else None
    index = parameter(graph, pick, 1)
    is_known = index is not None and index.size == 1 and -len(shape) <= index.item() < len(shape)
    return shape[index.item()] if is_known and index is not None else None
