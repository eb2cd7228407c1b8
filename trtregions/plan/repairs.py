"""Repairs what TensorRT's parser rejects: INT32 biases, asymmetric and unsigned pairs."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.plan.float_model import Quantizer
from trtregions.plan.plan import Plan
from trtregions.qdq.blockers import is_quantized_scalar
from trtregions.qdq.formats import INT8, INT32
from trtregions.qdq.mismatches import mismatches
from trtregions.qdq.parsers import parser_limits
from trtregions.qdq.scales import ScaleGroup, float_type_of
from trtregions.targets.target import Target

REASONS = {
    "fold-bias": "TensorRT takes no INT32 bias, so it is stored in float.",
    "fold-scalar": "TensorRT takes no quantized constant of rank 0, so it is stored in float.",
    "fold-constant": "A quantized constant can fail to build at a Concat. It is stored in float.",
    "make-symmetric": "TensorRT takes no zero point or UINT8. Each new scale covers the old range.",
    "restore-relu": "The old zero point cut off negative values, as a Relu does.",
    "restore-clip": "The old range cut values off at round bounds, as a Clip does.",
    "suit-parser": "The parser needs the node written another way.",
}


def repair(plan: Plan, target: Target) -> tuple[Plan, dict[str, list[Node]]]:
    """Return a plan that `target` can parse, and the nodes that changed, by kind of repair.

    Nodes inside local functions stay as they are.
    """
    source, done = plan.model.flat_source, defaultdict(list)
    folded: list[Quantizer] = []
    symmetric: dict[ScaleGroup, ScaleGroup] = {}  # so that those who shared a scale still do
    regrouped: dict[Quantizer, ScaleGroup] = {}
    for quantizer in plan.edges:
        site = plan.model.sites[quantizer.site]
        if any(node.key in source.inside_functions for node in site.nodes):
            continue
        if quantizer.is_stored and (kind := _fold_for(source, site.first, quantizer.group)):
            folded.append(quantizer)
            done[kind].append(site.first)
        elif _is_asymmetric(quantizer.group) and not target.takes_zero_points:
            group = _symmetric(plan, quantizer)
            regrouped[quantizer] = symmetric.setdefault(quantizer.group, group)
            done["make-symmetric"] += site.nodes
    gone = {quantizer.site for quantizer in folded}
    if misspelled := [
        node
        for node in source.order
        if node.op in ops.STANDARD_QDQ and node.key not in gone
        if node.key not in source.inside_functions and _is_misspelled(source, node, target)
    ]:
        done["suit-parser"] = misspelled
    repaired = plan.without(folded).regroup(regrouped)
    return replace(repaired, respelled=frozenset(node.key for node in misspelled)), done


def _fold_for(graph: Graph, dq: Node, group: ScaleGroup) -> str | None:
    """Return the kind of repair, if a stored constant has to be stored in float."""
    if group.format == INT32:
        return "fold-bias"
    if is_quantized_scalar(graph, dq):
        return "fold-scalar"
    is_joined = any(found.code == "quantized-constant" for found in mismatches(graph, dq))
    return "fold-constant" if is_joined else None


def _is_asymmetric(group: ScaleGroup) -> bool:
    is_repairable = group.format.signed == INT8 and not group.block_size and group.scale is not None
    return is_repairable and (group.format.is_unsigned or group.zero_point is not None)


def _symmetric(plan: Plan, quantizer: Quantizer) -> ScaleGroup:
    """Return a signed group without a zero point that covers the old range, or a stored weight."""
    old, source = quantizer.group, plan.model.flat_source
    scale_type = float_type_of(source, plan.model.sites[quantizer.site].first.input(1))
    group = replace(old, format=old.format.signed)
    if quantizer.is_stored:
        return group.fitted_to(plan.constant(quantizer.tensor), scale_type)
    offset = 0.0 if old.zero_point is None else old.zero_point.astype(np.float64)
    steps = np.maximum(old.format.high - offset, offset - old.format.low)
    return group.covering(steps * np.asarray(old.scale, np.float64), scale_type)


def _is_misspelled(graph: Graph, node: Node, target: Target) -> bool:
    """Tell whether the parser would take the same node if it were written another way."""
    found = (*parser_limits(graph, node, target), *mismatches(graph, node))
    has_parameters = all(graph.is_constant(tensor) for tensor in node.inputs[1:] if tensor)
    return has_parameters and any(
        blocker.repairable and blocker.severity != "note" and blocker.code != "quantized-constant"
        for blocker in found
    )
