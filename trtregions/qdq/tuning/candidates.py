"""Turns each finding into edits, best first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from trtregions.graph import ops
from trtregions.graph.attention import Attention, attention_blocks
from trtregions.graph.model import Node
from trtregions.graph.quantization import (
    COMMUTING,
    Pair,
    dequantizers_of,
    destinations,
    is_per_tensor,
    origin,
    pair_before,
    pair_of,
    quantizers_of,
    stored_type,
)
from trtregions.match.kernels import Attribution
from trtregions.qdq.checks import placement_sites
from trtregions.qdq.checks.attention import is_fused
from trtregions.qdq.checks.tensors import float_skip
from trtregions.qdq.findings import Site
from trtregions.qdq.numerics import constant_value
from trtregions.qdq.operands import (
    feeds_matrix,
    idle_quantizers,
    misplaced_pair,
    operand_fault,
    operand_pairs,
    output_axis,
)
from trtregions.qdq.tuning.steps import (
    AddPair,
    Edit,
    Port,
    QuantizeWeight,
    RemovePair,
    ReusePair,
    SetScale,
    Step,
    largest_scale,
    narrow_kind,
    ports_reading,
)

_SAME_VALUES = ops.VIEW | ops.CAST | {"Transpose"}
# The output's values lie within the input's range, so a scale for the input covers them.
_WITHIN_RANGE = (ops.KEEPS_VALUES - {"Concat"}) | ops.CAST | {"Relu"}
_FIRST_OPSET_WITH_AXIS = 13
_OPERAND_EDITS = {
    "activation-missing": "add-pair",
    "weight-missing": "quantize-weight",
    "weight-axis": "requantize-weight",
    "per-channel-activation": "per-tensor-activation",
    "wrong-side": "move-pair",
}
Choices = list[Edit]  # for one place: the first that helps is kept


class Candidates:
    def __init__(self, attribution: Attribution) -> None:
        self._attribution, self._graph = attribution, attribution.graph
        graph = self._graph
        self._blocks = {block.softmax.id: block for block in attention_blocks(graph)}
        dqs = [node for node in graph.nodes if node.op in ops.DEQUANTIZE]
        kinds = Counter(filter(None, (narrow_kind(graph, dq) for dq in dqs)))
        self._kind = kinds.most_common(1)[0][0] if kinds else "int8"
        weights = [
            pair.dq
            for node in graph.nodes
            if node.op in ops.MATRIX and (pair := pair_before(graph, node.input(1)))
            if pair.dq.id not in graph.working
        ]
        # New weight pairs follow the style of those that the model has.
        self._per_channel = graph.opset >= _FIRST_OPSET_WITH_AXIS and not (
            weights and all(is_per_tensor(graph, dq) for dq in weights)
        )

    def all(self) -> Iterator[Choices]:
        handlers: dict[str, Callable[[Site], Iterator[Edit]]] = {
            "attention-not-fused": self._for_attention,
            "wasted-qdq": self._for_wasted,
            "broken-fusion": self._for_stray,
            "unquantized-residual": self._for_residual,
            "multiple-scales": self._for_scales,
            "extra-copy": self._for_scales,
            "conv-writes-float": self._for_float_conv,
            "standalone-qdq": self._for_standalone,
        }
        sites = placement_sites(self._attribution)
        unfused = {n.id for s in sites if s.code == "attention-not-fused" for n in s.nodes}
        for site in sites:
            if site.code == "wasted-qdq" and site.nodes[0].id in unfused:
                continue  # The block is mended as a whole.
            if site.code in handlers:
                yield [edit for edit in handlers[site.code](site) if self._is_possible(edit)]
        for edit in (*self._float_attention(), *self._idle_pairs()):
            if self._is_possible(edit):
                yield [edit]

    def _is_possible(self, edit: Edit) -> bool:
        for step in edit.steps:
            if isinstance(step, RemovePair) and not step.is_possible(self._graph):
                return False
            if (
                isinstance(step, QuantizeWeight)
                and constant_value(self._graph, step.source()) is None
            ):
                return False
        return bool(edit.steps)

    def _for_wasted(self, site: Site) -> Iterator[Edit]:
        graph, node = self._graph, site.nodes[0]
        pairs = [pair for pair in operand_pairs(graph, node) if pair]
        kind = narrow_kind(graph, pairs[0].dq)
        if kind and site.cause in _OPERAND_EDITS:
            steps = [step for i in (0, 1) for step in self._complete_operand((node, i), kind)]
            if site.cause == "wrong-side":
                strays = (misplaced_pair(graph, tensor) for tensor in graph.activations(node))
                removals = [RemovePair(pair) for pair in strays if pair]
                yield Edit("move-pair", site.message, [node], [*removals, *steps])
                yield Edit("add-pair", site.message, [node], steps)
            else:
                yield Edit(_OPERAND_EDITS[site.cause], site.message, [node], steps)
        yield Edit(
            "return-to-float", site.message, [node], self._unquantize([(node, 0), (node, 1)])
        )

    def _complete_operand(self, port: Port, kind: str) -> list[Step]:
        graph, (node, position) = self._graph, port
        fault = operand_fault(graph, node, position)
        pair = pair_before(graph, node.input(position))
        if fault in ("weight-missing", "weight-axis"):
            return [self._quantize_weight(port, kind)]
        if fault == "per-channel-activation":
            scale = largest_scale(graph, pair.dq) if pair else None
            return [SetScale(pair.q, scale)] if pair and pair.q and scale else []
        return [self._quantize(node.input(position), [port], kind)] if fault else []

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

    def _quantize(self, tensor: str, ports: Sequence[Port], kind: str) -> Step:
        """Prefers the tensor's own pair, then a scale that fits its values, then calibration."""
        graph = self._graph
        for q in quantizers_of(graph, tensor, frozenset()):
            for dq in graph.users(q.output):
                if dq.op in ops.DEQUANTIZE and self._lends_scale(q, kind):
                    return ReusePair(dq, ports)
        maker = graph.producers.get(tensor)
        root = origin(graph, tensor, _SAME_VALUES) if maker else None
        same = root.output if root and len(root.outputs) == 1 else tensor
        donors = quantizers_of(graph, same, _SAME_VALUES)
        if upstream := pair_before(graph, tensor, _WITHIN_RANGE):
            donors.append(upstream.dq)
        scales = [largest_scale(graph, node) for node in donors if self._lends_scale(node, kind)]
        return AddPair(tensor, ports, kind, max(filter(None, scales), default=None))

    def _lends_scale(self, node: Node, kind: str) -> bool:
        return stored_type(self._graph, node) == kind and is_per_tensor(self._graph, node)

    def _unquantize(self, ports: Sequence[Port]) -> list[Step]:
        """onnxruntime repeats a pair around each Reshape, so an operand can have several."""
        graph = self._graph
        steps: list[Step] = []
        for node, position in ports:
            pair = pair_before(graph, node.input(position))
            if pair and pair.dq.output == node.input(position):
                steps.append(RemovePair(pair, [(node, position)]))
                is_shared = len(graph.users(pair.dq.output)) > 1
                pair = None if is_shared else pair_before(graph, pair.source)
            while pair and len(destinations(graph, pair.dq.output, COMMUTING)) == 1:
                steps.append(RemovePair(pair))
                pair = pair_before(graph, pair.source)
        return steps

    def _for_attention(self, site: Site) -> Iterator[Edit]:
        block = self._blocks[site.nodes[1].id]
        if site.cause in ("scores", "mixed", "output", "fp32", "unknown"):
            yield Edit("complete-attention", site.message, site.nodes, self._complete(block))
        # A pair between two products of one block is removed at the operand.
        removals = [*self._inner_pairs(block), *self._unquantize(block.operands)]
        yield Edit("attention-to-float", site.message, site.nodes, removals)

    def _inner_pairs(self, block: Attention) -> list[Step]:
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

    def _complete(self, block: Attention) -> list[Step]:
        graph = self._graph
        pairs = (pair_before(graph, node.input(i)) for node, i in block.operands)
        kind = next((narrow_kind(graph, pair.dq) for pair in pairs if pair), None) or self._kind
        steps = self._inner_pairs(block)
        steps += [step for port in block.operands for step in self._complete_operand(port, kind)]
        result = block.context.output
        if not quantizers_of(graph, result, COMMUTING) and (ports := ports_reading(graph, result)):
            steps.append(self._quantize(result, ports, kind))
        return steps

    def _float_attention(self) -> Iterator[Edit]:
        """A fused float block among fused 8-bit ones has probably lost its pairs."""
        attribution = self._attribution
        fused = [block for block in self._blocks.values() if is_fused(attribution, block)]
        if any(attribution.is_low_precision(block.scores) for block in fused):
            for block in fused:
                if not attribution.is_low_precision(block.scores):
                    reason = f"The attention around {block.softmax.name} is the odd one in float."
                    about = [block.scores, block.softmax, block.context]
                    yield Edit("complete-attention", reason, about, self._complete(block))

    def _for_stray(self, site: Site) -> Iterator[Edit]:
        yield Edit("remove-pair", site.message, site.nodes, self._removals(site.qdq))

    def _removals(self, qdq: Sequence[Node]) -> list[Step]:
        graph = self._graph
        dqs = {n.id: n for n in qdq if n.op in ops.DEQUANTIZE}
        dqs.update(
            (d.id, d) for q in qdq if q.op in ops.QUANTIZE for d in dequantizers_of(graph, q)
        )
        return [
            RemovePair(pair_of(graph, dq)) for dq in dqs.values() if not feeds_matrix(graph, dq)
        ]

    def _for_residual(self, site: Site) -> Iterator[Edit]:
        add = site.nodes[0]
        if found := float_skip(self._attribution, add):
            step = self._quantize(add.input(found[1]), [(add, found[1])], self._kind)
            yield Edit("quantize-residual", site.message, [add], [step])

    def _for_scales(self, site: Site) -> Iterator[Edit]:
        graph = self._graph
        found = (pair_of(graph, n).q if n.op in ops.DEQUANTIZE else n for n in site.qdq)
        quantizers = [q for q in found if q]
        scales = [largest_scale(graph, q) or 0.0 for q in quantizers]
        if scales and all(scales) and len({stored_type(graph, q) for q in quantizers}) == 1:
            steps = [
                SetScale(q, max(scales))
                for q, scale in zip(quantizers, scales, strict=True)
                if scale < max(scales) or not is_per_tensor(graph, q)
            ]
            yield Edit("share-scale", site.message, site.nodes or quantizers[:1], steps)
        if site.nodes and site.nodes[0].op == "Split":
            yield from self._move_ahead_of(site.nodes[0], site)

    def _move_ahead_of(self, node: Node, site: Site) -> Iterator[Edit]:
        graph = self._graph
        pairs = [
            Pair(q, dq)
            for tensor in node.outputs
            for q in quantizers_of(graph, tensor, frozenset())
            for dq in dequantizers_of(graph, q)
        ]
        if pairs and not pair_before(graph, node.input(0)):
            ahead = self._quantize(node.input(0), [(node, 0)], self._kind)
            # TensorRT carries a DQ across a layout operator, but a pool needs both pairs.
            removals = [RemovePair(pair) for pair in pairs if node.op in COMMUTING]
            yield Edit("move-pair", site.message, [node], [*removals, ahead])

    def _for_float_conv(self, site: Site) -> Iterator[Edit]:
        graph, (conv, reader) = self._graph, site.nodes
        if reader.op in ops.MATRIX or site.cause == "batch-norm":
            return
        tensor = graph.activations(reader)[0]
        if site.cause == "activation":
            gate = graph.sole_user(reader.output)
            tensor = (
                gate.output
                if gate and gate.op == "Mul" and tensor in gate.inputs
                else reader.output
            )
        elif len(graph.activations(reader)) > 1:
            through = ops.POINTWISE | COMMUTING
            tensor = next((t for t in reader.inputs if origin(graph, t, through) is conv), tensor)
        ports = [
            p for p in ports_reading(graph, tensor) if p[0].op not in ops.MATRIX | ops.QUANTIZE
        ]
        if ports and not pair_before(graph, tensor, ops.CAST):
            step = self._quantize(tensor, ports, self._kind)
            yield Edit("add-pair", site.message, [conv, reader], [step])

    def _for_standalone(self, site: Site) -> Iterator[Edit]:
        graph = self._graph
        if not site.nodes:
            return
        node = site.nodes[0]
        if site.cause == "dequantize" and node.op in ops.POOL | ops.RESIZE:
            if (ports := ports_reading(graph, node.output)) and not quantizers_of(
                graph, node.output
            ):
                step = self._quantize(node.output, ports, self._kind)
                yield Edit("add-pair", site.message, [node], [step])
        elif site.cause == "quantize" and node.op in ops.POOL | ops.RESIZE:
            yield from self._move_ahead_of(node, site)
        yield from self._for_stray(site)

    def _idle_pairs(self) -> Iterator[Edit]:
        """Most of them cost nothing, which only a build can tell."""
        graph = self._graph
        for q in idle_quantizers(graph):
            reader = graph.users(dequantizers_of(graph, q)[0].output)[0]
            about = [origin(graph, q.input(0), ops.CAST) or q, reader]
            reason = f"No convolution or product reads the pair {q.name}."
            yield Edit("remove-pair", reason, about, self._removals([q]))
