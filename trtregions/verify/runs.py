"""Gets an engine's tensors for the user's data: from a file, or by building and running it."""

from collections.abc import Sequence

import numpy as np

from trtregions.data.engine_outputs import Saved
from trtregions.data.samples import Samples
from trtregions.data.spool import Batch
from trtregions.engine.backends import build_engine
from trtregions.engine.deployment import target_for
from trtregions.engine.options import BuildOptions
from trtregions.engine.progress import Progress
from trtregions.errors import InputError
from trtregions.graph import dtypes
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.match.attribute import attribute
from trtregions.match.attribution import Attribution
from trtregions.qdq.scales import numpy_type
from trtregions.text.phrases import count, listing
from trtregions.verify.replay import Replay


def by_batch(saved: Saved, source: str, samples: Samples, replay: Replay) -> list[Batch]:
    """Cut saved tensors into the data's batches. They may cover only the first few."""
    first = replay.tensors(samples[0], list(saved))
    if missing := [name for name in replay.graph.outputs if name not in saved]:
        raise InputError(
            f"{source} lacks the model's output {listing(missing, 3)}. It has "
            f"{listing(list(saved), 3)}. Give the outputs of this model's engine."
        )
    columns = {
        name: _cut(saved[name], like, replay.sized_by_data(name), f"{name} in {source}")
        for name, like in first.items()
    }
    length = min(map(len, columns.values()))
    if length > len(samples):
        raise InputError(
            f"{source} has the outputs for {count(length, 'run')}, and the data makes "
            f"{len(samples)}. Give the data that the engine ran on, in the same order."
        )
    return [{name: own[i] for name, own in columns.items()} for i in range(length)]


def _cut(runs: list[Array], like: Array, is_sized_by_data: bool, label: str) -> list[Array]:
    """Return one array for each batch, in the type in which the simulator holds it."""
    with np.errstate(all="ignore"):
        runs = [values.astype(like.dtype) for values in runs]
    if runs[0].shape == like.shape or (is_sized_by_data and runs[0].ndim == like.ndim):
        return runs
    flat = np.concatenate([values.ravel() for values in runs])
    if not flat.size or not like.size or flat.size % like.size:
        raise InputError(
            f"{label} has the shape {runs[0].shape}, and the model gives {like.shape} for the "
            "data. Give the data that the engine ran on."
        )
    return list(flat.reshape(-1, *like.shape))


def run_on_engine(
    graph: Graph, options: BuildOptions, batches: Sequence[Batch], say: Progress
) -> tuple[Attribution, Saved]:
    """Build a model for the GPU and run it. Return its kernels, and its outputs for each batch."""
    if options.backend in ("predict", "mock") or not options.weights:
        raise InputError("--on-engine needs a real build. Leave out --backend and --no-weights.")
    target = target_for(options, graph)
    feeds = [
        {name: _bound(batch[name], graph.dtype(name)) for name in graph.inputs} for batch in batches
    ]
    engine = build_engine(graph, options, say, target.allows_fp16, feeds)
    built = attribute(graph.with_input_shapes(engine.input_shapes), engine, target)
    return built, {name: [run[name] for run in engine.outputs] for name in engine.outputs[0]}


def _bound(values: Array, dtype: str | None) -> Array:
    """Return an input in the type that the engine binds. The simulator holds halves in FP32."""
    return values.astype(numpy_type(dtype)) if dtype and dtype in dtypes.FLOAT else values
