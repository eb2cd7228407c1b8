"""Reads the file of trtexec --exportOutput."""

import json
import re

import numpy as np

from trtregions.graph.constants import Array

# C++ prints these as JSON does not allow.
_NOT_FINITE = re.compile(r"(?<=[\[,\s])(?:-?(nan)|(-?)inf)(?=[\],\s])")


def exported_outputs(text: str) -> dict[str, Array]:
    """Return each output by name, or raise ValueError. Floats have six digits there."""
    valid = _NOT_FINITE.sub(lambda found: "NaN" if found[1] else f"{found[2]}Infinity", text)
    found = {}
    for entry in json.loads(valid, strict=False):
        dims = [int(dim) for dim in re.findall(r"-?\d+", entry["dimensions"])]
        found[entry["name"]] = np.array(entry["values"], np.float64).reshape(dims)
    return found
