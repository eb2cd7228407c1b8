"""Implements `engine`: where an engine's time goes, from its layer info or the engine itself."""

import dataclasses

from trtregions.engine.options import BuildOptions, Recording
from trtregions.engine.progress import Progress, silent
from trtregions.evidence.sources import read_or_load
from trtregions.files.inputs import PathLike
from trtregions.results.engine import engine_report
from trtregions.results.types import EngineReport


def inspect_engine(
    layer_info: PathLike | Recording,
    *,
    profile: PathLike | None = None,
    gpu: str | None = None,
    build: BuildOptions | None = None,
    progress: Progress | None = None,
) -> EngineReport:
    """List the kernels with their costs, split the time, and make the checks that need no model.

    A built engine is loaded as `build` says. Without `build`, it is timed too.
    """
    source = layer_info if isinstance(layer_info, Recording) else Recording(layer_info)
    source = dataclasses.replace(
        source, profile=profile or source.profile, gpu=gpu or source.gpu, deploy=None
    )
    engine = read_or_load(source, build or BuildOptions(time=True), progress or silent)
    return engine_report(engine, source)
