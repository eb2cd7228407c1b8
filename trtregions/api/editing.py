"""What `tune` and `quantize` set up alike."""

import dataclasses
import math
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from trtregions.accuracy.guard import Floor
from trtregions.accuracy.lab import Lab
from trtregions.engine.backends import compiler_identity
from trtregions.engine.deployment import build_options_for
from trtregions.engine.input_shapes import require_shapes, shape_ranges, sized
from trtregions.engine.options import BuildOptions
from trtregions.engine.progress import Progress
from trtregions.errors import InputError
from trtregions.evidence import build as evidence
from trtregions.files.inputs import script_parts
from trtregions.files.outputs import check_output, is_stream
from trtregions.graph.constants import byte_size
from trtregions.graph.load import ModelLike, as_proto, graph_from_proto, path_of
from trtregions.graph.model import Graph
from trtregions.graph.save import check_destination, data_path, source_files
from trtregions.graph.spill import spilling_beside
from trtregions.optimize.builds import Builds
from trtregions.optimize.journal import Journal
from trtregions.rewrite.versions import Version
from trtregions.targets.target import Target

_LARGE_BYTES = 1 << 30


def open_for_editing(
    model: ModelLike, output: Path, options: BuildOptions, max_builds: int, others: Iterable[object]
) -> Version:
    """`others` are the run's other inputs, which `output` must not replace either."""
    if max_builds < 1:
        raise InputError("--max-builds must be at least 1.")
    if not options.weights:
        raise InputError("Scales come from the weights, so --no-weights does not apply.")
    proto = as_proto(model)
    graph = graph_from_proto(proto, path_of(model))
    graph.require_weights()
    check_destination(output, graph)
    paths = [os.fspath(other) for other in others if isinstance(other, str | os.PathLike)]
    check_output(output, [(script_parts(path) or [path])[0] for path in paths])
    return Version(proto, sized(graph, options))


def with_data_shapes(
    graph: Graph, options: BuildOptions, lab: Lab | None
) -> tuple[BuildOptions, list[str]]:
    """A dynamic input that no flag sizes gets the size of the data. Also gives a note on that."""
    ranges = shape_ranges(graph, options)
    unsized = [n for n, t in graph.inputs.items() if t.static_shape is None and n not in ranges]
    if not lab or not unsized:
        require_shapes(graph, ranges)
        return options, []
    seen = lab.samples.shapes()
    shapes = {name: seen[name] for name in unsized}
    spelled = ", ".join(f"{name} {'x'.join(map(str, dims))}" for name, dims in shapes.items())
    note = f"The engine is for the sizes of the data's first batch: {spelled}. --shape sets others."
    return dataclasses.replace(options, shapes={**shapes, **options.shapes}), [note]


def room_for(graph: Graph, output: Path) -> AbstractContextManager[None]:
    """Where the model's new constants go while it is edited."""
    stored = map(byte_size, graph.constants.tensors.values())
    if len(source_files(graph)) == 1 and sum(stored) < _LARGE_BYTES:
        return nullcontext()
    check_output(data_path(output), source_files(graph))
    return spilling_beside(output)


def floor_for(lab: Lab, min_accuracy: float | None) -> Floor | None:
    if min_accuracy is None:
        return None
    if not math.isfinite(min_accuracy) or (min_accuracy > 1 and not lab.yardstick.metric):
        raise InputError("--min-accuracy is at most 1, as in 0.99.")
    if len(lab.samples) < 2:
        raise InputError(
            "--min-accuracy is checked on samples that set no scale, and the data is only one "
            "batch. Give at least two; 32 or more samples are usual."
        )
    return Floor(min_accuracy)


def open_builds(
    graph: Graph, output: Path, options: BuildOptions, target: Target, budget: int, say: Progress
) -> Builds:
    data_files = [(str(f), f.stat().st_mtime_ns) for f in source_files(graph)[1:] if f]
    is_real = options.backend not in ("predict", "mock")
    compiler = compiler_identity(build_options_for(options, target, graph) if is_real else options)
    state = None if is_stream(output) else output.with_name(f"{output.name}.tune-state.json")
    return Builds(
        lambda model, step, is_first: evidence.build(model, options, target, step, is_first),
        target,
        Journal(state, options, compiler, data_files),
        say,
        budget,
    )
