"""Which layers of a float model are worth quantizing for a target, and why the others are not."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

from trtregions.cost.estimate import FITTED
from trtregions.cost.gains import Gains
from trtregions.cost.totals import Costs
from trtregions.findings.lookups import converters, homes
from trtregions.graph import dtypes, ops
from trtregions.graph.attention import Attention, attention_blocks
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import destinations
from trtregions.match.attribution import Attribution
from trtregions.optimize.borders import Borders
from trtregions.predict.deployed import predicted
from trtregions.qdq.attention import fits_8_bits, is_shared
from trtregions.qdq.channels import is_constant
from trtregions.qdq.formats import WRITABLE
from trtregions.qdq.pairs import pair_before
from trtregions.qdq.precision import lacks_a_kernel
from trtregions.rewrite.versions import Version
from trtregions.targets import facts
from trtregions.targets.target import Target

_SLIGHT_SHARE = 0.01  # of the multiply-adds
REASONS = {
    "protected": "--keep protects them.",
    "no-kernel": "The target has no fast 8-bit kernel for them.",
    "not-constant": "Their weights are computed, or they do not compute in float.",
    "no-range": "The calibration cache has no range for their input.",
    "attention": "They are attention that no fused 8-bit kernel is known to take.",
    "not-faster": "With the conversions around them, they are estimated to be no faster in 8 bits.",
}


class Placement(NamedTuple):
    version: Version  # with scales that are yet to be calibrated
    causes: dict[str, str]  # a key of REASONS for each layer that stays in float, by name


class Selection:
    def __init__(
        self,
        model: Version,
        largest: Graph,
        target: Target,
        kind: str,
        protected: Collection[str],
        has_range: Callable[[str], bool],
    ) -> None:
        """`largest` is the graph at the largest input sizes that it will be built for."""
        self._graph, self._largest, self._target, self._kind = model.graph, largest, target, kind
        self._protected, self._has_range = protected, has_range
        self._borders = Borders(model, target, kind, protected, has_range)
        self._layers = model.graph.working_nodes(ops.CONV_MATMUL)
        self._blocks = attention_blocks(model.graph)

    def placement(self) -> Placement:
        found = ((layer.name, self._obstacle(layer)) for layer in self._layers)
        best = self._placed({name: cause for name, cause in found if cause})
        if self._target.compiler == "rtx":
            return best  # Only classic TensorRT's conversions can be predicted.
        engine = predicted(best.version.graph, self._target)
        for names, share in _suspects(engine):
            trial = self._placed(dict.fromkeys(names, "not-faster") | best.causes)
            if len(trial.causes) < len(self._layers):
                other = predicted(trial.version.graph, self._target)
                if _is_faster(other, engine, share):
                    best, engine = trial, other
        return best

    def _placed(self, causes: dict[str, str]) -> Placement:
        for block in self._blocks:
            names = block.scores.name, block.context.name
            own = next((causes[name] for name in names if name in causes), None)
            if cause := own or (None if self._is_fused(block, causes) else "attention"):
                causes |= dict.fromkeys(names, cause)
        chosen = [layer for layer in self._layers if layer.name not in causes]
        return Placement(self._borders.around(chosen), causes)

    def _obstacle(self, layer: Node) -> str | None:
        graph, operands = self._graph, layer.inputs[:2]
        activations = [tensor for tensor in operands if not is_constant(graph, tensor)]
        if layer.name in self._protected:
            return "protected"
        if (
            graph.dtype(layer.output) not in dtypes.FLOAT - {"fp64"}
            or not all(map(graph.is_activation, activations))
            or (layer.op in ops.CONV and activations != [layer.input(0)])
        ):
            return "not-constant"
        if lacks_a_kernel(graph, layer, self._kind, self._target) or self._is_padded(layer):
            return "no-kernel"
        return None if all(map(self._has_range, activations)) else "no-range"

    def _is_padded(self, layer: Node) -> bool:
        """Whether the kernel would mostly multiply zeros."""
        outputs, per_group, *_ = *(self._graph.shape(layer.input(1)) or ()), None, None
        if layer.op not in ops.CONV or not outputs or not per_group:
            return False
        is_ragged = bool(per_group % facts.CHANNEL_GROUPS[self._kind])
        if self._kind == "fp8":
            return is_ragged or bool(outputs % facts.CHANNEL_GROUPS["fp8"])
        is_grouped = layer.attrs.get("group", 1) > 1
        return is_grouped and is_ragged and bool(self._target.ask(facts.PADS_GROUPS))

    def _is_fused(self, block: Attention, causes: dict[str, str]) -> bool:
        graph = self._largest
        if not fits_8_bits(graph, block, WRITABLE[self._kind], self._target):
            return False
        if any(node.name in self._protected for node in block.nodes):
            return False
        if any(node.op not in ops.VIEW | ops.CAST for node in block.after):
            return False  # Only the float kernel takes a guard against NaN.
        # The kernel keeps the scores to itself, and writes 8 bits for the layer after it.
        readers = destinations(graph, block.context.output, ops.COMMUTING)
        return (
            not is_shared(graph, block)
            and bool(readers)
            and all(r.op in ops.CONV_MATMUL and r.name not in causes for r in readers)
        )


def _suspects(engine: Attribution) -> list[tuple[list[str], float]]:
    """Layers that gain less than their Q costs, by kind, with their share of the multiply-adds."""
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
            [n.name for n in own],
            sum(costs.works[k.id].macs or 0 for k in homes(engine, own)) / total,
        )
        for own in kinds.values()
    ]


def _is_faster(a: Attribution, b: Attribution, share: float) -> bool:
    """A saved launch counts for little at a larger batch, so alone it decides only small layers."""
    first, second = (Costs.of(side).estimated_ms() for side in (a, b))
    if first is None or second is None or first >= second:
        return False
    launches = FITTED.launch_ms * (len(a.kernels) - len(b.kernels))
    return share < _SLIGHT_SHARE or first - launches < second
