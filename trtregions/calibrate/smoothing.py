"""Moves the range of outlier channels from an activation into the weights that read it.

This is SmoothQuant, with the strength chosen for each tensor by the error of the layers after it.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trtregions.calibrate.channels import (
    ChannelGroup,
    ChannelPort,
    channel_axis,
    channel_group,
    direct_ports,
)
from trtregions.graph import ops
from trtregions.graph.attention import attention_blocks
from trtregions.graph.constants import Array
from trtregions.graph.node import Node
from trtregions.graph.walks import origin
from trtregions.plan.float_model import Edge, Quantizer
from trtregions.plan.plan import Plan
from trtregions.qdq.precision import output_axis
from trtregions.simulate.ranges import LEVELS, Distribution, best_limit

_STRENGTHS = (0.25, 0.4, 0.55, 0.7, 0.85, 1.0)
_MOST_FACTOR = 64.0  # either way, which keeps weights and values well inside FP16
_MIN_GAIN = 0.9  # of the error, below which smoothing is worth a changed weight


class Smoothable(NamedTuple):
    """Quantized tensors whose channels can share factors. Without makers, a Mul applies them."""

    group: ChannelGroup
    quantizers: list[Quantizer]
    axis: int


class WeightProfile(NamedTuple):
    """What smoothing needs to know of a weight."""

    peaks: Array  # its largest magnitudes, by output and input channel
    energy: Array  # the sum of its squares, by input channel
    taps: int  # the weights that each pair of channels has
    is_quantized: bool


class _Activation(NamedTuple):
    distribution: Distribution
    readers: Sequence[WeightProfile]  # none for a skip or a pool


def find_smoothable(
    plan: Plan,
    activations: Sequence[Quantizer],
    weights: Collection[Edge],
    protected: Container[str],
) -> list[Smoothable]:
    """Find where factors can go without adding a kernel. `weights` will get new scales."""
    graph, found, taken = plan.graph, [], set[str]()
    editable, every, rescaled = set(activations), defaultdict(list), set(weights)
    for quantizer in plan.edges:
        every[quantizer.tensor].append(quantizer)
    contexts = {
        block.context.id
        for block in attention_blocks(graph)
        if plan.quantized_ahead(Edge.of(block.context, 0))
    }

    def takes_factors(port: ChannelPort) -> bool:
        edge = Edge.of(*port.port)
        keeps_its_scale = plan.quantized_ahead(edge) and edge not in rescaled
        return not keeps_its_scale and edge.node not in protected

    for tensor in dict.fromkeys(each.tensor for each in activations):
        own = [each for each in every[tensor] if each in editable]
        axis = next(filter(None, (channel_axis(plan, each) for each in own)), None)
        if tensor in taken or not axis or not own[0].group.format.is_integer:
            continue
        if group := channel_group(graph, tensor, axis):
            taken |= group.tensors
            members = [each for name in sorted(group.tensors) for each in every.get(name, ())]
            is_possible = editable.issuperset(members)
        else:
            members = [each for each in own if _feeds_only_layers(plan, each)]
            readers = [port for each in members for port in direct_ports(plan, each)]
            group = ChannelGroup(frozenset(), [], readers)
            # A Mul would part a classic layer, or an 8-bit attention, from its Q.
            writer = origin(graph, tensor, ops.COMMUTING | ops.ACTIVATION)
            would_part = writer and (writer.op in ops.CLASSIC_LAYERS or writer.id in contexts)
            is_possible = axis == -1 and not would_part
        if is_possible and group.readers and all(map(takes_factors, group.makers + group.readers)):
            found.append(Smoothable(group, members, axis))
    return found


def smooth(
    plan: Plan, candidates: Sequence[Smoothable], seen: Mapping[Quantizer, Distribution]
) -> tuple[Plan, dict[Quantizer, Distribution], list[Node]]:
    """Smooth where that lowers the error.

    The results are the plan, the distributions as they now are, and the layers that took factors.
    """
    distributions, layers = dict(seen), []
    for group, quantizers, _ in candidates:
        profiles = {port.port[0].id: weight_profile(plan, port) for port in group.readers}
        tensors = [
            _Activation(seen[each], [profiles[p.port[0].id] for p in direct_ports(plan, each)])
            for each in quantizers
        ]
        if (factors := _best_factors(tensors, list(profiles.values()))) is None:
            continue
        smoothing, inverse = dict(plan.smoothing), (1 / factors).astype(np.float32)
        for ports, by in ((group.makers, inverse), (group.readers, factors.astype(np.float32))):
            for port, axis in ports:
                edge = Edge.of(*port)
                smoothing[edge] = *smoothing.get(edge, ()), by.reshape(-1, *[1] * (-1 - axis))
        shared = (inverse,)  # Edges with the same factors share one Mul.
        for each in quantizers:
            distributions[each] = seen[each].divided(factors)
            smoothing |= dict.fromkeys(() if group.makers else plan.edges[each], shared)
        plan = plan.with_smoothing(smoothing)
        layers += [port.port[0] for port in group.readers]
    return plan, distributions, layers


def weight_profile(plan: Plan, channels: ChannelPort) -> WeightProfile:
    """Summarize a layer's weight, with the factors that it has so far."""
    (layer, position), edge = channels.port, Edge.of(*channels.port)
    weight = plan.adjusted(edge, plan.constant(layer.input(position)))
    axis, kept = channels.axis % weight.ndim, output_axis(plan.graph, layer)
    if axis == kept:  # In a depthwise Conv each channel has its own scale anyway.
        flat = weight.reshape(len(weight), -1)
        return WeightProfile(np.abs(flat).max(1)[None], np.einsum("ij,ij->i", flat, flat), 0, False)
    cube = np.moveaxis(weight, (kept, axis), (0, 1))
    cube = cube.reshape(*cube.shape[:2], -1)
    energy = np.einsum("oit,oit->i", cube, cube).astype(np.float64)
    return WeightProfile(np.abs(cube).max(2), energy, cube.shape[2], edge in plan.quantizers)


