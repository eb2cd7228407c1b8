"""The loss that each pair causes: the float model is run with that pair alone at work."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtregions.accuracy.measure import Reading, Yardstick
from trtregions.accuracy.simulator import Simulator
from trtregions.data.samples import Samples
from trtregions.graph.constants import Array
from trtregions.qdq.sites import QdqSite

Group = Sequence[QdqSite]
# Runs for each batch of the data. A run starts halfway through the model, on average.
_RUNS_PER_BATCH, _LEAST_RUNS, _MOST_RUNS = 10, 320, 1200
_MOST_BATCHES = 16
_CLOSER_LOOK = 0.25  # the share of the runs that goes to the worst groups
MOST_GROUPS = 640  # beyond this, time would grow with the square of the model


class Loss(NamedTuple):
    sites: Group
    loss: float  # by the user's metric where there is one
    distortion: float  # by the built-in measure


def telling_batches(reading: Reading) -> list[int]:
    """In an order whose every beginning is a fair choice, except that the worst comes second."""
    worst_first = reading.batches[np.argsort(reading.scores.min(1), kind="stable")]
    ranked = list(dict.fromkeys(worst_first.tolist()))
    golden = (0.5 + np.arange(4 * _MOST_BATCHES) * 0.618034) % 1
    picks = [ranked[int(share * len(ranked))] for share in golden]
    return list(dict.fromkeys([picks[0], ranked[0], *picks[1:]]))[:_MOST_BATCHES]


def losses(
    exact: Simulator,
    yardstick: Yardstick,
    samples: Samples,
    groups: Sequence[Group],
    batches: Sequence[int],
) -> list[Loss]:
    """In the order of `groups`. All get the first few `batches`, and the worst get more."""
    runs = min(max(_RUNS_PER_BATCH * len(samples), _LEAST_RUNS), _MOST_RUNS)
    shared = max(int(runs * (1 - _CLOSER_LOOK)) // max(len(groups), 1), 1)
    found: list[list[Array]] = [[] for _ in groups]
    chosen = sorted(range(len(groups)), key=lambda i: _position(exact, groups[i]))
    for turn, index in enumerate(batches[: shared + 4] if groups else ()):
        if turn == shared:
            worst = sorted(chosen, key=lambda i: _mean(found[i]), reverse=True)
            kept = set(worst[: int(runs * _CLOSER_LOOK) // 4])
            chosen = [i for i in chosen if i in kept]
        batch = samples[index]
        base = exact.run(batch)
        start = yardstick.compare(index, base, base)
        outputs = exact.with_each(batch, [groups[i] for i in chosen])
        for i, output in zip(chosen, outputs, strict=True):
            if any(np.isnan(array).any() or np.isposinf(array).any() for array in output.values()):
                output = {name: np.zeros_like(array) for name, array in base.items()}
            reading = yardstick.compare(index, output, base)
            distortion = 1 - reading.scores.mean(0)
            own = start.accuracy - reading.accuracy if yardstick.metric else distortion.max()
            found[i].append(np.array([own, *distortion]))
    return [Loss(group, *_mean(rows)) for group, rows in zip(groups, found, strict=True)]


def site_losses(
    exact: Simulator, yardstick: Yardstick, samples: Samples, batches: Sequence[int]
) -> list[Loss]:
    """The worst first. In a very large model, neighbours that cost little stay in one group."""
    sites = sorted(exact.sites, key=lambda site: _position(exact, [site]))
    size = -(-len(sites) // MOST_GROUPS) or 1
    groups = [sites[i : i + size] for i in range(0, len(sites), size)]
    found = sorted(losses(exact, yardstick, samples, groups, batches), key=_worst_first)
    if size > 1:
        count = max(MOST_GROUPS // 4 // size, 1)
        singles = [[site] for loss in found[:count] for site in loss.sites]
        found[:count] = losses(exact, yardstick, samples, singles, batches)
    return sorted(found, key=_worst_first)


def _worst_first(loss: Loss) -> tuple[float, float]:
    return -loss.loss, -loss.distortion


def _mean(rows: list[Array]) -> tuple[float, float]:
    means = np.mean(rows, 0)
    return float(means[0]), float(means[1:].max())


def _position(exact: Simulator, group: Group) -> int:
    """Where it first acts: a weight's pair may stand at the top of the file."""
    graph = exact.graph
    acting = (
        node
        for site in group
        for node in ([site.first] if site.first.id in graph.varying else site.readers(graph))
    )
    return min((graph.rank[node.id] for node in acting), default=0)
