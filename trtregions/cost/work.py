"""Works out what a kernel has to do: its kind, multiply-adds and bytes."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from trtregions.engine.kernels import Kernel
from trtregions.engine.layers import ONLY_MOVES, Layer, LayerTensor
from trtregions.graph import dtypes, ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.match.attribution import Attribution

_KIND_BY_WORD = {
    "plugin": "plugin", "pool": "pooling", "pointwise": "pointwise", "elementwise": "pointwise",
    "scale": "pointwise", "activation": "pointwise", "unary": "pointwise", "softmax": "pointwise",
    "reduce": "pointwise", "shuffle": "copy", "slice": "copy", "padding": "copy",
    "copy": "copy", "cast": "copy", "concat": "copy",
}  # fmt: skip
_QUANTIZES, _DEQUANTIZES = re.compile("MulMinMax(?:Roun?)?Cast?"), re.compile("Cast?Mul")


class Work(NamedTuple):
    """The arithmetic and memory traffic of one kernel. None stands for an unknown amount."""

    kind: str
    precision: str | None
    macs: int | None  # of convolutions and matrix multiplications alone
    bytes: int | None
    weight_bytes: int | None
    channels: int | None = None  # that a convolution reads for each group
    results: int = 0  # the elements of its first output


def work_of(kernel: Kernel, graph: Graph | None = None, trust_graph: bool = True) -> Work:
    """Return a kernel's work, from its layer and, if there is a graph, from its nodes.

    A recording may have other sizes than its graph. Without `trust_graph`, the graph only fills the
    gaps.
    """
    layer = kernel.layer
    nodes = [graph.nodes[i] for i in kernel.nodes] if graph else []
    kind = _kind(layer, nodes)
    macs, weights, channels = _from_layer(layer, kind, kernel.precision)
    heavy = [node for node in nodes if node.op in ops.CONV_MATMUL]
    if graph and heavy:
        counted = [node_macs(graph, node) for node in heavy]
        if None not in counted and (trust_graph or macs is None):
            macs = sum(filter(None, counted))
        if weights is None:
            sizes = [
                graph.size(t) for n in heavy for t in n.inputs[:2] if not graph.is_activation(t)
            ]
            weights = None if None in sizes else _bytes(sum(filter(None, sizes)), kernel.precision)
        if heavy[0].op == "Conv" and len(shape := graph.shape(heavy[0].input(1)) or ()) > 2:
            channels = shape[1]
    elif graph and layer.is_myelin and not layer.is_attention and not layer.multiplies:
        macs = 0  # The Conv or MatMul that it names has its home elsewhere.
    results = layer.outputs[0].size * _pooling(layer) if layer.outputs else 0
    return Work(kind, kernel.precision, macs, kernel.bytes, weights, channels, results)


def node_macs(graph: Graph, node: Node) -> int | None:
    """Return the multiply-adds of a convolution or MatMul, or None if a size is unknown."""
    if node.op in ops.CONV:
        # Every element of one side meets a whole filter.
        side = node.output if node.op == "Conv" else node.input(0)
        size, depth = graph.size(side), (graph.shape(node.input(1)) or (0, None))[1:]
    else:
        shape = graph.shape(node.input(0)) or (None,)
        size, depth = graph.size(node.output), shape[:1] if node.attrs.get("transA") else shape[-1:]
    return None if size is None or None in depth else size * math.prod(filter(None, depth))


def low_precision_share(engine: Attribution) -> float:
    """Return the share of multiply-adds in the layers whose weights, at least, are quantized."""
    macs = {
        n.key: node_macs(engine.graph, n) or 1 for n in engine.graph.working_nodes(ops.CONV_MATMUL)
    }
    return sum(macs[key] for key in engine.narrow_layers) / (sum(macs.values()) or 1)


def _kind(layer: Layer, nodes: Sequence[Node]) -> str:
    kinds, lowered = {node.op for node in nodes}, layer.type.lower()
    if layer.is_opaque:
        return "other"
    if layer.is_reformat:
        return "reformat"
    if layer.is_attention:
        return "attention"
    if not kinds.isdisjoint(ops.CONV_MATMUL):
        return "gemm" if kinds.isdisjoint(ops.CONV) else "convolution"
    if _vector_length(layer):
        return "gemm"
    if layer.multiplies:
        convolves = "conv" in lowered or "correlation" in lowered or "Fc" not in layer.stems
        is_gemm = lowered in ("gemm", "matrixmultiply") or not convolves or _is_dense(layer)
        return "gemm" if is_gemm else "convolution"
    # A kernel may do a part of a node that has its home elsewhere, so its own name counts first.
    is_known_by_nodes = not layer.type or layer.is_predicted
    if _only_converts(layer) or (is_known_by_nodes and kinds and kinds <= ops.ONLY_CONVERTS):
        return "copy"
    found = next((kind for word, kind in _KIND_BY_WORD.items() if word in lowered), None)
    return found or ("pointwise" if layer.is_myelin and "Top" not in layer.stems else "other")


def _only_converts(layer: Layer) -> bool:
    """Tell whether a generated kernel only copies, reorders, casts, quantizes or dequantizes."""
    stems = _QUANTIZES.sub("Cast", layer.stems)
    if any(tensor.dtype in dtypes.LOW_PRECISION for tensor in layer.inputs):
        stems = _DEQUANTIZES.sub("Cast", stems)
    return bool(ONLY_MOVES.fullmatch(stems))


def _vector_length(layer: Layer) -> int | None:
    """Return the length of the vector, if a generated kernel multiplies one with a matrix."""
    columns = (t.dims[0] for t in layer.inputs if len(t.dims) == 2 and t.dims[1] == 1)
    return next(columns, None) if layer.stems.startswith("MulSum") and layer.outputs else None


def _is_dense(layer: Layer) -> bool:
    """Tell whether a convolution layer is really a fully connected one.

    Classic TensorRT runs a fully connected layer as a convolution over one pixel.
    """
    is_flat = all(set(t.dims[2:]) <= {1} for t in (*layer.inputs, *layer.outputs))
    return is_flat and "conv" not in layer.name.lower() and bool(layer.outputs)


def _from_layer(
    layer: Layer, kind: str, precision: str | None
) -> tuple[int | None, int | None, int | None]:
    """Return the multiply-adds, weight bytes and convolution channels that a layer shows."""
    constants = [tensor.bytes or 0 for tensor in layer.constants]
    if "Gat" in layer.stems:  # It reads only the rows that it picks.
        written = max((tensor.bytes or 0 for tensor in layer.outputs), default=0)
        constants = [min(size, written) for size in constants]
    listed = sum(constants)
    if not layer.type or layer.is_opaque:
        return None, None, None
    if kind not in ("convolution", "gemm", "attention"):
        return 0, listed, None
    if layer.weights and layer.weights.size:
        listed = _bytes(layer.weights.size, layer.weights.dtype)
    if not layer.inputs or not layer.outputs or any(t.is_dynamic for t in layer.inputs):
        return None, listed or None, None
    if kind == "attention":
        return _attention_macs(layer), listed, None
    if length := _vector_length(layer):
        return length * layer.outputs[0].size, listed, None
    if layer.is_myelin and kind == "gemm":
        macs, unlisted = _gemm_macs(layer)
        return macs, listed + _bytes(unlisted, precision), None
    macs, channels = _convolution_macs(layer)
    return macs, listed or None, channels


def _attention_macs(layer: Layer) -> int | None:
    """Return the multiply-adds of a fused attention layer.

    The query, the transposed key and the value are its first inputs.
    """
    if len(layer.inputs) < 3 or len(layer.inputs[1].dims) < 3:
        return None
    return (layer.inputs[0].size + layer.outputs[0].size) * layer.inputs[1].dims[-1]


def _gemm_macs(layer: Layer) -> tuple[int | None, int]:
    """Return a GEMM's multiply-adds, and its number of weights if the layer does not list them."""
    result = layer.outputs[0]
    operands = [t for t in (*layer.inputs, *layer.constants) if len(t.dims) > 1]
    rows, columns = (1, 1, *result.dims)[-2:]
    right = [t for t in operands if t.dims[-1] == columns and t.dims[-2] > 1]
    for left in (t for t in operands if t.dims[-2] == rows):
        if any(t is not left and t.dims[-2] == left.dims[-1] for t in right):
            return result.size * left.dims[-1], 0
    if layer.constants or not layer.inputs[0].dims:
        return None, 0
    depth = layer.inputs[0].dims[-1]
    return result.size * depth, result.size * depth * depth // max(layer.inputs[0].size, 1)


def _convolution_macs(layer: Layer) -> tuple[int | None, int | None]:
    data, result = layer.inputs[0], layer.outputs[0]
    filters = max(layer.constants, key=lambda tensor: tensor.size, default=None)
    weights = layer.weights.size if layer.weights else filters.size if filters else None
    if not weights or min(len(data.dims), len(result.dims)) < 2 or result.is_dynamic:
        return None, None
    if "deconv" in layer.type.lower():
        return weights * _pixels(data), None
    pixels = _pixels(result) * _pooling(layer)
    if filters and len(filters.dims) > 2:
        return weights * pixels, filters.dims[1]
    return weights * pixels, data.dims[1] // (layer.weights.groups if layer.weights else 1)


def _pooling(layer: Layer) -> int:
    """Return the factor by which a pool that is fused into a convolution shrinks its result.

    It usually thins out the pixels by two along each axis.
    """
    return 4 if "ConvActPool" in layer.type else 1


def _pixels(tensor: LayerTensor) -> int:
    return tensor.size // max(tensor.dims[1], 1)


def _bytes(size: int, dtype: str | None) -> int:
    return size * dtypes.bits(dtype or "fp32") // 8
