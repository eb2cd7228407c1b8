"""Estimates the losses of any number of quantizer groups from a bounded number of runs.

Neighbours run together, and share their loss by the error that each causes at its own nodes. Those
that then look worst run alone, and what they do not explain goes to the others.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtregions.accuracy.sensitivity import Experiment, Group, Loss, losses
from trtregions.data.spool import Batch
from trtregions.graph.constants import Array
from trtregions.graph.node import Node

_RUNS_PER_BATCH, _LEAST_RUNS, _MOST_RUNS = 3, 96, 384
_MOST_SINGLES = 192  # With more groups, a run for each would take the square of the model's size.
_ROUNDS = 3  # of single runs, each for the worst of those that are left
_LEAST_REST = 0.1  # of a loss that is left for those that did not run alone, since runs are noisy


class Stakes(NamedTuple):
    """What the losses will decide: the groups that lose least for their price stay."""

    prices: Sequence[float]
    kept_share: float  # of the sum of all losses

    def urgency(self, losses: Array) -> Array:
        """Return how much a second look at each group could change: most for those near the cut."""
        losses = np.maximum(losses, 1e-12)
        rates = losses / self.prices
        order = np.argsort(rates, kind="stable")
        last = np.searchsorted(np.cumsum(losses[order]), self.kept_share * losses.sum())
        ratios = rates / rates[order[min(int(last), len(order) - 1)]]
        return np.asarray(np.minimum(ratios, 1 / ratios) * self.prices)


def screened_losses(
    experiment: Experiment, groups: Sequence[Group], batches: Sequence[int], stakes: Stakes | None
) -> list[Loss]:
    """Return each group's loss: measured where the runs suffice for all, and else partly shared."""
    samples = experiment.reference.samples
    if len(groups) <= _MOST_SINGLES:
        runs = min(max(_RUNS_PER_BATCH * len(samples), _LEAST_RUNS), _MOST_RUNS)
        return losses(experiment, groups, batches, runs, stakes.urgency if stakes else None)

    def figures(own: Sequence[Group], on: Sequence[int] = batches[:1]) -> Array:
        """Return a row with the loss, the distortion and the task's loss for each group."""
        return np.array([loss[1:] for loss in losses(experiment, own, on, 2 * len(own))]).clip(0)

    blocks = np.array_split(np.arange(len(groups)), _MOST_SINGLES // 4)
    totals = figures([[each for i in block for each in groups[i]] for block in blocks])
    errors = _local_errors(experiment, groups, samples[batches[0]])
    measured: dict[int, Array] = {}
    for _ in range(_ROUNDS):
        suspects = _worst_first(_shared_out(blocks, totals, errors, measured))
        due = [i for i in suspects if i not in measured][: _MOST_SINGLES // (2 * _ROUNDS)]
        measured.update(zip(due, figures([groups[i] for i in due]), strict=True))
    found = _shared_out(blocks, totals, errors, measured)
    if others := batches[1:]:
        due = _worst_first(found)[: _MOST_SINGLES // 8]
        found[due] = (found[due] + figures([groups[i] for i in due], others)) / 2
    return [Loss(group, *own) for group, own in zip(groups, found.tolist(), strict=True)]


def _shared_out(
    blocks: Sequence[Array], totals: Array, errors: Array, measured: Mapping[int, Array]
) -> Array:
    """Return each group's figures: its own, or its share of what its block's leave unexplained."""
    found = np.zeros((len(errors), totals.shape[1]))
    for index, own in measured.items():
        found[index] = own
    for block, total in zip(blocks, totals, strict=True):
        others = [index for index in block if index not in measured]
        shares = errors[others] / errors[block].sum()
        rest = np.outer(shares / (shares.sum() or 1), total - found[block].sum(0))
        found[others] = np.maximum(rest, _LEAST_REST * np.outer(shares, total))
    return found


def _worst_first(figures: Array) -> list[int]:
    loss, distortion, task_loss = -figures.T
    return list(map(int, np.lexsort([distortion, loss, task_loss])))


def _local_errors(experiment: Experiment, groups: Sequence[Group], batch: Batch) -> Array:
    """Return the relative error that each group causes in the nodes that read it, in one run."""
    plan, exact = experiment.plan, experiment.exact
    by_node: dict[str, float] = defaultdict(float)

    def see(node: Node, own: Any, rounded: Any) -> None:
        if isinstance(own, np.ndarray) and own.dtype.kind == "f" and own.shape == rounded.shape:
            error = float(np.square(rounded - own).sum() / max(np.square(own).sum(), 1e-30))
            by_node[node.key] = max(by_node[node.key], error if np.isfinite(error) else 0.0)

    exact.compare_nodes(batch, plan.only(each for group in groups for each in group), see)
    readers = ({edge.node for each in group for edge in plan.edges[each]} for group in groups)
    return np.array([sum(by_node[key] for key in sorted(keys)) + 1e-12 for keys in readers])
