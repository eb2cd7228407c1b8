"""Defines the result of attribution: each kernel's nodes, and what became of each node."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from trtregions.engine.kernels import Kernel, readers_of
from trtregions.engine.layers import EngineInfo
from trtregions.graph import dtypes, ops
from trtregions.graph.attention import Attention
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.subgraphs import BODY_INPUTS
from trtregions.match.records import NodeFate
from trtregions.qdq.precision import Expectation, expect
from trtregions.targets.target import Target


@dataclass(frozen=True)
class Attribution:
    """An engine's kernels, matched to the nodes of its graph.

    A node's home is the id of the kernel that computes it. Its fate is one of kernel, inferred,
    folded, free, opaque, unbuilt and unknown, which `report.glossary.FATES` explains.
    """

    graph: Graph
    engine: EngineInfo
    kernels: Sequence[Kernel]
    fates: Sequence[str]  # by node id
    homes: Sequence[int | None]
    target: Target  # what the user deploys

    @cached_property
    def built_by(self) -> Target:
        """The target that built the engine, which may stand in for the deployed one."""
        return self.engine.evidence.built_by

    def target_of(self, node: Node) -> Target:
        """Return the target whose rules made a node's kernel.

        An engine can hold both predicted and real kernels.
        """
        kernel = self.kernel_of(node)
        return self.target if kernel and kernel.layer.is_predicted else self.built_by

    def expected(self, node: Node) -> Expectation:
        """Return what the Q/DQ around a node should make of it, on its kernel's target."""
        return expect(self.graph, node, self.target_of(node))

    def weight_only(self, node: Node) -> str | None:
        """Return the type of the quantized weights of a weight-only Conv or MatMul, else None."""
        in_float = node.op in ops.CONV_MATMUL and not self.is_low_precision(node)
        return self.expected(node).weight_only if in_float else None

    @cached_property
    def narrow_layers(self) -> dict[str, str]:
        """The type of each Conv and MatMul, by key, whose weights at least are quantized."""
        found = {
            node.key: self.precision_of(node)
            if self.is_low_precision(node)
            else self.weight_only(node)
            for node in self.graph.working_nodes(ops.CONV_MATMUL)
        }
        return {key: dtype for key, dtype in found.items() if dtype}

    def kernel_of(self, node: Node) -> Kernel | None:
        """Return the kernel that computes a node, or None if it has none that is known."""
        home = self.homes[node.id]
        return None if home is None else self.kernels[home]

    def precision_of(self, node: Node) -> str | None:
        """Return the type that a node's kernel computes in, or None if that is unknown."""
        kernel = self.kernel_of(node)
        return kernel.precision if kernel else None

    @property
    def nodes(self) -> list[Node]:
        """The model's own nodes, in file order and then those of its subgraphs."""
        return [node for node in self.graph.nodes if node.op != BODY_INPUTS]

    def fate_of(self, node: Node) -> NodeFate:
        """Describe what became of a node, for a result."""
        placed = self.fates[node.id], self.homes[node.id], self.precision_of(node)
        return NodeFate(node.name, node.op, *placed, self.weight_only(node))

    def is_low_precision(self, node: Node) -> bool:
        """Tell whether a node's kernel computes in 8 bits or fewer."""
        return self.precision_of(node) in dtypes.LOW_PRECISION

    def members(self, kernel: Kernel) -> list[Node]:
        """Return the nodes that a kernel computes, in dependency order."""
        return [self.graph.nodes[i] for i in kernel.nodes]

    def kernels_touching(self, node: Node) -> list[Kernel]:
        """Return a node's own kernel and every other kernel that names it, in engine order."""
        return self._touching.get(node.id, [])

    def is_fused(self, block: Attention) -> bool | None:
        """Tell whether both MatMuls share a kernel, or None if the evidence does not show it."""
        first, second = self.homes[block.scores.id], self.homes[block.context.id]
        return None if first is None or second is None else first == second

    def wasted_operators(self) -> list[Node]:
        """Return the operators that have Q/DQ and still compute in float."""
        return [
            node
            for node in self.graph.working_nodes(ops.HAS_8_BIT_KERNELS | ops.COMPOSITE)
            if self.precision_of(node) in dtypes.FLOAT and self.expected(node).wants_8_bits
        ]

    def is_scored(self, node: Node) -> bool:
        """Tell whether a node counts in the score.

        It must compute on activations in a known kernel, and be no view, Cast, Q or DQ. Regions do
        not reach into subgraphs, so their owner stands for them.
        """
        return (
            self.homes[node.id] is not None
            and node.id in self.graph.working
            and node.op not in ops.UNSCORED
            and node.key not in self.graph.scopes
        )

    @cached_property
    def readers(self) -> dict[str, list[Kernel]]:
        """The kernels that read each of the engine's tensors, by its name."""
        return readers_of(self.kernels)

    @cached_property
    def _touching(self) -> dict[int, list[Kernel]]:
        touching = defaultdict(list)
        for kernel in self.kernels:
            for node in {*kernel.nodes, *kernel.mentions}:
                touching[node].append(kernel)
        return touching
