"""Writes a calibration cache for the float model, as DeepStream and a DLA take one."""

import re
import struct
from collections.abc import Mapping

from trtregions.calibrate.calibration import range_of
from trtregions.data.samples import Samples
from trtregions.data.split import split
from trtregions.engine.choice import builder_for
from trtregions.engine.options import BuildOptions
from trtregions.errors import InputError
from trtregions.files.inputs import PathLike
from trtregions.files.outputs import write_file
from trtregions.graph import dtypes
from trtregions.graph.model import Graph
from trtregions.plan.lift import lift
from trtregions.plan.plan import Reason
from trtregions.qdq.formats import INT8
from trtregions.qdq.scales import ScaleGroup
from trtregions.simulate.ranges import measure_distributions
from trtregions.simulate.reach import reach_of
from trtregions.simulate.simulator import Simulator
from trtregions.targets import facts
from trtregions.targets.target import ANY_MINOR, Target

Version = tuple[int, int, int]
_USUAL_RELEASE = (10, 3)
_USUAL_PATCHES = {(8, 5): 2, (8, 6): 1}  # JetPack 5's, and the last for x86
_KEPT_IN_FLOAT = ("accuracy", "protected")


def cache_version(options: BuildOptions, target: Target) -> Version:
    """Return the version that a cache has to name, or raise InputError if the target reads none."""
    if target.compiler == "rtx" or (target.release and not target.ask(facts.WEAK_TYPING)):
        raise InputError(
            "Only classic TensorRT before 11 reads a calibration cache. Name such a --release, or "
            "leave out --save-calib-cache."
        )
    is_known = target.release and target.release[1] != ANY_MINOR
    major, minor = target.release if target.release and is_known else _USUAL_RELEASE
    if target.release and target.release[0] != major:
        raise InputError("A calibration cache is for one release. Give it whole: --release 8.6.1.")
    stated = re.findall("[0-9]+", builder_for(options).version or options.release or "")
    return major, minor, int(stated[2]) if stated[2:] else _USUAL_PATCHES.get((major, minor), 0)


def write_cache(
    path: PathLike, graph: Graph, samples: Samples, reasons: Mapping[str, Reason], version: Version
) -> list[str]:
    """Write the range of every activation of the user's own model, and return notes for them.

    The builder fuses as it likes, so the tensors inside fusions get a range too. A layer that the
    search left in float for its accuracy gets none for its result, which keeps it so.
    """
    plan = lift(graph)
    flat, blocked = plan.graph, reach_of(plan.graph).blocked
    floated = {key for key, reason in reasons.items() if reason.cause in _KEPT_IN_FLOAT}
    written = (
        tensor
        for node in flat.ancestors(flat.outputs)
        if node.id in flat.working and node.key not in blocked and node.key not in floated
        for tensor in node.outputs
    )
    tensors = [
        t for t in (*flat.inputs, *written) if flat.dtype(t) in dtypes.FLOAT and "\n" not in t
    ]
    batches = split(samples).scales
    seen = measure_distributions(Simulator.exact(plan), samples, batches, dict.fromkeys(tensors))
    major, minor, patch = version
    number = major * (1000 if major < 10 else 10000) + minor * 100 + patch
    lines = [f"TRT-{number}-EntropyCalibration2"]
    for tensor in (tensor for tensor in tensors if seen[tensor].is_usable):
        scale = range_of(seen[tensor], ScaleGroup(INT8)) / INT8.high
        lines.append(f"{tensor}: {struct.pack('>f', scale).hex()}")
    write_file(path, "\n".join([*lines, ""]).encode())
    return [
        f"Wrote {path} for {graph.label} and TensorRT {major}.{minor}.{patch}, which --release "
        "sets. A cache cannot smooth or correct a bias, so the accuracy here is not its own."
    ]
