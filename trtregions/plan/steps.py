"""Turns what is wanted of a built model's nodes into steps on its plan.

It reads the graph alone, so placing a pair needs no engine.
"""

from collections.abc import Sequence

from trtregions.graph import ops
from trtregions.graph.attention import Attention
from trtregions.graph.node import Node
from trtregions.graph.walks import Port, destinations, origin, ports_reading
from trtregions.plan.float_model import Edge, Quantizer
from trtregions.plan.lower import Lowered
from trtregions.plan.moves import Step
from trtregions.plan.plan import in_group
from trtregions.qdq.formats import FIRST_OPSET_WITH_AXIS, Format
from trtregions.qdq.pairs import (
    Pair,
    commonest_format,
    dequantizers_of,
    format_of,
    is_per_tensor,
    pair_before,
    pair_of,
    quantizers_of,
)
from trtregions.qdq.precision import feeds_conv_matmul, operand_fault, output_axis
from trtregions.qdq.scales import ScaleGroup

_IMPOSSIBLE = Step()


class Steps:
    """Makes the steps that add, remove and rescale the pairs of one lowered plan."""

    def __init__(self, lowered: Lowered) -> None:
        self.lowered, self._plan, self._graph = lowered, lowered.plan, lowered.graph
        graph = self._graph
        # New pairs follow the style of those that the model has.
        self.format = commonest_format(graph, only_tunable=True)
        weights = [
            pair.dq
            for node in graph.nodes
            if node.op in ops.CONV_MATMUL and (pair := pair_before(graph, node.input(1)))
            if pair.dq.id not in graph.working
        ]
        self._per_channel = graph.opset >= FIRST_OPSET_WITH_AXIS and not (
            weights and all(is_per_tensor(graph, dq) for dq in weights)
        )

    def format_like(self, node: Node) -> Format | None:
        """Return the format of a new pair beside this Q or DQ, if one can be written."""
        signed = format_of(self._graph, node).signed
        return signed if signed.is_tunable else None

    def group_of(self, node: Node) -> ScaleGroup | None:
        """Return the scale group of a Q or DQ, if it has a scale and no blocks."""
        quantizer = self.lowered.quantizer_of(node)
        group = quantizer and quantizer.group
        return group if group and group.scale is not None and not group.block_size else None

    # Adding pairs

    def complete_operand(self, port: Port, codes: Format) -> list[Step]:
        """Give one operand of a Conv or MatMul whatever it lacks for an 8-bit kernel."""
        graph, (node, position) = self._graph, port
        fault = operand_fault(graph, node, position)
        if fault in ("weight-missing", "weight-axis"):
            return [self._quantize_weight(port, codes)]
        if fault == "per-channel-activation":
            pair = pair_before(graph, node.input(position))
            group = self.group_of(pair.dq) if pair else None
            return [self.regroup(pair.dq, group.as_per_tensor())] if pair and group else []
        if fault == "dq-outside" and (pair := pair_before(graph, node.input(position))):
            group, edges = self.group_of(pair.dq), self.lowered.edges_at(port)
            if not group or not edges or pair.dq.output != node.input(position):
                return [_IMPOSSIBLE]
            return [Step(edges, self._new_quantizer(edges[0], group), [node], adds_pair=True)]
        return self.quantize(node.input(position), [port], codes) if fault else []

    def complete_attention(self, block: Attention) -> list[Step]:
        """Give an attention block exactly the pairs that a fused 8-bit kernel takes."""
        graph = self._graph
        pairs = (pair_before(graph, node.input(i)) for node, i in block.operands)
        codes = next((self.format_like(pair.dq) for pair in pairs if pair), None) or self.format
        steps = self.remove_inner_pairs(block)
        steps += [step for port in block.operands for step in self.complete_operand(port, codes)]
        result = block.context.output
        if not quantizers_of(graph, result, ops.COMMUTING):
            steps += self.quantize(result, ports_reading(graph, result), codes)
        return steps

    def quantize(
        self,
        tensor: str,
        ports: Sequence[Port],
        codes: Format | None = None,
        lenders: Sequence[Node] = (),
    ) -> list[Step]:
        """Let `ports` read `tensor` through a pair. There is no step if they do already.

        The tensor's own pair comes first, then the group of one on the same values or of one of
        `lenders`, and last a new group that is yet to be calibrated.
        """
        graph, plan, codes = self._graph, self._plan, codes or self.format
        edges = [edge for port in ports for edge in self.lowered.edges_at(port)]
        nodes, writer = [node for node, _ in ports], graph.producers.get(tensor)
        if not edges or (writer and writer.op in ops.DEQUANTIZE and self._lends(writer, codes)):
            return []
        for q in quantizers_of(graph, tensor, frozenset()):
            dqs = [user for user in graph.users(q.output) if user.op in ops.DEQUANTIZE]
            if dqs and self._lends(q, codes) and len(dqs) == len(graph.users(q.output)):
                return [Step(edges, self.lowered.quantizer_of(q), [dqs[0], *nodes], adds_pair=True)]
        if any(edge in plan.smoothing for edge in edges):
            return [_IMPOSSIBLE]  # Its range is not that of its tensor.
        root = origin(graph, tensor, ops.SAME_VALUES)
        same = root.output if root and len(root.outputs) == 1 else tensor
        donors = [*lenders, *quantizers_of(graph, same, ops.SAME_VALUES)]
        if upstream := pair_before(graph, tensor, ops.WITHIN_RANGE):
            donors.append(upstream.dq)
        groups = filter(None, (self._lends(node, codes) for node in donors))
        group = max(groups, key=lambda group: group.largest_scale, default=ScaleGroup(codes))
        return [Step(edges, self._new_quantizer(edges[0], group), nodes, adds_pair=True)]

    def _lends(self, node: Node, codes: Format) -> ScaleGroup | None:
        """Return the group of a Q or DQ, if a new activation's pair can join it."""
        group = self.group_of(node)
        return group if group and group.format == codes and group.is_per_tensor else None

    def _quantize_weight(self, port: Port, codes: Format) -> Step:
        graph, plan, axis = self._graph, self._plan, output_axis(self._graph, *port)
        tensor = port[0].input(port[1])
        writer = graph.producers.get(tensor)
        if writer and writer.op == "Transpose" and graph.sole_user(tensor):
            # PyTorch transposes a Linear's weight, and the pair goes ahead of that Transpose.
            order = writer.attrs.get("perm") or range(len(graph.shape(tensor) or ()))[::-1]
            if axis < len(order):
                port, axis, tensor = (writer, 0), order[axis], writer.input(0)
        old, edges = pair_before(graph, tensor, ops.CAST), self.lowered.edges_at(port)
        if not edges or not graph.is_constant(tensor) or (pair_before(graph, tensor) and not old):
            return _IMPOSSIBLE
        edge = plan.quantized_ahead(edges[0]) or edges[0]
        values = plan.adjusted(edge, plan.constant(plan.model.tensor(edge)))
        group = ScaleGroup(codes, axis=axis if self._per_channel else None)
        quantizer = self._new_quantizer(edge, group.fitted_to(values, plan.float_type(edge)))
        return Step([edge], quantizer, [port[0], *(old.nodes if old else ())], adds_pair=True)

    def _new_quantizer(self, edge: Edge, group: ScaleGroup) -> Quantizer:
        return Quantizer(self._plan.model.tensor(edge), group, self._plan.float_type(edge))

    # Changing and removing pairs

    def regroup(self, node: Node, group: ScaleGroup) -> Step:
        """Put the pair that a Q or DQ belongs to in another scale group."""
        quantizer = self.lowered.quantizer_of(node)
        site = quantizer and self.lowered.site_of(quantizer)
        if not quantizer or not site:
            return _IMPOSSIBLE
        edges, readers = self._plan.edges[quantizer], site.readers(self._graph)
        return Step(edges, in_group(quantizer, group), site.nodes, readers=readers)

    def remove(self, pair: Pair, ports: Sequence[Port] = ()) -> Step:
        """Let `ports`, or else all of a pair's readers, read float values in its place."""
        graph, lowered, dq = self._graph, self.lowered, pair.dq
        quantizer = lowered.quantizer_of(dq)
        site = quantizer and lowered.site_of(quantizer)
        if not quantizer or not site:
            return _IMPOSSIBLE
        every, edges = ports_reading(graph, dq.output), self._plan.edges[quantizer]
        is_shared = 0 < len(ports) < len(every) + (dq.output in graph.outputs)
        if is_shared or site.dqs[1:]:
            wanted = {edge for port in ports or every for edge in lowered.edges_at(port)}
            wanted |= set() if ports else {Edge(lowered.source_key(dq), 0)}
            edges = [edge for edge in edges if edge in wanted]
        return Step(
            edges,
            nodes=[*pair.nodes, *(node for node, _ in ports)],
            shared=pair.nodes if is_shared else (),
            readers=() if ports else destinations(graph, dq.output, ops.COMMUTING),
        )

    def remove_idle(self, qdq: Sequence[Node]) -> list[Step]:
        """Remove the pairs of these Q and DQ nodes, except those that a Conv or MatMul reads."""
        graph = self._graph
        dqs = {node.id: node for node in qdq if node.op in ops.DEQUANTIZE}
        for q in (node for node in qdq if node.op in ops.QUANTIZE):
            dqs.update((dq.id, dq) for dq in dequantizers_of(graph, q))
        idle = (dq for dq in dqs.values() if not feeds_conv_matmul(graph, dq))
        return [self.remove(pair_of(graph, dq)) for dq in idle]

    def unquantize(self, ports: Sequence[Port]) -> list[Step]:
        """Remove every pair of these operands. onnxruntime repeats one around each Reshape."""
        graph, steps = self._graph, []
        for node, position in ports:
            pair = pair_before(graph, node.input(position))
            if pair and pair.dq.output == node.input(position):
                steps.append(self.remove(pair, [(node, position)]))
                is_shared = len(graph.users(pair.dq.output)) > 1
                pair = None if is_shared else pair_before(graph, pair.source)
            while pair and len(destinations(graph, pair.dq.output, ops.COMMUTING)) == 1:
                steps.append(self.remove(pair))
                pair = pair_before(graph, pair.source)
        return steps

    def remove_inner_pairs(self, block: Attention) -> list[Step]:
        """Remove what no fused kernel takes: pairs on scores and masks, or two on probabilities."""
        graph = self._graph
        inner = [node for node in block.before if node.op in ops.DEQUANTIZE]
        inner += [node for node in block.after if node.op in ops.DEQUANTIZE][:-1]
        for node in block.before:
            if node.op not in ops.QDQ:
                masks = (pair_before(graph, tensor, ops.CAST) for tensor in node.inputs)
                inner += [pair.dq for pair in masks if pair and pair.dq not in inner]
        return [self.remove(pair_of(graph, dq), self._ports_in(block, dq)) for dq in inner]

    def _ports_in(self, block: Attention, dq: Node) -> list[Port]:
        """Return the block's readers of a pair that also serves others, and else none."""
        ports = ports_reading(self._graph, dq.output)
        own = [port for port in ports if port[0] in block.nodes]
        return own if len(own) < len(ports) else []
