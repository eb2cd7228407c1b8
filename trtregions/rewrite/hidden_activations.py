"""Puts back the Relu and Clip nodes that onnxruntime hides in the range of a Q."""

import numpy as np

from trtregions.graph import ops
from trtregions.graph.load import graph_from_proto
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import origin, parameter
from trtregions.qdq.blockers import has_zero_point
from trtregions.qdq.numerics import NUMPY_TYPES
from trtregions.qdq.pairs import stored_type
from trtregions.rewrite.editor import Editor
from trtregions.rewrite.steps import float_type

INTEGER_RANGES = {"int8": (-128, 127), "uint8": (0, 255)}
_FIRST_OPSET_WITH_BOUND_INPUTS = 11


def is_asymmetric(graph: Graph) -> bool:
    """UINT8 is so even with a zero point of 0."""
    qdq = (node for node in graph.nodes if node.op in ops.QDQ)
    return any(has_zero_point(graph, n) or stored_type(graph, n) == "uint8" for n in qdq)


def with_hidden_activations(graph: Graph) -> Graph:
    """It computes the same, and stays the same model when its pairs are taken away."""
    if not is_asymmetric(graph):
        return graph
    editor = Editor(graph.proto, graph)
    if not any([restore_activation(graph, editor, q) for q in graph.working_nodes(ops.QUANTIZE)]):  # noqa: C419
        return graph
    restored = graph_from_proto(editor.finish(), graph.path).with_input_shapes(graph.input_shapes)
    restored.label = graph.label
    return restored


def restore_activation(graph: Graph, editor: Editor, q: Node) -> str | None:
    """Gives the kind of repair, if `q` hid anything."""
    if q.op != "QuantizeLinear" or q.id not in graph.working:
        return None
    source, stem = editor.input_of(q, 0), q.input(0)
    if bounds := _hidden_bounds(graph, q):
        if graph.opset < _FIRST_OPSET_WITH_BOUND_INPUTS:
            editor.rewire(q, 0, editor.node("Clip", stem, [source], min=bounds[0], max=bounds[1]))
        else:
            dtype = NUMPY_TYPES[float_type(graph, stem)]
            ends = [editor.constant(f"{stem}_bound", np.array(bound, dtype)) for bound in bounds]
            editor.rewire(q, 0, editor.node("Clip", stem, [source, *ends]))
        return "restore-clip"
    if _acts_as_relu(graph, q):
        editor.rewire(q, 0, editor.node("Relu", stem, [source]))
        return "restore-relu"
    return None


def _hidden_bounds(graph: Graph, q: Node) -> tuple[float, float] | None:
    """Calibration finds a range as round as 0 to 6 only where a Clip has cut the values off."""
    scale, limits = parameter(graph, q, 1), INTEGER_RANGES.get(stored_type(graph, q) or "")
    zero = parameter(graph, q, 2) if q.input(2) else np.zeros(())
    maker = origin(graph, q.input(0), ops.KEEPS_SIGN)
    if scale is None or zero is None or not limits or scale.size != 1 or zero.size != 1:
        return None
    if not maker or maker.op in ops.BOUNDED | ops.DEQUANTIZE:
        return None
    step = float(scale.astype(np.float32).item())
    digits, tolerance = (3, 1e-6) if scale.dtype == np.float32 else (1, 1e-3)
    width = step * (limits[1] - limits[0])
    rounded = float(f"{width:.{digits}g}")
    if not abs(rounded - width) <= tolerance * width:
        return None
    start = (limits[0] - zero.item()) * step  # The zero point is rounded, so this is not exact.
    for shorter in (float(f"{start:.{count}g}") for count in (1, 2)):
        if abs(shorter - start) <= 0.51 * step:
            return shorter, shorter + rounded
    return None


def _cuts_negatives(graph: Graph, node: Node) -> bool:
    zero = parameter(graph, node, 2) if node.input(2) else np.zeros(())
    limits = INTEGER_RANGES.get(stored_type(graph, node) or "")
    return bool(zero is not None and limits and (zero == limits[0]).all())


def _acts_as_relu(graph: Graph, q: Node) -> bool:
    if not _cuts_negatives(graph, q):
        return False
    maker = origin(graph, q.input(0), ops.KEEPS_SIGN)
    if maker and maker.op in ops.DEQUANTIZE:
        return not _cuts_negatives(graph, maker)
    return bool(maker and maker.op not in ops.NEVER_NEGATIVE)
