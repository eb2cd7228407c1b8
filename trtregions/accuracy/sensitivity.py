"""Measures the loss that each quantizer causes, in a run where it alone rounds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtregions.accuracy.reference import ReferenceOutputs
from trtregions.accuracy.scores import Scores
from trtregions.accuracy.simulator import Simulator
from trtregions.data.spool import Batch
from trtregions.plan.float_model import Quantizer
from trtregions.plan.plan import Plan

Group = Sequence[Quantizer]
# Runs for each batch of the data. A run starts halfway through the model, on average.
_RUNS_PER_BATCH, _LEAST_RUNS, _MOST_RUNS = 10, 320, 1200
_MOST_BATCHES = 16
_CLOSER_LOOK = 0.25  # the share of the runs that goes to the worst groups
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

    Where some groups of the task are `watched`, the batch that is worst for them comes first.
    """
    worst_first = scores.batches[np.argsort(scores.by_part.min(1), kind="stable")]
    ranked = list(dict.fromkeys(worst_first.tolist()))
    golden = (0.5 + np.arange(4 * _MOST_BATCHES) * 0.618034) % 1
    picks = [ranked[int(share * len(ranked))] for share in golden]
    damaged = [int(scores.batches[scores.task.errors(watched).argmax()])] if scores.task else []
    first = damaged if watched else []
    return list(dict.fromkeys([*first, picks[0], ranked[0], *picks[1:]]))[:_MOST_BATCHES]


def losses(
    plan: Plan,
    reference: ReferenceOutputs,
    groups: Sequence[Group],
    batches: Sequence[int],
    watched: Sequence[int] = (),
) -> list[Loss]:
    """Return each group's loss. All run on the first few `batches`, and the worst on more."""
    samples = reference.samples
    runs = min(max(_RUNS_PER_BATCH * len(samples), _LEAST_RUNS), _MOST_RUNS)
    shared = max(int(runs * (1 - _CLOSER_LOOK)) // max(len(groups), 1), 1)
    exact = Simulator.exact(plan)
    variants = [exact.variant(plan.only(group)) for group in groups]
    found: list[list[_Trial]] = [[] for _ in groups]
    chosen = sorted(range(len(groups)), key=lambda i: variants[i].start)
    for turn, index in enumerate(batches[: shared + 4] if groups else ()):
        if turn == shared:
            worst = sorted(chosen, key=lambda i: _worst_first(_loss((), found[i], watched)))
            kept = set(worst[: int(runs * _CLOSER_LOOK) // 4])
            chosen = [i for i in chosen if i in kept]
        batch = samples[index]
        base = exact.run(batch)
        start = _metric(reference, index, base)
        outputs = exact.run_variants(batch, [variants[i] for i in chosen])
        for i, output in zip(chosen, outputs, strict=True):
            if any(np.isnan(array).any() or np.isposinf(array).any() for array in output.values()):
                output = {name: np.zeros_like(array) for name, array in base.items()}
            expected = {name: base[name] for name in reference.measure.outputs}
            scores = reference.measure.compare(index, batch, expected, output, bool(watched))
            own = _metric(reference, index, output)
            found[i].append(_Trial(scores, None if start is None or own is None else start - own))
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
    found = sorted(losses(plan, reference, groups, batches, watched), key=_worst_first)
    if size > 1:
        count = max(MOST_GROUPS // 4 // size, 1)
        singles = [[each] for loss in found[:count] for each in loss.quantizers]
        found[:count] = losses(plan, reference, singles, batches, watched)
    return sorted(found, key=_worst_first)


class _Trial(NamedTuple):
    """One group's run on one batch."""

    scores: Scores
    metric_loss: float | None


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
