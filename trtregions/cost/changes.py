"""Lists the differences of two engines, place by place, with the time that each place gained."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from trtregions.cost.difference import changed_kernels, counterparts
from trtregions.cost.totals import Costs
from trtregions.engine.kernels import Kernel
from trtregions.engine.wiring import Wiring
from trtregions.graph import ops
from trtregions.graph.disjoint import DisjointSets
from trtregions.graph.model import Graph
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
    # A float kernel counts as changed if its wasted pairs are gone, or its weights' type is new.
    wasted = [{node.id for node in side.wasted_operators()} for side in (a, b)]

    def identity(side: int) -> Callable[[Node], str]:
        weights = (a, b)[side].weight_only
        return lambda node: f"{keys[side][node.id]} {node.id in wasted[side]} {weights(node)}"

    changed = changed_kernels(a, b, identity(0), identity(1))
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


def changes_by_owner(
    a: Attribution, b: Attribution, owners: Sequence[Sequence[Node]]
) -> list[tuple[list[Kernel], list[Kernel]]]:
    """Share out the kernels that differ between two engines among groups of the first one's nodes.

    The computing kernels of a changed place go together, to the nearest group. Each kernel that
    only converts goes to the group that is nearest to itself.
    """
    nearest, wirings = (
        _nearest_groups(a.graph, owners),
        [Wiring(s.engine, s.kernels) for s in (a, b)],
    )
    found: list[tuple[list[Kernel], list[Kernel]]] = [([], []) for _ in owners]

    def mark(side: int, kernels: Iterable[Kernel]) -> tuple[int, int] | None:
        nodes = ((a, b)[side].graph.nodes[i] for k in kernels for i in (*k.nodes, *k.mentions))
        return min((nearest[node.name] for node in nodes if node.name in nearest), default=None)

    for parts in changes(a, b)[0] if owners else ():
        marks = [mark(side, part.kernels) for side, part in enumerate(parts)]
        shared = min(filter(None, marks), default=(0, 0))
        for side, engine in enumerate((a, b)):
            for kernel in parts[side].kernels:
                own = None
                if not any(map(engine.is_scored, engine.members(kernel))):
                    beside = *wirings[side].sources[kernel.id], *wirings[side].sinks[kernel.id]
                    own = mark(side, [kernel]) or mark(side, beside)
                found[(own or shared)[1]][side].append(kernel)
    return found


def _nearest_groups(graph: Graph, groups: Sequence[Sequence[Node]]) -> dict[str, tuple[int, int]]:
    """Return each node's distance from the nearest group, and that group, by the node's name."""
    nearest = {
        node.name: (0, i) for i, group in reversed(list(enumerate(groups))) for node in group
    }
    pending = [node for group in groups for node in group]
    for node in pending:
        distance, index = nearest[node.name]
        for other in (*graph.parents(node), *graph.children(node)):
            if other.id in graph.working and other.name not in nearest:
                nearest[other.name] = distance + 1, index
                pending.append(other)
    return nearest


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
