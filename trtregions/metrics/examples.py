"""Holds what a measure is inferred from: the float graph, and its outputs on a few samples."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trtregions.data.spool import Batch
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import origin


class Examples(NamedTuple):
    """The float model's outputs. Names are only keys here: nothing is read from them."""

    graph: Graph
    tensors: Mapping[str, str]  # each output's tensor in `graph`
    samples: Sequence[Batch]  # of one sample each, with the batch axis kept
    inputs: Sequence[Mapping[str, tuple[int, ...]]]  # the shapes of each sample's batch

    @property
    def has_fixed_inputs(self) -> bool:
        return len({tuple(shape[1:] for shape in own.values()) for own in self.inputs}) == 1

    def arrays(self, output: str) -> list[Array]:
        return [sample[output] for sample in self.samples]

    def maker(self, output: str, through: frozenset[str]) -> Node | None:
        """Return the nearest node ahead of an output that is not one of `through`."""
        return origin(self.graph, self.tensors[output], through)
