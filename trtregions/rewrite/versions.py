"""A model as the tuner changes it."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from typing import NamedTuple

from onnx import ModelProto

from trtregions.errors import InputError
from trtregions.graph.load import graph_from_proto
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.rewrite.editor import Editor
from trtregions.rewrite.repairs import REASONS, repair
from trtregions.rewrite.steps import Edit, Ranges
from trtregions.search.records import KeptEdit
from trtregions.targets.target import Target


class Version(NamedTuple):
    model: ModelProto  # with the user's functions
    graph: Graph  # without them

    @classmethod
    def inlined(cls, graph: Graph) -> Version:
        return cls(graph.proto, graph)

    def edited(self, editor: Editor) -> Version:
        model, old = editor.finish(), self.graph
        return Version(model, graph_from_proto(model, old.path).with_input_shapes(old.input_shapes))

    def with_edits(self, edits: Sequence[Edit], ranges: Ranges) -> Version:
        editor = Editor(*self)
        for step in (step for edit in edits for step in edit.steps):
            step.apply(self.graph, editor, ranges)
        return self.edited(editor)

    def repaired(self, target: Target) -> tuple[Version, list[KeptEdit]]:
        """Also where --keep protects a node, since nothing builds without these edits."""
        locked = self.locked_nodes(())
        editor = Editor(self.model, self.graph)
        done = repair(self.graph, editor, lambda node: node.output not in locked, target)
        edits = [
            KeptEdit(kind, tuple(node.name for node in nodes), REASONS[kind], None, "build")
            for kind, nodes in done.items()
        ]
        return self.edited(editor) if edits else self, edits

    def locked_nodes(self, keep: Sequence[str]) -> set[str]:
        """By first output: what --keep names, and what lies inside a function."""
        nodes = self.graph.nodes
        locked: list[Node] = []
        for pattern in keep:
            matches = [
                n for n in nodes if n.name == pattern or fnmatch.fnmatchcase(n.name, pattern)
            ]
            if not matches:
                raise InputError(
                    f"--keep {pattern} matches no node. It is a glob for the whole name, "
                    "such as '*/head/*'."
                )
            locked += matches
        own = {(node.op_type, *node.output) for node in self.model.graph.node}
        locked += [node for node in nodes if (node.op, *node.outputs) not in own]
        return {node.output for node in locked}
