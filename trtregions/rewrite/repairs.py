"""Rewrites what TensorRT's parser rejects: INT32 biases, asymmetric and unsigned pairs."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from trtregions.graph import dtypes, ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import origin, parameter
from trtregions.qdq.blockers import has_zero_point, is_quantized_scalar
from trtregions.qdq.mismatches import mismatches
from trtregions.qdq.numerics import NUMPY_TYPES, constant_value, largest_along, quantize, scale_for
from trtregions.qdq.pairs import stored_type
from trtregions.qdq.parsers import parser_limits
from trtregions.rewrite.editor import Editor
from trtregions.rewrite.hidden_activations import INTEGER_RANGES, is_asymmetric, restore_activation
from trtregions.rewrite.steps import float_type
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


def repair(
    graph: Graph, editor: Editor, may_edit: Callable[[Node], bool], target: Target
) -> dict[str, list[Node]]:
    """Returns the changed nodes, by kind of repair."""
    done: dict[str, list[Node]] = defaultdict(list)
    asymmetric = is_asymmetric(graph) and not target.takes_zero_points
    for node in graph.order:
        if node.op not in ops.STANDARD_QDQ or not may_edit(node):
            continue
        kind = stored_type(graph, node)
        fold = _fold_for(graph, node)
        if fold and (values := constant_value(graph, node.output)) is not None:
            typed = np.asarray(values).astype(NUMPY_TYPES[float_type(graph, node.output)])
            editor.bypass(node.output, editor.constant(f"{node.input(0)}_float", typed))
            done[fold].append(node)
            continue
        if _suit_parser(graph, editor, node, target):
            done["suit-parser"].append(node)
        if asymmetric and (kind == "uint8" or (kind == "int8" and has_zero_point(graph, node))):
            if hidden := restore_activation(graph, editor, node):
                done[hidden].append(node)
            if _make_symmetric(graph, editor, node):
                done["make-symmetric"].append(node)
        elif asymmetric and (hidden := restore_activation(graph, editor, node)):
            done[hidden].append(node)
    return done


def _fold_for(graph: Graph, node: Node) -> str | None:
    if stored_type(graph, node) == "int32":
        return "fold-bias"
    if is_quantized_scalar(graph, node):
        return "fold-scalar"
    is_joined = any(found.code == "quantized-constant" for found in mismatches(graph, node))
    return "fold-constant" if is_joined else None


def _suit_parser(graph: Graph, editor: Editor, node: Node, target: Target) -> bool:
    causes = {b.cause for b in parser_limits(graph, node, target) if b.severity != "note"}
    scale, changed = parameter(graph, node, 1), "axis" in causes
    if changed:
        editor.set_attribute(node, "axis", 1)
    if any(b.cause == "cast" and b.repairable for b in mismatches(graph, node)):
        editor.rewire(node, 0, graph.producers[node.input(0)].input(0))
        changed = True
    if "zero-point" in causes and scale is not None and stored_type(graph, node) == "int8":
        zero = np.zeros(scale.shape, np.int8)
        editor.rewire(node, 2, editor.constant(f"{node.name}_zero_point", zero))
        changed = True
    if "output-type" in causes and scale is not None:
        wanted = NUMPY_TYPES[float_type(graph, node.output)]
        editor.rewire(node, 1, editor.constant(f"{node.name}_scale", scale.astype(wanted)))
        editor.set_attribute(node, "output_dtype", None)
        changed = True
    return changed


def _make_symmetric(graph: Graph, editor: Editor, node: Node) -> bool:
    scale = parameter(graph, node, 1)
    zero = parameter(graph, node, 2) if node.input(2) else np.zeros(())
    if scale is None or zero is None or node.attrs.get("block_size"):
        return False
    dtype = float_type(graph, node.input(1))
    maker = origin(graph, node.input(0), ops.KEEPS_VALUES | ops.CAST)
    if node.op == "DequantizeLinear" and not (maker and maker.op == "QuantizeLinear"):
        values = constant_value(graph, node.output)
        if values is None:
            return False  # The data arrives quantized from outside the model.
        axis = node.attrs.get("axis", 1) % values.ndim if scale.size > 1 else None
        new = scale_for(largest_along(values, axis), "int8", dtype)
        codes = quantize(values, new, axis, "int8")
        editor.rewire(node, 0, editor.constant(f"{node.input(0)}_symmetric", codes))
    else:
        low, high = INTEGER_RANGES[stored_type(graph, node) or "int8"]
        offset = zero.astype(np.float64)
        reach = np.maximum(high - offset, offset - low) * scale.astype(np.float64)
        new = scale_for(reach, "int8", dtype)
        between = graph.producers.get(node.input(0)) if node.op == "DequantizeLinear" else None
        while between:
            editor.forget_type(between.output)
            if between.op == "Cast":
                editor.set_attribute(between, "to", dtypes.TO_ONNX["int8"])
            is_q = between.op == "QuantizeLinear"
            between = None if is_q else graph.producers.get(between.input(0))
    editor.rewire(node, 1, editor.constant(f"{node.name}_scale", new))
    editor.rewire(node, 2, editor.constant(f"{node.name}_zero_point", np.zeros(new.shape, np.int8)))
    if node.op == "QuantizeLinear":
        editor.set_attribute(node, "output_dtype", None)
    return True
