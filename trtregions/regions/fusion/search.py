"""Applies a rule set, and turns the kernels that it predicts into regions."""

from trtregions.graph.model import Graph
from trtregions.regions.fusion.rules import RULE_SETS
from trtregions.regions.fusion.state import State
from trtregions.regions.model import Region, make_regions, with_qdq_and_weights
from trtregions.targets.target import Target


def fused(graph: Graph, target: Target) -> State:
    """Apply the target's fusion rules in order, and return the state that holds the kernels."""
    state = State(graph, target)
    for rule in RULE_SETS[target.compiler]:
        state.apply(rule)
    return state


def fusion_search(graph: Graph, target: Target) -> list[Region]:
    """Return one region for each kernel that the target's rules predict."""
    state = fused(graph, target)
    groups = state.partition.groups()
    rules = {
        index: tuple(dict.fromkeys(r.name for node in group for r in state.formed_by.get(node, ())))
        for index, group in enumerate(groups)
    }
    return make_regions(graph, with_qdq_and_weights(graph, groups), rules=rules)
