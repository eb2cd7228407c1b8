"""Makes attention masks fit FP16.

FP32's lowest value is -inf there, and 0 times that, or a whole row of it, gives NaN.
"""

import numpy as np
from onnx import numpy_helper

from trtregions.graph import dtypes, ops
from trtregions.graph.constants import Array
from trtregions.graph.dtypes import FP16_MAX
from trtregions.graph.editor import Editor
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.subgraphs import flattened, with_unique_tensors
from trtregions.graph.walks import origin
from trtregions.prepare.constants import known_value

MASKED = FP16_MAX / 2  # so that two masks can be added


def with_finite_masks(model: Graph) -> Graph:
    """Return a model whose masks are finite in FP16.

    Its guards against NaN go too, since they then do nothing but keep attention in float.
    """
    source = with_unique_tensors(model)
    graph, editor = flattened(source), Editor(source)
    guards, nodes = _nan_guards(graph), _ahead_of_softmax(graph)
    needs_guards = any(
        graph.dtype(tensor) in dtypes.FLOAT
        for n in nodes
        for tensor in n.inputs
        if tensor in graph.inputs
    )
    written: dict[str, str] = {}
    for node, position, value in _constants(graph, nodes):
        if guards and np.isneginf(np.atleast_1d(value)).all(-1).any():
            needs_guards = True  # They give zeros for a row that is masked throughout.
            continue
        user = graph.sole_user(node.output)
        is_subtracted = (
            node.op == "Mul" and user and user.op == "Sub" and user.input(1) == node.output
        )
        masked = (value if is_subtracted else -value) > FP16_MAX
        tensor = node.output if position is None else node.input(position)
        if not masked.any() or graph.dtype(tensor) != "fp32":
            continue
        finite = np.where(masked, np.sign(value) * MASKED, value).astype(np.float32)
        written[tensor] = written.get(tensor) or editor.constant(f"{tensor}_finite", finite)
        if position is None:
            editor.set_attribute(node.key, "value", numpy_helper.from_array(finite))
        else:
            editor.rewire(node.key, position, written[tensor])
    for guard in () if needs_guards else guards:
        editor.bypass(guard.output, guard.input(2))
    return editor.finish() if written or (guards and not needs_guards) else model


def _constants(graph: Graph, nodes: list[Node]) -> list[tuple[Node, int | None, Array]]:
    """Return the float constants that nodes read. A ConstantOfShape's value has no position."""
    found: list[tuple[Node, int | None, Array]] = []
    for node in nodes:
        for position, tensor in enumerate(node.inputs):
            is_stored = graph.dtype(tensor) in dtypes.FLOAT and _is_stored(graph, tensor)
            value = known_value(graph, tensor) if is_stored else None
            found += [] if value is None else [(node, position, value)]
        if node.op == "ConstantOfShape" and graph.dtype(node.output) in dtypes.FLOAT:
            fills = graph.proto.graph.node[node.id].attribute
            found += [(node, None, numpy_helper.to_array(a.t).astype(np.float32)) for a in fills]
    return found


def _is_stored(graph: Graph, tensor: str) -> bool:
    """Tell whether only copies and DQs stand between a tensor and the file's data."""
    writer = origin(graph, tensor, ops.COPIES | {"DequantizeLinear"})
    return graph.is_constant(tensor) and (not writer or writer.op == "Constant")


def _nan_guards(graph: Graph) -> list[Node]:
    """Return each Where(IsNaN(p), 0, p) after a Softmax, as PyTorch exports its attention."""
    return [
        where
        for softmax in graph.working_nodes({"Softmax"})
        for test in graph.users(softmax.output)
        if test.op == "IsNaN" and (where := graph.sole_user(test.output))
        if where.op == "Where" and where.input(2) == softmax.output
    ]


def _ahead_of_softmax(graph: Graph) -> list[Node]:
    """Return the nodes from the nearest layers to each Softmax, except a model's outputs."""
    reaching, found = set[str](), []
    for node in reversed(graph.order):
        if node.op == "Softmax":
            reaching.add(node.input(0))
        elif (
            node.op not in ops.CONV_MATMUL | ops.NORM | ops.READS_ONLY_SHAPE | ops.QDQ
            and not reaching.isdisjoint(node.outputs)
            and node.output not in graph.outputs
        ):
            reaching.update(filter(None, node.inputs))
            found += [] if node.op in ("Div", "Pow") else [node]
    return found
