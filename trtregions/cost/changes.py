"""Lists the differences of two engines, place by place, with the time that each place gained."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trtregions.cost.difference import changed_kernels, counterparts
from trtregions.cost.totals import Costs
from trtregions.engine.kernels import Kernel
from trtregions.engine.wiring import Wiring
from trtregions.graph import ops
from trtregions.graph.disjoint import DisjointSets
from trtregions.graph.node import Node
from trtregions.graph.walks import destinations, origin
from trtregions.match.attribution import Attribution


class Part(NamedTuple):
    """One engine's side of a change."""

    kernels: list[Kernel]
    nodes: list[Node]  # that it is about, with Conv and MatMul first
    ms: float


def changes(a: Attribution, b: Attribution) -> tuple[list[tuple[Part, Part]], bool]:
    """Return both engines' sides of each changed place, and whether the times are measured.

    The largest gain or loss comes first.
    """
    twins = counterparts(a.graph, b.graph)
    in_a = {other.id: a.graph.nodes[i].name for i, other in twins.items()}
    keys = ({n.id: n.name for n in a.graph.nodes}, {n.id: n.name for n in b.graph.nodes} | in_a)
    changed = changed_kernels(a, b, lambda n: keys[0][n.id], lambda n: keys[1][n.id])
    sets, costs = DisjointSets[str](), (Costs.of(a), Costs.of(b))
    subjects = [_subjects(side, kernels) for side, kernels in zip((a, b), changed, strict=True)]
    for side in (0, 1):
        for nodes in subjects[side].values():
            sets.join([keys[side][node.id] for node in nodes])
    places: dict[str, tuple[list[Kernel], list[Kernel]]] = defaultdict(lambda: ([], []))
    for side in (0, 1):
        for kernel in changed[side]:
            nodes = subjects[side][kernel.id]
            places[sets.of(keys[side][nodes[0].id]) if nodes else ""][side].append(kernel)
    is_measured = all(own.is_measured for own in costs)

    def part(side: int, kernels: list[Kernel]) -> Part:
        times = (k.layer.ms if is_measured else costs[side].estimates[k.id] for k in kernels)
        nodes = {node.id: node for kernel in kernels for node in subjects[side][kernel.id]}
        ranked = sorted(nodes.values(), key=lambda node: node.op not in ops.HEAVY)
        return Part(kernels, ranked, sum(filter(None, times)))

    found = [(part(0, first), part(1, second)) for first, second in places.values()]
    return sorted(found, key=lambda parts: -abs(parts[0].ms - parts[1].ms)), is_measured


def _subjects(side: Attribution, kernels: Sequence[Kernel]) -> Mapping[int, list[Node]]:
    """Return the nodes under which each kernel's change is reported, by the kernel's id.

    A kernel that only converts belongs to a neighbour, and best to one that changed too.
    """
    graph, wiring = side.graph, Wiring(side.engine, side.kernels)
    found = {kernel.id: list(filter(side.is_scored, side.members(kernel))) for kernel in kernels}
    has_changed = {kernel_id for kernel_id, nodes in found.items() if nodes}
    for kernel in (kernel for kernel in kernels if kernel.id not in has_changed):
        near = [graph.nodes[i] for i in kernel.mentions]
        for node in side.members(kernel):
            near += destinations(graph, node.output, ops.ONLY_CONVERTS)
            near += filter(None, [origin(graph, node.input(0), ops.ONLY_CONVERTS)])
        for other in (*wiring.sinks[kernel.id], *wiring.sources[kernel.id]):
            near += side.members(other)
        near = sorted(
            filter(side.is_scored, near), key=lambda n: side.homes[n.id] not in has_changed
        )
        found[kernel.id] = near[:1]
    return found
