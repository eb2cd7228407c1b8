"""Spells out the operators that an older TensorRT cannot parse, as older exporters did."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from trtregions.graph.editor import Editor
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.subgraphs import flattened
from trtregions.plan.half_precision import in_type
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
    if not nodes:
        return graph
    editor = Editor(graph)
    for node in nodes:
        editor.bypass(node.output, _EXPANSIONS[node.op](_Writer(flat, editor, node)))
    return editor.finish()


class _Writer:
    """Adds the nodes that replace one node. A number among their inputs becomes a constant."""

    def __init__(self, graph: Graph, editor: Editor, node: Node) -> None:
        self._graph, self._editor, self.node, self.x = graph, editor, node, node.input(0)

    def __call__(self, op: str, *inputs: str | float, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._number(each) for each in inputs]
        scope = self._editor.scope_of(self.node.key)
        return self._editor.node(op, self.node.name, names, scope, **attributes)

    def mean(self, tensor: str) -> str:
        """Add the mean over the axes that the node normalizes."""
        rank = len(self._graph.shape(self.x) or ())
        axes = list(range(self.node.attrs.get("axis", -1) % rank - rank, 0))
        if self._graph.opset < _FIRST_OPSET_WITH_AXES_INPUT:
            return self("ReduceMean", tensor, axes=axes)
        stored = self._editor.constant(f"{self.node.name}_axes", np.array(axes, np.int64))
        return self("ReduceMean", tensor, stored)

    def _number(self, value: float) -> str:
        typed = in_type(np.array(value), self._graph.dtype(self.x) or "fp32")
        return self._editor.constant(f"{self.node.name}_constant", typed)


def _over_rms(add: _Writer, x: str) -> str:
    variance = add("Add", add.mean(add("Pow", x, 2)), add.node.attrs.get("epsilon", 1e-5))
    return add("Mul", add("Div", x, add("Sqrt", variance)), add.node.input(1))


def _layer_norm(add: _Writer) -> str:
    scaled = _over_rms(add, add("Sub", add.x, add.mean(add.x)))
    return add("Add", scaled, add.node.input(2)) if add.node.input(2) else scaled


def _gelu(add: _Writer) -> str:
    if add.node.attrs.get("approximate") == "tanh":
        inner = add("Add", add.x, add("Mul", add("Pow", add.x, 3), _GELU_CUBIC))
        gate = add("Tanh", add("Mul", inner, math.sqrt(2 / math.pi)))
    else:
        gate = add("Erf", add("Div", add.x, math.sqrt(2)))
    return add("Mul", add("Mul", add.x, add("Add", gate, 1)), 0.5)


def _swish(add: _Writer) -> str:
    alpha = add.node.attrs.get("alpha", 1)
    return add("Mul", add.x, add("Sigmoid", add.x if alpha == 1 else add("Mul", add.x, alpha)))


_EXPANSIONS: dict[str, Callable[[_Writer], str]] = {
    "LayerNormalization": _layer_norm,
    "RMSNormalization": lambda add: _over_rms(add, add.x),
    "Gelu": _gelu,
    "Mish": lambda add: add("Mul", add.x, add("Tanh", add("Softplus", add.x))),
    "Swish": _swish,
}
