"""Turns each finding into edits, best first."""

from collections.abc import Callable, Iterator, Sequence

from trtregions.findings.checks import placement_sites
from trtregions.findings.lookups import requantizes_apart
from trtregions.findings.sites import Site
from trtregions.findings.tensors import float_skip, later_quantizers
from trtregions.graph import ops
from trtregions.graph.attention import Attention, attention_blocks
from trtregions.graph.node import Node
from trtregions.graph.walks import destinations, origin, ports_reading
from trtregions.match.attribution import Attribution
from trtregions.qdq.attention import fits_8_bits
from trtregions.qdq.formats import WRITABLE
from trtregions.qdq.pairs import (
    Pair,
    dequantizers_of,
    is_per_tensor,
    pair_before,
    pair_of,
    quantizers_of,
    stored_type,
)
from trtregions.qdq.precision import idle_quantizers, misplaced_pair
from trtregions.rewrite.placement import Placer
from trtregions.rewrite.steps import Edit, RemovePair, SetScale, largest_scale, narrow_kind

_OPERAND_EDITS = {
    "activation-missing": "add-pair",
    "weight-missing": "quantize-weight",
    "weight-axis": "requantize-weight",
    "per-channel-activation": "per-tensor-activation",
    "wrong-side": "move-pair",
}
# Sharing a scale costs the narrower tensor its low bits: at this ratio, three of them.
_MAX_SHARED_RATIO = 8
_MOST_SHARED_TRIES = 3
Choices = list[Edit]  # for one place: the first that helps is kept


