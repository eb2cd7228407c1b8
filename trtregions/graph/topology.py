"""Defines a graph's nodes and wiring, from which its shapes are inferred."""

from __future__ import annotations

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from trtregions.errors import InputError
from trtregions.graph import ops
from trtregions.graph.constants import Constants, stored_tensors
from trtregions.graph.node import Body, Node
from trtregions.graph.tensor_types import declared_type

if TYPE_CHECKING:
    from onnx import ModelProto, TensorProto


class Topology:
    """The nodes of a graph in order, with the writer and the readers of each tensor."""

    def __init__(
        self, proto: ModelProto, nodes: Sequence[Node], constants: Constants, path: Path | None
    ) -> None:
        self.proto = proto
        self.with_functions = proto  # the model as it was given, where `proto` has them inlined
        self.initializers: Sequence[TensorProto] = proto.graph.initializer  # also those of a view
        self.nodes = tuple(nodes)
        self.constants = constants
        self.path = path
        self.label = str(path) if path else "the model"
        self.inside_functions: frozenset[str] = frozenset()  # such nodes, by key
        # Only a flattened graph has these: each owner's bodies, and the body of each inner node.
        self.bodies: Mapping[str, Sequence[Body]] = {}
        self.scopes: Mapping[str, Body] = {}
        self.input_shapes: Mapping[str, tuple[int, ...]] = {}
        self.inputs = {
            value.name: declared_type(value)
            for value in proto.graph.input
            if value.name not in constants
        }
        self.outputs = dict.fromkeys(value.name for value in proto.graph.output)
        self.producers: dict[str, Node] = {}
        self._consumers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for tensor in node.outputs:
                if tensor and self.producers.setdefault(tensor, node) is not node:
                    raise InputError(
                        f"{self.label} is not a valid graph: {self.producers[tensor].name} and "
                        f"{node.name} both write the tensor {tensor}. Export it again."
                    )
            for tensor in filter(None, node.reads):
                readers = self._consumers[tensor]
                if not readers or readers[-1] is not node:
                    readers.append(node)
        self.order = self._sorted()

    def domain(self, node: Node) -> str:
        return self.proto.graph.node[node.id].domain

    def consumers(self, tensor: str) -> Sequence[Node]:
        return self._consumers.get(tensor, ())

    def users(self, tensor: str) -> list[Node]:
        """Return the consumers that need the values of `tensor`, not just its shape."""
        return [n for n in self.consumers(tensor) if n.op not in ops.READS_ONLY_SHAPE]

    def sole_user(self, tensor: str) -> Node | None:
        """Return the only node that needs the values of `tensor`, unless it is an output too."""
        if tensor in self.outputs:
            return None
        users = (n for n in self.consumers(tensor) if n.op not in ops.READS_ONLY_SHAPE)
        first = next(users, None)
        return first if next(users, None) is None else None

    def parents(self, node: Node) -> Iterator[Node]:
        return (self.producers[t] for t in node.reads if t in self.producers)

    def children(self, node: Node) -> Iterator[Node]:
        return (child for tensor in node.outputs for child in self.consumers(tensor))

    def has_tensor(self, name: str) -> bool:
        return name in self.producers or name in self.inputs or name in self.constants

    def is_activation(self, tensor: str) -> bool:
        """Tell whether `tensor` depends on the values of a graph input."""
        producer = self.producers.get(tensor)
        return producer.id in self.working if producer else tensor in self.inputs

    def is_constant(self, tensor: str) -> bool:
        """Tell whether `tensor` depends on no graph input, not even on its shape."""
        producer = self.producers.get(tensor)
        return producer.id not in self.varying if producer else tensor in self.constants

    def activations(self, node: Node) -> list[str]:
        """Return the tensors that a node reads and that depend on the values of an input."""
        return [tensor for tensor in node.reads if self.is_activation(tensor)]

    @cached_property
    def working(self) -> frozenset[int]:
        """The nodes that depend on the values of a graph input."""
        return self._downstream_of_inputs(stop_at=ops.READS_ONLY_SHAPE)

    @cached_property
    def varying(self) -> frozenset[int]:
        """The working nodes and the shape arithmetic: all but the constant nodes."""
        return self._downstream_of_inputs(stop_at=frozenset())

    @cached_property
    def live(self) -> frozenset[int]:
        """The nodes whose values reach a graph output."""
        needed, found = set(self.outputs), []
        for node in reversed(self.order):
            if not needed.isdisjoint(node.outputs):
                found.append(node.id)
                if node.op not in ops.READS_ONLY_SHAPE:
                    needed.update(filter(None, node.reads))
        return frozenset(found)

    @cached_property
    def has_activation_qdq(self) -> bool:
        return bool(self.working_nodes(ops.QDQ))

    @cached_property
    def rank(self) -> list[int]:
        """Each node's position in `order`, by id."""
        ranks = [0] * len(self.nodes)
        for position, node in enumerate(self.order):
            ranks[node.id] = position
        return ranks

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def opset(self) -> int:
        return max((o.version for o in self.proto.opset_import if o.domain in ("", "ai.onnx")),
                   default=0)  # fmt: skip

    def fingerprint(self) -> str:
        """Return a hash of the whole model, without its external data."""
        return hashlib.sha256(self.proto.SerializeToString(deterministic=True)).hexdigest()

    def ancestors(self, tensors: Iterable[str]) -> list[Node]:
        """Return the nodes that `tensors` are computed from, in order."""
        found: dict[int, Node] = {}
        pending = [self.producers[t] for t in tensors if t in self.producers]
        while pending:
            node = pending.pop()
            if node.id not in found:
                found[node.id] = node
                pending += self.parents(node)
        return sorted(found.values(), key=lambda node: self.rank[node.id])

    def require_weights(self) -> None:
        """Raise an InputError if any external data is missing."""
        self.constants.require(stored_tensors(self.proto.graph))

    def working_nodes(self, kinds: Container[str]) -> list[Node]:
        """Return the working nodes whose operator is one of `kinds`, in order."""
        return [node for node in self.order if node.op in kinds and node.id in self.working]

    def _downstream_of_inputs(self, stop_at: frozenset[str]) -> frozenset[int]:
        reached, found = set(self.inputs), []
        for node in self.order:
            if node.op not in stop_at and not reached.isdisjoint(node.reads):
                found.append(node.id)
                reached.update(filter(None, node.outputs))
        return frozenset(found)

    def _sorted(self) -> tuple[Node, ...]:
        """Sort the nodes topologically, in the file's order wherever that can stay. O(n log n)."""
        readers = self._consumers
        if all(n.id < readers[t][0].id for t, n in self.producers.items() if t in readers):
            return self.nodes
        waiting = [len(self.producers.keys() & node.reads) for node in self.nodes]
        ready = [node.id for node in self.nodes if not waiting[node.id]]
        order = []
        while ready:
            order.append(self.nodes[heapq.heappop(ready)])
            for child in self.children(order[-1]):
                waiting[child.id] -= 1
                if not waiting[child.id]:
                    heapq.heappush(ready, child.id)
        if len(order) < len(self.nodes):
            raise InputError(
                f"{self.label} has a cycle through the node {self._on_cycle(waiting).name}. "
                "An ONNX graph cannot have one: check the edit or export that made this file."
            )
        return tuple(order)

    def _on_cycle(self, waiting: list[int]) -> Node:
        node, seen = next(n for n in self.nodes if waiting[n.id]), set()
        while node.id not in seen:
            seen.add(node.id)
            node = next(parent for parent in self.parents(node) if waiting[parent.id])
        return node
