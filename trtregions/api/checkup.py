"""Implements `doctor`: what this machine, or a host, has for building and timing engines."""

from trtregions.engine import checks
from trtregions.engine import gpu as gpu_driver
from trtregions.engine.choice import backend_for
from trtregions.engine.options import BuildOptions
from trtregions.engine.workspace import workspace
from trtregions.results.types import Checkup


@workspace()
def doctor(build: BuildOptions | None = None) -> Checkup:
    """Find the GPU, the compilers and the CUDA runtime. With `build.host`, look there."""
    options = build or BuildOptions()
    gpu = None if options.host else gpu_driver.current_gpu()
    found = checks.trtexec_checks(options, gpu)
    works = {"trtexec": found[-1].ok}
    if not options.host:
        compilers = {name: checks.compiler_check(name, gpu) for name in ("tensorrt", "rtx")}
        works |= {name: check.ok for name, check in compilers.items()}
        found = [*checks.gpu_checks(gpu), *compilers.values(), *found, checks.runtime_check(gpu)]
    backend = backend_for(options, gpu)
    return Checkup(found, backend if works.get(backend) else None)
