"""Splits the difference between two builds among the moves that the second one holds."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence

from trtregions.cost.difference import changed_kernels
from trtregions.cost.ranking import Meter
from trtregions.engine.kernels import Kernel
from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import destinations, origin
from trtregions.match.attribution import Attribution
from trtregions.plan.moves import Move
from trtregions.search.records import Effect

_Mark = tuple[int, int]  # a distance, and which move lies at it
_Nearest = dict[str, _Mark]  # by a node's first output


def footprint(base: Attribution, move: Move) -> set[int]:
    """Return the kernels that a move can change. Moves that are tried together share none."""
    graph = base.graph
    nodes = move.claims
    for node in list(nodes):
        if node.op in ops.QDQ or node in move.about:
            nodes += filter(
                None, (origin(graph, t, ops.QDQ | ops.CAST) for t in graph.activations(node))
            )
        if node.op in ops.DEQUANTIZE:
            nodes += destinations(graph, node.output, ops.CAST)
    return {home for node in nodes if (home := base.homes[node.id]) is not None}


def effects(base: Attribution, trial: Attribution, moves: Sequence[Move]) -> list[Effect]:
    """Return each move's effect. A changed kernel is charged to the move nearest to it."""
    nearest = _nearest_moves(base.graph, moves)
    changed = changed_kernels(base, trial, _identity(base), _identity(trial))
    marks = [
        _marks(side, kernels, nearest) for side, kernels in zip((base, trial), changed, strict=True)
    ]
    _unify((base, trial), changed, marks)
    sides, blind = [], set()
    for side, kernels, found in zip((base, trial), changed, marks, strict=True):
        shares = defaultdict(list)
        for kernel, (_, owner) in zip(kernels, found, strict=True):
            shares[owner].append(kernel)
            if kernel.layer.is_unknown:
                blind.add(owner)
        meter, timed = Meter(side), side.engine.latency is not None
        measured = [meter.of(shares[index]) for index in range(len(moves))]
        sides.append(
            [dataclasses.replace(s, kernel_ms=s.kernel_ms or 0.0) if timed else s for s in measured]
        )
    # A change that no source supports counts as none.
    pairs = enumerate(zip(*sides, strict=True))
    return [Effect(before, before if i in blind else after) for i, (before, after) in pairs]


def _identity(side: Attribution) -> Callable[[Node], str]:
    """Name nodes so that a float kernel whose wasted pairs are gone counts as changed."""
    wasted = {node.id for node in side.wasted_operators()}
    return lambda node: f"{node.output} {node.id in wasted}"


def _nearest_moves(graph: Graph, moves: Sequence[Move]) -> _Nearest:
    frontier = [(node, index) for index, move in enumerate(moves) for node in move.claims]
    nearest: _Nearest = {}
    distance = 0
    while frontier:
        reached = []
        for node, index in frontier:
            if node.output not in nearest:
                nearest[node.output] = distance, index
                neighbours = (*graph.parents(node), *graph.children(node))
                reached += [(n, index) for n in neighbours if n.id in graph.working]
        frontier, distance = reached, distance + 1
    return nearest


def _unify(
    sides: Sequence[Attribution], changed: Sequence[Sequence[Kernel]], marks: list[list[_Mark]]
) -> None:
    """Charge kernels that merged or split to one move, since they are one change."""
    holders: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for which, (side, kernels) in enumerate(zip(sides, changed, strict=True)):
        for index, kernel in enumerate(kernels):
            for node in filter(side.is_scored, side.members(kernel)):
                holders[node.output].append((which, index))
    is_settled = False
    while not is_settled:
        is_settled = True
        for places in holders.values():
            best = min(marks[which][index] for which, index in places)
            for which, index in places:
                is_settled &= marks[which][index] == best
                marks[which][index] = best


def _marks(side: Attribution, kernels: Sequence[Kernel], nearest: _Nearest) -> list[_Mark]:
    graph = side.graph
    by_tensor = defaultdict(list)
    for kernel in side.kernels:
        for tensor in (*kernel.layer.inputs, *kernel.layer.outputs):
            by_tensor[tensor.name].append(kernel)

    def marks(kernel: Kernel) -> list[_Mark]:
        nodes = side.members(kernel) or [graph.nodes[i] for i in kernel.mentions]
        # A node that a move added is known by the old nodes beside it.
        added = [n for n in nodes if n.output not in nearest]
        nodes += [u for n in added for u in destinations(graph, n.output, ops.QDQ | ops.CAST)]
        return [nearest[node.output] for node in nodes if node.output in nearest]

    owners = []
    for kernel in kernels:
        tensors = (*kernel.layer.inputs, *kernel.layer.outputs)
        found = marks(kernel) or [m for t in tensors for k in by_tensor[t.name] for m in marks(k)]
        owners.append(min(found, default=(0, 0)))
    return owners
