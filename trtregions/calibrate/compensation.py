"""Rounds a plan's weights with error compensation, and gives its blocks their scales."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trtregions.accuracy.evaluator import Evaluator
from trtregions.calibrate.hessians import LayerInput, Moments, measure_moments
from trtregions.calibrate.rounding import block_scales, compensated_codes
from trtregions.graph import ops
from trtregions.graph.constants import Array
from trtregions.graph.node import Node
from trtregions.plan.float_model import Edge, Quantizer
from trtregions.plan.plan import Plan
from trtregions.qdq.formats import BY_DTYPE
from trtregions.qdq.precision import output_axis
from trtregions.qdq.scales import ScaleGroup, numpy_type

# A block's scale is a float, so room for larger values than the data had costs no precision.
_HEADROOM = 8.0


class _Weight(NamedTuple):
    """A quantized weight, and the inputs of the layers that share it."""

    quantizer: Quantizer
    layers: list[Node]
    inputs: list[LayerInput]
    outputs_first: bool  # whether its first axis is that of the output channels


def compensate(plan: Plan, quantizers: Iterable[Quantizer], evaluator: Evaluator) -> Plan:
    """Return the plan with chosen codes for those of `quantizers` that round a layer's weight.

    A weight in blocks gets its scales too, and so does the dynamic quantizer ahead of its layer.
    """
    weights = list(filter(None, (_weight_of(plan, each) for each in quantizers)))
    changes, activations = dict[Edge, Quantizer](), dict[Quantizer, ScaleGroup]()
    for moments in measure_moments(plan, evaluator, [weight.inputs for weight in weights]):
        for weight in (w for w in weights if all(each in moments for each in w.inputs)):
            edges = plan.edges[weight.quantizer]
            if edges[0] not in changes:
                first, *others = (moments[each].hessian for each in weight.inputs)
                changes |= dict.fromkeys(edges, _rounded(plan, weight, sum(others, first)))
            for layer, source in zip(weight.layers, weight.inputs, strict=True):
                ahead = plan.quantizers.get(Edge.of(layer, 0))
                if ahead and ahead.group.is_dynamic:
                    activations[ahead] = _dynamic_group(ahead.group, moments[source])
        moments.clear()
    # The compensation takes out the mean error too.
    layers = {edge.node for edge in changes}
    corrections = {key: own for key, own in plan.bias_corrections.items() if key not in layers}
    return replace(plan.regroup(activations).assign(changes), bias_corrections=corrections)


def _weight_of(plan: Plan, quantizer: Quantizer) -> _Weight | None:
    """Describe a weight, if each of its layers multiplies a row of inputs by all of it."""
    graph, edges = plan.graph, plan.edges[quantizer]
    layers, shape = [plan.model.node(edge.node) for edge in edges], graph.shape(quantizer.tensor)
    if not graph.is_constant(quantizer.tensor) or not shape or None in shape:
        return None
    for edge, layer in zip(edges, layers, strict=True):
        is_linear = layer.op in ops.MATMUL and len(shape) == 2 and not layer.attrs.get("transA")
        is_dense = layer.op == "Conv" and layer.attrs.get("group", 1) == 1
        if edge.position != 1 or not (is_linear or is_dense):
            return None
    dims, kept = [dim or 1 for dim in shape], output_axis(graph, layers[0])
    inputs = [LayerInput.of(layer, dims, math.prod(dims) // dims[kept]) for layer in layers]
    return _Weight(quantizer, layers, inputs, kept == 0)


def _rounded(plan: Plan, weight: _Weight, hessian: Array) -> Quantizer:
    quantizer, group = weight.quantizer, weight.quantizer.group
    values = plan.adjusted(plan.edges[quantizer][0], plan.constant(quantizer.tensor))
    matrix = values.reshape(len(values), -1).T if weight.outputs_first else values
    matrix = np.ascontiguousarray(matrix, np.float32)
    if group.block_size:
        scales, outer = block_scales(matrix, group.format, group.block_size, quantizer.float_type)
        group = replace(
            group, scale=scales.T if weight.outputs_first else scales, outer_scale=outer
        )
    else:
        assert group.scale is not None
        scales = group.scale.reshape(1, -1)
    for factors in plan.smoothing.get(Edge.of(weight.layers[0], 0), ()):
        hessian = hessian * np.outer(factors, factors)
    if not np.isfinite(hessian).all():
        hessian = np.zeros_like(hessian)  # That leaves the nearest codes.
    codes = compensated_codes(matrix, scales, group.format, hessian)
    codes = (codes.T if weight.outputs_first else codes).reshape(values.shape)
    return replace(quantizer, group=group, codes=codes.astype(numpy_type(group.format.dtype), "C"))


def _dynamic_group(group: ScaleGroup, seen: Moments) -> ScaleGroup:
    largest = group.format.high * BY_DTYPE[group.format.scale_dtype or ""].high
    peak = seen.peak if 0 < seen.peak < math.inf else 1.0
    return replace(group, scale=np.array(_HEADROOM * peak / largest, np.float32))
