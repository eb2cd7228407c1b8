"""Chooses a quantized model's scales anew: smoothing, ranges, weights and bias corrections."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence

import numpy as np

from trtregions.accuracy.lab import Lab
from trtregions.accuracy.ranges import Spread, best_limit, measure_spreads
from trtregions.accuracy.simulator import Simulator
from trtregions.graph import ops
from trtregions.graph.attention import attention_blocks
from trtregions.graph.constants import Array
from trtregions.graph.disjoint import DisjointSets
from trtregions.graph.node import Node
from trtregions.graph.walks import destinations, origin
from trtregions.optimize.smoothing import Quantized, Reader, importance, smoothing_factors
from trtregions.qdq.channels import (
    ChannelGroup,
    ChannelPort,
    channel_group,
    input_axis,
    is_constant,
    reading_port,
)
from trtregions.qdq.numerics import largest_along, quantize, scale_for
from trtregions.qdq.pairs import pair_before, scale_key
from trtregions.qdq.precision import output_axis
from trtregions.qdq.sites import QdqSite
from trtregions.rewrite.calibrated import BiasShift, Calibration, WeightPair, calibrated
from trtregions.rewrite.editor import FIRST_OPSET_WITH_AXIS
from trtregions.rewrite.steps import Ranges, narrow_kind
from trtregions.rewrite.versions import Version


class Calibrator:
    def __init__(
        self, version: Version, lab: Lab | None, locked: set[str], given: Ranges | None = None
    ) -> None:
        """`given` has ranges from elsewhere. They rule out smoothing, and without `lab` are all."""
        self._version, self._locked, graph = version, locked, version.graph
        self._graph, self._exact = graph, Simulator(graph, True, lab.weights if lab else None)
        self.sites = [site for site in self._exact.sites if self._may_edit(site)]
        self.plan = Calibration()
        self.smoothed: list[Node] = []
        self._activations = [
            site
            for site in self.sites
            if site.q and site.q.id in graph.working and site.q.op == "QuantizeLinear"
            if narrow_kind(graph, site.q) and not site.q.attrs.get("block_size")
        ]
        self._plan_weights()
        self._given: Ranges = given or (lambda _: None)
        self._spreads: dict[int, Spread] = {}
        if lab:
            # Smoothing widens some of a weight's channels, which ruins one scale for them all.
            can_smooth = not given and graph.opset >= FIRST_OPSET_WITH_AXIS
            groups = list(self._channel_groups()) if can_smooth else []
            axes = {site.first.input(0): self._axis(site) for site in self._activations}
            axes.update((s.first.input(0), axis) for _, sites, axis in groups for s in sites)
            measured = measure_spreads(self._exact, lab.samples, lab.fit, axes)
            self._spreads = {s.first.id: measured[s.first.input(0)] for s in self._activations}
            for group, sites, _ in groups:
                self._smooth(group, sites)
        self._choose_limits()
        if lab:
            self._correct_biases()

    def write(self, dropped: Collection[QdqSite] = (), with_shifts: bool = True) -> Version:
        values = self._exact.fixed
        return calibrated(self._version, self.plan, values, self.sites, dropped, with_shifts)

    def _may_edit(self, site: QdqSite) -> bool:
        return not self._is_locked([*site.nodes, *site.readers(self._graph)])

    def _is_locked(self, nodes: Sequence[Node]) -> bool:
        return any(node.output in self._locked for node in nodes)

    def _plan_weights(self) -> None:
        graph, editable = self._graph, {dq.id for site in self.sites for dq in site.dqs}
        for layer in graph.working_nodes(ops.CONV_MATMUL):
            for position, tensor in enumerate(layer.inputs[:2]):
                pair = pair_before(graph, tensor) if tensor in self._exact.fixed else None
                kind = pair and pair.dq.id in editable and narrow_kind(graph, pair.dq)
                if pair and kind and not pair.dq.attrs.get("block_size"):
                    has_axis = graph.opset >= FIRST_OPSET_WITH_AXIS
                    has_axis &= self._exact.fixed[tensor].ndim > 1
                    axis = output_axis(graph, layer, position) if has_axis else None
                    self.plan.weights[layer.id, position] = WeightPair(kind, axis)

    def _direct_ports(self, site: QdqSite) -> list[ChannelPort]:
        """The weights of the layers that read its channels as they are."""
        graph = self._graph
        users = (n for dq in site.dqs for n in destinations(graph, dq.output, ops.COPIES))
        return [port for user in users if (port := reading_port(graph, user)) and not site.between]

    def _axis(self, site: QdqSite) -> int | None:
        ports = self._direct_ports(site)
        return input_axis(ports[0].port[0]) if ports else None

    def _channel_groups(self) -> Iterator[tuple[ChannelGroup, list[QdqSite], int]]:
        """A group without makers gets a Mul, which joins the kernel that quantizes."""
        graph, taken = self._graph, set[str]()
        by_tensor = defaultdict(list)
        for site in self._activations:
            by_tensor[site.first.input(0)].append(site)
        contexts = {
            b.context.id for b in attention_blocks(graph) if pair_before(graph, b.context.input(0))
        }
        for tensor, sites in by_tensor.items():
            axis = next(filter(None, map(self._axis, sites)), None)
            if tensor in taken or not axis or narrow_kind(graph, sites[0].first) != "int8":
                continue
            if group := channel_group(graph, tensor, axis):
                taken |= group.tensors
                members = [site for t in sorted(group.tensors) for site in by_tensor.get(t, ())]
                inside = [n for t in group.tensors if (n := graph.producers[t]).op in ops.QUANTIZE]
                if len(inside) == len(members) and self._can_rescale(group):
                    yield group, members, axis
                continue
            maker = origin(graph, tensor, ops.COMMUTING | ops.ACTIVATION | ops.QDQ)
            members = [
                site
                for site in sites
                if len(self._direct_ports(site)) == len(site.readers(graph))
                and not any(dq.output in graph.outputs for dq in site.dqs)
            ]
            group = ChannelGroup(
                frozenset(), [], [p for s in members for p in self._direct_ports(s)]
            )
            # A Mul would part a classic layer, or an 8-bit attention, from its Q.
            parts = maker and (maker.op in ops.CLASSIC_LAYERS or maker.id in contexts)
            if members and axis == -1 and not parts and self._can_rescale(group):
                yield group, members, axis

    def _can_rescale(self, group: ChannelGroup) -> bool:
        for (node, position), _ in (*group.makers, *group.readers):
            tensor = node.input(position)
            keeps_pair = (
                pair_before(self._graph, tensor) and (node.id, position) not in self.plan.weights
            )
            if keeps_pair or self._is_locked([node]) or tensor not in self._exact.fixed:
                return False
        return bool(group.readers)

    def _value(self, node: Node, position: int) -> Array:
        found = self.plan.constants.get((node.id, position))
        return self._exact.constant(node.input(position)) if found is None else found

    def _reader(self, channels: ChannelPort) -> Reader:
        (layer, position), axis = channels
        is_quantized = (layer.id, position) in self.plan.weights
        return Reader.of(
            self._value(layer, position), axis, output_axis(self._graph, layer), is_quantized
        )

    def _smooth(self, group: ChannelGroup, sites: list[QdqSite]) -> None:
        readers = {port.port[0].id: self._reader(port) for port in group.readers}
        tensors = [
            Quantized(
                self._spreads[s.first.id], [readers[p.port[0].id] for p in self._direct_ports(s)]
            )
            for s in sites
        ]
        count = len(next(iter(readers.values())).energy)
        if not all(t.spread.is_usable and len(t.spread.peaks) == count for t in tensors):
            return
        if (factors := smoothing_factors(tensors, list(readers.values()))) is None:
            return
        for ports, by in ((group.makers, 1 / factors), (group.readers, factors)):
            for (node, position), axis in ports:
                spread = by.astype(np.float32).reshape(-1, *[1] * (-1 - axis))
                self.plan.constants[node.id, position] = self._value(node, position) * spread
        multiplier = 1 / factors
        for site in sites:
            self._spreads[site.first.id] = self._spreads[site.first.id].divided(factors)
            if not group.makers:
                self.plan.multipliers[site.first.id] = multiplier
        self.smoothed += [port.port[0] for port in group.readers]

    def _choose_limits(self) -> None:
        for sites in self._tied():
            given = [self._given(site.first.input(0)) or 0.0 for site in sites]
            limit = max(given) if all(given) else self._measured_limit(sites)
            self.plan.limits.update((site.first.id, limit) for site in sites if limit)

    def _measured_limit(self, sites: list[QdqSite]) -> float:
        spreads = [self._weighted(s) for s in sites if self._spreads[s.first.id].is_usable]
        if spreads and narrow_kind(self._graph, sites[0].first) == "int8":
            return best_limit(spreads)[0]
        return max((spread.peak for spread, _ in spreads), default=0.0)

    def _weighted(self, site: QdqSite) -> tuple[Spread, Array]:
        spread = self._spreads[site.first.id]
        readers = map(self._reader, self._direct_ports(site))
        fitting = [reader for reader in readers if len(reader.energy) == len(spread.peaks)]
        return spread.with_tail(), importance(spread, fitting)

    def _tied(self) -> list[list[QdqSite]]:
        """Pairs on the same values that share a scale go on sharing it, which saves kernels."""
        graph, leaders = self._graph, DisjointSets[str]()
        for node in graph.working_nodes(ops.CARRIES_Q | ops.COMMUTING | ops.QDQ):
            leaders.join([*graph.activations(node), *filter(None, node.outputs)])
        keys: dict[str, Hashable] = {}
        tied = defaultdict(list)
        for site in self._activations:
            q, tensor = site.first, site.first.input(0)
            key = keys.setdefault(tensor, (leaders.of(tensor), scale_key(graph, q)))
            own = tensor if q.id in self.plan.multipliers else None
            tied[key, own, narrow_kind(graph, q)].append(site)
        return list(tied.values())

    def _correct_biases(self) -> None:
        """Rounding moves the mean of each result, and the layer's bias can move it back."""
        for site in self._activations:
            spread, limit = self._spreads[site.first.id], self.plan.limits.get(site.first.id)
            ports = self._direct_ports(site) if limit and spread.is_usable else []
            for (layer, position), axis in ports:
                pair, bias = self.plan.weights.get((layer.id, position)), self._bias_of(layer)
                weight = self._value(layer, position)
                if not pair or not bias or weight.shape[axis] != len(spread.peaks):
                    continue
                scale = scale_for(largest_along(weight, pair.axis), pair.kind, "fp32")
                shape = [-1 if i == pair.axis else 1 for i in range(weight.ndim)]
                codes = quantize(weight, scale, pair.axis, pair.kind).astype(np.float32)
                mean = spread.mean(spread.values)
                moved = mean + (spread.rounding_bias(limit or 0) if pair.kind == "int8" else 0)
                kept = output_axis(self._graph, layer)
                shift = _response(weight, mean, axis, kept) - _response(
                    codes * scale.reshape(shape), moved, axis, kept
                )
                self.plan.shifts[layer.id] = BiasShift((bias[0].id, bias[1]), shift)

    def _bias_of(self, layer: Node) -> tuple[Node, int] | None:
        graph, port = self._graph, (layer, 2)
        if layer.op == "MatMul":
            add = graph.sole_user(layer.output)
            if not add or add.op != "Add" or self._is_locked([add]):
                return None
            port = add, 1 - add.inputs.index(layer.output)
        elif layer.op == "ConvTranspose" or (
            layer.attrs.get("alpha", 1),
            layer.attrs.get("beta", 1),
        ) != (1, 1):
            return None
        tensor = port[0].input(port[1])
        is_free = not tensor or (is_constant(graph, tensor) and not pair_before(graph, tensor))
        return port if is_free else None


def _response(weight: Array, means: Array, axis: int, kept: int) -> Array:
    """A layer's result, by output channel, for an input that is `means` everywhere."""
    products = weight * means.astype(np.float32).reshape(-1, *[1] * (-1 - axis))
    return np.asarray(products.sum(tuple(i for i in range(weight.ndim) if i != kept)))
