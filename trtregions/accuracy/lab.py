"""The data and the reference that a model and its edited versions are measured with."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from trtregions.accuracy import faults, sensitivity
from trtregions.accuracy.measure import Reading, Yardstick
from trtregions.accuracy.metric import Metric, UserMetric
from trtregions.accuracy.originals import original_weights
from trtregions.accuracy.plausibility import require_plausible
from trtregions.accuracy.ranges import Spread, measure_spreads
from trtregions.accuracy.simulator import Simulator, side_by_side
from trtregions.data.samples import Samples
from trtregions.data.sources import Data
from trtregions.graph import ops
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.qdq.sites import qdq_sites
from trtregions.rewrite.hidden_activations import with_hidden_activations

_BATCHES_TO_VET = 4
# Gives what it has stored under a key, or else stores what the function gives, which is JSON.
Memory = Callable[[str, Callable[[], Any]], Any]


class Lab:
    def __init__(
        self, data: Data, model: Graph, reference: Graph | None, metric: Metric | None
    ) -> None:
        """Without `reference`, it is `model` with no pair at work, computed in FP32."""
        own_metric = None if metric is None else UserMetric(metric)
        self.samples = Samples(data, model, bool(own_metric and own_metric.takes_data))
        self.fit, self.held_out = self.samples.split()
        self.model = with_hidden_activations(model)
        self.notes = list(self.samples.notes)
        self.memory: Memory | None = None
        if model.has_activation_qdq:
            require_plausible(
                self.model, self.extremes(self.fit[:_BATCHES_TO_VET]), self.samples[0]
            )
        source = Simulator(reference, exact=True) if reference else self._exact
        self.yardstick = Yardstick(source, model, self.samples, own_metric)
        has_codes = any(not site.q for site in qdq_sites(self.model))
        self.weights = self._originals(source) if reference and has_codes else {}
        if not reference and has_codes:
            self.notes.append(
                "Weights are stored quantized, so what they have lost does not show. "
                "Give the float model with --reference."
            )
        if reference and any(node.op in ops.QDQ for node in reference.nodes):
            self.notes.append("The reference has Q/DQ itself, and was run without it.")

    @property
    def everything(self) -> range:
        return range(len(self.samples))

    @cached_property
    def _exact(self) -> Simulator:
        return Simulator(self.model, exact=True)

    def release(self) -> None:
        """Frees the model's float weights until they are needed again."""
        for name in ("_exact", "exact"):
            vars(self).pop(name, None)

    @cached_property
    def exact(self) -> Simulator:
        """The model in float, with the reference's weights where it stores only codes."""
        return Simulator(self.model, True, self.weights) if self.weights else self._exact

    def read(self, graph: Graph, batches: Sequence[int] | None = None) -> Reading:
        chosen = self.held_out if batches is None else batches

        def run() -> list[Any]:
            found = self.yardstick.read(Simulator(graph), chosen)
            top1 = {name: shares.tolist() for name, shares in found.top1.items()}
            metric = None if found.metric is None else found.metric.tolist()
            return [found.batches.tolist(), found.scores.tolist(), top1, metric]

        rows, scores, top1, metric = self._remembered(graph, chosen, run)
        top1 = {name: np.array(shares) for name, shares in top1.items()}
        return Reading(np.array(rows), np.array(scores), top1, metric and np.array(metric))

    def read_if_finite(self, graph: Graph) -> Reading | None:
        try:
            return self.read(graph)
        except faults.NotFiniteError:
            return None

    def spreads(self, graph: Graph, axes: Mapping[str, int | None]) -> dict[str, Spread]:
        if not axes:
            return {}
        return measure_spreads(Simulator(graph, exact=True), self.samples, self.fit, axes)

    def losses(
        self, graph: Graph, groups: Sequence[sensitivity.Group], reading: Reading
    ) -> list[sensitivity.Loss]:
        batches = sensitivity.telling_batches(reading)

        def run() -> list[Any]:
            exact = Simulator(graph, exact=True)
            found = sensitivity.losses(exact, self.yardstick, self.samples, groups, batches)
            return [loss[1:] for loss in found]

        asked = batches, [[site.first.id for site in group] for group in groups]
        values = self._remembered(graph, asked, run)
        return [sensitivity.Loss(group, *own) for group, own in zip(groups, values, strict=True)]

    def extremes(self, batches: Sequence[int]) -> dict[str, faults.Extremes]:
        """Of every tensor of the model, in float."""
        found: dict[str, faults.Extremes] = {}
        exact = self._exact
        for seen in side_by_side(lambda i: faults.extremes(exact, self.samples[i]), batches):
            for tensor, new in seen.items():
                old = found.get(tensor, new)
                found[tensor] = new._replace(
                    low=min(old.low, new.low), high=max(old.high, new.high)
                )
        return found

    def _remembered(self, graph: Graph, question: object, run: Callable[[], Any]) -> Any:
        if not self.memory or self.yardstick.metric:  # Nothing shows whether a metric has changed.
            return run()
        return self.memory(f"{graph.fingerprint()} {self.samples.digest} {question}", run)

    def _originals(self, reference: Simulator) -> dict[str, Array]:
        """None where they make the model worse, as when the quantizer has rescaled its weights."""
        if not (found := original_weights(self._exact, reference)):
            return {}
        runs = Simulator(self.model, True, found), self._exact
        with_them, without = (self.yardstick.read(run, self.fit[:2]).scores.min() for run in runs)
        return found if with_them >= without else {}
