"""Runs a float graph under a plan, node by node, so that every tensor can be seen."""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtregions.accuracy.control_flow import run_control_flow
from trtregions.accuracy.parallel import parallel_map
from trtregions.accuracy.reach import reach_of
from trtregions.accuracy.steps import Operand, Step, StepMaker
from trtregions.data.spool import Batch
from trtregions.graph.model import Graph
from trtregions.graph.node import Body, Node
from trtregions.graph.subgraphs import BODY_INPUTS, own_inputs
from trtregions.plan.plan import Plan

Watcher = Callable[[str, Any], None]  # sees each tensor's values as they are written
Rewriter = Callable[[str, Any], Any]  # gives the values that a tensor's readers get instead


class Variant(NamedTuple):
    """The steps in which another plan differs from a simulator's, and where the first runs."""

    steps: Mapping[str, Step]
    outputs: Mapping[str, Operand]
    start: int


class Simulator:
    """Computes what a plan's model would, with no ONNX written. onnxruntime runs the operators."""

    def __init__(self, plan: Plan, rounds_floats: bool = True) -> None:
        plan.model.source.require_weights()
        self.plan, self.rounds_floats = plan, rounds_floats
        self.reach = reach_of(plan.graph)
        self._schedule = _Schedule(plan.graph, set(self.reach.tensors.values()))
        self._steps, self._outputs, _ = self._prepared(plan, self._schedule.nodes)

    @classmethod
    def exact(cls, plan: Plan) -> Simulator:
        """Return a simulator that rounds nothing: no quantizer works, and all floats are FP32."""
        return cls(plan.only([]), rounds_floats=False)

    def run(
        self, batch: Batch, watch: Watcher | None = None, rewrite: Rewriter | None = None
    ) -> Batch:
        """Return the outputs that hold numbers, and the inputs of what cannot run."""
        run = self._start(batch, watch, rewrite)
        run.execute(self._schedule.programs[None])
        return run.results(self._outputs)

    def observe(self, batch: Batch, watch: Watcher, tensors: Iterable[str]) -> None:
        """Run only as far as it takes for `watch` to see these tensors."""
        schedule, writers = self._schedule, self.plan.graph.producers
        ends = (schedule.position(writers[t]) + 1 for t in tensors if t in self._written)
        self._start(batch, watch).execute(schedule.programs[None][: max(ends, default=0)])

    @functools.cached_property
    def _written(self) -> set[str]:
        inner = (t for body in self.plan.graph.scopes.values() for t in body.inputs)
        return {*inner, *(t for node in self._schedule.nodes for t in node.outputs)}

    def constant(self, tensor: str) -> Any:
        """Return the value of a tensor that depends on no input."""
        with np.errstate(all="ignore"):
            return StepMaker(self.plan, self.rounds_floats).plain(tensor).constant

    def for_plan(self, plan: Plan) -> Simulator:
        """Return a simulator of another plan, which shares the weights that both round alike."""
        old = self.plan
        is_alike = plan.model is old.model and plan.weights is old.weights
        if not is_alike or plan.float_types != old.float_types:
            return Simulator(plan, self.rounds_floats)
        other, variant = copy.copy(self), self.variant(plan)
        other.plan, other._outputs = plan, variant.outputs
        other._steps = {**self._steps, **variant.steps}
        return other

    def variant(self, plan: Plan) -> Variant:
        """Prepare what differs under a plan that has other quantizers, smoothing or corrections."""
        graph, old = plan.graph, self.plan
        changed = {
            edge.node
            for a, b in (
                (old.quantizers, plan.quantizers),
                (old.smoothing, plan.smoothing),
                (old.shifts, plan.shifts),
            )
            for edge in a.keys() | b.keys()
            if a.get(edge) is not b.get(edge)
        }
        pending = [graph.producers[key] for key in changed]
        for node in pending:  # A changed constant changes its readers.
            readers = graph.children(node) if node.id not in graph.varying else ()
            new = {reader.key: reader for reader in readers if reader.key not in changed}
            changed.update(new)
            pending += new.values()
        return self._prepared(plan, [node for node in pending if node.key in self._steps])

    def run_variants(self, batch: Batch, variants: Sequence[Variant]) -> Iterator[Batch]:
        """Yield the outputs under each variant. This plan's run is shared up to where they start.

        That saves the most where they come in the order of their starts.
        """
        program, shared = self._schedule.programs[None], self._start(batch, None)

        def forks() -> Iterator[tuple[Variant, int, dict[str, Any]]]:
            done = 0
            for index, variant in enumerate(variants):
                start = min(later.start for later in variants[index:])
                shared.execute(program[done:start])
                done = start
                yield variant, start, dict(shared.values)

        def finish(fork: tuple[Variant, int, dict[str, Any]]) -> Batch:
            variant, start, values = fork
            run = _Run(self._schedule, {**self._steps, **variant.steps}, values, None)
            run.execute(program[start:])
            return run.results(variant.outputs)

        return parallel_map(finish, forks())

    def _prepared(self, plan: Plan, nodes: Sequence[Node]) -> Variant:
        maker, schedule = StepMaker(plan, self.rounds_floats), self._schedule
        with np.errstate(all="ignore"):
            steps = {node.key: maker.step(node) for node in nodes}
            outputs = {name: maker.plain(name) for name in self.reach.outputs}
            outputs |= {name: maker.operand(*port) for name, port in self.reach.ends.items()}
        start = min(map(schedule.position, nodes), default=len(schedule.programs[None]))
        return Variant(steps, outputs, start)

    def _start(self, batch: Batch, watch: Watcher | None, rewrite: Rewriter | None = None) -> _Run:
        run = _Run(self._schedule, self._steps, {}, watch, rewrite)
        run.write(list(self.plan.graph.inputs), [batch[name] for name in self.plan.graph.inputs])
        return run


