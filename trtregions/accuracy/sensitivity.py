"""Measures the loss that each quantizer causes, in a run where it alone rounds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtregions.accuracy.reference import ReferenceOutputs, Scores
from trtregions.accuracy.simulator import Simulator
from trtregions.data.samples import Samples
from trtregions.graph.constants import Array
from trtregions.plan.float_model import Quantizer
from trtregions.plan.plan import Plan

Group = Sequence[Quantizer]
# Runs for each batch of the data. A run starts halfway through the model, on average.
_RUNS_PER_BATCH, _LEAST_RUNS, _MOST_RUNS = 10, 320, 1200
_MOST_BATCHES = 16
_CLOSER_LOOK = 0.25  # the share of the runs that goes to the worst groups
MOST_GROUPS = 640  # beyond this, time would grow with the square of the model


class Loss(NamedTuple):
    """What some quantizers cost when nothing else is rounded."""

    quantizers: Group
    loss: float  # by the user's metric where there is one
    distortion: float  # by the built-in measure


def telling_batches(scores: Scores) -> list[int]:
    """Order batches so that every beginning is a fair choice, but with the worst second."""
    worst_first = scores.batches[np.argsort(scores.by_part.min(1), kind="stable")]
    ranked = list(dict.fromkeys(worst_first.tolist()))
    golden = (0.5 + np.arange(4 * _MOST_BATCHES) * 0.618034) % 1
    picks = [ranked[int(share * len(ranked))] for share in golden]
    return list(dict.fromkeys([picks[0], ranked[0], *picks[1:]]))[:_MOST_BATCHES]


def losses(
    plan: Plan,
    reference: ReferenceOutputs,
    samples: Samples,
    groups: Sequence[Group],
    batches: Sequence[int],
) -> list[Loss]:
    """Return each group's loss. All run on the first few `batches`, and the worst on more."""
    runs = min(max(_RUNS_PER_BATCH * len(samples), _LEAST_RUNS), _MOST_RUNS)
    shared = max(int(runs * (1 - _CLOSER_LOOK)) // max(len(groups), 1), 1)
    exact = Simulator.exact(plan)
    variants = [exact.variant(plan.only(group)) for group in groups]
    found: list[list[Array]] = [[] for _ in groups]
    chosen = sorted(range(len(groups)), key=lambda i: variants[i].start)
    for turn, index in enumerate(batches[: shared + 4] if groups else ()):
        if turn == shared:
            worst = sorted(chosen, key=lambda i: _mean(found[i]), reverse=True)
            kept = set(worst[: int(runs * _CLOSER_LOOK) // 4])
            chosen = [i for i in chosen if i in kept]
        batch = samples[index]
        base = exact.run(batch)
        start = reference.compare(index, base, base)
        outputs = exact.run_variants(batch, [variants[i] for i in chosen])
        for i, output in zip(chosen, outputs, strict=True):
            if any(np.isnan(array).any() or np.isposinf(array).any() for array in output.values()):
                output = {name: np.zeros_like(array) for name, array in base.items()}
            scores = reference.compare(index, output, base)
            distortion = 1 - scores.by_part.mean(0)
            own = start.accuracy - scores.accuracy if reference.metric else distortion.max()
            found[i].append(np.array([own, *distortion]))
    return [Loss(group, *_mean(rows)) for group, rows in zip(groups, found, strict=True)]


def ranked_losses(
    plan: Plan, reference: ReferenceOutputs, samples: Samples, batches: Sequence[int]
) -> list[Loss]:
    """Return each quantizer's loss, the worst first.

    In a very large model, neighbours that cost little stay in one group.
    """
    graph = plan.graph
    quantizers = sorted(
        plan.edges,  # A weight's edge may stand at the top of the file, far from its layer.
        key=lambda each: min((graph.rank[node.id] for node in plan.readers(each)), default=0),
    )
    size = -(-len(quantizers) // MOST_GROUPS) or 1
    groups = [quantizers[i : i + size] for i in range(0, len(quantizers), size)]
    found = sorted(losses(plan, reference, samples, groups, batches), key=_worst_first)
    if size > 1:
        count = max(MOST_GROUPS // 4 // size, 1)
        singles = [[each] for loss in found[:count] for each in loss.quantizers]
        found[:count] = losses(plan, reference, samples, singles, batches)
    return sorted(found, key=_worst_first)


def _worst_first(loss: Loss) -> tuple[float, float]:
    return -loss.loss, -loss.distortion


def _mean(rows: list[Array]) -> tuple[float, float]:
    means = np.mean(rows, 0)
    return float(means[0]), float(means[1:].max())
