"""Gives every node a fate and, where it ran, one home kernel."""

from __future__ import annotations

from collections import defaultdict

from trtregions.engine.layers import Layer, Plan
from trtregions.graph import ops
from trtregions.graph.model import Graph, Node
from trtregions.match import identity
from trtregions.match.inference import Inference
from trtregions.match.kernels import Attribution, Kernel, kernel_precision
from trtregions.match.names import NameIndex


def attribute(graph: Graph, plan: Plan) -> Attribution:
    """Raises InputError where a recorded plan belongs to another model."""
    index = NameIndex(graph)
    readings = [index.read(layer) for layer in plan.layers]
    kernel_readings = [
        (layer, reading)
        for layer, reading in zip(plan.layers, readings, strict=True)
        if layer.is_kernel and not _is_inserted_reshape(layer)
    ]
    layers = [layer for layer, _ in kernel_readings]

    naming: dict[int, list[int]] = defaultdict(list)
    for position, (layer, reading) in enumerate(kernel_readings):
        for node_id in () if layer.is_opaque else dict.fromkeys(reading.nodes):
            naming[node_id].append(position)

    inference = Inference(graph, layers)
    for node_id, candidates in naming.items():
        inference.settle(node_id, "kernel", _home(graph.nodes[node_id], candidates, layers))
    inference.run([reading for _, reading in kernel_readings])

    members: dict[int | None, list[int]] = defaultdict(list)
    for node in graph.order:
        members[inference.homes[node.id]].append(node.id)
    kernels = [
        Kernel(
            position,
            layer,
            tuple(members[position]),
            () if layer.is_opaque else tuple(dict.fromkeys(reading.nodes)),
            kernel_precision(
                layer, any(graph.nodes[i].op in ops.MATRIX for i in members[position])
            ),
        )
        for position, (layer, reading) in enumerate(kernel_readings)
    ]
    attribution = Attribution(graph, plan, kernels, inference.fates, inference.homes)
    if plan.evidence.source == "file":
        identity.require_same_model(attribution, readings)
    return attribution


def _is_inserted_reshape(layer: Layer) -> bool:
    """In a list of names, these stand where a detailed list has a NoOp."""
    return not layer.type and layer.name.startswith(("reshape_before_", "reshape_after_"))


def _home(node: Node, candidates: list[int], layers: list[Layer]) -> int:
    if len(candidates) == 1:
        return candidates[0]
    if node.op in ops.MATRIX:
        # A small product may be generated as a multiply and a sum.
        multiplying = [i for i in candidates if layers[i].multiplies] or [
            i for i in candidates if "Sum" in layers[i].stems
        ]
        if multiplying:
            return multiplying[0]
    if node.op not in ops.QDQ:
        candidates = [i for i in candidates if layers[i].is_attention] or candidates
        candidates = [i for i in candidates if not layers[i].is_reformat] or candidates
    if node.op in ops.POINTWISE | ops.SOFTMAX:
        # The kernels that pad and unpad a product also name what was folded into it.
        candidates = [i for i in candidates if not layers[i].only_moves] or candidates
    writers = [i for i in candidates if any(t.name in node.outputs for t in layers[i].outputs)]
    return (writers or candidates)[-1]
