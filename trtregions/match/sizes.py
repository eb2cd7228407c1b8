"""Fills in the dimensions that a build for a range of shapes leaves open, at the optimal shape.

The compiler renames tensors and merges, pads and reorders their axes. So each is matched to an
ONNX tensor at its kernel's boundary, by the part of its size that does not vary.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trtregions.engine.kernels import Kernel
from trtregions.engine.layers import LayerTensor
from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.tensor_types import UNKNOWN

_Dims = tuple[int, ...]


class _Extent(NamedTuple):
    shape: _Dims  # at the optimal input shapes
    varying: int  # the product of the dimensions that follow the inputs

    @property
    def fixed(self) -> int:
        return math.prod(self.shape) // self.varying


def with_sizes(graph: Graph, kernels: Sequence[Kernel]) -> list[Kernel]:
    """Return the kernels with their dynamic dimensions filled in at the graph's input shapes.

    A tensor that nothing in the graph stands for stays dynamic, and its bytes unknown.
    """
    is_open = any(t.is_dynamic for k in kernels for t in (*k.layer.inputs, *k.layer.outputs))
    if not is_open or not graph.input_shapes:
        return list(kernels)
    return list(map(_Sizes(graph, kernels).filled, kernels))


class _Sizes:
    def __init__(self, graph: Graph, kernels: Sequence[Kernel]) -> None:
        self._graph = graph
        listed = {t.name: t.dims for k in reversed(kernels) for t in k.layer.inputs}
        doubled = {}
        for name, shape in graph.input_shapes.items():
            # The range may fix an axis that the file leaves open.
            dims = listed.get(name, ())
            opened = (
                dims
                if len(dims) == len(shape)
                else graph.inputs.get(name, UNKNOWN).shape or [None] * len(shape)
            )
            doubled[name] = tuple(
                n * (1 + ((dim or -1) < 0)) for n, dim in zip(shape, opened, strict=True)
            )
        self._doubled = graph.with_input_shapes(doubled)
        self._written: dict[str, tuple[_Dims, _Extent]] = {}  # by name: as listed, and as filled

    def filled(self, kernel: Kernel) -> Kernel:
        graph, layer = self._graph, kernel.layer
        ids = sorted({*kernel.nodes, *kernel.mentions} & graph.working, key=graph.rank.__getitem__)
        nodes = [graph.nodes[i] for i in ids]
        made = [tensor for node in reversed(nodes) for tensor in node.outputs]
        read = [tensor for node in nodes for tensor in graph.activations(node)]
        # What crosses the boundary comes first, and a GEMM or convolution writes its own result.
        inside, used = set(made), set(read)
        read.sort(key=lambda tensor: tensor in inside)
        made.sort(key=lambda tensor: tensor in used)
        if layer.multiplies and layer.is_myelin and not layer.is_attention:
            made = [node.output for node in nodes if node.op in ops.CONV_MATMUL] or made

        inputs = self._fit(layer.inputs, self._extents(read), is_read=True)
        # A kernel that pads an operand names the MatMul, but writes what it read.
        own = self._extents(made) if kernel.nodes or not layer.only_moves else []
        sources = own or [extent for _, extent in inputs if extent]
        outputs = self._fit(layer.outputs, sources, is_read=False)
        for tensor, (_, extent) in zip(layer.outputs, outputs, strict=True):
            if extent:
                self._written[tensor.name] = tensor.dims, extent
        sized = (tuple(tensor for tensor, _ in side) for side in (inputs, outputs))
        return kernel._replace(layer=layer._replace(inputs=next(sized), outputs=next(sized)))

    def _fit(
        self, tensors: Sequence[LayerTensor], near: list[_Extent], is_read: bool
    ) -> list[tuple[LayerTensor, _Extent | None]]:
        """Fill in each dynamic tensor from the extent that matches it best, and return both."""
        fitted: list[tuple[LayerTensor, _Extent | None]] = []
        for tensor in tensors:
            candidates = self._extents([tensor.name]) + near
            if is_read and tensor.name in self._written:
                listed, written = self._written[tensor.name]
                candidates = [written] if listed == tensor.dims else [written, *candidates]
            if not tensor.is_dynamic or not tensor.size or not candidates:
                fitted.append((tensor, None))
                continue
            best = min(candidates, key=lambda extent: _rate_match(tensor, extent)[0])
            if best in near:  # The next tensor gets another, if one fits as well.
                near = [*near[: near.index(best)], *near[near.index(best) + 1 :], best]
            dims = _dims(tensor, best)
            fitted.append((tensor._replace(dims=dims), _Extent(dims, best.varying)))
        return fitted

    def _extents(self, tensors: Iterable[str]) -> list[_Extent]:
        extents = []
        for tensor in tensors:
            shape, other = self._graph.shape(tensor), self._doubled.shape(tensor)
            if shape and other and len(shape) == len(other) and all(shape):
                dims = tuple(filter(None, shape))
                varying = [a for a, b in zip(dims, other, strict=True) if a != b]
                if varying:
                    extents.append(_Extent(dims, math.prod(varying)))
        return extents


def _rate_match(tensor: LayerTensor, extent: _Extent) -> tuple[int, int]:
    """Rate the match of a layer's tensor to an ONNX tensor, from 0 (exact) to 5 (a guess).

    The second result is the size of the tensor's dynamic axes, if the two are one tensor.
    """
    shape, whole = extent.shape, math.prod(extent.shape)
    endings = itertools.accumulate(reversed(shape), operator.mul)
    if extent.fixed == tensor.size:
        return int(not _aligns(tensor.dims, shape)), whole // tensor.size
    fixed = [dim for dim in tensor.dims if dim >= 0]
    if fixed and tensor.size in endings:  # Leading axes have merged into an open one.
        return 2, whole // tensor.size
    # One axis was padded, sliced, or widened by merging GEMMs.
    leading = len(shape) - len(fixed)
    if fixed and leading > 0 and min(tensor.dims[-len(fixed) :]) >= 0:
        differing = sum(a != b for a, b in zip(fixed, shape[leading:], strict=True))
        if differing == 1:
            return 3, math.prod(shape[:leading])
    if whole % tensor.size == 0 and extent.fixed >= tensor.size:
        return 4, whole // tensor.size
    return 5, extent.varying


def _dims(tensor: LayerTensor, extent: _Extent) -> _Dims:
    if _aligns(tensor.dims, extent.shape):
        return extent.shape
    first, size = (
        next(i for i, dim in enumerate(tensor.dims) if dim < 0),
        _rate_match(tensor, extent)[1],
    )
    return tuple(size if axis == first else max(dim, 1) for axis, dim in enumerate(tensor.dims))


def _aligns(dims: _Dims, shape: _Dims) -> bool:
    return len(dims) == len(shape) and all(a in (-1, b) for a, b in zip(dims, shape, strict=True))