class _Schedule:
    """The nodes that run for each sample, by subgraph, and the tensors that each frees."""

    def __init__(self, graph: Graph, results: set[str]) -> None:
        self.graph = graph
        needed = graph.ancestors(results)
        self.nodes = [n for n in needed if n.id in graph.varying and n.op != BODY_INPUTS]
        self.programs: dict[Body | None, list[Node]] = defaultdict(list)
        for node in self.nodes:
            self.programs[graph.scopes.get(node.key)].append(node)
        self._positions = {node.key: i for i, node in enumerate(self.programs[None])}
        last = {t: node for node in self.nodes for t in (*node.outputs, *node.reads)}
        self.frees: dict[str, list[str]] = defaultdict(list)
        for tensor, node in last.items():
            writer = graph.producers.get(tensor)
            if graph.scopes.get(node.key) != (writer and graph.scopes.get(writer.key)):
                node = self.programs[None][self.position(node)]  # A loop may need it again.
            if tensor not in results:
                self.frees[node.key].append(tensor)

    def position(self, node: Node) -> int:
        """Return where a node, or the If or Loop around it, runs in the main graph."""
        key = node.key
        while key in self.graph.scopes:
            key = self.graph.scopes[key].owner
        return self._positions[key]


class _Run:
    """The tensors of one batch on its way through the graph."""

    def __init__(
        self,
        schedule: _Schedule,
        steps: Mapping[str, Step],
        values: dict[str, Any],
        watch: Watcher | None,
        rewrite: Rewriter | None = None,
    ) -> None:
        self._rewrite = rewrite
        self._schedule, self._steps, self.values, self._watch = schedule, steps, values, watch
        self._converted: dict[str, dict[object, Any]] = defaultdict(dict)

    def execute(self, nodes: Sequence[Node]) -> None:
        with np.errstate(all="ignore"):
            for node in nodes:
                step = self._steps[node.key]
                if node.key in self._schedule.graph.bodies:
                    results: Sequence[Any] = self._control_flow(step)
                    written = node.outputs
                else:
                    results = step.compute([self._read(operand) for operand in step.operands])
                    written = tuple(filter(None, node.outputs))
                self.write(written, results)
                for tensor in self._schedule.frees.get(node.key, ()):
                    self.values.pop(tensor, None)
                    self._converted.pop(tensor, None)

    def write(self, tensors: Sequence[str], arrays: Sequence[Any]) -> None:
        for tensor, array in zip(tensors, arrays, strict=False):
            self.values[tensor] = self._rewrite(tensor, array) if self._rewrite else array
            self._converted.pop(tensor, None)
            if self._watch and tensor:
                self._watch(tensor, array)

    def results(self, outputs: Mapping[str, Operand]) -> Batch:
        found = {name: self._read(operand) for name, operand in outputs.items()}
        # Sequences and text have no accuracy.
        return {
            name: array
            for name, array in found.items()
            if isinstance(array, np.ndarray) and array.dtype.kind in "biuf"
        }

    def _read(self, operand: Operand) -> Any:
        tensor, constant, convert = operand
        if not tensor:
            return constant
        if not convert:
            return self.values[tensor]
        converted = self._converted[tensor]
        if convert not in converted:
            converted[convert] = convert(self.values[tensor])
        return converted[convert]

    def _control_flow(self, step: Step) -> list[Any]:
        graph = self._schedule.graph
        bodies, count = graph.bodies[step.node.key], len(own_inputs(graph, step.node))
        rest = iter(step.operands[count:])
        outputs = {body: [next(rest) for _ in body.outputs] for body in bodies}

        def run_body(body: Body, inputs: Sequence[Any]) -> list[Any]:
            self.write(body.inputs, inputs)
            self.execute(self._schedule.programs.get(body, ()))
            return list(map(self._read, outputs[body]))

        operands = list(map(self._read, step.operands[:count]))
        return run_control_flow(step.node, bodies, operands, run_body)
