"""Writes models that show regions: each as an ONNX function, or one alone."""

import re
from collections import defaultdict
from collections.abc import Sequence

import onnx
from onnx import ModelProto

from trtregions.errors import InputError
from trtregions.graph import ops
from trtregions.graph.load import graph_from_proto
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.parts import free_tensors, with_ancestors
from trtregions.graph.protos import node_protos
from trtregions.graph.tensor_types import UNKNOWN, value_info
from trtregions.regions.model import Region, leaves

DOMAIN = "trtregions"
_FIRST_IR_WITH_FUNCTIONS = 8


def regions_as_functions(graph: Graph, regions: Sequence[Region]) -> ModelProto:
    """Return the model with each leaf region as one call of a local function."""
    found = leaves(regions)
    bodies = _bodies(graph, found)
    inside = {node.id for body in bodies.values() for node in body}
    wanted = [graph.producers[t] for t in graph.outputs if t in graph.producers]
    listed = {i for leaf in found for i in leaf.nodes}
    # Shape arithmetic is copied into each function that needs it, and stays where main needs it.
    roots = [n for n in graph.order if n.id not in inside and n.id not in graph.varying] + wanted
    outside = with_ancestors(
        graph, [n for n in roots if n.id not in listed], graph.varying - listed
    )
    inputs = {i: free_tensors(body) for i, body in bodies.items()}
    needed = {
        *graph.outputs,
        *(t for n in outside for t in n.reads),
        *(t for v in inputs.values() for t in v),
    }

    model = ModelProto()
    model.CopyFrom(graph.proto)
    del model.graph.node[:]
    model.graph.node.extend(node_protos(graph, outside))
    in_main = {tensor for node in outside for tensor in node.outputs}
    for leaf in found:
        written = [t for i in leaf.nodes for t in graph.nodes[i].outputs if t]
        outputs = [tensor for tensor in written if tensor in needed] or written[-1:]
        name = _function_name(graph, leaf)
        body = node_protos(graph, bodies[leaf.id])
        model.functions.append(
            onnx.helper.make_function(
                DOMAIN, name, inputs[leaf.id], outputs, body, graph.proto.opset_import
            )
        )
        model.graph.node.append(
            onnx.helper.make_node(
                name, inputs[leaf.id], outputs, f"region_{leaf.id}", domain=DOMAIN
            )
        )
        in_main.update(outputs)
    if all(opset.domain != DOMAIN for opset in model.opset_import):
        model.opset_import.add(domain=DOMAIN, version=1)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)
    del model.graph.value_info[:]
    model.graph.value_info.extend(v for v in graph.proto.graph.value_info if v.name in in_main)
    ordered = [
        model.graph.node[n.id] for n in graph_from_proto(model, graph.path, inline=False).order
    ]
    del model.graph.node[:]
    model.graph.node.extend(ordered)
    return model


def region_alone(graph: Graph, region: Region) -> ModelProto:
    """Return one region as a model, with its weights and its boundary as inputs and outputs."""
    members = [graph.nodes[i] for i in region.nodes]
    nodes = with_ancestors(graph, members, frozenset(range(len(graph.nodes))) - graph.working)
    free = free_tensors(nodes)
    written = [t for t in region.outputs if graph.is_activation(t)] or [members[-1].output]

    def declared(tensor: str) -> onnx.ValueInfoProto:
        known = graph.types.get(tensor, UNKNOWN)
        if known.dtype is None or known.shape is None:
            raise InputError(
                f"The type of the tensor {tensor}, on the border of region {region.id}, is not "
                "known. Give the model's input sizes with --shape."
            )
        return value_info(tensor, known)

    part = onnx.helper.make_graph(
        node_protos(graph, nodes),
        f"region_{region.id}",
        [declared(tensor) for tensor in free if tensor not in graph.constants],
        [declared(tensor) for tensor in written],
        [graph.constants.tensors[tensor] for tensor in free if tensor in graph.constants],
    )
    return onnx.helper.make_model(
        part, opset_imports=graph.proto.opset_import, ir_version=max(graph.proto.ir_version, 4)
    )


def _bodies(graph: Graph, found: Sequence[Region]) -> dict[int, list[Node]]:
    """Return each leaf's nodes, its shape arithmetic, and the constant nodes that only it reads."""
    listed = {i for leaf in found for i in leaf.nodes}
    arithmetic = graph.varying - listed
    members = {
        leaf.id: with_ancestors(graph, [graph.nodes[i] for i in leaf.nodes], arithmetic)
        for leaf in found
    }
    owners: dict[int, set[int]] = defaultdict(set)
    for region, nodes in members.items():
        for node in nodes:
            owners[node.id].add(region)
    for_main = with_ancestors(
        graph,
        [n for t in graph.outputs if (n := graph.producers.get(t)) and n.id not in listed],
        arithmetic,
    )
    for node in for_main:
        owners[node.id].add(-1)
    for node in reversed(graph.order):
        if node.id not in listed and node.id not in graph.varying:
            users = owners[node.id].union(*(owners[child.id] for child in graph.children(node)))
            owners[node.id] = users if len(users) == 1 else {-1}
            if -1 not in owners[node.id]:
                members[next(iter(users))].append(node)
    return {i: sorted(nodes, key=lambda n: graph.rank[n.id]) for i, nodes in members.items()}


def _function_name(graph: Graph, leaf: Region) -> str:
    kinds = [graph.nodes[i].op for i in leaf.nodes if graph.nodes[i].op not in ops.UNSCORED]
    return re.sub(r"\W", "_", "_".join([f"R{leaf.id}", *kinds[:4]]), flags=re.ASCII)
