"""Reduces a graph to what the searches see: working nodes only, with Q/DQ looked through."""

from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node

_NOTHING: frozenset[int] = frozenset()
# Bounds the work on a long run of shape arithmetic that keeps collecting sources.
_MAX_SOURCES = 64


class Skeleton:
    """The nodes that compute on activations and their edges, without Q/DQ and the Casts at it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self.parents: dict[int, list[Node]] = {}
        self.children: dict[int, list[Node]] = {}
        # Also holds dependencies on a shape, which order leaves but carry no data.
        self.dependencies: dict[int, frozenset[int]] = {}
        self.graph_outputs: set[int] = set()
        self._source: dict[str, tuple[Node, bool]] = {}
        self._trace()

    def source(self, tensor: str) -> Node | None:
        """Return the skeleton node whose values `tensor` holds."""
        found = self._source.get(tensor)
        return found[0] if found else None

    def is_quantized(self, tensor: str) -> bool:
        """Tell whether a Q/DQ pair lies between `tensor` and its source."""
        found = self._source.get(tensor)
        return bool(found and found[1])

    def _trace(self) -> None:
        graph = self.graph
        working, varying = graph.working, graph.varying
        needs: dict[str, frozenset[int]] = {}
        for node in graph.order:
            if node.id not in varying:
                continue
            sets = [needs[tensor] for tensor in node.reads if tensor in needs]
            upstream = sets[0] if len(sets) == 1 else _NOTHING.union(*sets)
            if node.id not in working:
                if len(upstream) > _MAX_SOURCES:
                    upstream = frozenset(sorted(upstream)[-_MAX_SOURCES:])
            elif self._is_transparent(node):
                if found := self._source.get(node.input(0)):
                    self._source[node.output] = (found[0], found[1] or node.op in ops.QDQ)
            else:
                self._add(node, upstream)
                upstream = frozenset((node.id,))
            for tensor in node.outputs:
                if tensor:
                    needs[tensor] = upstream
        self.graph_outputs = {n.id for tensor in graph.outputs if (n := self.source(tensor))}

    def _add(self, node: Node, upstream: frozenset[int]) -> None:
        self.nodes.append(node)
        self.dependencies[node.id] = upstream
        parents = {p.id: p for tensor in node.reads if (p := self.source(tensor))}
        self.parents[node.id] = list(parents.values())
        self.children[node.id] = []
        for parent in parents:
            self.children[parent].append(node)
        self._source.update((tensor, (node, False)) for tensor in node.outputs if tensor)

    def _is_transparent(self, node: Node) -> bool:
        if node.op in ops.CAST:
            neighbours = (*self.graph.parents(node), *self.graph.children(node))
            return any(neighbour.op in ops.QDQ for neighbour in neighbours)
        return node.op in ops.QDQ
