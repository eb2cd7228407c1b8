"""Finds where an engine first departs from its model, by replaying the model on its tensors.

After each tensor that the engine saved, the CPU's run goes on from the engine's values. So each
comparison shows the error of one stretch alone, and no rounding adds up along the model.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trtregions.data.spool import Batch
from trtregions.errors import InputError
from trtregions.graph import dtypes, ops
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import origin, parameter
from trtregions.plan.lift import as_written
from trtregions.simulate.parallel import parallel_map
from trtregions.simulate.simulator import Simulator

# An engine differs where its error is above both: a share of the values' spread, which leaves room
# for sums in FP16, and a multiple of what another rounding of the floats does there.
_LEAST_ERROR, _TIMES_THE_ROUNDING = 0.01, 4
_FLIPPED_SHARE = 0.03  # of a quantized tensor's values, which any rounding may move by one code
_UNRELATED = 0.9  # an error
_FP16_STEPS = 2.0**11
_MASKED = -1e8  # Below this, a value is a mask, which FP16 turns to -inf without harm.
# Any rounding may flip their choices, so what follows from them has no error to speak of.
_CHOOSES = ops.FINDS_ITS_SIZE | ops.names("TopK ArgMax ArgMin Hardmax")
Rounding = Callable[[Array], Array]


class Departure(NamedTuple):
    """A tensor whose values in the engine the model does not give, from the same inputs."""

    tensor: str
    nodes: list[Node]  # between it and the saved tensors before it, in order
    batch: int  # that differs most
    error: float  # as a share of the values' spread; infinite where the engine's are not finite
    expected: Array  # on that batch
    actual: Array
    fp16_explains: bool  # whether FP16's limited range would change that stretch as much
    has_other_inputs: bool  # whether it is as far off as another sample's values would be


class _Error(NamedTuple):
    """Sums of squares of one tensor on one batch."""

    engine: float
    allowed: float  # for rounding
    spread: float


class Replay:
    """Runs one model beside the tensors that its engine saved."""

    def __init__(self, graph: Graph) -> None:
        plan = as_written(graph)
        self.graph, self._declared = plan.graph, Simulator(plan)
        self._unrounded = Simulator(plan, rounds_floats=False)

    def tensors(self, batch: Batch, names: Sequence[str]) -> Batch:
        """Return the values of those tensors that the model computes from its inputs."""
        found: Batch = {}
        wanted = {name for name in names if name in self.graph.producers}
        self._declared.run(batch, lambda t, a: found.update({t: a} if t in wanted else {}))
        return {name: found[name] for name in found if name not in self.graph.scopes}

    def first_departure(self, batches: Sequence[Batch], runs: Sequence[Batch]) -> Departure | None:
        """Return the first tensor that differs. `runs` has the engine's tensors for each batch."""
        judged = [name for name in runs[0] if not _chooses(self._stretch(name, runs[0]))]
        errors = list(
            parallel_map(lambda i: self._errors(batches[i], runs[i], judged), range(len(runs)))
        )
        for name in sorted(judged, key=lambda t: self.graph.rank[self.graph.producers[t].id]):
            own = np.array([each.get(name, _Error(0, 0, 0)) for each in errors])
            engine, allowed, spread = own.sum(0)
            if engine > max(_LEAST_ERROR**2 * spread, allowed):
                worst, error = int(own[:, 0].argmax()), (engine / max(spread, 1e-30)) ** 0.5
                return self._described(name, error, worst, batches, runs[worst])
        return None

    def sized_by_data(self, tensor: str) -> bool:
        """Tell whether a tensor's size may depend on the values, as after an NMS."""
        return tensor in self._after_a_search

    @cached_property
    def _after_a_search(self) -> set[str]:
        found: set[str] = set()
        for node in self.graph.order:
            if node.op in ops.FINDS_ITS_SIZE or not found.isdisjoint(node.reads):
                found.update(node.outputs)
        return found

    def follows_a_choice(self, tensor: str) -> bool:
        """Tell whether a tensor depends on a TopK, an ArgMax or the like."""
        return _chooses(self.graph.ancestors([tensor]))

    def _described(
        self, name: str, error: float, index: int, batches: Sequence[Batch], run: Batch
    ) -> Departure:
        batch, nodes = batches[index], self._stretch(name, run)
        expected = self._replayed(self._declared, batch, run)[name]
        squares = _squares(run[name], expected)
        narrow = self._replayed(self._declared, batch, run, _in_fp16).get(name, expected)
        inside = {tensor for node in nodes for tensor in node.outputs}
        reads = {t for node in nodes for t in self.graph.activations(node)} - inside
        has_other_inputs = reads <= self.graph.inputs.keys()
        if has_other_inputs and batches[1:]:
            other = self.tensors(batches[index - 1], [name])[name]
            has_other_inputs = 1 / 2 < squares / (_squares(other, expected) or np.inf) < 2
        elif has_other_inputs:
            has_other_inputs = error > _UNRELATED
        fp16_explains = _squares(narrow, expected) >= squares / 4
        return Departure(
            name, nodes, index, error, expected, run[name], fp16_explains, has_other_inputs
        )

    def _errors(self, batch: Batch, run: Batch, names: Sequence[str]) -> dict[str, _Error]:
        expected = self._replayed(self._declared, batch, run)
        other = self._replayed(self._unrounded, batch, _dithered(run), _to_fp16_digits)
        errors = {}
        for name in (name for name in names if name in expected):
            values = expected[name]
            usable = values[_is_usable(values)].astype(np.float64)
            spread = float(usable.var() * usable.size if usable.size > 1 else 0)
            rounding = _squares(other.get(name, values), values)
            flips = self._step(name) ** 2 * (_FLIPPED_SHARE * values.size + 1)
            allowed = _TIMES_THE_ROUNDING**2 * rounding if np.isfinite(rounding) else 0
            engine = _squares(run[name], values)
            errors[name] = _Error(engine, allowed + flips, spread or float(usable @ usable))
        return errors

    def _replayed(
        self, simulator: Simulator, batch: Batch, run: Batch, rounding: Rounding | None = None
    ) -> Batch:
        """Return what the model makes of each saved tensor, from the saved ones before it."""
        graph, found = self.graph, dict[str, Any]()

        def rewrite(tensor: str, values: Any) -> Any:
            if rounding and graph.is_activation(tensor) and graph.dtype(tensor) == "fp32":
                values = rounding(values) if isinstance(values, np.ndarray) else values
            if tensor not in run:
                return values
            found[tensor] = values
            fits = run[tensor].shape == values.shape
            return run[tensor].astype(values.dtype) if fits else values

        # A faulty index can make a later operator fail. What came before still counts.
        with contextlib.suppress(InputError):
            simulator.run(batch, rewrite=rewrite)
        return found

    def _stretch(self, tensor: str, saved: Mapping[str, Array]) -> list[Node]:
        graph, nodes = self.graph, [self.graph.producers[tensor]]
        seen = {nodes[0].id}
        for node in nodes:
            for read in filter(graph.is_activation, node.reads):
                writer = None if read in saved else graph.producers.get(read)
                if writer and writer.id not in seen:
                    seen.add(writer.id)
                    nodes.append(writer)
        return sorted(nodes, key=lambda node: graph.rank[node.id])

    def _step(self, tensor: str) -> float:
        """Return the distance of two codes in a quantized tensor. It is 0 for any other."""
        graph = self.graph
        writer = origin(graph, tensor, ops.CARRIES_CODES)
        if graph.dtype(tensor) in dtypes.LOW_PRECISION:
            return 1.0
        scale = parameter(graph, writer, 1) if writer and writer.op in ops.DEQUANTIZE else None
        return 0.0 if scale is None else float(scale.max())