def importance(distribution: Distribution, readers: Sequence[WeightProfile]) -> Array:
    """Return how much each channel's squared error adds to the relative error of the layers."""
    power = distribution.mean(distribution.values**2)
    energies = [reader.energy for reader in readers] or [np.ones(len(power))]
    return np.asarray(np.sum([e / max(float(e @ power), 1e-30) for e in energies], 0))


def _feeds_only_layers(plan: Plan, quantizer: Quantizer) -> bool:
    """Tell whether every reader of a quantizer has a weight that can take up factors."""
    copies = plan.readers(quantizer, frozenset())
    if any(node.op in ops.COPIES and not plan.graph.sole_user(node.output) for node in copies):
        return False
    return len(direct_ports(plan, quantizer)) == len(plan.readers(quantizer, ops.COPIES))


def _best_factors(tensors: Sequence[_Activation], readers: Sequence[WeightProfile]) -> Array | None:
    """Return what to divide the channels by, or None if no strength gains enough.

    `tensors` share the factors, and `readers` are all that read any of them.
    """
    measured = [tensor.distribution for tensor in tensors]
    if not all(each.is_usable and len(each.peaks) == len(readers[0].energy) for each in measured):
        return None
    peaks = np.max([each.peaks for each in measured], 0)
    sizes = np.max([reader.peaks.max(0) / max(reader.peaks.max(), 1e-30) for reader in readers], 0)
    weights = [importance(tensor.distribution, tensor.readers or readers) for tensor in tensors]
    # A channel that the data hardly reached may be larger in use, so it is not blown up.
    peaks, sizes = (
        np.maximum(x, np.median(x[x > 0]) / 4) if x.any() else x + 1 for x in (peaks, sizes)
    )
    expected = [each.with_tail() for each in measured]

    def error(factors: Array) -> float:
        total = 0.0
        for tensor, with_tail, weight in zip(tensors, expected, weights, strict=True):
            total += best_limit([(with_tail.divided(factors), weight * factors**2)])[1]
            total += sum(_weight_error(tensor.distribution, r, factors) for r in tensor.readers)
        return total

    best, least = None, _MIN_GAIN * error(np.ones(len(peaks)))
    for strength in _STRENGTHS:
        factors = peaks**strength / sizes ** (1 - strength)
        factors = np.clip(factors / np.median(factors), 1 / _MOST_FACTOR, _MOST_FACTOR)
        if (found := error(factors)) < least:
            best, least = factors, found
    return best


def _weight_error(distribution: Distribution, reader: WeightProfile, factors: Array) -> float:
    if not reader.is_quantized:
        return 0.0
    power = distribution.mean(distribution.values**2)
    steps = (reader.peaks * factors.astype(np.float32)).max(1).astype(np.float64) / LEVELS
    noise = float(steps @ steps) / 12 * reader.taps * float(np.sum(power / factors**2))
    return noise / max(float(reader.energy @ power), 1e-30)
