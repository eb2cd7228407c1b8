"""Defines one node of a graph."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Node(NamedTuple):
    """One ONNX node, with its tensors by name and its attributes as plain values."""

    id: int  # position in the file
    name: str  # unique
    op: str
    inputs: tuple[str, ...]  # "" marks an omitted input
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any]  # numbers, strings and tuples of them
    reads: tuple[str, ...]  # the inputs, then the outer tensors that its subgraphs read

    def input(self, position: int) -> str:
        """Return the name of the input at `position`, or "" if the node has none there."""
        return self.inputs[position] if position < len(self.inputs) else ""

    @property
    def output(self) -> str:
        """The name of the first output, or "" if there is none."""
        return self.outputs[0] if self.outputs else ""

    @property
    def key(self) -> str:
        """Its first output, which identifies it across edits where its name and id may not."""
        return next(filter(None, self.outputs), "")

    @property
    def captures(self) -> tuple[str, ...]:
        """The tensors of the outer graph that this node's subgraphs read."""
        return self.reads[len(self.inputs) :]


class Body(NamedTuple):
    """A subgraph of an If, a Loop or a Scan."""

    owner: str  # that node's key
    attribute: str  # then_branch, else_branch or body
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
