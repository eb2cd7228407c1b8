"""Lists the nodes inside If, Loop and Scan as nodes of one flat graph.

Code that follows tensors then crosses into subgraphs without knowing of them. An owner reads its
bodies' outputs as further inputs. The main graph's nodes keep their ids, and inner ones follow.
"""

from collections.abc import Iterator, Sequence

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from trtregions.graph import constants, ops
from trtregions.graph.load import derived_graph
from trtregions.graph.model import Graph
from trtregions.graph.names import FreshNames
from trtregions.graph.node import Body, Node
from trtregions.graph.protos import copy_without, given_tensors, model_without, node_protos
from trtregions.graph.tensor_types import UNKNOWN, declared_type, value_info

# A node of the flat graph alone, which stands for what a Loop or Scan hands to its body.
BODY_INPUTS = "BodyInputs"
_FIRST_OPSET_OF_TODAYS_SCAN = 9


def flattened(graph: Graph) -> Graph:
    """Return a view of `graph` with its inner nodes, or `graph` itself if it has none."""
    if not any(_is_opened(graph, node) for node in graph.nodes):
        return graph
    flat = with_unique_tensors(graph)
    # Each round opens one level, and so shows the owners of the next.
    while any(_is_opened(flat, node) for node in flat.nodes):
        flat = _opened_once(flat)
    flat.flattened_from = graph
    return flat


def own_inputs(graph: Graph, node: Node) -> tuple[str, ...]:
    """Return a node's inputs without the outputs of its bodies."""
    added = sum(len(body.outputs) for body in graph.bodies.get(node.key, ()))
    return node.inputs[: len(node.inputs) - added]


def bodies_around(graph: Graph, node: Node) -> list[Body]:
    """Return the bodies that a node lies in, the innermost first."""
    found, key = [], node.key
    while key in graph.scopes:
        found.append(graph.scopes[key])
        key = found[-1].owner
    return found


def with_unique_tensors(graph: Graph) -> Graph:
    """Rename the tensors that several subgraphs define, so that a name means one tensor."""
    defined = [name for inner in _inner_graphs(graph.with_functions) for name in _defined(inner)]
    if len(set(defined)) == len(defined) and not any(map(graph.has_tensor, defined)):
        return graph
    model = model_without(graph.with_functions)
    seen = set(_defined(model.graph)) | {tensor.name for tensor in graph.initializers}
    names = FreshNames([*defined, *seen, *graph.producers])
    for inner in _inner_graphs(model):
        renamed = {name: names.fresh(name) for name in _defined(inner) if name in seen}
        seen.update(_defined(inner))
        for scope in constants.nested_graphs(inner) if renamed else ():
            _rename(scope, renamed)
    is_view = len(graph.initializers) != len(model.graph.initializer)
    return derived_graph(graph, model, graph.initializers if is_view else None)


def _inner_graphs(model: ModelProto) -> list[GraphProto]:
    return list(constants.nested_graphs(model.graph))[1:]


def _defined(graph: GraphProto) -> list[str]:
    written = (tensor for node in graph.node for tensor in node.output if tensor)
    return list(dict.fromkeys([*given_tensors(graph), *written]))


def _rename(graph: GraphProto, renamed: dict[str, str]) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = renamed.get(value.name, value.name)
    for stored in graph.initializer:
        stored.name = renamed.get(stored.name, stored.name)
    for node in graph.node:
        node.input[:] = [renamed.get(tensor, tensor) for tensor in node.input]
        node.output[:] = [renamed.get(tensor, tensor) for tensor in node.output]


def _is_opened(graph: Graph, node: Node) -> bool:
    """Tell whether a node still holds bodies that run for each sample."""
    if node.op not in ops.CONTROL_FLOW or node.id not in graph.varying:
        return False
    is_old = node.op == "Scan" and graph.opset < _FIRST_OPSET_OF_TODAYS_SCAN
    return not is_old and any(constants.subgraphs(graph.proto.graph.node[node.id]))


def _opened_once(graph: Graph) -> Graph:
    model = model_without(graph.proto, "node", "initializer")
    initializers: list[TensorProto] = list(graph.initializers)
    bodies, scopes, names = dict(graph.bodies), dict(graph.scopes), FreshNames(graph.by_name)
    inside: list[NodeProto] = []
    for node in graph.nodes:
        if not _is_opened(graph, node):
            model.graph.node.extend(node_protos(graph, [node]))
            continue
        written = graph.proto.graph.node[node.id]
        owner, own_bodies = copy_without(written, "attribute"), []
        owner.name = node.name
        owner.attribute.extend(a for a in written.attribute if not a.HasField("g"))
        for name, inner in ((a.name, a.g) for a in written.attribute if a.HasField("g")):
            inputs, outputs = (tuple(v.name for v in side) for side in (inner.input, inner.output))
            own_bodies.append(Body(node.key, name, inputs, outputs))
            for proto in _body_nodes(graph, node, inner):
                inside.append(added := NodeProto())
                added.CopyFrom(proto)
                added.name = names.fresh(proto.name or f"{node.name}/{proto.op_type}")
                scopes[next(filter(None, proto.output), "")] = own_bodies[-1]
            model.graph.value_info.extend([*inner.value_info, *inner.output])
            model.graph.value_info.extend(_input_types(graph, node, inner.input))
            initializers += inner.initializer
            owner.input.extend(outputs)
        bodies[node.key] = own_bodies
        model.graph.node.append(owner)
    model.graph.node.extend(inside)
    flat = derived_graph(graph, model, initializers)
    flat.bodies, flat.scopes, flat.inside_functions = bodies, scopes, graph.inside_functions
    # A body runs when its owner does, however early its inputs are ready.
    owners = [
        flat.producers[scopes[node.key].owner] if node.id >= len(graph.nodes) else node
        for node in flat.nodes
    ]
    flat.order = tuple(sorted(flat.order, key=lambda node: graph.rank[owners[node.id].id]))
    return flat


def _body_nodes(graph: Graph, owner: Node, inner: GraphProto) -> Iterator[NodeProto]:
    if inner.input:
        # It has to read something that varies, or the body would count as constant.
        varying = graph.activations(owner) or [t for t in owner.reads if not graph.is_constant(t)]
        reads = dict.fromkeys(filter(None, [*owner.inputs, *list(filter(None, varying))[:1]]))
        written = [value.name for value in inner.input]
        yield helper.make_node(BODY_INPUTS, list(reads), written, domain="trtregions")
    yield from inner.node


def _input_types(
    graph: Graph, owner: Node, inputs: Sequence[ValueInfoProto]
) -> Iterator[ValueInfoProto]:
    """Yield the types of a body's inputs. Where none is declared, it is that of the first trip."""
    scanned = owner.attrs.get("num_scan_inputs", 0)
    axes = [None] * (len(inputs) - scanned) + list(
        owner.attrs.get("scan_input_axes", [0] * scanned)
    )
    for position, (value, axis) in enumerate(zip(inputs, axes, strict=False)):
        declared, given = declared_type(value), graph.types.get(owner.input(position), UNKNOWN)
        if axis is not None and (shape := given.shape):
            given = given._replace(
                shape=tuple(d for i, d in enumerate(shape) if i != axis % len(shape))
            )
        if declared.shape is None and given.dtype and declared.dtype in (None, given.dtype):
            yield value_info(value.name, given)
        else:
            yield value
