"""Chooses the layers of a float model that are worth quantizing, and says why others are not."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping

from trtregions.cost.gains import Gains
from trtregions.cost.totals import Costs
from trtregions.findings.lookups import converters, homes
from trtregions.graph import dtypes, ops
from trtregions.graph.attention import Attention, attention_blocks
from trtregions.graph.node import Node
from trtregions.graph.walks import destinations
from trtregions.match.attribution import Attribution
from trtregions.plan.lower import outline
from trtregions.plan.plan import Plan, Reason
from trtregions.predict.deployed import predicted
from trtregions.qdq.attention import fits_8_bits, is_shared
from trtregions.qdq.formats import Format
from trtregions.qdq.pairs import pair_before
from trtregions.qdq.precision import lacks_a_kernel
from trtregions.search.kernel_edges import KernelEdges
from trtregions.targets import facts
from trtregions.targets.target import Target

_SLIGHT_SHARE = 0.01  # of the multiply-adds
_TEXTS = {
    "protected": "--keep protects them.",
    "no-kernel": "The target has no fast 8-bit kernel for them.",
    "not-constant": "Their weights are computed, or they do not compute in float.",
    "no-range": "The calibration cache has no range for their input.",
    "plugin": "They lie behind a plugin that onnxruntime cannot run, so nothing calibrates them.",
    "attention": "They are attention that no fused 8-bit kernel is known to take.",
    "no-weights": "They have no weights, and --precision int4 quantizes no activation of a MatMul.",
    "single-query": "They are attention for a single query, which 8 bits make no faster.",
    "not-faster": "With the conversions around them, they are estimated to be no faster in 8 bits.",
}
REASONS = {cause: Reason(cause, text) for cause, text in _TEXTS.items()}


class Placement:
    """Makes a float plan into one that is quantized for a target, and is yet to be calibrated."""

    def __init__(
        self,
        plan: Plan,
        largest_shapes: Mapping[str, tuple[int, ...]],
        target: Target,
        codes: Format,
        protected: Container[str],
        lacks_range: Callable[[str], str | None],
    ) -> None:
        """`lacks_range` gives the cause, if any, for which a tensor cannot be calibrated."""
        self._graph, self._target, self._codes = plan.graph, target, codes.in_8_bits
        self._weight_only = frozenset() if codes.covers_activations else ops.MATMUL
        self._largest = plan.graph.with_input_shapes(largest_shapes)
        self._protected, self._lacks_range = protected, lacks_range
        self._edges = KernelEdges(
            plan, target, self._codes, protected, lambda t: not lacks_range(t)
        )
        self._layers = plan.graph.working_nodes(ops.CONV_MATMUL)
        self._blocks = attention_blocks(plan.graph)

    def plan(self) -> Plan:
        """Quantize every layer that can be, except the kinds that are estimated not to pay."""
        found = ((layer.key, self._why_not(layer)) for layer in self._layers)
        best = self._placed({key: REASONS[cause] for key, cause in found if cause})
        if self._target.compiler == "rtx":
            return best  # Only classic TensorRT's conversions can be predicted.
        lowered = outline(best)
        engine = predicted(lowered.graph, self._target)
        for layers, share in _doubtful_layers(engine):
            slow = dict.fromkeys(map(lowered.source_key, layers), REASONS["not-faster"])
            trial = self._placed({**slow, **best.float_reasons})
            if len(trial.float_reasons) < len(self._layers):
                other = predicted(outline(trial).graph, self._target)
                if _is_faster(other, engine, share):
                    best, engine = trial, other
        return best

    def trimmed(self, plan: Plan) -> Plan:
        """Take from a plan the pairs that served only the layers that it now leaves in float."""
        wanted = self._placed(dict(plan.float_reasons))
        orphans = {edge: None for edge in plan.quantizers if edge not in wanted.quantizers}
        return plan.assign(orphans).explain(wanted.float_reasons) if orphans else plan

    def _placed(self, causes: dict[str, Reason]) -> Plan:
        """Quantize the layers that have no cause to stay in float. Attention goes whole or not."""
        for block in self._blocks:
            keys = block.scores.key, block.context.key
            own = next((causes[key] for key in keys if key in causes), None)
            if cause := own or self._why_not_attention(block, causes):
                causes |= dict.fromkeys(keys, cause)
        layers = [layer for layer in self._layers if layer.key not in causes]
        return self._edges.around(layers, self._weight_only).explain(causes)

    def _why_not_attention(self, block: Attention, causes: Container[str]) -> Reason | None:
        if block.lengths(self._graph)[0] == 1:
            return REASONS["single-query"]
        return None if self._is_fused(block, causes) else REASONS["attention"]

    def _why_not(self, layer: Node) -> str | None:
        graph, operands = self._graph, layer.inputs[:2]
        activations = [tensor for tensor in operands if not graph.is_constant(tensor)]
        if layer.key in self._protected:
            return "protected"
        if "plugin" in (lacks := list(map(self._lacks_range, activations))):
            return "plugin"
        if (
            graph.dtype(layer.output) not in dtypes.FLOAT - {"fp64"}
            or not all(map(graph.is_activation, activations))
            or (layer.op in ops.CONV and activations != [layer.input(0)])
        ):
            return "not-constant"
        if layer.op in self._weight_only and len(activations) == 2:
            return "no-weights"
        if lacks_a_kernel(graph, layer, self._codes.dtype, self._target) or self._is_padded(layer):
            return "no-kernel"
        return next(filter(None, lacks), None)

    def _is_padded(self, layer: Node) -> bool:
        """Tell whether a convolution's kernel would mostly multiply zeros."""
        outputs, per_group, *_ = *(self._graph.shape(layer.input(1)) or ()), None, None
        if layer.op not in ops.CONV or not outputs or not per_group:
            return False
        channels = facts.CHANNEL_GROUPS[self._codes.dtype]
        is_ragged = bool(per_group % channels)
        if facts.kernels_for(self._codes.dtype).needs_whole_channel_groups:
            return is_ragged or bool(outputs % channels)
        is_grouped = layer.attrs.get("group", 1) > 1
        return is_grouped and is_ragged and bool(self._target.ask(facts.PADS_GROUPS))

    def _is_fused(self, block: Attention, causes: Container[str]) -> bool:
        """Tell whether a fused 8-bit kernel takes a block, also at its largest shapes."""
        graph = self._largest
        if not fits_8_bits(graph, block, self._codes, self._target):
            return False
        if any(node.key in self._protected for node in block.nodes):
            return False
        if any(node.op not in ops.VIEW | ops.CAST for node in block.after):
            return False  # Only the float kernel takes a guard against NaN.
        # The kernel keeps the scores to itself, and writes 8 bits for the layer after it.
        readers = destinations(graph, block.context.output, ops.COMMUTING)
        return (
            not is_shared(graph, block)
            and bool(readers)
            and all(r.op in ops.CONV_MATMUL and r.key not in causes for r in readers)
        )


