"""Brings batch normalization, however it was exported, into the form that ONNX Script folds."""

import numpy as np
import onnx_ir as ir

from trtregions.graph import ops
from trtregions.graph.constants import Array


def make_norms_foldable(graph: ir.Graph) -> None:
    """Put a BatchNormalization right behind each layer that has one, with a weight of its own."""
    _join_frozen_norms(graph)
    _move_biases_into_norms(graph)
    _unshare_weights(graph)


def _join_frozen_norms(graph: ir.Graph) -> None:
    """Make one node of the Mul and the Add that detectors' frozen norms are exported as."""
    for conv in [node for node in graph if node.op_type == "Conv"]:
        scaling = _by_channel(conv, conv, "Mul")
        shifting = _by_channel(conv, scaling[0], "Add") if scaling else None
        if not scaling or not shifting:
            continue
        (mul, scale), (add, bias) = scaling, shifting
        result = add.outputs[0]
        given = {"scale": scale, "bias": bias, "mean": 0 * bias, "var": np.ones_like(bias)}
        parameters = [_initializer(graph, f"{result.name}_{k}", v) for k, v in given.items()]
        norm = ir.node("BatchNormalization", [conv.outputs[0], *parameters], {"epsilon": 0.0})
        ir.convenience.replace_nodes_and_values(
            graph, add, [mul, add], [norm], [result], norm.outputs
        )


def _by_channel(conv: ir.Node, writer: ir.Node, op: str) -> tuple[ir.Node, Array] | None:
    """Return a node's only reader and its constant, if that is `op` by each channel of `conv`."""
    value, weight = writer.outputs[0], conv.inputs[1]
    if len(value.uses()) != 1 or value.is_graph_output() or not weight or not weight.const_value:
        return None
    (reader, position), (channels, _, *window) = *value.uses(), weight.const_value.shape.numpy()
    other = reader.inputs[1 - position] if reader.op_type == op else None
    if not other or not other.const_value or reader.graph is not conv.graph:
        return None
    values, shape = other.const_value.numpy(), (channels, *[1] * len(window))
    return (reader, values.ravel()) if values.shape in (shape, (1, *shape)) else None


def _initializer(graph: ir.Graph, name: str, values: Array) -> ir.Value:
    tensor = ir.tensor(values, name=name)
    value = ir.val(name, tensor.dtype, values.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def _move_biases_into_norms(graph: ir.Graph) -> None:
    """Take out the Add of a bias between a layer and its BatchNormalization, as Paddle has one."""
    for norm in (node for node in graph if node.op_type == "BatchNormalization"):
        shifted, mean = norm.inputs[0], norm.inputs[3]
        add = shifted.producer() if shifted else None
        if not (add and shifted and mean and add.op_type == "Add" and len(shifted.uses()) == 1):
            continue
        for data, bias in (add.inputs, add.inputs[::-1]):
            layer = data.producer() if data else None
            if not (layer and bias and layer.op_type in ops.CONV) or shifted.is_graph_output():
                continue
            weight = layer.inputs[1]
            if (
                bias.const_value is None
                or mean.const_value is None
                or not (weight and weight.shape)
            ):
                continue
            values, means = bias.const_value.numpy(), mean.const_value.numpy()
            by_channel = (len(means), *[1] * (len(weight.shape) - 2))
            if values.size == 1 or values.shape in (by_channel, (1, *by_channel)):
                moved = (means - values.ravel()).astype(means.dtype)
                own = _initializer(graph, f"{mean.name}_less_{bias.name}", moved)
                norm.replace_input_with(0, data)
                norm.replace_input_with(3, own)
                graph.remove(add, safe=True)
                break


def _unshare_weights(graph: ir.Graph) -> None:
    """Copy a weight that several layers share, if each has a BatchNormalization to fold."""
    for norm in graph:
        source = norm.inputs[0] if norm.op_type == "BatchNormalization" else None
        if not source or not (layer := source.producer()) or layer.op_type not in ops.CONV_MATMUL:
            continue
        for position, value in enumerate(layer.inputs):
            if position and value and value.is_initializer() and len(value.uses()) > 1:
                name = f"{value.name}_for_{norm.name}"
                own = _initializer(graph, name, np.asarray(value.const_value))
                layer.replace_input_with(position, own)
