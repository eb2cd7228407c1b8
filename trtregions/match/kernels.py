"""The result of attribution: kernels, and what became of each node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from trtregions.engine.layers import Layer, Plan
from trtregions.graph import dtypes, ops
from trtregions.graph.model import Graph, Node


class Kernel(NamedTuple):
    id: int
    layer: Layer
    nodes: tuple[int, ...]  # those whose home it is
    mentions: tuple[int, ...]  # all that it names
    precision: str | None

    @property
    def bytes(self) -> int:
        """Activations read and written. Constants do not count."""
        return sum(tensor.bytes for tensor in (*self.layer.inputs, *self.layer.outputs))


@dataclass(frozen=True)
class Attribution:
    graph: Graph
    plan: Plan
    kernels: Sequence[Kernel]
    fates: Sequence[str]  # by node id
    homes: Sequence[int | None]

    def kernel_of(self, node: Node) -> Kernel | None:
        home = self.homes[node.id]
        return None if home is None else self.kernels[home]

    def precision_of(self, node: Node) -> str | None:
        kernel = self.kernel_of(node)
        return kernel.precision if kernel else None

    def is_low_precision(self, node: Node) -> bool:
        return self.precision_of(node) in dtypes.LOW_PRECISION

    def members(self, kernel: Kernel) -> list[Node]:
        return [self.graph.nodes[i] for i in kernel.nodes]

    def kernels_touching(self, node: Node) -> list[Kernel]:
        """Its home, and every other kernel that names it."""
        return self._touching.get(node.id, [])

    def is_scored(self, node: Node) -> bool:
        return (
            self.homes[node.id] is not None
            and node.id in self.graph.working
            and node.op not in ops.UNSCORED
        )

    @cached_property
    def _touching(self) -> dict[int, list[Kernel]]:
        touching = defaultdict(list)
        for kernel in self.kernels:
            for node in {*kernel.nodes, *kernel.mentions}:
                touching[node].append(kernel)
        return touching


def kernel_precision(layer: Layer, has_matrix_node: bool) -> str | None:
    """The type that a kernel computes in. No layer states it, so it comes from the operands."""
    operands = [t for t in (*layer.inputs, *layer.constants) if t.dtype]
    numbers = [t for t in operands if t.dtype in dtypes.FLOAT | dtypes.LOW_PRECISION]
    floats = [t for t in (*numbers, *layer.outputs) if t.dtype in dtypes.FLOAT]
    widest_float = max(floats, key=lambda tensor: tensor.size).dtype if floats else None
    if layer.multiplies or has_matrix_node:
        narrow = [t.dtype for t in numbers if t.dtype in dtypes.LOW_PRECISION]
        if not layer.type.islower():  # A classic layer lists its data first, and no weights.
            is_narrow = bool(numbers) and numbers[0].dtype in dtypes.LOW_PRECISION
            if is_narrow and layer.weights not in dtypes.FLOAT:
                return numbers[0].dtype
            return numbers[0].dtype if numbers and not is_narrow else layer.weights
        # A Cast ahead of the product means that the kernel dequantizes first.
        prologue = layer.stems.partition("Fc")[0].partition("Cor")[0]
        if len(narrow) >= 2 and layer.multiplies and "Cas" not in prologue:
            return "fp4" if "fp4" in narrow else narrow[0]
        return widest_float
    activations = [t for t in layer.inputs if t in numbers] or list(layer.inputs or layer.outputs)
    if not activations:
        return None
    largest = max(activations, key=lambda tensor: tensor.size).dtype
    if largest not in dtypes.FLOAT and widest_float and "Cas" in layer.stems:
        return widest_float
    return largest
