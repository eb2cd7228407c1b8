"""Measures the loss that each quantizer causes, in a run where it alone rounds."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trtregions.accuracy.reference import ReferenceOutputs
from trtregions.data.spool import Batch
from trtregions.graph.constants import Array
from trtregions.metrics.scores import Scores
from trtregions.plan.float_model import Quantizer
from trtregions.plan.plan import Plan
from trtregions.simulate.simulator import Simulator

Group = Sequence[Quantizer]
# Runs for each batch of the data. A run starts halfway through the model, on average.
_RUNS_PER_BATCH, _LEAST_RUNS, _MOST_RUNS = 10, 320, 1200
_MOST_BATCHES = 16
_DOMINANT_SHARE = 1 / 3
_CLOSER_LOOKS = 4  # further batches for the worst groups
_CLOSE_CALLS = 0.1  # the loss of IoU or F1 that any rounding may cause in a few samples
MOST_GROUPS = 640  # beyond this, time would grow with the square of the model


class Loss(NamedTuple):
    """What some quantizers cost when nothing else is rounded."""

    quantizers: Group
    loss: float  # by the user's metric where there is one
    distortion: float  # by the built-in measure
    task_loss: float = 0.0  # of IoU or F1 in the watched groups, where that is no mere close call


def telling_batches(scores: Scores, watched: Sequence[int] = ()) -> list[int]:
    """Order batches so that every beginning is a fair choice, but with the worst second.

    It comes first if it has much of all the loss. Ahead of it comes the batch that is worst for
    the `watched` groups of the task.
    """
    by_accuracy = scores.batches[np.argsort(scores.by_part.min(1), kind="stable")]
    ranked = list(dict.fromkeys(by_accuracy.tolist()))
    golden = (0.5 + np.arange(4 * _MOST_BATCHES) * 0.618034) % 1
    picks = [ranked[int(share * len(ranked))] for share in golden]
    damaged = [int(scores.batches[scores.task.errors(watched).argmax()])] if scores.task else []
    by_sample = 1 - scores.by_part.min(1)
    is_dominant = by_sample.max() > _DOMINANT_SHARE * by_sample.sum()
    first = [*(damaged if watched else ()), *(ranked[:1] if is_dominant else ())]
    return list(dict.fromkeys([*first, picks[0], ranked[0], *picks[1:]]))[:_MOST_BATCHES]


class Experiment(NamedTuple):
    """The plan whose quantizers are tried alone, and what judges them."""

    plan: Plan
    exact: Simulator  # of that plan, with nothing rounded
    reference: ReferenceOutputs
    watched: Sequence[int]  # the groups of the task whose loss counts
    is_twin: bool = False  # whether the reference's outputs are those of `exact`


def losses(
    experiment: Experiment,
    groups: Sequence[Group],
    batches: Sequence[int],
    runs: int,
    urgency: Callable[[Array], Array] | None = None,
) -> list[Loss]:
    """Return each group's loss, from about so many runs.

    All groups run on the first few `batches`, and ever fewer on more: those that harm the task,
    and then the worst, or the most urgent by a function of all losses.
    """
    plan, watched = experiment.plan, experiment.watched
    shared, plans = max(runs // max(len(groups), 1) - 1, 1), list(map(plan.only, groups))
    found: list[list[_Trial]] = [[] for _ in groups]
    chosen = list(range(len(groups)))
    for turn, index in enumerate(batches[: shared + _CLOSER_LOOKS] if groups else ()):
        if turn >= shared:
            loss, distortion, harm = np.array([_loss((), own, watched)[1:] for own in found]).T
            if urgency:
                loss = urgency(np.maximum(loss, distortion)) / list(map(len, found))
            count = min(math.ceil(len(chosen) / 2), runs // 4)
            chosen = np.lexsort([-distortion, -loss, -harm])[:count].tolist()
        for place, trial in _trials(experiment, [plans[i] for i in chosen], index):
            found[chosen[place]].append(trial)
    return [_loss(group, trials, watched) for group, trials in zip(groups, found, strict=True)]


def ranked_losses(
    plan: Plan, reference: ReferenceOutputs, batches: Sequence[int], watched: Sequence[int]
) -> list[Loss]:
    """Return each quantizer's loss, the worst first.

    In a very large model, neighbours that cost little stay in one group.
    """
    graph = plan.graph
    quantizers = sorted(
        (each for each in plan.edges if not plan.touches(each, reference.reach.blocked)),
        # A weight's edge may stand at the top of the file, far from its layer.
        key=lambda each: min((graph.rank[node.id] for node in plan.readers(each)), default=0),
    )
    size = -(-len(quantizers) // MOST_GROUPS) or 1
    groups = [quantizers[i : i + size] for i in range(0, len(quantizers), size)]
    runs = min(max(_RUNS_PER_BATCH * len(reference.samples), _LEAST_RUNS), _MOST_RUNS)
    experiment = Experiment(plan, Simulator.exact(plan), reference, watched)
    found = sorted(losses(experiment, groups, batches, runs), key=_worst_first)
    if size > 1:
        count = max(MOST_GROUPS // 4 // size, 1)
        singles = [[each] for loss in found[:count] for each in loss.quantizers]
        found[:count] = losses(experiment, singles, batches, runs)
    return sorted(found, key=_worst_first)


class _Trial(NamedTuple):
    """One group's run on one batch."""

    scores: Scores
    metric_loss: float | None


def _trials(experiment: Experiment, plans: list[Plan], index: int) -> Iterator[tuple[int, _Trial]]:
    """Yield each plan's place and its trial on one batch."""
    _, exact, reference, watched, is_twin = experiment
    batch = reference.samples[index]
    base = reference.expected(index) if is_twin else exact.run(batch)
    expected = {name: base[name] for name in reference.measure.outputs}
    start = _metric(reference, index, base)
    for place, output in exact.run_variants(batch, plans):
        if any(np.isnan(array).any() or np.isposinf(array).any() for array in output.values()):
            output = {name: np.zeros_like(array) for name, array in base.items()}
        scores = reference.measure.compare(index, batch, expected, output, bool(watched))
        own = _metric(reference, index, output)
        yield place, _Trial(scores, None if start is None or own is None else start - own)


def _metric(reference: ReferenceOutputs, index: int, outputs: Batch) -> float | None:
    """Return the user's metric, if there is one that can judge a single batch."""
    metric = reference.metric
    return (
        metric.of_batch(reference.case(index, outputs)) if metric and not metric.sees_all else None
    )


def _loss(group: Group, trials: list[_Trial], watched: Sequence[int]) -> Loss:
    scores = Scores.joined([trial.scores for trial in trials])
    distortion = 1 - float(scores.by_part.mean(0).min())
    own = [trial.metric_loss for trial in trials if trial.metric_loss is not None]
    task_loss = scores.task.loss(watched) if scores.task else 0.0
    loss = float(np.mean(own)) if own else distortion
    return Loss(group, loss, distortion, task_loss if task_loss > _CLOSE_CALLS else 0.0)


def _worst_first(loss: Loss) -> tuple[float, float, float]:
    return -loss.task_loss, -loss.loss, -loss.distortion
