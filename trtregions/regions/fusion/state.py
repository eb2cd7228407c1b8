"""Defines a fusion rule, and the state that it may look at while the search runs."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.regions.partition import Partition
from trtregions.regions.skeleton import Skeleton
from trtregions.targets.target import Target

Match = Sequence[Node]
# What a kernel does from one node on: the axes of its reductions, the ids of its Resizes,
# whether it "reorders", and whether a Conv wants its result with the "channels last".
KernelTraits = frozenset[object]
Finder = Callable[["State"], Iterable[Match]]
Condition = Callable[["State", Match], bool]


class Rule(NamedTuple):
    """One fusion rule: which nodes it proposes for a kernel, on what conditions, and why."""

    name: str
    reason: str
    evidence: str
    find: Finder  # proposes nodes for one kernel
    when: tuple[Condition, ...] = ()
    # A generated kernel can keep growing. A library kernel takes only what a rule names.
    generated: bool = False
    boundary: Condition | None = None  # where it holds, no later merge joins the two either


class State:
    """The kernels that the fusion search has formed so far."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.skeleton = Skeleton(graph)
        self.partition = Partition(self.skeleton)
        self.traits: dict[int, KernelTraits] = {}
        self.formed_by: dict[int, list[Rule]] = {}

    def is_alone(self, node: Node) -> bool:
        """Tell whether no rule has put this node into a kernel yet."""
        return node.id not in self.formed_by

    def is_open(self, node: Node) -> bool:
        """Tell whether a generated kernel can still take this node."""
        return all(rule.generated for rule in self.formed_by.get(node.id, ()))

    def parents(self, node: Node) -> list[Node]:
        """Return the nodes whose results this node reads, looking through Q/DQ."""
        return self.skeleton.parents[node.id]

    def children(self, node: Node) -> list[Node]:
        """Return the nodes that read this node's results, looking through Q/DQ."""
        return self.skeleton.children[node.id]

    def users(self, node: Node, through: frozenset[str]) -> list[Node]:
        """Return the nearest children that are not one of `through`, a few steps away at most."""
        found, layer = [], self.children(node)
        for _ in range(6):
            found += [child for child in layer if child.op not in through]
            onward = (c for child in layer if child.op in through for c in self.children(child))
            layer = list({child.id: child for child in onward}.values())
        return found

    def apply(self, rule: Rule) -> None:
        """Merge each match of a rule that meets its conditions into one kernel.

        This is the only merging algorithm. The partition refuses a merge that would make a cycle.
        """
        for match in rule.find(self):
            if not all(condition(self, match) for condition in rule.when):
                continue
            if rule.boundary and rule.boundary(self, match):
                self.partition.separate(match[0].id, match[1].id)
                continue
            joined = [match[0]]
            for node in match[1:]:
                if not self.partition.merge(match[0].id, node.id):
                    break
                joined.append(node)
            for node in joined if len(joined) > 1 or len(match) == 1 else ():
                rules = self.formed_by.setdefault(node.id, [])
                if not rules or rules[-1] is not rule:
                    rules.append(rule)
