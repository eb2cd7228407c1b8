"""Reads the ranges in the cache that TensorRT's own INT8 calibrators write."""

import math
import re
import struct

from trtregions.errors import InputError
from trtregions.files.inputs import PathLike, read_text
from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.qdq.formats import INT8


def read_ranges(path: PathLike, graph: Graph) -> dict[str, float]:
    """Return the range of each tensor in a cache that was made for `graph`.

    After the header, each line has a tensor's name and its FP32 scale in hexadecimal.
    """
    lines = [line for line in read_text(path, "calibration cache").splitlines() if line.strip()]
    if not lines or not lines[0].startswith("TRT-"):
        raise InputError(
            f"{path} is not a TensorRT calibration cache, which starts with a line such as "
            "TRT-8601-EntropyCalibration2. Samples go to --calib."
        )
    ranges = {}
    for line in lines[1:]:
        found = re.fullmatch(r"(.*): *([0-9a-fA-F]{7,8}|0+)\s*", line)
        if not found:
            raise InputError(
                f"{path} is cut off or damaged at the line {line[:80]!r}. Copy it again."
            )
        (scale,) = struct.unpack(">f", bytes.fromhex(found[2].zfill(8)[-8:]))
        if math.isfinite(scale) and scale > 0:
            ranges[found[1]] = scale * INT8.high
    # An input's name, such as `input`, is too common to show that the cache is this model's.
    if not any(node.output in ranges for node in graph.nodes if node.id in graph.working):
        raise InputError(
            f"{path} names no tensor that {graph.label} computes, so it is from another model or "
            "another export. Give the ONNX file that it was made with, or use --calib."
        )
    return ranges


def ranges_for(graph: Graph, cached: dict[str, float]) -> dict[str, float]:
    """Return the cached ranges, and those of tensors that hold only values that it covers."""
    ranges = {name: cached[name] for name in graph.inputs if name in cached}
    for node in graph.order:
        sources = node.inputs if node.op == "Concat" else node.inputs[:1]
        known = [ranges[tensor] for tensor in sources if tensor in ranges]
        inherits = node.op in ops.WITHIN_RANGE | {"Concat"} and len(known) == len(sources)
        for tensor in node.outputs:
            if limit := cached.get(tensor) or (inherits and max(known, default=0)):
                ranges[tensor] = limit
    return ranges
