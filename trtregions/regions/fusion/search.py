"""Applies a rule set, and turns the kernels that it predicts into regions."""

from __future__ import annotations

from trtregions.graph.model import Graph
from trtregions.regions.fusion.rules import RULE_SETS
from trtregions.regions.fusion.state import State
from trtregions.regions.model import Region, make_regions, with_companions


def fusion_search(graph: Graph, rule_set: str) -> list[Region]:
    state = State(graph)
    for rule in RULE_SETS[rule_set]:
        state.apply(rule)
    groups = state.partition.groups()
    rules = {
        index: tuple(dict.fromkeys(r.name for node in group for r in state.formed_by.get(node, ())))
        for index, group in enumerate(groups)
    }
    return make_regions(graph, with_companions(graph, groups), rules=rules)
