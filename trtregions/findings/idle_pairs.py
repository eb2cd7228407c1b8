"""Proposes to remove the pairs that no Conv or MatMul reads."""

from collections.abc import Iterator, Sequence

from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import destinations, origin
from trtregions.plan.moves import Move
from trtregions.plan.steps import Steps
from trtregions.qdq.pairs import dequantizers_of
from trtregions.qdq.precision import idle_quantizers


def removal(reason: str, about: Sequence[Node], qdq: Sequence[Node], steps: Steps) -> Move:
    """Return the move that removes the idle pairs among `qdq`."""
    return Move("remove-pair", reason, about, steps.remove_idle(qdq), long_shot=True)


def remove_idle_pairs(graph: Graph, steps: Steps) -> Iterator[Move]:
    """Yield a removal for every idle pair. Most cost nothing, which only a build can tell."""
    for q in idle_quantizers(graph):
        written = dequantizers_of(graph, q)[0].output
        # Casts come and go with the float type, and the move has to stay the same one.
        reader = next(iter(destinations(graph, written, ops.CAST)), graph.users(written)[0])
        about = [origin(graph, q.input(0), ops.CAST) or q, reader]
        yield removal(f"No Conv or MatMul reads the pair {q.name}.", about, [q], steps)
