"""Estimates the loss that each of many changes to a model causes alone, in one pass.

A backward pass gives the gradient of a random direction in the outputs. A change's error at its own
nodes, times that gradient, is its error along that direction. The square of this is Hutchinson's
estimate of its squared error. The time is linear in the size of the model.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtregions.accuracy.reference import ReferenceOutputs
from trtregions.data.spool import Batch
from trtregions.graph.constants import Array
from trtregions.metrics.scores import Scores
from trtregions.metrics.tasks.labels import LabelTask
from trtregions.plan.plan import Plan
from trtregions.simulate.backward import BackwardPass
from trtregions.simulate.execution import Record
from trtregions.simulate.parallel import parallel_map
from trtregions.simulate.simulator import Simulator
from trtregions.simulate.steps import Step

_Probe = Callable[[int, Batch, np.random.Generator], Batch]  # from a batch's index and outputs
# Of the samples. A backward pass takes four forward ones, and 8 leave an error of about a half.
_SHARE, _FEWEST, _MOST = 0.5, 8, 16
_RUIN = 1e6  # stands for an error that is not finite
_LEAST_WEIGHT = 0.01  # of an output that the user's metric seems not to read


class Losses(NamedTuple):
    """What each change costs when nothing else is rounded."""

    accuracy: Array  # on the scale of the user's metric, where there is one
    task: Array  # its share of what the watched groups of the task have lost


def estimate_losses(
    plan: Plan,
    changes: Sequence[Plan],
    reference: ReferenceOutputs,
    scores: Scores,
    watched: Sequence[int],
) -> Losses:
    """Estimate the loss of each of `changes`, which each round a part of what `plan` does.

    `scores` are those of `plan`, and `watched` the groups of its task whose loss matters.
    """
    measure, samples = reference.measure, reference.samples
    if not changes:
        return Losses(np.zeros(0), np.zeros(0))
    batches = sample_batches(scores.batches, 1 - scores.by_part.min(1))
    weights = _weights_by_metric(plan, reference, list(batches))
    experiment = _Experiment(plan, changes, reference)

    def of_measure(index: int, outputs: Batch, rng: np.random.Generator) -> Batch:
        found = measure.probe(samples[index], outputs, rng)
        return {name: g * np.float32(weights.get(name, 1) ** 0.5) for name, g in found.items()}

    squares = experiment.mean_squares(batches, of_measure)
    # An error adds to the spread that concordance measures it against.
    accuracy = squares if weights else squares / (1 + squares)
    if not watched or not scores.task:
        return Losses(accuracy, np.zeros_like(accuracy))
    # The measure may not notice a small class or a few objects, so they get a pass of their own.
    task, rounded = measure.task, Simulator(plan)

    def of_task(index: int, outputs: Batch, rng: np.random.Generator) -> Batch:
        if isinstance(task, LabelTask):
            return task.probe(outputs, rounded.run(samples[index]), watched, rng)
        return measure.probe(samples[index], outputs, rng, objects_only=True)

    damaged = sample_batches(scores.batches, scores.task.errors(watched))
    blame = experiment.mean_squares(damaged, of_task)
    return Losses(accuracy, scores.task.loss(watched) * (blame / (blame.sum() or 1)))


def sample_batches(batches: Array, losses: Array) -> dict[int, float]:
    """Return the batches to measure on, each with its weight in the mean over all samples.

    `batches` and `losses` have an entry for each sample. Half of the draws go by the loss, so that
    a rare fault is not missed.
    """
    indices, owners = np.unique(batches, return_inverse=True)
    lost = np.bincount(owners, np.maximum(losses, 1e-12))
    chances = (lost / lost.sum() + 1 / len(indices)) / 2
    samples = min(max(_SHARE * len(batches), _FEWEST), _MOST)
    draws = max(int(samples * len(indices) / len(batches)), 2)
    if draws >= len(indices):
        return dict.fromkeys(indices.tolist(), 1 / len(batches))
    drawn = np.searchsorted(np.cumsum(chances), (np.arange(draws) + 0.5) / draws)
    weights = np.bincount(drawn, minlength=len(indices)) / (draws * chances * len(batches))
    return {int(indices[i]): float(weights[i]) for i in np.flatnonzero(weights)}


class _Experiment:
    """A model with nothing rounded, and the steps that each change would give its nodes."""

    def __init__(self, plan: Plan, changes: Iterable[Plan], reference: ReferenceOutputs) -> None:
        self._exact, self._samples = Simulator.exact(plan), reference.samples
        steps = list(map(self._exact.changed_steps, changes))
        self._count, self._steps = len(steps), defaultdict[str, list[tuple[int, Step]]](list)
        for index, own in enumerate(steps):
            for step in own:
                self._steps[step.node.key].append((index, step))

    def mean_squares(self, batches: Mapping[int, float], probe: _Probe) -> Array:
        """Return each change's squared error along the probe, as a weighted sum over batches."""
        found = parallel_map(lambda index: batches[index] * self._squares(index, probe), batches)
        total = np.nan_to_num(sum(found, np.zeros((2, self._count))), nan=_RUIN, posinf=_RUIN)
        return np.asarray(total.max(0))

    def _squares(self, index: int, probe: _Probe) -> Array:
        """Return one batch's squared errors, and what they would be if no two values' were alike.

        The second is a floor under the first. It is steadier, and it does not miss an error that
        is too large for a gradient to describe, such as a tensor of zeros ahead of a norm.
        """
        batch, rng = self._samples[index], np.random.default_rng(index)
        rows = self._samples.rows(batch)
        along, scattered = np.zeros((self._count, rows)), np.zeros(self._count)

        def visit(record: Record, gradients: Sequence[Any]) -> None:
            for change, step in self._steps.get(record.step.node.key, ()):
                results = step.compute(record.operands(step))
                for g, old, new in zip(gradients, record.results, results, strict=False):
                    if g is not None and old.shape == new.shape:
                        effects = _effects(g, old, new).reshape(1 if g.size % rows else rows, -1)
                        along[change, : len(effects)] += effects.sum(1)
                        scattered[change] += np.einsum("ij,ij", effects, effects)

        run = BackwardPass(self._exact, batch, rng)
        run.run(probe(index, run.outputs, rng), visit)
        return np.array([np.square(along).sum(1), scattered])


