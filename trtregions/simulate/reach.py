"""Finds how much of a model can run on the CPU, where a plugin stands in the way."""

from typing import NamedTuple

from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.runtime import is_plugin
from trtregions.graph.subgraphs import BODY_INPUTS, bodies_around, own_inputs
from trtregions.graph.walks import Port
from trtregions.text.phrases import listing


class Reach(NamedTuple):
    """The part of a flattened graph that runs, and the tensors at which that part is judged."""

    plugins: list[Node]  # whose operator onnxruntime lacks
    blocked: frozenset[str]  # the keys of those, and of all that depends on them
    outputs: dict[str, str]  # the model's outputs that can be computed, each with its tensor
    ends: dict[str, Port]  # the blocked nodes' inputs that can, under names that edits leave alone

    @property
    def tensors(self) -> dict[str, str]:
        """The tensor of each result that is judged, by the result's name."""
        return self.outputs | {name: node.input(i) for name, (node, i) in self.ends.items()}

    @property
    def warning(self) -> str | None:
        """What a user has to know of a figure that does not cover the whole model."""
        names = listing([f"{node.name} ({node.op})" for node in self.plugins], 3)
        behind = ", and nothing behind it is checked" * (len(self.blocked) > len(self.plugins))
        if not self.plugins:
            return None
        return (
            f"onnxruntime cannot run {names}, so accuracy is judged at its inputs{behind}. "
            "--ort-library runs it, if you have a library of that operator for onnxruntime."
        )


def reach_of(graph: Graph) -> Reach:
    """Return what can be run. A subgraph that holds a plugin cannot be entered at all."""
    needed = [node for node in graph.ancestors(graph.outputs) if node.id in graph.varying]
    plugins = [node for node in needed if node.op != BODY_INPUTS and is_plugin(graph, node)]
    blocked, size = {node.key for node in plugins}, 0
    while len(blocked) > size:
        size = len(blocked)
        for node in needed:
            owners = (body.owner for body in bodies_around(graph, node))
            if not blocked.isdisjoint([*owners, *(parent.key for parent in graph.parents(node))]):
                blocked.add(node.key)

    def runs(tensor: str) -> bool:
        return tensor not in graph.producers or graph.producers[tensor].key not in blocked

    ends = {
        f"{node.name} input {position}": (node, position)
        for node in needed
        for position, tensor in enumerate(own_inputs(graph, node) if node.key in blocked else ())
        if tensor in graph.producers and graph.is_activation(tensor) and runs(tensor)
    }
    return Reach(plugins, frozenset(blocked), {t: t for t in graph.outputs if runs(t)}, ends)
