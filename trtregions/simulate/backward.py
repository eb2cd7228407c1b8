"""Runs one batch forward and then backward, which gives the gradient of every node's results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trtregions.data.spool import Batch
from trtregions.graph.constants import Array
from trtregions.graph.node import Node
from trtregions.graph.subgraphs import own_inputs
from trtregions.plan.float_model import Edge
from trtregions.simulate.control_flow import pull_back_control_flow
from trtregions.simulate.derivatives import Call, pull_back
from trtregions.simulate.execution import Record, Run
from trtregions.simulate.simulator import Simulator

Visitor = Callable[[Record, Sequence[Any]], None]  # sees a node's run, and its results' gradients
_LEAST_TAPE_BYTES = 1 << 25


class BackwardPass:
    """One batch's run, kept so that a gradient can flow back through it.

    Only the last stretch of a large run stays in memory. The others run again from checkpoints,
    so the memory grows with the square root of the model's depth.
    """

    def __init__(self, simulator: Simulator, batch: Batch, rng: np.random.Generator) -> None:
        self._simulator, self._graph, self._rng = simulator, simulator.plan.graph, rng
        self._gradients: dict[str, Array] = {}
        self._stretches: list[tuple[dict[str, Any], list[Node]]] = []
        run, stored, taped = simulator.start(batch), 0, np.inf
        for node in simulator.program:
            if taped > max(stored, _LEAST_TAPE_BYTES):
                self._stretches.append((dict(run.values), []))
                run.tape, stored, taped = [], stored + _bytes(run.values.values()), 0
            self._stretches[-1][1].append(node)
            run.execute([node])
            taped += _bytes(run.values.get(tensor) for tensor in node.outputs)
        self._tape, self.outputs = run.tape or [], simulator.results(run)

    def run(self, gradients: Mapping[str, Array], visit: Visitor) -> None:
        """Carry the outputs' gradients back, and show `visit` each node that they reach."""
        for name, gradient in gradients.items():
            self._add(self._simulator.reach.tensors[name], gradient)
        with np.errstate(all="ignore"):
            while self._stretches:
                values, nodes = self._stretches.pop()
                self._rewind(
                    self._tape or self._taped(self._simulator.resume(values), nodes), visit
                )

    def _taped(self, run: Run, nodes: Sequence[Node]) -> list[Record]:
        run.tape = []
        run.execute(nodes)
        return run.tape

    def _rewind(self, tape: list[Record], visit: Visitor) -> None:
        while tape:
            record = tape.pop()
            gradients = [self._gradients.pop(tensor, None) for tensor in record.written]
            if all(gradient is None for gradient in gradients):
                continue
            if record.step.node.key in self._graph.bodies:
                self._through_bodies(record, gradients, visit)
            else:
                visit(record, gradients)
                self._through_node(record, gradients)

    def _through_node(self, record: Record, gradients: Sequence[Any]) -> None:
        step, operands = record.step, record.operands(record.step)
        call = Call(step.node, self._graph.opset, step.compute, operands, record.results, gradients)
        for position, (operand, values) in enumerate(zip(step.operands, operands, strict=True)):
            is_computed = operand.tensor in self._graph.producers
            if is_computed and isinstance(values, np.ndarray) and values.size:
                gradient = pull_back(call, position, self._rng)
                factors = self._simulator.plan.smoothing.get(Edge.of(step.node, position))
                if factors and gradient is not None:
                    gradient = gradient * factors[0]
                self._add(operand.tensor, gradient)

    def _through_bodies(self, record: Record, gradients: Sequence[Any], visit: Visitor) -> None:
        def rewind_trip(of_outputs: Sequence[Any]) -> list[Any]:
            body, tape = record.trips.pop()
            for tensor, gradient in zip(body.outputs, of_outputs, strict=True):
                self._add(tensor, gradient)
            self._rewind(tape, visit)
            return [self._gradients.pop(tensor, None) for tensor in body.inputs]

        node = record.step.node
        inputs = own_inputs(self._graph, node)
        found = pull_back_control_flow(node, len(inputs), len(record.trips), gradients, rewind_trip)
        for tensor, gradient in zip(inputs, found, strict=True):
            self._add(tensor, gradient)

    def _add(self, tensor: str, gradient: Array | None) -> None:
        if gradient is not None:
            known = self._gradients.get(tensor)
            self._gradients[tensor] = gradient if known is None else known + gradient


def _bytes(values: Any) -> int:
    return sum(getattr(value, "nbytes", 0) for value in values)
