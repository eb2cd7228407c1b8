"""Reads the time that a user measured for a model, as a number or from trtexec's output."""

import re
from typing import NamedTuple

from trtregions.engine.logs import undecorated
from trtregions.engine.options import BuildOptions, Recording
from trtregions.engine.profiles import latency_in, profile_times
from trtregions.errors import BackendError, InputError
from trtregions.files.inputs import read_text

_MEDIAN = re.compile(r"GPU Compute Time: .{0,200}?median = (\d{1,9}(?:\.\d{1,20})?) ms")


class Measurement(NamedTuple):
    """The time of one inference on the user's GPU."""

    ms: float
    source: str  # in words
    profiled_kernels: int = 0  # where `ms` is the sum of a profile, which each of them inflates


def given_measurement(options: BuildOptions | Recording) -> Measurement | None:
    """Return what --latency or --latency-file gives. A latency in the file beats its profile."""
    if options.latency:
        return Measurement(options.latency, "your latency")
    if (path := options.latency_file) is None:
        return None
    text, found = read_text(path, "file of times"), None
    if medians := _MEDIAN.findall(undecorated(text)):
        found = Measurement(float(medians[-1]), f"the latency in {path}")
    elif '"computeMs"' in text:
        try:
            found = Measurement(latency_in(text).median, f"the latency in {path}")
        except BackendError:
            raise InputError(f"{path} is cut off. Record or copy it again.") from None
    elif times := [ms for _, ms in profile_times(text) if ms]:
        if '"averageMs"' in text and not text.rstrip().endswith("]"):
            raise InputError(f"{path} is cut off. Record or copy it again.")
        found = Measurement(sum(times), f"the profile in {path}", len(times))
    if not found or not found.ms:
        raise InputError(
            f"{path} holds no times. Give trtexec's log, or the file of its --exportTimes or "
            "--exportProfile; or give the milliseconds with --latency."
        )
    return found
