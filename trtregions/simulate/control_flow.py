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


def pull_back_control_flow(
    node: Node,
    count: int,
    trips: int,
    gradients: Sequence[Any],
    rewind: Callable[[Sequence[Any]], list[Any]],
) -> list[Any]:
    """Return the gradients of a node's `count` inputs, from those of its outputs.

    `rewind` takes the last trip that is left back, from its body's outputs to its inputs.
    """
    if node.op == "If":
        rewind(gradients)
        return [None] * count
    is_loop = node.op == "Loop"
    carried = max(count - 2, 0) if is_loop else count - node.attrs["num_scan_inputs"]
    state, slices = list(gradients[:carried]), []
    stacked = [_by_trip(node, "output", i, g) for i, g in enumerate(gradients[carried:])]
    for trip in reversed(range(trips)):
        own = [None if g is None else g[trip] for g in stacked]
        found = rewind([None] * is_loop + state + own)[2 * is_loop :]
        state = found[:carried]
        slices.append(found[carried:])
    scanned = [
        None if any(g is None for g in own) else _of_trips(node, "input", i, own)
        for i, own in enumerate(zip(*reversed(slices), strict=True))
    ]
    return [*[None] * (2 * is_loop), *state, *scanned, *[None] * count][:count]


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
    return [*state, *(_of_trips(node, "output", i, [t[i] for t in trips]) for i in range(count))]


def _scan(node: Node, body: Body, operands: Sequence[Any], run: RunBody) -> list[Any]:
    carried = len(operands) - node.attrs["num_scan_inputs"]
    state, trips = list(operands[:carried]), []
    scanned = [_by_trip(node, "input", i, array) for i, array in enumerate(operands[carried:])]
    for slices in zip(*scanned, strict=False):
        results = run(body, [*state, *(np.array(each) for each in slices)])
        state = results[:carried]
        trips.append(results[carried:])
    count = len(body.outputs) - carried
    return [*state, *(_of_trips(node, "output", i, [t[i] for t in trips]) for i in range(count))]


def _by_trip(node: Node, side: str, index: int, array: Any) -> Any:
    """Return a scanned input or output with an entry for each trip, in their order."""
    axis, step = _scan_order(node, side, index)
    return None if array is None else np.moveaxis(array, axis, 0)[::step]


def _of_trips(node: Node, side: str, index: int, arrays: Sequence[Array]) -> Array:
    """Join each trip's entry into a scanned input or output."""
    axis, step = _scan_order(node, side, index)
    return np.stack(arrays[::step], axis) if arrays else np.zeros(0, np.float32)


def _scan_order(node: Node, side: str, index: int) -> tuple[int, int]:
    axes, directions = (node.attrs.get(f"scan_{side}_{key}") for key in ("axes", "directions"))
    return axes[index] if axes else 0, -1 if directions and directions[index] else 1
