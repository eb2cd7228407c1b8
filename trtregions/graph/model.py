"""Defines the frozen graph that every other package reads."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from functools import cached_property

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

    def with_input_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> Graph:
        """Return this graph with sizes for its dynamic inputs, and for results of unknown size."""
        if not shapes:
            return self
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
