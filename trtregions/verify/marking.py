"""Makes outputs of the tensors between an engine's kernels, without changing those kernels.

Marking every tensor would undo the fusions, and a fault often goes with them.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from trtregions.engine.kernels import Kernel
from trtregions.errors import BuildError, UnfinishedBuildError
from trtregions.graph import dtypes, ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.parts import with_outputs
from trtregions.match.attribution import Attribution
from trtregions.qdq.formats import INT8

_MOST_BUILDS, _CAUTIOUS_BUILDS = 6, 2
_OUTPUT_TYPES = {*dtypes.FLOAT, INT8.dtype} - {"fp64"}


class Marked(NamedTuple):
    """A model with more outputs, and what a build of it showed."""

    model: Graph
    tensors: list[str]
    kernels_kept: float  # the share of the kernels that compute the same nodes, and multiply alike


def marked(engine: Attribution, build: Callable[[Graph], Attribution]) -> Marked:
    """Mark what leaves each kernel. Marks beside a kernel that a build changes are taken back."""
    graph, working = engine.graph, [k for k in engine.kernels if _work(engine, k)]
    tensors = [t for kernel in engine.kernels for t in _leaving(engine, kernel)]
    trials = [Marked(graph.unflattened, [], 1.0)]
    while tensors and len(trials) <= _MOST_BUILDS:
        model = with_outputs(graph.unflattened, tensors)
        try:
            rebuilt = build(model)
        except UnfinishedBuildError:
            raise
        except BuildError:
            floats = [tensor for tensor in tensors if graph.dtype(tensor) in dtypes.FLOAT]
            if floats == tensors:
                raise
            tensors = floats
            continue
        same = {_signature(rebuilt, kernel) for kernel in rebuilt.kernels}
        changed = [kernel for kernel in working if _signature(engine, kernel) not in same]
        trials.append(Marked(model, tensors, 1 - len(changed) / max(len(working), 1)))
        # A kernel's own results are the likelier cause, so they go before what it reads.
        own = {t for kernel in changed for node in engine.members(kernel) for t in node.outputs}
        is_enough = len(trials) <= 1 + _CAUTIOUS_BUILDS and not own.isdisjoint(tensors)
        near = own if is_enough else _tensors_beside(engine, changed)
        if near.isdisjoint(tensors):
            break
        tensors = [tensor for tensor in tensors if tensor not in near]
    return max(trials[1:] or trials, key=lambda trial: trial.kernels_kept)


def _leaving(engine: Attribution, kernel: Kernel) -> list[str]:
    """Return the tensors that a kernel writes for other kernels, where they can be outputs."""
    graph = engine.graph
    return [
        tensor
        for node in engine.members(kernel)
        if node.id in graph.working and node.key not in graph.scopes
        # Its reader applies a DQ, and one kernel does not write the whole of a Concat.
        if node.op not in ops.DEQUANTIZE and not (node.op == "Concat" and kernel.layer.is_reformat)
        for tensor in node.outputs
        if graph.dtype(tensor) in _OUTPUT_TYPES and graph.shape(tensor) is not None
        if tensor not in graph.outputs and _is_read_elsewhere(engine, kernel, tensor)
    ]


def _is_read_elsewhere(engine: Attribution, kernel: Kernel, tensor: str) -> bool:
    pending = list(engine.graph.users(tensor))
    for user in pending:
        if engine.homes[user.id] is None:
            pending += [n for output in user.outputs for n in engine.graph.users(output)]
        elif engine.homes[user.id] != kernel.id:
            return True
    return False


def _tensors_beside(engine: Attribution, kernels: Iterable[Kernel]) -> set[str]:
    """Return what these kernels write and read, also across the nodes that compute nothing."""
    graph = engine.graph
    nodes = [node for kernel in kernels for node in engine.members(kernel)]
    found = {tensor for node in nodes for tensor in node.outputs}
    for node in nodes:
        for tensor in set(graph.activations(node)) - found:
            found.add(tensor)
            writer = graph.producers.get(tensor)
            nodes += [writer] if writer and not engine.is_scored(writer) else []
    return found


def _work(engine: Attribution, kernel: Kernel) -> list[Node]:
    return list(filter(engine.is_scored, engine.members(kernel)))


def _signature(engine: Attribution, kernel: Kernel) -> Hashable:
    """Return a kernel's nodes and type. Float work between layers has its operands' type."""
    work = _work(engine, kernel)
    has_own_type = kernel.precision not in dtypes.FLOAT or kernel.layer.multiplies
    return frozenset(node.key for node in work), kernel.precision if has_own_type else None
