"""The model with its Q/DQ removed, in FP16: what a quantized model has to beat."""

from trtregions.errors import InputError
from trtregions.graph import dtypes, ops
from trtregions.graph.load import graph_from_proto
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.qdq.pairs import pair_of
from trtregions.rewrite.editor import Editor
from trtregions.rewrite.half_precision import float_constant, in_fp16


def float_baseline(graph: Graph, real_weights: bool) -> Graph:
    if not any(node.op in ops.QDQ for node in graph.nodes):
        raise InputError(
            f"{graph.label} has no Q/DQ nodes. Give a second model to compare it with."
        )
    if real_weights:
        try:
            graph.constants.require(graph.constants.tensors.values())
        except InputError as error:
            raise InputError(f"{error} Or compare the graphs alone: --no-weights.") from None
    stripped = without_qdq(graph)
    baseline = graph_from_proto(in_fp16(stripped.with_input_shapes(graph.input_shapes)), graph.path)
    baseline.label = f"{graph.label} without Q/DQ, in FP16"
    return baseline


def with_fp16_remainder(graph: Graph) -> Graph:
    """With its Q/DQ, and what it computes in FP32 converted. `graph` itself if there is none."""
    computing = (
        node for node in graph.working_nodes(ops.COMPUTES | ops.HEAVY) if node.op not in ops.CAST
    )
    if not any(graph.dtype(node.output) == "fp32" for node in computing):
        return graph
    converted = graph_from_proto(in_fp16(graph), graph.path)
    converted.label = graph.label
    return converted


def without_qdq(graph: Graph) -> Graph:
    editor = Editor(graph.proto, graph)
    for dq in reversed(graph.order):
        if dq.op not in ops.DEQUANTIZE or _feeds_only_scales(graph, dq):
            continue
        wanted = graph.dtype(dq.output) or graph.dtype(dq.input(1)) or "fp32"
        wanted = wanted if wanted in dtypes.FLOAT else "fp32"
        q = pair_of(graph, dq).q
        if q and graph.producers[dq.input(0)] is q:
            source, had = q.input(0), graph.dtype(q.input(0))
        elif dq.id in graph.working or q:
            source, had = _float_path(graph, editor, dq)
        else:
            source, had = float_constant(graph, editor, dq.output, wanted), wanted
        if had != wanted:
            source = editor.node("Cast", dq.name, [source], to=dtypes.TO_ONNX[wanted])
        editor.bypass(dq.output, source)
    return graph_from_proto(editor.finish(), graph.path)


def _feeds_only_scales(graph: Graph, dq: Node) -> bool:
    """As the DQ of NVFP4's block scales does; it goes when its readers go."""
    users = graph.users(dq.output)
    return bool(users) and all(u.op in ops.QDQ and u.input(0) != dq.output for u in users)


def _float_path(graph: Graph, editor: Editor, dq: Node) -> tuple[str, str | None]:
    """Nodes between a Q and its DQ work on the float values instead."""
    node = graph.producers.get(dq.input(0))
    while node and node.op in ops.SELECTS_VALUES:
        editor.forget_type(node.output)
        maker = graph.producers.get(node.input(0))
        if maker and maker.op in ops.QUANTIZE:
            editor.rewire(node, 0, maker.input(0))
            return dq.input(0), graph.dtype(maker.input(0))
        node = maker
    return dq.input(0), None  # an input that arrives quantized: a Cast stands in for its DQ
