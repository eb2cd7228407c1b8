"""Copies parts of ONNX's messages, so that a model's weights need not be copied with them."""

from collections.abc import Iterable
from typing import TypeVar

from google.protobuf.message import Message
from onnx import GraphProto, ModelProto, NodeProto

from trtregions.graph.node import Node
from trtregions.graph.topology import Topology

_M = TypeVar("_M", bound=Message)


def copy_without(message: _M, *skipped: str) -> _M:
    """Copy a message, except the fields of these names."""
    kept = {field.name: value for field, value in message.ListFields() if field.name not in skipped}
    return type(message)(**kept)


def model_without(model: ModelProto, *skipped: str) -> ModelProto:
    """Copy a model, except these fields of its graph."""
    copy = copy_without(model, "graph")
    copy.graph.CopyFrom(copy_without(model.graph, *skipped))
    return copy


def given_tensors(graph: GraphProto) -> list[str]:
    """Return the names of a graph's inputs and initializers."""
    return [*(value.name for value in graph.input), *(stored.name for stored in graph.initializer)]


def node_protos(graph: Topology, nodes: Iterable[Node]) -> list[NodeProto]:
    """Copy nodes, under the unique names that the reports use."""
    protos = []
    for node in nodes:
        protos.append(NodeProto())
        protos[-1].CopyFrom(graph.proto.graph.node[node.id])
        protos[-1].name = node.name
    return protos
