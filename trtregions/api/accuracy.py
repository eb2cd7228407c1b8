"""Offers `accuracy`: the loss against the float model, and the pairs that cause it."""

from collections.abc import Sequence

from trtregions.accuracy.metric import Metric
from trtregions.accuracy.options import MeasureOptions
from trtregions.api.regions import load_with_shapes
from trtregions.data.sources import Data
from trtregions.engine.deployment import target_for
from trtregions.engine.options import BuildOptions, Shapes
from trtregions.engine.progress import Progress, silent
from trtregions.files.inputs import PathLike
from trtregions.graph.load import ModelLike, load_graph
from trtregions.results.accuracy import accuracy_report
from trtregions.results.types import AccuracyReport


def measure_accuracy(
    model: ModelLike,
    data: Data,
    reference: "ModelLike | None" = None,
    *,
    metric: Metric | None = None,
    gpu: str | None = None,
    sm: int | None = None,
    progress: Progress | None = None,
    shapes: Shapes | None = None,
    task: str = "auto",
    metric_on: str = "batch",
    ort_libraries: Sequence[PathLike] = (),
) -> AccuracyReport:
    """Run `model` on the CPU against `reference`, and rank its pairs by the loss that each causes.

    Without `reference` it is `model` with no Q/DQ. `gpu` or `sm` is for the estimates of time,
    and `shapes` for those and for the size of images.
    """
    options = MeasureOptions(task, metric, metric_on, ort_libraries)
    graph = load_with_shapes(model, shapes)
    original = None if reference is None else load_graph(reference)
    target = target_for(BuildOptions(backend="predict", gpu=gpu, sm=sm), graph)
    with options.operators():
        return accuracy_report(graph, data, original, options, target, progress or silent)
