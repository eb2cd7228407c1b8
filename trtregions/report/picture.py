"""Chooses what the HTML graph shows: which nodes, which edges, and which stretches repeat."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from trtregions.graph.model import Graph
from trtregions.regions.skeleton import Skeleton

_MAX_PERIOD = 160
_MIN_FOLDED = 8
_MAX_MARKS = 8


class Edge(NamedTuple):
    """An edge between two drawn nodes, or between one and an input or output of the model."""

    tail: str  # "n12" for a node, "i0" for a model input, "o0" for an output
    head: str
    marks: tuple[int, ...]  # the Q/DQ nodes on the way
    tensors: tuple[str, ...]  # from the one that the head reads back to the tail's


class Fold(NamedTuple):
    """A run of nodes that repeats the `period` nodes before it, and can be drawn as one box."""

    nodes: Sequence[int]
    repeats: int
    period: int


class Picture:
    """The nodes and edges to draw. Q/DQ nodes are marks on the edges, not nodes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.nodes = [node.id for node in Skeleton(graph).nodes]
        self._shown = set(self.nodes)
        self._inputs = {name: f"i{index}" for index, name in enumerate(graph.inputs)}
        self.edges = [
            edge
            for i in self.nodes
            for tensor in dict.fromkeys(graph.activations(graph.nodes[i]))
            if (edge := self._edge(tensor, f"n{i}"))
        ]
        for index, tensor in enumerate(graph.outputs):
            if edge := self._edge(tensor, f"o{index}"):
                self.edges.append(edge)

    def anchors(self) -> list[int | None]:
        """Return the drawn node that each node is shown beside: itself, or its first reader."""
        graph = self._graph
        anchor: list[int | None] = [None] * len(graph.nodes)
        for node in reversed(graph.order):
            readers = [a for child in graph.children(node) if (a := anchor[child.id]) is not None]
            first = min(readers, key=graph.rank.__getitem__, default=None)
            anchor[node.id] = node.id if node.id in self._shown else first
        for node in graph.order:
            if anchor[node.id] is None:
                anchor[node.id] = next((anchor[p.id] for p in graph.parents(node)), None)
        return anchor

    def folds(self, looks: Sequence[Hashable], homes: Sequence[int | None]) -> list[Fold]:
        """Return the runs that repeat the stretch just before them.

        `looks` describes each drawn node, and nodes with equal looks count as repeats.
        """
        between = self._between_kernels(homes)
        codes = {look: code for code, look in enumerate(dict.fromkeys(looks))}
        text = [codes[look] for look in looks]
        folds, start = [], 0
        while start < len(text):
            best = 0, 0
            for period in range(1, min(_MAX_PERIOD, (len(text) - start) // 2) + 1):
                if (
                    text[start] == text[start + period]
                    and between[start + period]
                    and best[0] < len(text) - start - 2 * period + 1
                ):
                    unit, repeats = text[start : start + period], 0
                    while text[(at := start + period * (repeats + 1)) : at + period] == unit:
                        repeats += 1
                    while not between[start + period * (repeats + 1)]:
                        repeats -= 1
                    best = max(best, (repeats * period, -period))
            length, period = best[0], -best[1]
            if length >= _MIN_FOLDED:
                start += period
                folds.append(Fold(self.nodes[start : start + length], length // period, period))
                start += length
            else:
                start += 1
        return folds

    def _between_kernels(self, homes: Sequence[int | None]) -> list[bool]:
        """Tell for each gap in the order of the nodes whether it cuts no kernel in two."""
        last = {homes[i]: position for position, i in enumerate(self.nodes)}
        gaps, reach = [True], 0
        for position, i in enumerate(self.nodes):
            reach = max(reach, position if homes[i] is None else last[homes[i]])
            gaps.append(reach == position)
        return gaps

    def _edge(self, tensor: str, head: str) -> Edge | None:
        marks, tensors = [], [tensor]
        while (node := self._graph.producers.get(tensor)) and node.id not in self._shown:
            if node.id not in self._graph.working:
                return None
            marks.append(node.id)
            tensors.append(tensor := node.input(0))
        tail = f"n{node.id}" if node else self._inputs.get(tensor)
        return (
            Edge(tail, head, tuple(reversed(marks[-_MAX_MARKS:])), tuple(tensors)) if tail else None
        )
