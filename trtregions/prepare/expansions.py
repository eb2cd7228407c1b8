"""Spells out the operators that an older TensorRT cannot parse, as older exporters did."""

import math
from collections.abc import Callable

from trtregions.graph.model import Graph
from trtregions.graph.subgraphs import flattened
from trtregions.prepare.replacement import Replacement, replaced
from trtregions.qdq.operators import release_needed
from trtregions.targets.target import Target

_FIRST_OPSET_WITH_AXES_INPUT = 18
_GELU_CUBIC = 0.044715


def expanded_for(graph: Graph, target: Target) -> Graph:
    """Return the model with plain arithmetic for each norm and activation that the target lacks."""
    flat = flattened(graph)
    nodes = [
        node
        for node in flat.working_nodes(_EXPANSIONS)
        if release_needed(flat, node, target) and not any(node.outputs[1:])
        if flat.shape(node.input(0)) is not None
    ]
    return replaced(graph, flat, nodes, lambda add: _EXPANSIONS[add.node.op](add))


def _mean(add: Replacement, tensor: str) -> str:
    """Add the mean over the axes that the node normalizes."""
    rank = len(add.graph.shape(add.x) or ())
    axes = list(range(add.node.attrs.get("axis", -1) % rank - rank, 0))
    if add.graph.opset < _FIRST_OPSET_WITH_AXES_INPUT:
        return add("ReduceMean", tensor, axes=axes)
    return add("ReduceMean", tensor, axes)


def _over_rms(add: Replacement, x: str) -> str:
    variance = add("Add", _mean(add, add("Pow", x, 2)), add.node.attrs.get("epsilon", 1e-5))
    return add("Mul", add("Div", x, add("Sqrt", variance)), add.node.input(1))


def _layer_norm(add: Replacement) -> str:
    scaled = _over_rms(add, add("Sub", add.x, _mean(add, add.x)))
    return add("Add", scaled, add.node.input(2)) if add.node.input(2) else scaled


def _gelu(add: Replacement) -> str:
    if add.node.attrs.get("approximate") == "tanh":
        inner = add("Add", add.x, add("Mul", add("Pow", add.x, 3), _GELU_CUBIC))
        gate = add("Tanh", add("Mul", inner, math.sqrt(2 / math.pi)))
    else:
        gate = add("Erf", add("Div", add.x, math.sqrt(2)))
    return add("Mul", add("Mul", add.x, add("Add", gate, 1)), 0.5)


def _swish(add: Replacement) -> str:
    alpha = add.node.attrs.get("alpha", 1)
    return add("Mul", add.x, add("Sigmoid", add.x if alpha == 1 else add("Mul", add.x, alpha)))


_EXPANSIONS: dict[str, Callable[[Replacement], str]] = {
    "LayerNormalization": _layer_norm,
    "RMSNormalization": lambda add: _over_rms(add, add.x),
    "Gelu": _gelu,
    "Mish": lambda add: add("Mul", add.x, add("Tanh", add("Softplus", add.x))),
    "Swish": _swish,
}