def _doubtful_layers(engine: Attribution) -> list[tuple[list[Node], float]]:
    """Return the layers that gain less than their Q costs, by kind, with their share of work."""
    graph, costs, gains = engine.graph, Costs.of(engine), Gains(engine)
    kinds: dict[Hashable, list[Node]] = defaultdict(list)
    for layer in filter(engine.is_low_precision, graph.working_nodes(ops.CONV_MATMUL)):
        pairs = filter(None, (pair_before(graph, t) for t in graph.activations(layer)))
        own = converters(engine, [pair.q for pair in pairs if pair.q])
        if (gains.saved_ms([layer]) or 0) <= sum(map(costs.ms, own)):
            is_vector = graph.size(layer.output) in (graph.shape(layer.output) or ())
            kinds[layer.op, layer.attrs.get("group", 1) > 1, is_vector, bool(own)].append(layer)
    total = sum(work.macs or 0 for work in costs.works) or 1
    return [
        (
            own,
            sum(costs.works[k.id].macs or 0 for k in homes(engine, own)) / total,
        )
        for own in kinds.values()
    ]


def _is_faster(a: Attribution, b: Attribution, share: float) -> bool:
    """Tell whether `a` is estimated to be faster, where they differ in this share of the work.

    A saved launch counts for little at a larger batch, so alone it decides only small layers.
    """
    costs = Costs.of(a)
    first, second = costs.estimated_ms(), Costs.of(b).estimated_ms()
    if first is None or second is None or first >= second:
        return False
    launches = costs.launch_ms * (len(a.kernels) - len(b.kernels))
    return share < _SLIGHT_SHARE or first - launches < second