def _chooses(nodes: Sequence[Node]) -> bool:
    return any(node.op in _CHOOSES for node in nodes)


def _is_usable(expected: Array) -> Array:
    return np.asarray(np.isfinite(expected) & (expected > _MASKED))


def _squares(actual: Array, expected: Array) -> float:
    """Return the sum of the squared differences, or infinity for a broken tensor."""
    if actual.shape != expected.shape:
        return np.inf
    usable = _is_usable(expected)
    gaps = actual[usable].astype(np.float64) - expected[usable]
    return float(gaps @ gaps) if np.isfinite(gaps).all() else np.inf


def _dithered(run: Batch) -> Batch:
    """Move saved floats by up to half a step of FP16, since the engine may have had more digits."""
    rng, moved = np.random.default_rng(0), dict(run)
    for name, values in run.items():
        if values.dtype.kind == "f":
            factors = 1 + rng.uniform(-1, 1, values.shape).astype(values.dtype) / _FP16_STEPS
            moved[name] = values * np.where(values == np.rint(values), 1, factors)
    return moved


def _to_fp16_digits(values: Array) -> Array:
    """Round to FP16's digits, but keep FP32's range."""
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fraction * _FP16_STEPS) / _FP16_STEPS, exponent))


def _in_fp16(values: Array) -> Array:
    return values.astype(np.float16).astype(values.dtype)
