"""Defines the frozen graph that every other package reads."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from functools import cached_property

from trtregions.graph import ops
from trtregions.graph.shapes import infer_types
from trtregions.graph.tensor_types import UNKNOWN, Shape, TensorType
from trtregions.graph.topology import Topology


class Graph(Topology):
    """A model's graph with its types and shapes. Nothing changes it after loading.

    Local functions are inlined, as TensorRT's parser inlines them.
    """

    flattened_from: Graph | None = None

    @property
    def unflattened(self) -> Graph:
        """The graph as its model has it, with each subgraph inside its owner."""
        source = self.flattened_from
        return source.with_input_shapes(self.input_shapes) if source else self

    @cached_property
    def types(self) -> dict[str, TensorType]:
        return infer_types(self)

    @cached_property
    def has_int4_weights(self) -> bool:
        return any(n.op in ops.DEQUANTIZE and self.dtype(n.input(0)) == "int4" for n in self.nodes)

    @property
    def as_declared(self) -> Graph:
        """This graph with only the sizes that hold for every input."""
        return self._sized({}) if self.input_shapes else self

    def with_input_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> Graph:
        """Return this graph with sizes for its dynamic inputs, and for results of unknown size."""
        return self._sized(shapes) if shapes else self

    def _sized(self, shapes: Mapping[str, tuple[int, ...]]) -> Graph:
        fixed = copy.copy(self)
        fixed.input_shapes = dict(shapes)
        fixed.__dict__.pop("types", None)
        return fixed

    def shape(self, tensor: str) -> Shape | None:
        return self.types.get(tensor, UNKNOWN).shape

    def dtype(self, tensor: str) -> str | None:
        return self.types.get(tensor, UNKNOWN).dtype

    def size(self, tensor: str) -> int | None:
        """Return a tensor's number of elements, or None where a dimension is not known."""
        dims = self.types.get(tensor, UNKNOWN).static_shape
        return None if dims is None else math.prod(dims)
