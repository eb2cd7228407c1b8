"""Holds what the user says about how outputs are to be judged."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from trtregions.accuracy.metric import Metric, UserMetric
from trtregions.accuracy.records import METRIC_SCOPES, TASKS
from trtregions.accuracy.simulator import Simulator
from trtregions.data.decoding import Decoding
from trtregions.data.samples import Samples
from trtregions.data.sources import Data
from trtregions.errors import InputError
from trtregions.files.inputs import PathLike
from trtregions.graph.kv_cache import decoder_of
from trtregions.graph.model import Graph
from trtregions.graph.runtime import with_libraries
from trtregions.plan.lift import lift


@dataclass(frozen=True)
class MeasureOptions:
    """The values of --task, --metric, --metric-on and --ort-library."""

    task: str = "auto"
    metric: Metric | None = None
    metric_on: str = "batch"
    ort_libraries: Sequence[PathLike] = ()

    def __post_init__(self) -> None:
        if self.task not in TASKS:
            raise InputError(f"Unknown task {self.task}. Choose from {', '.join(TASKS)}.")
        if self.metric_on not in METRIC_SCOPES:
            raise InputError(f"--metric-on is {' or '.join(METRIC_SCOPES)}, not {self.metric_on}.")
        if self.metric_on == "all" and self.metric is None:
            raise InputError("--metric-on all says how to call a metric. Give --metric too.")

    @property
    def flags(self) -> dict[str, object]:
        """The flags that need data, each with None unless it was given."""
        task = None if self.task == "auto" else self.task
        return {
            "--metric": self.metric,
            "--task": task,
            "--ort-library": self.ort_libraries or None,
        }

    def operators(self) -> AbstractContextManager[None]:
        """Return the context in which models have the operators of the user's libraries."""
        return with_libraries(self.ort_libraries)

    @functools.cached_property
    def user_metric(self) -> UserMetric | None:
        return None if self.metric is None else UserMetric(self.metric, self.metric_on == "all")

    def read(self, data: Data, graph: Graph) -> Samples:
        """Read the data, with its labels if the metric takes them, and fill a decoder's cache."""
        takes_labels, decoder = (
            bool(self.user_metric and self.user_metric.takes_data),
            decoder_of(graph),
        )
        simulator = functools.cache(lambda: Simulator.exact(lift(graph)))
        decoding = decoder and Decoding(graph, decoder, lambda batch: simulator().run(batch))
        return Samples(data, graph, takes_labels, decoding)
