"""Runs a graph node by node, so that every tensor can be seen and every pair switched off."""

import os
from collections import ChainMap, deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trtregions.accuracy import rounding
from trtregions.accuracy.operators import Operator
from trtregions.data.spool import Batch
from trtregions.errors import InputError
from trtregions.graph import ops
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.qdq.pairs import stored_type
from trtregions.qdq.sites import QdqSite, qdq_sites

_T = TypeVar("_T")
_R = TypeVar("_R")
Values = dict[str, Any]
# Sees each tensor once it is there, with all that are still alive.
Watcher = Callable[[str, Mapping[str, Any]], None]
_MOST_THREADS = 8  # Each holds one sample's tensors.


class _Step(NamedTuple):
    node: Node
    reads: tuple[str, ...]
    frees: Sequence[str]


class Simulator:
    """As written, or `exact`: with no pair at work and no rounding to half precision.

    `weights` are float originals for weights that are stored quantized, by the DQ's output.
    Without `is_run` it serves only `constant`, and loads no weights ahead of that.
    """

    def __init__(
        self,
        graph: Graph,
        exact: bool = False,
        weights: Mapping[str, Array] | None = None,
        is_run: bool = True,
    ) -> None:
        graph.require_weights()
        self.graph, self.sites = graph, qdq_sites(graph)
        self.is_exact, self._weights = exact, weights or {}
        self._off = {n.id for site in self.sites for n in site.nodes} if exact else set()
        self._between = {node.id for site in self.sites for node in site.between}
        self._in_sites = {node.id for site in self.sites for node in site.nodes}
        self._operators: dict[int, Operator] = {}
        needed = _ancestors(graph, graph.outputs)
        self._steps = _plan([n for n in needed if n.id in graph.varying], graph.outputs)
        read = {t for step in self._steps for t in step.reads}.union(graph.outputs)
        self.fixed = self._fold({t for t in read if is_run and self._is_constant(t)}, self._off)

    def run(self, batch: Batch, watch: Watcher | None = None) -> Batch:
        values: Values = {name: batch[name] for name in self.graph.inputs}
        for name in values if watch else ():
            watch(name, values)  # type: ignore[misc]
        return self._finish(self._steps, values, self._off, watch)

    def with_each(self, batch: Batch, groups: Sequence[Sequence[QdqSite]]) -> Iterator[Batch]:
        """The outputs with only one group's pairs at work, for each group, in `graph.order`.

        The float run is shared up to the first node that a group changes.
        """
        values: Values = {name: batch[name] for name in self.graph.inputs}
        firsts = {t: i for i, step in reversed(list(enumerate(self._steps))) for t in step.reads}
        places = {step.node.id: i for i, step in enumerate(self._steps)}

        def forks() -> Iterator[tuple[int, Values, set[int], set[str]]]:
            changed = [self._constants_after(group) for group in groups]
            starts = [
                min(
                    [places.get(n.id, len(places)) for site in group for n in site.nodes]
                    + [firsts.get(tensor, len(places)) for tensor in tensors]
                )
                for group, tensors in zip(groups, changed, strict=True)
            ]
            done = 0
            for index, group in enumerate(groups):
                start = min(starts[index:])
                self._execute(self._steps[done:start], values, self._off)
                done = start
                off = self._off - {node.id for site in group for node in site.nodes}
                yield start, dict(values), off, changed[index]

        def finish(fork: tuple[int, Values, set[int], set[str]]) -> Batch:
            start, own, off, tensors = fork
            fixed = self.fixed | self._fold(tensors, off) if tensors else self.fixed
            return self._finish(self._steps[start:], own, off, None, fixed)

        return side_by_side(finish, forks())

    def constant(self, tensor: str) -> Array:
        """The value of any tensor that depends on no input."""
        found = self.fixed if tensor in self.fixed else self._fold({tensor}, self._off)
        return np.asarray(found[tensor])

    def _is_constant(self, tensor: str) -> bool:
        maker = self.graph.producers.get(tensor)
        return maker.id not in self.graph.varying if maker else tensor not in self.graph.inputs

    def _constants_after(self, group: Sequence[QdqSite]) -> set[str]:
        found: set[str] = set()
        pending = [node for site in group for node in site.nodes]
        while pending:
            node = pending.pop()
            if node.id not in self.graph.varying and node.output not in found:
                found.update(node.outputs)
                pending += self.graph.children(node)
        return found & self.fixed.keys()

    def _fold(self, tensors: Collection[str], off: Container[int]) -> Values:
        nodes = [n for n in _ancestors(self.graph, tensors) if n.output not in self.graph.constants]
        values: Values = {}
        stored = _Stored(self.graph)
        self._execute(_plan(nodes, tensors), values, off, None, stored)
        return {t: values[t] if t in values else stored[t] for t in tensors}

    def _finish(
        self,
        steps: Sequence[_Step],
        values: Values,
        off: Container[int],
        watch: Watcher | None,
        fixed: Values | None = None,
    ) -> Batch:
        self._execute(steps, values, off, watch, fixed)
        found = ChainMap(values, fixed or self.fixed)
        # Sequences and text have no accuracy.
        return {
            name: found[name]
            for name in self.graph.outputs
            if isinstance(found[name], np.ndarray) and found[name].dtype.kind in "biuf"
        }

    def _execute(
        self,
        steps: Sequence[_Step],
        values: Values,
        off: Container[int],
        watch: Watcher | None = None,
        fixed: Values | None = None,
    ) -> None:
        constants = self.fixed if fixed is None else fixed
        with np.errstate(all="ignore"):
            for node, reads, frees in steps:
                operands = [values[t] if t in values else constants[t] for t in reads]
                results = self._compute(node, reads, operands, node.id in off)
                values.update(zip(filter(None, node.outputs), results, strict=False))
                for tensor in filter(None, node.outputs) if watch else ():
                    watch(tensor, ChainMap(values, constants))  # type: ignore[misc]
                for tensor in frees:
                    values.pop(tensor, None)

    def _compute(
        self, node: Node, reads: Sequence[str], operands: list[Any], is_off: bool
    ) -> Sequence[Any]:
        if node.op in ops.QDQ:
            named = dict(zip(reads, operands, strict=True))
            try:
                return self._convert(node, [named.get(t) for t in node.inputs], is_off)
            except (ValueError, IndexError):
                raise InputError(
                    f"The scales of {node.name} in {self.graph.label} do not fit its tensor of the "
                    f"shape {operands[0].shape}. Check its axis."
                ) from None
        if node.op == "Identity" or (node.op in ops.CAST and node.id in self._between):
            return operands[:1]
        if node.id not in self._operators:
            dtype = (
                None
                if self.is_exact or node.op in ops.NEVER_ROUNDS
                else self.graph.dtype(node.output)
            )
            rounds_to = dtype if dtype in ("fp16", "bf16") else None
            self._operators[node.id] = Operator(self.graph, node, rounds_to)
        return self._operators[node.id](operands)

    def _convert(self, node: Node, operands: list[Any], is_off: bool) -> list[Any]:
        if node.op in ops.DEQUANTIZE:
            is_stored = self._is_constant(node.output) and not self._follows_q(node)
            if is_off and node.output in self._weights:
                return [self._weights[node.output]]
            return (
                operands[:1] if is_off and not is_stored else [rounding.from_codes(node, operands)]
            )
        if is_off:
            return [operands[0], np.ones((), np.float32)]
        kind = stored_type(self.graph, node) or "int8"
        codes = rounding.to_codes(node, kind, operands)
        # Codes that leave a pair, such as for an output, have their real type.
        is_typed = node.id not in self._in_sites and kind in ("int8", "uint8", "int16", "uint16")
        return [codes[0].astype(kind)] if is_typed else codes

    def _follows_q(self, dq: Node) -> bool:
        maker = self.graph.producers.get(dq.input(0))
        return bool(maker and (maker.op in ops.QUANTIZE or maker.id in self._between))


