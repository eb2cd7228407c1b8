"""The steps that give an operand, a tensor or an attention block its pairs, or take them away.

It reads the graph alone, so placing a pair needs no engine.
"""

from collections import Counter
from collections.abc import Sequence

from trtregions.graph import ops
from trtregions.graph.attention import Attention
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import Port, destinations, origin, ports_reading
from trtregions.qdq.pairs import (
    dequantizers_of,
    is_per_tensor,
    pair_before,
    pair_of,
    quantizers_of,
    stored_type,
)
from trtregions.qdq.precision import feeds_conv_matmul, operand_fault, output_axis
from trtregions.rewrite.editor import FIRST_OPSET_WITH_AXIS
from trtregions.rewrite.steps import (
    AddPair,
    QuantizeWeight,
    RemovePair,
    ReusePair,
    SetScale,
    Step,
    largest_scale,
    narrow_kind,
)


class Placer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        dqs = [node for node in graph.nodes if node.op in ops.DEQUANTIZE]
        kinds = Counter(filter(None, (narrow_kind(graph, dq) for dq in dqs)))
        self.kind = kinds.most_common(1)[0][0] if kinds else "int8"
        weights = [
            pair.dq
            for node in graph.nodes
            if node.op in ops.CONV_MATMUL and (pair := pair_before(graph, node.input(1)))
            if pair.dq.id not in graph.working
        ]
        # New weight pairs follow the style of those that the model has.
        self._per_channel = graph.opset >= FIRST_OPSET_WITH_AXIS and not (
            weights and all(is_per_tensor(graph, dq) for dq in weights)
        )

    def complete_operand(self, port: Port, kind: str) -> list[Step]:
        graph, (node, position) = self._graph, port
        fault = operand_fault(graph, node, position)
        pair = pair_before(graph, node.input(position))
        if fault in ("weight-missing", "weight-axis"):
            return [self._quantize_weight(port, kind)]
        if fault == "per-channel-activation":
            scale = largest_scale(graph, pair.dq) if pair else None
            return [SetScale(pair.q, scale)] if pair and pair.q and scale else []
        return [self.quantize(node.input(position), [port], kind)] if fault else []

    def _quantize_weight(self, port: Port, kind: str) -> Step:
        """PyTorch transposes a Linear's weight, and the pair goes ahead of that Transpose."""
        graph, axis = self._graph, output_axis(self._graph, *port)
        tensor = port[0].input(port[1])
        maker = graph.producers.get(tensor)
        if maker and maker.op == "Transpose" and graph.sole_user(tensor):
            order = maker.attrs.get("perm") or range(len(graph.shape(tensor) or ()))[::-1]
            if axis < len(order):
                port, axis, tensor = (maker, 0), order[axis], maker.input(0)
        old = pair_before(graph, tensor, ops.CAST)
        return QuantizeWeight(port, old, axis if self._per_channel else None, kind)

    def quantize(
        self,
        tensor: str,
        ports: Sequence[Port],
        kind: str | None = None,
        lenders: Sequence[Node] = (),
    ) -> Step:
        """Prefers the tensor's own pair, then a scale that fits its values, then calibration."""
        graph, kind = self._graph, kind or self.kind
        for q in quantizers_of(graph, tensor, frozenset()):
            for dq in graph.users(q.output):
                if dq.op in ops.DEQUANTIZE and self._lends_scale(q, kind):
                    return ReusePair(dq, ports)
        maker = graph.producers.get(tensor)
        root = origin(graph, tensor, ops.SAME_VALUES) if maker else None
        same = root.output if root and len(root.outputs) == 1 else tensor
        donors = [*lenders, *quantizers_of(graph, same, ops.SAME_VALUES)]
        if upstream := pair_before(graph, tensor, ops.WITHIN_RANGE):
            donors.append(upstream.dq)
        scales = [largest_scale(graph, node) for node in donors if self._lends_scale(node, kind)]
        return AddPair(tensor, ports, kind, max(filter(None, scales), default=None))

    def _lends_scale(self, node: Node, kind: str) -> bool:
        return stored_type(self._graph, node) == kind and is_per_tensor(self._graph, node)

    def unquantize(self, ports: Sequence[Port]) -> list[Step]:
        """onnxruntime repeats a pair around each Reshape, so an operand can have several."""
        graph = self._graph
        steps: list[Step] = []
        for node, position in ports:
            pair = pair_before(graph, node.input(position))
            if pair and pair.dq.output == node.input(position):
                steps.append(RemovePair(pair, [(node, position)]))
                is_shared = len(graph.users(pair.dq.output)) > 1
                pair = None if is_shared else pair_before(graph, pair.source)
            while pair and len(destinations(graph, pair.dq.output, ops.COMMUTING)) == 1:
                steps.append(RemovePair(pair))
                pair = pair_before(graph, pair.source)
        return steps

    def inner_pairs(self, block: Attention) -> list[Step]:
        """Pairs that no fused kernel takes: on the scores, the mask, or twice on probabilities."""
        graph = self._graph
        inner = [node for node in block.before if node.op in ops.DEQUANTIZE]
        inner += [node for node in block.after if node.op in ops.DEQUANTIZE][:-1]
        for node in block.before:
            if node.op not in ops.QDQ:
                masks = (pair_before(graph, tensor, ops.CAST) for tensor in node.inputs)
                inner += [pair.dq for pair in masks if pair and pair.dq not in inner]
        return [RemovePair(pair_of(graph, dq), self._ports_in(block, dq)) for dq in inner]

    def _ports_in(self, block: Attention, dq: Node) -> list[Port]:
        """Empty, for all readers, unless the pair also serves another block."""
        ports = ports_reading(self._graph, dq.output)
        own = [port for port in ports if port[0] in block.nodes]
        return own if len(own) < len(ports) else []

    def complete_attention(self, block: Attention) -> list[Step]:
        graph = self._graph
        pairs = (pair_before(graph, node.input(i)) for node, i in block.operands)
        kind = next((narrow_kind(graph, pair.dq) for pair in pairs if pair), None) or self.kind
        steps = self.inner_pairs(block)
        steps += [step for port in block.operands for step in self.complete_operand(port, kind)]
        result = block.context.output
        if not quantizers_of(graph, result, ops.COMMUTING) and (
            ports := ports_reading(graph, result)
        ):
            steps.append(self.quantize(result, ports, kind))
        return steps

    def removals(self, qdq: Sequence[Node]) -> list[Step]:
        graph = self._graph
        dqs = {n.id: n for n in qdq if n.op in ops.DEQUANTIZE}
        dqs.update(
            (d.id, d) for q in qdq if q.op in ops.QUANTIZE for d in dequantizers_of(graph, q)
        )
        return [
            RemovePair(pair_of(graph, dq))
            for dq in dqs.values()
            if not feeds_conv_matmul(graph, dq)
        ]