def _effects(gradient: Array, exact: Array, rounded: Array) -> Array:
    """Return what each value's error adds along the probe. A masked value's adds nothing."""
    effects = np.asarray(np.subtract(rounded, exact, dtype=np.float32))
    effects *= gradient
    return effects if np.isfinite(effects.sum()) else np.where(gradient == 0, 0, effects)


def _weights_by_metric(
    plan: Plan, reference: ReferenceOutputs, batches: Sequence[int]
) -> dict[str, float]:
    """Return how much of the user's metric each output loses, for each unit of the measure.

    The result is empty without a metric that judges single batches, or where that loses nothing.
    """
    metric, measure = reference.metric, reference.measure
    if not metric or metric.sees_all:
        return {}
    simulator, lost = Simulator(plan), {name: np.zeros(2) for name in measure.outputs}
    runs = parallel_map(lambda index: simulator.run(reference.samples[index]), batches)
    for index, actual in zip(batches, runs, strict=True):
        case = reference.case(index, actual)
        by_part = measure.compare(index, case.expected, actual).by_part.mean(0)
        for name, total in lost.items():
            healed = case._replace(actual=actual | {name: case.expected[name]})
            own = by_part[[part.output == name for part in measure.parts]]
            total += metric.change(case, healed), (1 - own).sum()
    weights = {name: max(a, 0) / max(b, 1e-12) for name, (a, b) in lost.items()}
    least = _LEAST_WEIGHT * max(weights.values())
    return {name: max(weight, least) for name, weight in weights.items()} if least else {}
