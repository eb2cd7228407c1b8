"""Puts back the Relu and Clip nodes that onnxruntime hides in the range of a Q."""

import numpy as np

from trtregions.graph import ops
from trtregions.graph.editor import Editor
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.subgraphs import flattened, with_unique_tensors
from trtregions.graph.walks import origin, parameter
from trtregions.qdq.blockers import has_zero_point
from trtregions.qdq.pairs import format_of
from trtregions.qdq.scales import float_type_of, numpy_type

_FIRST_OPSET_WITH_BOUND_INPUTS = 11


def restore_activations(graph: Graph) -> tuple[Graph, dict[str, list[Node]]]:
    """Return a model that computes the same, and still does when its pairs are taken away.

    The second result has the Qs that hid anything, by kind of repair.
    """
    source = with_unique_tensors(graph)
    flat, done = flattened(source), dict[str, list[Node]]()
    qdq = (node for node in flat.nodes if node.op in ops.QDQ)
    if not any(has_zero_point(flat, node) or format_of(flat, node).is_unsigned for node in qdq):
        return graph, done
    editor = Editor(source)
    for q in flat.working_nodes({"QuantizeLinear"}):
        if editor.has(q.key) and (kind := _restore(flat, editor, q)):
            done.setdefault(kind, []).append(q)
    return editor.finish() if done else graph, done


def _restore(graph: Graph, editor: Editor, q: Node) -> str | None:
    """Put back what `q` hides, and return the kind of repair."""
    source, scope = q.input(0), editor.scope_of(q.key)
    if bounds := _hidden_bounds(graph, q):
        if graph.opset < _FIRST_OPSET_WITH_BOUND_INPUTS:
            clip = editor.node("Clip", source, [source], scope, min=bounds[0], max=bounds[1])
        else:
            dtype = numpy_type(float_type_of(graph, source))
            ends = [editor.constant(f"{source}_bound", np.array(bound, dtype)) for bound in bounds]
            clip = editor.node("Clip", source, [source, *ends], scope)
        editor.rewire(q.key, 0, clip)
        return "restore-clip"
    if _acts_as_relu(graph, q):
        editor.rewire(q.key, 0, editor.node("Relu", source, [source], scope))
        return "restore-relu"
    return None


def _hidden_bounds(graph: Graph, q: Node) -> tuple[float, float] | None:
    """Return a range as round as 0 to 6, which calibration finds only behind a Clip."""
    scale, codes = parameter(graph, q, 1), format_of(graph, q)
    zero = parameter(graph, q, 2) if q.input(2) else np.zeros(())
    maker = origin(graph, q.input(0), ops.KEEPS_SIGN)
    if scale is None or zero is None or not codes.is_integer or scale.size != 1 or zero.size != 1:
        return None
    if not maker or maker.op in ops.BOUNDED | ops.DEQUANTIZE:
        return None
    step = float(scale.astype(np.float32).item())
    digits, tolerance = (3, 1e-6) if scale.dtype == np.float32 else (1, 1e-3)
    width = step * (codes.high - codes.low)
    rounded = float(f"{width:.{digits}g}")
    if not abs(rounded - width) <= tolerance * width:
        return None
    start = (codes.low - zero.item()) * step  # The zero point is rounded, so this is not exact.
    for shorter in (float(f"{start:.{count}g}") for count in (1, 2)):
        if abs(shorter - start) <= 0.51 * step:
            return shorter, shorter + rounded
    return None


def _cuts_negatives(graph: Graph, node: Node) -> bool:
    zero = parameter(graph, node, 2) if node.input(2) else np.zeros(())
    codes = format_of(graph, node)
    return bool(zero is not None and codes.is_integer and (zero == codes.low).all())


def _acts_as_relu(graph: Graph, q: Node) -> bool:
    if not _cuts_negatives(graph, q):
        return False
    maker = origin(graph, q.input(0), ops.KEEPS_SIGN)
    if maker and maker.op in ops.DEQUANTIZE:
        return not _cuts_negatives(graph, maker)
    return bool(maker and maker.op not in ops.NEVER_NEGATIVE)
