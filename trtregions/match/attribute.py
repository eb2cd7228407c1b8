"""Works out what became of every node (its fate) and, if it ran, in which kernel (its home)."""

from collections import defaultdict

from trtregions.engine.kernels import kernel_precision, kernels_of
from trtregions.engine.layers import EngineInfo, Layer
from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.subgraphs import flattened
from trtregions.match import identity
from trtregions.match.attribution import Attribution
from trtregions.match.bodies import with_inner_nodes, with_runs
from trtregions.match.inference import Inference
from trtregions.match.names import NameIndex
from trtregions.match.sizes import with_sizes
from trtregions.targets.target import Target


def attribute(graph: Graph, engine: EngineInfo, target: Target) -> Attribution:
    """Match an engine's kernels to the nodes of its graph, which the result has flattened.

    Raise InputError where recorded layers belong to another model.
    """
    flat = flattened(graph)
    attribution = _attributed(flat, engine, target)
    if engine.evidence.source == "file":
        outer = _attributed(flat.unflattened, engine, target) if flat.bodies else attribution
        identity.require_same_model(outer, list(map(NameIndex(outer.graph).read, engine.layers)))
    return attribution


def _attributed(graph: Graph, engine: EngineInfo, target: Target) -> Attribution:
    index, kernels = NameIndex(graph), kernels_of(engine)
    layers = [kernel.layer for kernel in kernels]
    layer_names = list(map(index.read, layers))
    mentions = [
        () if layer.is_opaque else tuple(dict.fromkeys(resolved.nodes))
        for layer, resolved in zip(layers, layer_names, strict=True)
    ]
    mentions = with_inner_nodes(graph, layers, mentions) if graph.bodies else mentions
    naming: dict[int, list[int]] = defaultdict(list)
    for kernel in kernels:
        for node_id in mentions[kernel.id]:
            naming[node_id].append(kernel.id)

    inference = Inference(graph, layers)
    for node_id, candidates in naming.items():
        inference.settle(node_id, "kernel", _home(graph.nodes[node_id], candidates, layers))
    for name in engine.evidence.unbuilt:
        if name in graph.by_name and graph.by_name[name].id not in naming:
            inference.settle(graph.by_name[name].id, "unbuilt")
    inference.run(layer_names)

    members: dict[int | None, list[int]] = defaultdict(list)
    for node in graph.order:
        members[inference.homes[node.id]].append(node.id)
    for i, layer in enumerate(layers):
        kernels[i] = kernels[i]._replace(nodes=tuple(members[i]), mentions=mentions[i])
        if not layer.multiplies and any(graph.nodes[n].op in ops.CONV_MATMUL for n in members[i]):
            kernels[i] = kernels[i]._replace(precision=kernel_precision(layer, True))
    kernels = with_sizes(graph, with_runs(graph, kernels) if graph.bodies else kernels)
    return Attribution(graph, engine, kernels, inference.fates, inference.homes, target)


def _home(node: Node, candidates: list[int], layers: list[Layer]) -> int:
    """Choose the kernel that really computes a node, among those that name it."""
    if len(candidates) == 1:
        return candidates[0]
    if node.op in ops.HAS_8_BIT_KERNELS:
        # A small MatMul may be generated as a multiply and a sum.
        multiplying = [i for i in candidates if layers[i].multiplies] or [
            i for i in candidates if "Sum" in layers[i].stems
        ]
        if multiplying:
            return multiplying[0]
    if node.op not in ops.QDQ:
        candidates = [i for i in candidates if layers[i].is_attention] or candidates
        candidates = [i for i in candidates if not layers[i].is_reformat] or candidates
    if node.op in ops.POINTWISE:
        # A kernel that reads an epilogue's result through a view inherits its names.
        spelled = (i for i in candidates if layers[i].spells(node.op))
        candidates = [i for i in spelled if layers[i].multiplies] or candidates
    if node.op in ops.POINTWISE | ops.SOFTMAX:
        # The kernels that pad and unpad a MatMul also name what was folded into it.
        candidates = [i for i in candidates if not layers[i].only_moves] or candidates
    writers = [i for i in candidates if any(t.name in node.outputs for t in layers[i].outputs)]
    return (writers or candidates)[-1]
