"""Replaces single nodes with several that compute the same."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trtregions.graph.constants import Array
from trtregions.graph.editor import Editor
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.qdq.scales import in_type

Input = str | float | list[int] | Array


class Replacement:
    """Adds the nodes that replace one node, whose first input is `x`.

    Among their inputs, a number becomes a constant of that one's type, and a list one of integers.
    """

    def __init__(self, graph: Graph, editor: Editor, node: Node) -> None:
        self.graph, self._editor, self.node, self.x = graph, editor, node, node.input(0)

    def __call__(self, op: str, *inputs: Input, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        scope = self._editor.scope_of(self.node.key)
        return self._editor.node(op, self.node.name, names, scope, **attributes)

    def heir(self, tensor: str) -> str:
        """Give the old node's name to the writer of `tensor`, for --keep and the reports."""
        self._editor.inherit_name(tensor, self.node.key)
        return tensor

    def _constant(self, value: float | list[int] | Array) -> str:
        if isinstance(value, list):
            value = np.array(value, np.int64)
        elif not isinstance(value, np.ndarray):
            value = in_type(np.array(value), self.graph.dtype(self.x) or "fp32")
        return self._editor.constant(f"{self.node.name}_constant", value)


def replaced(
    graph: Graph, flat: Graph, nodes: Sequence[Node], write: Callable[[Replacement], str]
) -> Graph:
    """Return the model with the tensor that `write` gives in the place of each node's result.

    `flat` is the flat view that the nodes are from.
    """
    if not nodes:
        return graph
    editor = Editor(graph)
    for node in nodes:
        editor.bypass(node.output, write(Replacement(flat, editor, node)))
    return editor.finish()
