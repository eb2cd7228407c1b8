"""Merges groups of nodes without ever making a cycle. It knows nothing about operators."""

import heapq
from collections.abc import Iterator

from trtregions.regions.skeleton import Skeleton

# A merge whose cycle check would walk more edges than this is refused, which keeps the whole
# search linear. Real models need a few dozen.
_MAX_EDGES = 2000


class Partition:
    """Union-find over the skeleton. No edge leads from a higher level to a lower one."""

    def __init__(self, skeleton: Skeleton) -> None:
        ids = [node.id for node in skeleton.nodes]
        self._rank = skeleton.graph.rank
        self._parent = {i: i for i in ids}
        self._level = {i: self._rank[i] for i in ids}
        self._before = {i: set(skeleton.dependencies[i]) for i in ids}
        self._after: dict[int, set[int]] = {i: set() for i in ids}
        for node, sources in self._before.items():
            for source in sources:
                self._after[source].add(node)

    def find(self, node: int) -> int:
        """Return the id that represents a node's group."""
        parent = self._parent
        while parent[node] != node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    def merge(self, first: int, second: int) -> bool:
        """Join the two nodes' groups, unless a path leaves one and enters the other."""
        a, b = self.find(first), self.find(second)
        if a == b:
            return True
        if self._level[a] > self._level[b]:
            a, b = b, a
        if self._after[a] == {b}:  # Most merges are along a chain, where no other path can exist.
            self._level[a] = self._level[b]
        elif self._before[b] == {a}:
            self._level[b] = self._level[a]
        else:
            is_tie = self._level[a] == self._level[b]
            if (is_tie and not self._make_adjacent(b, a)) or not self._make_adjacent(a, b):
                return False
        self._join(a, b)
        return True

    def separate(self, producer: int, reader: int) -> None:
        """Keep two neighbours apart for good, by putting a group without nodes between them."""
        a, b = self.find(producer), self.find(reader)
        if a != b:
            barrier = -1 - len(self._parent)
            self._parent[barrier], self._level[barrier] = barrier, self._level[a]
            self._before[barrier], self._after[barrier] = {a}, {b}
            self._after[a].add(barrier)
            self._before[b].add(barrier)

    def groups(self) -> list[list[int]]:
        """Return the groups in dependency order, as near to the file's order as can be."""
        members: dict[int, list[int]] = {}
        for node in self._parent:
            members.setdefault(self.find(node), []).append(node)
        waiting = {root: len(self._before[root]) for root in members}
        ready = [(self._rank[nodes[0]], r) for r, nodes in members.items() if not waiting[r]]
        ordered = []
        while ready:
            _, root = heapq.heappop(ready)
            if root >= 0:
                ordered.append(members[root])
            for later in self._after[root]:
                waiting[later] -= 1
                if not waiting[later]:
                    heapq.heappush(
                        ready, (self._rank[members[later][0]] if later >= 0 else -1, later)
                    )
        return ordered

    def _make_adjacent(self, low: int, high: int) -> bool:
        """Bring both groups to one level; False if a third group lies between them.

        It searches from both ends in turn and stops when either runs dry, so a group with
        thousands of neighbours costs nothing while the other has few.
        """
        ahead, behind = {low}, {high}
        searches = (
            (self._walk(low, high, self._after, ahead, 1), ahead, self._level[high]),
            (self._walk(high, low, self._before, behind, -1), behind, self._level[low]),
        )
        for _ in range(_MAX_EDGES):
            for steps, reached, level in searches:
                blocked = next(steps, None)
                if blocked:
                    return False
                if blocked is None:
                    self._level.update(dict.fromkeys(reached, level))
                    return True
        return False

    def _walk(
        self, start: int, goal: int, edges: dict[int, set[int]], reached: set[int], sign: int
    ) -> Iterator[bool]:
        limit = sign * self._level[goal]
        pending = [start]
        while pending:
            here = pending.pop()
            for there in edges[here]:
                yield there == goal and here != start
                if there != goal and there not in reached and sign * self._level[there] <= limit:
                    reached.add(there)
                    pending.append(there)

    def _join(self, keep: int, drop: int) -> None:
        before, after = self._before, self._after
        if len(before[keep]) + len(after[keep]) < len(before[drop]) + len(after[drop]):
            keep, drop = drop, keep
        self._parent[drop] = keep
        for edges, opposite in ((before, after), (after, before)):
            for neighbour in edges.pop(drop):
                opposite[neighbour].discard(drop)
                if neighbour != keep:
                    opposite[neighbour].add(keep)
                    edges[keep].add(neighbour)
