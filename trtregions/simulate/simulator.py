"""Runs a float graph under a plan, node by node, so that every tensor can be seen."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtregions.data.spool import Batch
from trtregions.graph.node import Node
from trtregions.plan.plan import Plan
from trtregions.simulate.checkpoints import Checkpoints
from trtregions.simulate.execution import Rewriter, Run, Schedule, Watcher
from trtregions.simulate.parallel import parallel_map
from trtregions.simulate.reach import reach_of
from trtregions.simulate.steps import Operand, Step, StepMaker


class _Prepared(NamedTuple):
    """Some of a plan's steps, and its outputs."""

    steps: dict[str, Step]
    outputs: Mapping[str, Operand]


class Simulator:
    """Computes what a plan's model would, with no ONNX written. onnxruntime runs the operators."""

    def __init__(self, plan: Plan, rounds_floats: bool = True) -> None:
        plan.model.source.require_weights()
        self.plan, self.rounds_floats = plan, rounds_floats
        self.reach = reach_of(plan.graph)
        self._schedule = Schedule(plan.graph, set(self.reach.tensors.values()))
        self._steps, self._outputs = self._prepared(plan, self._schedule.nodes)
        self._checkpoints = Checkpoints(len(self._schedule.programs[None]))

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

    def resume(self, batch: Batch, index: int, count: int) -> Batch:
        """Run the batch at `index`, from where it stood under the plans that this one was before.

        `count` batches share the memory for that.
        """
        program, stored = self._schedule.programs[None], self._checkpoints
        done, values = stored.latest(index) or (0, self._start(batch, None).values)
        run = Run(self._schedule, self._steps, values, None)
        for cut in stored.cuts_after(done):
            run.execute(program[done:cut])
            stored.keep(index, done := cut, run.values, count)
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

    def can_become(self, plan: Plan) -> bool:
        """Tell whether a plan differs only in its quantizers, smoothing and corrections."""
        old = self.plan
        is_alike = plan.model is old.model and plan.weights is old.weights
        return is_alike and plan.float_types == old.float_types

    def become(self, plan: Plan) -> None:
        """Change to such a plan. Only the weights that it rounds differently are rounded anew."""
        nodes = self._changed(plan)
        if nodes:
            self._checkpoints.drop_after(min(map(self._schedule.position, nodes)))
        for node in nodes:
            del self._steps[node.key]  # The old weights go before the new ones come.
        steps, self._outputs = self._prepared(plan, nodes)
        self.plan, self._steps = plan, self._steps | steps

    def run_variants(self, batch: Batch, plans: Sequence[Plan]) -> Iterator[tuple[int, Batch]]:
        """Yield the index and the outputs of each such plan.

        Each runs only from its first changed node, on the tensors that this plan has there.
        """
        program, shared = self._schedule.programs[None], self._start(batch, None)
        changes = list(map(self._changed, plans))
        starts = [min(map(self._schedule.position, own), default=len(program)) for own in changes]

        def forks() -> Iterator[tuple[int, _Prepared, dict[str, Any]]]:
            done = 0
            for index in sorted(range(len(plans)), key=starts.__getitem__):
                shared.execute(program[done : starts[index]])
                done = starts[index]
                yield index, self._prepared(plans[index], changes[index]), dict(shared.values)

        def finish(fork: tuple[int, _Prepared, dict[str, Any]]) -> tuple[int, Batch]:
            index, (steps, outputs), values = fork
            run = Run(self._schedule, self._steps | steps, values, None)
            run.execute(program[starts[index] :])
            return index, run.results(outputs)

        return parallel_map(finish, forks())

    def compare_nodes(
        self, batch: Batch, plan: Plan, see: Callable[[Node, Any, Any], None]
    ) -> None:
        """Show each changed node's result here and under such a plan, from the same inputs."""

        def paired(own: Step, other: Step) -> Step:
            def compute(operands: Sequence[Any]) -> Sequence[Any]:
                results = own.compute(operands[: len(own.operands)])
                see(own.node, results[0], other.compute(operands[len(own.operands) :])[0])
                return results

            return Step(own.node, [*own.operands, *other.operands], compute)

        plain = [node for node in self._changed(plan) if node.key not in plan.graph.bodies]
        steps = {k: paired(self._steps[k], s) for k, s in self._prepared(plan, plain).steps.items()}
        run = Run(self._schedule, self._steps | steps, self._start(batch, None).values, None)
        run.execute(self._schedule.programs[None])

    def _changed(self, plan: Plan) -> list[Node]:
        """Return the nodes whose steps differ under a plan that this one can become."""
        graph, old = plan.graph, self.plan
        changed = {
            edge.node
            for a, b in (
                (old.quantizers, plan.quantizers),
                (old.smoothing, plan.smoothing),
                (old.shifts, plan.shifts),
            )
            for edge in (a.keys() | b.keys() if a is not b else ())
            if a.get(edge) is not b.get(edge)
        }
        pending = [graph.producers[key] for key in changed]
        for node in pending:  # A changed constant changes its readers.
            readers = graph.children(node) if node.id not in graph.varying else ()
            new = {reader.key: reader for reader in readers if reader.key not in changed}
            changed.update(new)
            pending += new.values()
        return [node for node in pending if node.key in self._steps]

    def _prepared(self, plan: Plan, nodes: Sequence[Node]) -> _Prepared:
        maker = StepMaker(plan, self.rounds_floats)
        with np.errstate(all="ignore"):
            steps = {node.key: maker.step(node) for node in nodes}
            outputs = {name: maker.plain(name) for name in self.reach.outputs}
            outputs |= {name: maker.operand(*port) for name, port in self.reach.ends.items()}
        return _Prepared(steps, outputs)

    def _start(self, batch: Batch, watch: Watcher | None, rewrite: Rewriter | None = None) -> Run:
        run = Run(self._schedule, self._steps, {}, watch, rewrite)
        run.write(list(self.plan.graph.inputs), [batch[name] for name in self.plan.graph.inputs])
        return run
