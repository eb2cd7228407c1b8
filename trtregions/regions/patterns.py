"""Computes signatures that are equal for node sets with equal operators, attributes and wiring."""

import hashlib
from collections.abc import Hashable, Iterable

from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node


class Signatures:
    """A maker of pattern signatures for the node sets of one graph.

    Names, shapes, weights and the order of nodes in the file do not count.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._digests: dict[Hashable, str] = {}

    def of(self, nodes: Iterable[Node]) -> str:
        """Return the signature of `nodes`, which must be in dependency order."""
        inside: dict[str, str] = {}
        parts = []
        for node in nodes:
            sources = [inside.get(tensor) or self._outside(tensor) for tensor in node.reads]
            if node.op in ops.SYMMETRIC:
                sources.sort()
            parts.append(self._digest((node.op, *sorted(node.attrs.items()), *sources)))
            for index, tensor in enumerate(node.outputs):
                inside[tensor] = f"{parts[-1]}:{index}"
            inside.pop("", None)
        return self._digest(tuple(sorted(parts)))

    def _outside(self, tensor: str) -> str:
        return tensor and ("activation" if self._graph.is_activation(tensor) else "constant")

    def _digest(self, key: Hashable) -> str:
        digest = self._digests.get(key)
        if digest is None:
            digest = hashlib.blake2b(repr(key).encode(), digest_size=6).hexdigest()
            self._digests[key] = digest
        return digest
