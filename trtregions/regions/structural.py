"""Runs the structural search: chains and rejoining branches, refined into a hierarchy."""

import heapq
from collections.abc import Iterator, Sequence

from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.regions.model import Region, make_regions, with_qdq_and_weights
from trtregions.regions.partition import Partition
from trtregions.regions.skeleton import Skeleton

COMPOSITE_SIZE = 10
MAX_HEAVY_PER_CHAIN = 3
# Keeps the search linear where many forks lead into one wide fan-out.
_NODES_PER_BRANCH_STEP = 8


def structural_search(graph: Graph, max_sequence_size: int, max_steps: int) -> list[Region]:
    """Return chains and rejoining branches as regions. A large one becomes a composite."""
    skeleton = Skeleton(graph)
    partition = Partition(skeleton)
    block_of: dict[int, int] = {}
    for index, block in enumerate(_gather(skeleton, skeleton.nodes, max_steps, None)):
        parts = [block]
        if len(block) >= COMPOSITE_SIZE or len(block) > max_sequence_size:
            parts = list(_gather(skeleton, block, max_steps, max_sequence_size))
            block_of.update((node.id, index) for node in block)
        for part in parts:
            anchor = part[0]
            for node in part[1:]:
                if not partition.merge(anchor.id, node.id):
                    anchor = node
    groups = partition.groups()
    composite_of = {i: block_of[group[0]] for i, group in enumerate(groups) if group[0] in block_of}
    return make_regions(graph, with_qdq_and_weights(graph, groups), composite_of)


def _gather(
    skeleton: Skeleton, nodes: Sequence[Node], max_steps: int, chain_limit: int | None
) -> Iterator[list[Node]]:
    """Split `nodes` into rejoining branches and chains, which `chain_limit` keeps short."""
    free = {node.id for node in nodes}

    def extend(group: list[Node]) -> list[Node]:
        free.difference_update(node.id for node in group)
        heavy = sum(node.op in ops.HEAVY for node in group)
        while len(onward := skeleton.children[group[-1].id]) == 1 and onward[0].id in free:
            heavy += onward[0].op in ops.HEAVY
            if chain_limit and (len(group) >= chain_limit or heavy > MAX_HEAVY_PER_CHAIN):
                break
            # Last parent first: a wide join is usually still waiting for that one.
            if any(parent.id in free for parent in reversed(skeleton.parents[onward[0].id])):
                break
            group.append(onward[0])
            free.remove(onward[0].id)
        return group

    for node in nodes:
        if node.id in free:
            yield extend([node])
        if branches := _rejoining(skeleton, node, max_steps, free):
            yield extend(branches)


def _rejoining(skeleton: Skeleton, fork: Node, max_steps: int, free: set[int]) -> list[Node]:
    """Return the nodes after `fork`, up to the one where all its branches meet again."""
    rank = skeleton.graph.rank
    starts = skeleton.children[fork.id]
    if len(starts) < 2:
        return []
    budget = len(starts) * max_steps * _NODES_PER_BRANCH_STEP
    steps = {node.id: 1 for node in starts}
    frontier = [(rank[node.id], node) for node in starts]
    found = []
    while True:
        _, node = heapq.heappop(frontier)
        if node.id not in free or steps[node.id] > max_steps:
            return []
        found.append(node)
        if not frontier:
            return found
        onward = skeleton.children[node.id]
        if not onward or len(steps) + len(onward) > budget:
            return []
        for child in onward:
            if child.id not in steps:
                heapq.heappush(frontier, (rank[child.id], child))
            steps[child.id] = max(steps.get(child.id, 0), steps[node.id] + 1)
