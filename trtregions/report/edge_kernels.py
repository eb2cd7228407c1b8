"""Puts each kernel without a drawn node, such as a Reformat, on the edges that it serves."""

from collections import defaultdict
from collections.abc import Iterable

from trtregions.engine.kernels import Kernel
from trtregions.engine.wiring import Wiring
from trtregions.match.attribution import Attribution
from trtregions.report.picture import Picture

_MOST_STEPS = 64


class EdgeKernels:
    """The places in the drawing of the kernels that have no drawn node, such as Reformats."""

    def __init__(self, picture: Picture, attribution: Attribution) -> None:
        self._picture, self._attribution = picture, attribution
        self._wiring = Wiring(attribution.engine, attribution.kernels)
        self._home = {f"n{i}": attribution.homes[i] for i in picture.nodes}
        self._framed = set(self._home.values())
        self._carrying: dict[int | str, list[int]] = defaultdict(list)
        self._entering: dict[int | str | None, list[int]] = defaultdict(list)
        self._leaving: dict[int | str | None, list[int]] = defaultdict(list)
        for index, edge in enumerate(picture.edges):
            keys: tuple[int | str, ...] = (*edge.marks, *edge.tensors)
            for key in keys:
                self._carrying[key].append(index)
            tail, head = (self._home.get(end, end[0]) for end in (edge.tail, edge.head))
            if tail != head or tail is None:
                self._leaving[tail].append(index)
                self._entering[head].append(index)

        self.on_edges: dict[int, list[int]] = defaultdict(
            list
        )  # the kernels of each edge, in order
        self.beside: dict[int, int | None] = {}  # on no edge: each with the node that it serves
        anchors = picture.anchors()
        for kernel in attribution.kernels:
            if kernel.id not in self._framed:
                edges = self._edges_of(kernel)
                for index in edges:
                    self.on_edges[index].append(kernel.id)
                if not edges:
                    served = (anchors[i] for i in (*kernel.nodes, *kernel.mentions))
                    self.beside[kernel.id] = next((i for i in served if i is not None), None)

    def _edges_of(self, kernel: Kernel) -> list[int]:
        graph, edges = self._attribution.graph, self._picture.edges
        if kernel.nodes and graph.working.isdisjoint(kernel.nodes):
            return []  # It prepares a weight.
        writers = self._framed_around(kernel, self._wiring.sources)
        readers = self._framed_around(kernel, self._wiring.sinks)
        leaving = {i for writer in writers for i in self._leaving[writer]}
        entering = {i for reader in readers for i in self._entering[reader]}
        if not writers and self._wiring.reads_an_input(kernel):
            leaving = set(self._leaving["i"])
        if not readers:
            entering = set(self._entering["o"]) & leaving
        own = self._carriers(kernel.nodes)
        named = self._carriers(t.name for t in (*kernel.layer.inputs, *kernel.layer.outputs))
        near = {
            i for node in kernel.mentions for i in self._leaving[self._home.get(f"n{node}", "")]
        }
        # Views lie between two kernels as nodes of their own, so one end alone may match.
        found = (own & entering or own) or (
            leaving & entering or named & entering or named & leaving or leaving or entering or near
        )
        first = edges[min(found)].tensors[-1] if found else None
        return sorted(index for index in found if edges[index].tensors[-1] == first)

    def _carriers(self, keys: Iterable[int | str]) -> set[int]:
        return {index for key in keys for index in self._carrying.get(key, ())}

    def _framed_around(self, start: Kernel, links: dict[int, list[Kernel]]) -> set[int]:
        """Return the ids of the nearest kernels with drawn nodes, in the direction of `links`."""
        reached = list(links[start.id])
        for step, kernel in enumerate(reached):
            if kernel.id not in self._framed and step < _MOST_STEPS:
                reached += links[kernel.id]
        return {kernel.id for kernel in reached if kernel.id in self._framed}