class _Stored(dict[str, Any]):
    """Reads constants when asked, and keeps none. Types that onnxruntime lacks become FP32."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __missing__(self, tensor: str) -> Array:
        value = self._graph.constants.value(tensor, limit=None)
        if value is None:
            raise InputError(
                f"Cannot read the constant {tensor} of {self._graph.label}: it is sparse or "
                "damaged. Export the model again, with dense weights."
            )
        is_native = value.dtype.kind in "biuO" or value.dtype in (np.float32, np.float64)
        return value if is_native else value.astype(np.float32)


def _ancestors(graph: Graph, tensors: Iterable[str]) -> list[Node]:
    found: dict[int, Node] = {}
    pending = [graph.producers[t] for t in tensors if t in graph.producers]
    while pending:
        node = pending.pop()
        if found.setdefault(node.id, node) is node:
            pending += (parent for parent in graph.parents(node) if parent.id not in found)
    return sorted(found.values(), key=lambda node: graph.rank[node.id])


def _plan(nodes: Sequence[Node], kept: Iterable[str]) -> list[_Step]:
    later, steps = set(kept), []
    for node in reversed(nodes):
        reads = tuple(filter(None, dict.fromkeys(node.reads)))
        steps.append(_Step(node, reads, [t for t in (*reads, *node.outputs) if t not in later]))
        later.update(reads)
    return steps[::-1]


def side_by_side(function: Callable[[_T], _R], items: Iterable[_T]) -> Iterator[_R]:
    """`map` on all cores, with only a few items in memory at a time."""
    count = min(os.cpu_count() or 1, _MOST_THREADS)
    pending: deque[Future[_R]] = deque()
    with ThreadPoolExecutor(count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
