"""`tune`: a model with better Q/DQ placement."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from trtregions._version import __version__
from trtregions.api import evidence
from trtregions.engine.backends import compiler_identity
from trtregions.engine.cache import cache_key
from trtregions.engine.input_shapes import optimal_shapes, require_shapes, shape_ranges
from trtregions.errors import BuildError, InputError
from trtregions.files import PathLike, check_output
from trtregions.graph import constants, ops
from trtregions.graph.load import ModelLike, as_proto, graph_from_proto, path_of
from trtregions.graph.model import Graph
from trtregions.graph.save import check_destination, save_model, source_files
from trtregions.options import BuildOptions, Progress
from trtregions.qdq.float_baseline import float_baseline
from trtregions.qdq.signals import Meter, Signals, judge
from trtregions.qdq.tuning.accuracy import AccuracyGuard
from trtregions.qdq.tuning.calibration import Calibration, CalibrationData
from trtregions.qdq.tuning.journal import Journal
from trtregions.qdq.tuning.search import Tuner
from trtregions.qdq.tuning.versions import Version
from trtregions.results import Tuning


def tune(
    model: ModelLike,
    output: PathLike,
    build: BuildOptions | None = None,
    *,
    calib: CalibrationData | None = None,
    keep: Sequence[str] = (),
    max_builds: int = 30,
    min_similarity: float | None = None,
    progress: Progress | None = None,
) -> Tuning:
    """Repair and improve a quantized model, keeping only edits that a rebuild shows to help.

    `min_similarity` defaults to 0.99, or less where the model's own quantization error is larger.
    Progress is stored beside `output` until the run ends, so the same call resumes it.
    """
    options, say, target = build or BuildOptions(), progress or evidence.silent, Path(output)
    proto = as_proto(model)
    graph = graph_from_proto(proto, path_of(model))
    _check_request(graph, options, max_builds)
    check_destination(target, graph)
    check_output(target, [calib] if isinstance(calib, str | os.PathLike) else [])
    ranges = shape_ranges(graph, options)
    require_shapes(graph, ranges)
    graph = graph.with_input_shapes(optimal_shapes(ranges))

    original = Version(proto, graph)
    locked = original.locked_nodes([keep] if isinstance(keep, str) else keep)
    repaired, repairs = original.repaired(locked)
    guard = None
    if calib is not None:
        say("running the original model")
        guard = AccuracyGuard(Calibration(calib, graph), repaired.graph, min_similarity)
        if repairs:
            guard.vet_repair(repaired.graph)
    elif min_similarity is not None:
        raise InputError("--min-similarity needs data to run the model on. Give --calib too.")

    data_files = [(str(f), f.stat().st_mtime_ns) for f in source_files(graph)[1:] if f]
    settings = dataclasses.replace(options, timeout=1.0, cache=True)
    identity = cache_key(__version__, settings, compiler_identity(options), sorted(data_files))
    journal = Journal(target.with_name(f"{target.name}.tune-state.json"), identity)
    closing_builds = int(options.time and max_builds > 1)
    tuner = Tuner(
        repaired,
        lambda candidate, step: evidence.build(candidate, options, step),
        journal,
        guard,
        locked=locked,
        max_builds=max_builds - closing_builds,
        progress=say,
    )
    start = tuner.measure(tuner.current.graph, "the repaired model" if repairs else "the model")
    is_quantized = any(node.op in ops.QDQ for node in graph.nodes)
    end = tuner.search(start) if is_quantized else start
    notes = () if is_quantized else ("The model has no Q/DQ to tune. Quantize it first.",)
    first, after = Meter(start).whole(), Meter(end).whole()
    fp16 = _time_fp16(tuner, repaired.graph) if closing_builds and is_quantized else None
    closeness = guard.closeness(tuner.current.graph) if guard else None
    save_model(tuner.current.model, target, graph)
    journal.close()
    return Tuning(
        model=graph.label,
        output=str(target),
        evidence=dataclasses.replace(
            end.plan.evidence, cached=False, notes=end.plan.evidence.notes + notes
        ),
        timed=options.time,
        builds=tuner.builds,
        edits=repairs + tuner.kept,
        skipped=tuner.still_skipped(),
        before=None if repairs else first,
        repaired=first if repairs else None,
        after=after,
        fp16=fp16,
        fp16_verdict=judge(after, fp16).winner if fp16 else None,
        similarity=closeness.to_original if closeness else None,
        closeness=closeness,
    )


def _check_request(graph: Graph, options: BuildOptions, max_builds: int) -> None:
    if max_builds < 1:
        raise InputError("--max-builds must be at least 1.")
    if not options.weights:
        raise InputError("tune takes scales from the weights, so it has no --no-weights.")
    graph.constants.require(constants.stored_tensors(graph.proto.graph))


def _time_fp16(tuner: Tuner, original: Graph) -> Signals | None:
    try:
        return Meter(tuner.measure(float_baseline(original, True), "the FP16 model")).whole()
    except BuildError:
        return None  # The report says that the comparison is missing.
