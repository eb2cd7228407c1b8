"""Defines a model without its Q/DQ nodes, and the quantizers that stand for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.qdq.scales import ScaleGroup
from trtregions.qdq.sites import QdqSite


class Edge(NamedTuple):
    """One input of one node, in the main graph or in any subgraph."""

    node: str  # its key
    position: int

    @classmethod
    def of(cls, node: Node, position: int) -> "Edge":
        return cls(node.key, position)


@dataclass(frozen=True, eq=False)
class Quantizer:
    """Rounds one tensor for all the edges that have it. It becomes one Q/DQ pair."""

    tensor: str
    group: ScaleGroup
    float_type: str  # of its values and its scale
    site: str = ""  # the key of the pair that it was lifted from
    is_stored: bool = False  # the file holds its codes, so nothing is rounded anew
    dq_group: ScaleGroup | None = None  # where the file's DQ has another scale than its Q
    codes: Array | None = None  # of a weight, where they were chosen and are not just the nearest


@dataclass(frozen=True, eq=False)
class FloatModel:
    """A model's float graph, and what `lower` needs to put its pairs back as they were.

    Nodes and tensors have the keys and names that they have in `source`. Where the name of a DQ's
    result is still needed, as for a model's output, an Identity or Cast stands in for that DQ.
    """

    graph: Graph  # a flattened view, whose only Q/DQ nodes are those that form no pair
    source: Graph
    flat_source: Graph
    quantizers: Mapping[Edge, Quantizer]  # as `source` has them
    sites: Mapping[str, QdqSite]  # of `flat_source`, by their first node's key
    stored_weights: Mapping[str, str]  # the DQ's output for each weight that has only codes
    stand_ins: frozenset[str]  # the nodes that stand in for a DQ

    def node(self, key: str) -> Node:
        return self.graph.producers[key]

    def tensor(self, edge: Edge) -> str:
        """Return the float tensor that an edge reads."""
        return self.node(edge.node).input(edge.position)

    @cached_property
    def fingerprint(self) -> str:
        return self.source.fingerprint()
