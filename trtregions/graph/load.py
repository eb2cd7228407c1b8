"""Turns a path, a ModelProto or a graphsurgeon graph into a Graph, or says why it cannot."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto

from trtregions.errors import InputError
from trtregions.files.inputs import read_bytes
from trtregions.graph import constants, ops
from trtregions.graph.functions import inline_functions
from trtregions.graph.model import Graph
from trtregions.graph.node import Node

if TYPE_CHECKING:
    import onnx_graphsurgeon as gs

ModelLike: TypeAlias = "str | os.PathLike[str] | ModelProto | gs.Graph"

MAX_NODES = 1_000_000
MAX_FILE_BYTES = (1 << 31) - 1  # protobuf's limit; external data has none

_SIGNATURES = {
    (b"version https://git-lfs",): "is a Git LFS pointer, not the model. Run `git lfs pull`.",
    (b"ptrt", b"ftrt"): "is a TensorRT engine, not an ONNX model. Give the .onnx file that it "
    "was built from, and the engine's layers (trtexec --exportLayerInfo) with --layer-info.",
    (b"PK\x03\x04",): "is a zip archive, such as a PyTorch checkpoint. Export it to ONNX first.",
    (b"{", b"[", b"&&&&"): "is text, not an ONNX model. If it holds layer information, give it "
    "with --layer-info, and the .onnx file as the model.",
}
_ATTRIBUTE_TYPES = {
    **dict.fromkeys(("axis", "group", "block_size", "output_dtype"), AttributeProto.INT),
    **dict.fromkeys(("perm", "kernel_shape", "strides"), AttributeProto.INTS),
}
_ATTRIBUTE_READERS: dict[int, Callable[[AttributeProto], Any]] = {
    AttributeProto.INT: lambda a: a.i,
    AttributeProto.FLOAT: lambda a: a.f,
    AttributeProto.STRING: lambda a: a.s.decode(errors="replace"),
    AttributeProto.INTS: lambda a: tuple(a.ints[:]),
    AttributeProto.FLOATS: lambda a: tuple(a.floats),
}


def load_graph(model: ModelLike) -> Graph:
    """Read a model without its external weights. The argument is never changed."""
    return graph_from_proto(as_proto(model), path_of(model))


def path_of(model: ModelLike) -> Path | None:
    """Return a model's file, or None for one in memory."""
    return Path(model) if isinstance(model, str | os.PathLike) else None


def as_proto(model: ModelLike) -> ModelProto:
    """Return any kind of model as a ModelProto, without its external data."""
    if isinstance(model, str | os.PathLike):
        return read_proto(Path(model))
    if isinstance(model, ModelProto):
        return model
    import onnx_graphsurgeon as gs

    if not isinstance(model, gs.Graph):
        raise InputError(
            f"A model is a path, an onnx.ModelProto or a gs.Graph, not {type(model).__name__}."
        )
    exported: ModelProto = gs.export_onnx(model, do_type_check=False)
    return exported


def read_proto(path: Path) -> ModelProto:
    """Parse an ONNX file, or say what else the file is."""
    data = read_bytes(path, "model", MAX_FILE_BYTES)
    if not data:
        raise InputError(f"{path} is empty. Export or download the model again.")
    for starts, verdict in _SIGNATURES.items():
        if data.startswith(starts):
            raise InputError(f"{path} {verdict}")
    try:
        return ModelProto.FromString(data)
    except DecodeError:
        raise InputError(
            f"{path} is not a readable ONNX model: it is cut off, damaged, another kind of file, "
            "or nests subgraphs more than 30 deep. Export or download it again."
        ) from None


def graph_from_proto(
    proto: ModelProto,
    path: Path | None,
    inline: bool = True,
    initializers: Sequence[TensorProto] | None = None,
) -> Graph:
    """Read a ModelProto, whose external data lies beside `path`.

    Without `inline`, a call of a function stays one node. With `initializers`, the result is a
    view: `proto` has only the nodes, and the weights are borrowed. A view cannot be saved or built.
    """
    label = path or "The model"
    if not proto.graph.node or not proto.graph.output:
        lack = "outputs" if proto.graph.node else "nodes"
        raise InputError(f"{label} has no {lack}: it is cut off or not a model. Export it again.")
    if not proto.opset_import:
        raise InputError(f"{label} names no opset: it is cut off. Export or download it again.")
    given, own = proto, None
    if proto.functions and inline:
        own = {(node.op_type, *node.output) for node in proto.graph.node}
        proto = inline_functions(proto, MAX_NODES)
    if len(proto.graph.node) > MAX_NODES:
        raise InputError(f"{label} has more than {MAX_NODES:,} nodes. Split it into parts.")

    stored = proto.graph.initializer if initializers is None else initializers
    tensors = {tensor.name: tensor for tensor in stored}
    protos = proto.graph.node[:]  # Slicing a protobuf list is quicker than iterating it.
    nodes = _with_unique_names([_read_node(i, node, tensors) for i, node in enumerate(protos)])
    store = constants.Constants(tensors, path)
    for tensor in filter(constants.is_external, tensors.values()):
        store.data_file(constants.extent(tensor).location)
    graph = Graph(proto, nodes, store, path)
    graph.with_functions, graph.initializers = given, stored
    if own is not None:
        graph.inside_functions = frozenset(n.key for n in nodes if (n.op, *n.outputs) not in own)
    _check_wiring(graph)
    return graph


