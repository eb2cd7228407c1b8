"""Runs If, Loop and Scan as ONNX defines them, so that the simulator sees inside their bodies."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trtregions.graph.constants import Array
from trtregions.graph.node import Body, Node

RunBody = Callable[[Body, Sequence[Any]], list[Any]]


def run_control_flow(
    node: Node, bodies: Sequence[Body], operands: Sequence[Any], run: RunBody
) -> list[Any]:
    """Return a node's outputs. `run` runs one of its bodies once, on these inputs."""
    if node.op == "If":
        taken = "then_branch" if operands[0].item() else "else_branch"
        return run(next(body for body in bodies if body.attribute == taken), ())
    return (_loop if node.op == "Loop" else _scan)(node, bodies[0], operands, run)


def _loop(node: Node, body: Body, operands: Sequence[Any], run: RunBody) -> list[Any]:
    padded: list[Any] = [*operands, None, None]
    most, condition, state = padded[0], padded[1], list(operands[2:])
    is_conditional, trips = condition is not None, []
    condition = condition if is_conditional else np.array(True)
    for trip in itertools.count() if most is None else range(most.item()):
        if (is_conditional or most is None) and not condition.item():
            break
        condition, *results = run(body, [np.array(trip, np.int64), condition, *state])
        state = results[: len(state)]
        trips.append(results[len(state) :])
    count = len(body.outputs) - 1 - len(state)
    return [*state, *(_stacked([trip[i] for trip in trips], 0) for i in range(count))]


def _scan(node: Node, body: Body, operands: Sequence[Any], run: RunBody) -> list[Any]:
    def setting(name: str, index: int) -> int:
        return int(node.attrs[name][index]) if name in node.attrs else 0

    carried = len(operands) - node.attrs["num_scan_inputs"]
    state, trips = list(operands[:carried]), []
    scanned = [
        np.moveaxis(array, setting("scan_input_axes", i), 0)[
            :: -1 if setting("scan_input_directions", i) else 1
        ]
        for i, array in enumerate(operands[carried:])
    ]
    for slices in zip(*scanned, strict=False):
        results = run(body, [*state, *(np.array(each) for each in slices)])
        state = results[:carried]
        trips.append(results[carried:])
    for i in range(len(body.outputs) - carried):
        ordered = trips[:: -1 if setting("scan_output_directions", i) else 1]
        state.append(_stacked([trip[i] for trip in ordered], setting("scan_output_axes", i)))
    return state


def _stacked(arrays: Sequence[Array], axis: int) -> Array:
    return np.stack(arrays, axis) if arrays else np.zeros(0, np.float32)
