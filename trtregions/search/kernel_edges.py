"""Puts quantizers where the kernels of a choice of 8-bit layers will begin and end."""

import operator
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Sequence
from typing import NamedTuple

from trtregions.graph import dtypes, ops
from trtregions.graph.attention import attention_blocks
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import origin, pads_with_zeros, ports_reading
from trtregions.plan.float_model import Edge, Quantizer
from trtregions.plan.lift import same_values
from trtregions.plan.lower import outline
from trtregions.plan.plan import Plan
from trtregions.predict.groups import Group, Grouping
from trtregions.qdq.formats import Format
from trtregions.qdq.scales import ScaleGroup
from trtregions.targets import facts
from trtregions.targets.target import Target


class _Link(NamedTuple):
    """A skip, a pool or an elementwise kernel between 8-bit convolutions."""

    inputs: list[Edge]
    results: list[str]
    is_skip: bool  # of an 8-bit convolution, and not a kernel of its own


class KernelEdges:
    """Places uncalibrated quantizers of one format in a float plan."""

    def __init__(
        self,
        plan: Plan,
        target: Target,
        codes: Format,
        protected: Container[str],
        has_range: Callable[[str], bool],
    ) -> None:
        self._plan, self._graph, self._target, self._codes = plan, plan.graph, target, codes
        self._protected, self._has_range = protected, has_range
        self._same_values = same_values(plan.graph)
        self._roles = {
            Edge.of(*port): role
            for block in attention_blocks(plan.graph)
            for role, port in enumerate(block.operands)
        }
        # Where a DQ does not cross a MaxPool, that needs a pair on each side like any pool.
        crosses = target.ask(facts.DQ_CROSSES_POOL)
        self._carriers = ops.CARRIES_Q - (set() if crosses else {"MaxPool"})

    def around(self, layers: Sequence[Node], weight_only: Container[str]) -> Plan:
        """Return the plan that quantizes these layers, and what keeps chains of them in 8 bits.

        The operators in `weight_only` keep their activations in float.
        """
        operands = [
            self._ahead_of_pad(layer, i)
            for layer in layers
            for i in (0, 1)
            if layer.op not in weight_only or self._graph.is_constant(layer.input(i))
        ]
        first = self._quantized(operands)
        if not any(layer.op in ops.CONV for layer in layers):
            return first
        lowered, own = outline(first), self._graph.producers

        def in_float_graph(group: Group) -> Group:
            keys = map(lowered.source_key, group.nodes)
            return group._replace(nodes=[own[key] for key in keys if key in own])

        groups = [
            in_float_graph(group)
            for group in Grouping(lowered.graph, self._target).groups
            if group.is_classic or _is_global_pool(lowered.graph, group)
        ]
        links = self._links(groups, set(operands), {layer.id for layer in layers})
        return self._quantized(operands + links) if links else first

    def _ahead_of_pad(self, layer: Node, position: int) -> Edge:
        """Return the edge to quantize for an operand. A pair would part a Pad from its Conv."""
        graph, tensor = self._graph, layer.input(position)
        pad = graph.producers.get(tensor)
        is_padded = pad and pad.op == "Pad" and layer.op == "Conv" and graph.sole_user(tensor)
        if pad and is_padded and pads_with_zeros(graph, pad) and pad.key not in self._protected:
            return Edge.of(pad, 0)
        return Edge.of(layer, position)

    def _links(self, groups: list[Group], operands: set[Edge], layers: set[int]) -> list[Edge]:
        """Return the edges of the skips, pools and elementwise kernels that are worth quantizing.

        All start in 8 bits, since they pay only together. Those that gain nothing then drop out.
        """
        graph, links, writers = self._graph, [], set[int]()
        has_plain_kernels = facts.kernels_for(self._codes.dtype).has_pool_and_pointwise
        for group in filter(lambda group: group.nodes, groups):
            inputs, results = _ends(graph, group)
            inputs = [edge for edge in inputs if edge not in operands]
            has_layer = any(node.id in layers for node in group.nodes)
            is_pool = group.kind == "pool" or _is_global_pool(graph, group)
            is_pool |= group.nodes[0].op == "MaxPool" and "MaxPool" not in self._carriers
            is_plain = (is_pool or group.kind == "pointwise") and has_plain_kernels
            if has_layer or is_plain:
                writers.update(node.id for node in group.nodes)
            is_skip = has_layer and group.kind == "conv"
            if inputs and (is_skip or is_plain) and all(map(self._may_quantize, inputs)):
                links.append(_Link(inputs, results, is_skip))
        links.sort(key=lambda link: -graph.rank[graph.producers[link.inputs[-1].node].id])
        narrow = operands | {edge for link in links for edge in link.inputs}
        while True:
            kept = []
            for link in links:
                if self._pays(link, operands, narrow, writers):
                    kept.append(link)
                else:
                    narrow -= set(link.inputs)
            if len(kept) == len(links):
                return [edge for link in kept for edge in link.inputs]
            links = kept

    def _pays(self, link: _Link, operands: set[Edge], narrow: set[Edge], writers: set[int]) -> bool:
        writes_8_bits = all(self._demands(tensor, narrow) == {True} for tensor in link.results)
        tensors = list(map(self._plan.model.tensor, link.inputs))
        have_pairs = [True in self._demands(tensor, operands) for tensor in tensors]
        makers = (origin(self._graph, tensor, self._carriers) for tensor in tensors)
        come_narrow = [
            bool(maker and maker.id in writers) and self._demands(tensor, narrow) == {True}
            for tensor, maker in zip(tensors, makers, strict=True)
        ]
        if link.is_skip:
            # Where a chain ends, a float skip would make every block before it write float too.
            return writes_8_bits or (all(have_pairs) and all(come_narrow))
        return writes_8_bits and all(map(operator.or_, have_pairs, come_narrow))

    def _may_quantize(self, edge: Edge) -> bool:
        graph, node, tensor = (
            self._graph,
            self._plan.model.node(edge.node),
            self._plan.model.tensor(edge),
        )
        is_float = graph.dtype(tensor) == graph.dtype(node.output) in dtypes.FLOAT - {"fp64"}
        return is_float and node.key not in self._protected and self._has_range(tensor)

    def _demands(self, tensor: str, narrow: set[Edge]) -> set[bool]:
        """Return whether each reader is quantized, behind those that a Q moves up through."""
        graph, found, pending, seen = self._graph, set[bool](), [tensor], set[int]()
        while pending:
            current = pending.pop()
            found |= {False} if current in graph.outputs else set()
            for node, position in ports_reading(graph, current):
                is_narrow = Edge.of(node, position) in narrow
                if is_narrow or node.op not in self._carriers:
                    found.add(is_narrow)
                elif node.id not in seen:
                    seen.add(node.id)
                    pending += node.outputs
        return found

    def _quantized(self, edges: Sequence[Edge]) -> Plan:
        """Give a tensor one quantizer for each subgraph that reads it, since DQs belong there."""
        plan, readers = self._plan, defaultdict(list)
        for edge in edges:
            scope = self._graph.scopes.get(edge.node)
            readers[plan.model.tensor(edge), plan.float_type(edge), scope].append(edge)
        groups: dict[Hashable, ScaleGroup] = {}
        quantizers: dict[Edge, Quantizer] = {}
        for (tensor, float_type, _), own in readers.items():
            # Query, key and value may be slices of one tensor, and still need a scale each.
            key = self._same_values.of(tensor), self._roles.get(own[0])
            group = groups.setdefault(key, ScaleGroup(self._codes))
            quantizers |= dict.fromkeys(own, Quantizer(tensor, group, float_type))
        return plan.assign(quantizers)


def _is_global_pool(graph: Graph, group: Group) -> bool:
    """Tell whether a group is a ReduceMean over all pixels, as PyTorch's newer exporter writes."""
    first, *rest = group.nodes
    before, after = (graph.shape(tensor) or () for tensor in (first.input(0), first.output))
    is_pool = first.op == "ReduceMean" and len(before) > 3 and before[:2] == after[:2]
    return is_pool and set(after[2:]) <= {1} and all(node.op in ops.VIEW for node in rest)


def _ends(graph: Graph, group: Group) -> tuple[list[Edge], list[str]]:
    """Return where activations enter a kernel, and the tensors that leave it."""
    members = {node.id for node in group.nodes}
    made = [tensor for node in group.nodes for tensor in node.outputs]
    inputs = [
        Edge.of(node, position)
        for node in group.nodes
        for position, tensor in enumerate(node.inputs)
        if graph.is_activation(tensor) and tensor not in made
    ]
    results = [
        tensor
        for tensor in made
        if tensor in graph.outputs or any(user.id not in members for user in graph.users(tensor))
    ]
    return inputs, results