def derived_graph(
    source: Graph, proto: ModelProto, initializers: Sequence[TensorProto] | None = None
) -> Graph:
    """Read a model that was made from `source`. It keeps that one's label, folder and shapes."""
    graph = graph_from_proto(proto, source.path, initializers=initializers)
    graph.label = source.label
    return graph.with_input_shapes(source.input_shapes)


def without_functions(graph: Graph) -> Graph:
    """Return a graph whose model has its functions inlined for good, so that edits reach them."""
    return derived_graph(graph, graph.proto) if graph.with_functions.functions else graph


def _read_node(index: int, node: NodeProto, tensors: dict[str, TensorProto]) -> Node:
    name, op, outputs = _name_of(node), node.op_type, tuple(node.output[:])
    attrs = {}
    captures: tuple[str, ...] = ()
    for attribute in node.attribute[:]:
        kind = attribute.type
        if op == "Constant" and outputs:
            if kind == AttributeProto.TENSOR:
                tensors[outputs[0]] = attribute.t
            elif kind in _ATTRIBUTE_READERS and kind != AttributeProto.STRING:
                dtype = np.int64 if "int" in attribute.name else np.float32
                value = np.array(_ATTRIBUTE_READERS[kind](attribute), dtype)
                tensors[outputs[0]] = onnx.numpy_helper.from_array(value)
        elif kind in _ATTRIBUTE_READERS:
            key = str(attribute.name)
            if _ATTRIBUTE_TYPES.get(key, kind) != kind and node.domain in ("", "ai.onnx"):
                place = name or f"{op}#{index}"
                raise InputError(
                    f"The attribute {key} of {place} has the wrong type. Export again."
                )
            attrs[key] = _ATTRIBUTE_READERS[kind](attribute)
        elif kind in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
            captures = captures_of(node)
    inputs = tuple(node.input[:])
    return Node(index, name, op, inputs, outputs, attrs, inputs + captures)


def captures_of(node: NodeProto) -> tuple[str, ...]:
    """Return the outer tensors that a node's subgraphs read."""
    graphs = [graph for top in constants.subgraphs(node) for graph in constants.nested_graphs(top)]
    local = {value.name for graph in graphs for value in graph.input}
    local.update(tensor.name for graph in graphs for tensor in graph.initializer)
    local.update(tensor for graph in graphs for inner in graph.node for tensor in inner.output)
    read = [tensor for graph in graphs for inner in graph.node for tensor in inner.input]
    read += [value.name for graph in graphs for value in graph.output]
    return tuple(tensor for tensor in dict.fromkeys(read) if tensor and tensor not in local)


def _with_unique_names(nodes: list[Node]) -> list[Node]:
    """Rename every holder of a repeated name, so that the bare name never picks one."""
    counts = Counter([node.name for node in nodes])
    for node in nodes:
        if not node.name or counts[node.name] > 1:
            name = f"{node.name or node.op}#{node.id}"
            while name in counts:
                name += "#"
            nodes[node.id] = node._replace(name=name)
    return nodes


def _name_of(node: NodeProto) -> str:
    name: str | bytes = node.name  # Protobuf hands over bytes where a name is not UTF-8.
    return name if isinstance(name, str) else name.decode(errors="replace")


def written_names(graph: Graph) -> dict[str, int | None]:
    """Return the node behind each name that a parser may use, or None where several have it."""
    names: dict[str, int | None] = {}
    for node, proto in zip(graph.nodes, graph.proto.graph.node, strict=True):
        if node.name != proto.name:
            names[f"node_of_{node.output}"], names[_name_of(proto)] = node.id, None
        for inner in constants.inner_nodes(proto) if node.op in ops.CONTROL_FLOW else ():
            names[_name_of(inner) or f"node_of_{''.join(inner.output[:1])}"] = node.id
    names.update((node.name, node.id) for node in graph.nodes)
    names.pop("", None)
    return names


def _check_wiring(graph: Graph) -> None:
    defined = {"", *graph.producers, *graph.inputs, *graph.constants.tensors}
    defined.update(sparse.values.name for sparse in graph.proto.graph.sparse_initializer)
    if set(map(type, defined | {node.op for node in graph.nodes})) != {str}:
        raise InputError(f"{graph.label} has tensor names that are not UTF-8. Export it again.")
    for node in graph.nodes:
        if not defined.issuperset(node.reads):
            missing = next(tensor for tensor in node.reads if tensor not in defined)
            raise InputError(
                f"{graph.label} is not a valid graph: {node.name} reads the tensor {missing}, "
                "which nothing provides. Check the edit or export that made this file."
            )
    for tensor in graph.outputs:
        if tensor not in defined:
            raise InputError(
                f"{graph.label} is not a valid graph: nothing provides its output {tensor}. "
                "Check the edit or export that made this file."
            )