class Remedies:
    def __init__(self, attribution: Attribution) -> None:
        self._attribution, self._graph = attribution, attribution.graph
        self._placer = Placer(self._graph)
        self._blocks = {block.softmax.id: block for block in attention_blocks(self._graph)}

    def all(self, with_idle_pairs: bool = True) -> Iterator[Choices]:
        handlers: dict[str, Callable[[Site], Iterator[Edit]]] = {
            "attention-not-fused": self._for_attention,
            "wasted-qdq": self._for_wasted,
            "broken-fusion": self._for_broken_fusion,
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
                yield [edit for edit in handlers[site.code](site) if edit.is_possible(self._graph)]
        for edit in (*self._float_attention(), *(self._idle_pairs() if with_idle_pairs else ())):
            if edit.is_possible(self._graph):
                yield [edit]

    def _for_wasted(self, site: Site) -> Iterator[Edit]:
        graph, node = self._graph, site.nodes[0]
        pairs = [pair for pair in self._attribution.expected(node).pairs if pair]
        kind = narrow_kind(graph, pairs[0].dq)
        if kind and site.cause in _OPERAND_EDITS:
            steps = [
                step for i in (0, 1) for step in self._placer.complete_operand((node, i), kind)
            ]
            if site.cause == "wrong-side":
                strays = (misplaced_pair(graph, tensor) for tensor in graph.activations(node))
                removals = [RemovePair(pair) for pair in strays if pair]
                yield Edit("move-pair", site.message, [node], [*removals, *steps])
                yield Edit("add-pair", site.message, [node], steps)
            else:
                yield Edit(_OPERAND_EDITS[site.cause], site.message, [node], steps)
        ports = [(node, position) for position in range(3 if node.op == "Attention" else 2)]
        yield Edit("return-to-float", site.message, [node], self._placer.unquantize(ports))

    def _for_attention(self, site: Site) -> Iterator[Edit]:
        if site.nodes[0].op in ops.COMPOSITE:
            return
        block = self._blocks[site.nodes[1].id]
        target = self._attribution.target_of(block.scores)
        may_fit = fits_8_bits(self._graph, block, WRITABLE[self._placer.kind], target) is not False
        if may_fit and site.cause in ("scores", "mixed", "output", "fp32", "unknown"):
            yield self._completion(site.message, block)
        # A pair between two MatMuls of one block is removed at the operand.
        removals = [*self._placer.inner_pairs(block), *self._placer.unquantize(block.operands)]
        yield Edit("attention-to-float", site.message, site.nodes, removals)

    def _float_attention(self) -> Iterator[Edit]:
        """A fused float block among fused 8-bit ones has probably lost its pairs."""
        attribution = self._attribution
        fused = [block for block in self._blocks.values() if attribution.is_fused(block)]
        if any(attribution.is_low_precision(block.scores) for block in fused):
            for block in fused:
                if not attribution.is_low_precision(block.scores):
                    reason = f"The attention around {block.softmax.name} is the odd one in float."
                    yield self._completion(reason, block)

    def _completion(self, reason: str, block: Attention) -> Edit:
        """Giving up on 8 bits is no answer to a lack of data, except to fuse attention."""
        about, steps = (
            [block.scores, block.softmax, block.context],
            self._placer.complete_attention(block),
        )
        return Edit("complete-attention", reason, about, steps, optional=True)

    def _for_broken_fusion(self, site: Site) -> Iterator[Edit]:
        """onnxruntime puts a pair after every operator, and the fusion needs all of them gone."""
        graph, qdq, node = self._graph, list(site.qdq), site.nodes[1]
        while users := destinations(graph, node.output, ops.QDQ | ops.CAST):
            is_residual = any(u.op == "Add" and len(graph.activations(u)) > 1 for u in users)
            if is_residual or any(user.op not in ops.EPILOGUE for user in users):
                break
            qdq += quantizers_of(graph, node.output)
            node = min(users, key=lambda user: graph.rank[user.id])
        if len(qdq) > len(site.qdq):
            yield self._removal(site.message, site.nodes, qdq)
        yield from self._for_stray(site)

    def _for_stray(self, site: Site) -> Iterator[Edit]:
        yield self._removal(site.message, site.nodes, site.qdq)

    def _removal(self, reason: str, about: Sequence[Node], qdq: Sequence[Node]) -> Edit:
        return Edit("remove-pair", reason, about, self._placer.removals(qdq), long_shot=True)

    def _for_residual(self, site: Site) -> Iterator[Edit]:
        graph, add = self._graph, site.nodes[0]
        found = float_skip(self._attribution, add)
        if not found:
            return
        conv, position = found
        shares_type = not requantizes_apart(self._attribution, conv)
        if shares_type and not later_quantizers(graph, add):
            return  # The result stays in float, so the skip would only be dequantized again.
        other = origin(graph, add.input(position), ops.UNARY_EPILOGUE)
        if shares_type and other and other.op in ops.CONV and graph.sole_user(add.input(position)):
            # Either of two convolutions can take the Add. The pair belongs on the shortcut.
            sizes = [graph.size(node.input(1)) or 0 for node in (conv, other)]
            position = 1 - position if sizes[0] < sizes[1] else position
        # An Add that has a kernel of its own needs both of its inputs in 8 bits.
        is_apart = self._attribution.kernel_of(add) is not self._attribution.kernel_of(conv)
        positions = (0, 1) if shares_type and is_apart else (position,)
        steps = [self._placer.quantize(add.input(i), [(add, i)]) for i in positions]
        yield Edit("quantize-residual", site.message, [add], steps, in_team=shares_type)

    def _for_scales(self, site: Site) -> Iterator[Edit]:
        graph = self._graph
        found = (pair_of(graph, n).q if n.op in ops.DEQUANTIZE else n for n in site.qdq)
        quantizers = [q for q in found if q]
        scales = [largest_scale(graph, q) or 0.0 for q in quantizers]
        are_alike = bool(scales) and 0 < max(scales) <= _MAX_SHARED_RATIO * min(scales)
        if are_alike and len({stored_type(graph, q) for q in quantizers}) == 1:
            # The largest scale clips nothing. Only data can show that a finer one is safe.
            for retry, shared in enumerate(sorted(set(scales), reverse=True)[:_MOST_SHARED_TRIES]):
                steps = [
                    SetScale(q, shared)
                    for q, scale in zip(quantizers, scales, strict=True)
                    if scale != shared or not is_per_tensor(graph, q)
                ]
                about = site.nodes or quantizers[:1]
                yield Edit("share-scale", site.message, about, steps, retry=retry)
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
            lenders = [pair.dq for pair in pairs if node.op == "Pad"]  # Its result has all values.
            ahead = self._placer.quantize(node.input(0), [(node, 0)], lenders=lenders)
            # TensorRT carries a DQ across a layout operator, but a pool needs both pairs.
            removals = [RemovePair(pair) for pair in pairs if node.op in ops.COMMUTING]
            yield Edit("move-pair", site.message, [node], [*removals, ahead])

    def _for_float_conv(self, site: Site) -> Iterator[Edit]:
        graph, (conv, reader) = self._graph, site.nodes
        if reader.op in ops.CONV_MATMUL or site.cause == "batch-norm":
            return
        if site.cause == "float-reader" and site.basis == "predicted":
            return  # The values stay in float from here on: a pair would cost accuracy for little.
        tensor = graph.activations(reader)[0]
        if site.cause == "activation":
            gate = graph.sole_user(reader.output)
            tensor = (
                gate.output
                if gate and gate.op == "Mul" and tensor in gate.inputs
                else reader.output
            )
        elif len(graph.activations(reader)) > 1:
            through = ops.POINTWISE | ops.COMMUTING
            tensor = next((t for t in reader.inputs if origin(graph, t, through) is conv), tensor)
        ports = [
            p for p in ports_reading(graph, tensor) if p[0].op not in ops.CONV_MATMUL | ops.QUANTIZE
        ]
        if ports and not pair_before(graph, tensor, ops.CAST):
            step = self._placer.quantize(tensor, ports)
            yield Edit(
                "add-pair", site.message, [conv, reader], [step], in_team=site.cause == "pool"
            )

    def _for_standalone(self, site: Site) -> Iterator[Edit]:
        graph = self._graph
        if not site.nodes:
            return
        node = site.nodes[0]
        if site.cause == "dequantize" and node.op in ops.POOL | ops.RESIZE:
            if (ports := ports_reading(graph, node.output)) and not quantizers_of(
                graph, node.output
            ):
                step = self._placer.quantize(node.output, ports)
                yield Edit("add-pair", site.message, [node], [step])
        elif site.cause == "quantize" and node.op in ops.POOL | ops.RESIZE | {"Pad"}:
            yield from self._move_ahead_of(node, site)
        yield from self._for_stray(site)

    def _idle_pairs(self) -> Iterator[Edit]:
        """Most of them cost nothing, which only a build can tell."""
        graph = self._graph
        for q in idle_quantizers(graph):
            reader = graph.users(dequantizers_of(graph, q)[0].output)[0]
            about = [origin(graph, q.input(0), ops.CAST) or q, reader]
            reason = f"No Conv or MatMul reads the pair {q.name}."
            yield self._removal(reason, about, [q])
