"""Writes the command with which a user builds a model, with the flags that our builds have."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence

from trtregions.engine.builder_flags import builder_flags
from trtregions.engine.deployment import half_types, quantized_types
from trtregions.engine.input_shapes import shape_ranges
from trtregions.engine.job import Job
from trtregions.engine.options import BuildOptions
from trtregions.engine.trtexec_arguments import abilities, spelled_dims
from trtregions.files.inputs import PathLike
from trtregions.graph.model import Graph
from trtregions.targets.target import ANY_MINOR, Target, spelled

# Its --stronglyTyped does no harm in 11, which has no other typing.
_USUAL_RELEASE = (10, ANY_MINOR)


def typing_flags(graph: Graph, options: BuildOptions, target: Target) -> list[str]:
    """Return the flags that say which types the builder may use for a model."""
    release = target.release or _USUAL_RELEASE
    can = abilities(spelled(release), release)
    if target.compiler == "rtx" or not can.weak_typing:
        return []
    job = Job(
        "trtexec",
        target.sm,
        on_gpu=True,
        fp16=options.fp16,
        bf16=options.bf16,
        int8=options.int8,
        best=options.best,
        strongly_typed=options.strongly_typed,
        usually_fp16=target.allows_fp16,
        quantized_types=quantized_types(graph),
        half_types=half_types(graph),
        extra_arguments=list(options.trtexec_args),
    )
    return builder_flags(job, can)


def build_command(
    path: PathLike, graph: Graph, options: BuildOptions, target: Target, pinned: Sequence[str]
) -> str:
    """Return the shell command that builds the model at `path`, with `pinned` nodes in FP32."""
    file = os.fspath(path)
    words = ["tensorrt_rtx" if target.compiler == "rtx" else "trtexec", f"--onnx={file}"]
    words.append(f"--saveEngine={file.removesuffix('.onnx')}.engine")
    words += typing_flags(graph, options, target)
    words += _shape_flags(graph, options)
    if pinned:
        layers = _by_name(dict.fromkeys(pinned, "fp32"))
        words += ["--precisionConstraints=obey", f"--layerPrecisions={layers}"]
        words.append(f"--layerOutputTypes={layers}")
    static = "--plugins" if target.release and target.release < (8, 6) else "--staticPlugins"
    words += [f"{static}={os.fspath(plugin)}" for plugin in options.plugins]
    words += [f"--dynamicPlugins={os.fspath(plugin)}" for plugin in options.dynamic_plugins]
    if options.optimization_level != BuildOptions.optimization_level:
        words.append(f"--builderOptimizationLevel={options.optimization_level}")
    # trtexec takes a repeated flag for an unknown one.
    given = {word.partition("=")[0] for word in options.trtexec_args}
    ours = [word for word in words if word.partition("=")[0] not in given]
    return shlex.join([*ours, *options.trtexec_args])


def _shape_flags(graph: Graph, options: BuildOptions) -> Iterator[str]:
    ranges = {
        name: given
        for name, given in shape_ranges(graph, options).items()
        if given.holds_values or graph.inputs[name].static_shape is None
    }
    is_fixed = all(given.min == given.max for given in ranges.values())
    flags = {"shapes": 1} if is_fixed else {"minShapes": 0, "optShapes": 1, "maxShapes": 2}
    for flag, index in flags.items() if ranges else ():
        dims = {name: spelled_dims(given[:3][index]) for name, given in ranges.items()}
        yield f"--{flag}={_by_name(dims)}"


def _by_name(settings: Mapping[str, str]) -> str:
    """Write a list of settings for trtexec, which wants quotes around a name with a colon."""
    return ",".join(
        f"'{name}':{value}" if ":" in name else f"{name}:{value}"
        for name, value in settings.items()
    )
