"""Reads per-layer times, and joins them to an engine's layers."""

import dataclasses
import json
import math
import re
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence

from trtregions.engine.layers import EngineInfo
from trtregions.engine.logs import undecorated
from trtregions.engine.records import Latency
from trtregions.errors import BackendError, InputError
from trtregions.files.inputs import PathLike, read_text

Times = Sequence[tuple[str, float]]

_NUMBER = r"\d{1,12}(?:\.\d{0,20})?(?:[eE][-+]?\d{1,3})?"
_NAME_KEY = re.compile(r'"name"\s{0,20}:\s{0,20}"')
_NAME_END = re.compile(r'"\s{0,200},\s{0,200}"(?:timeMs|averageMs|medianMs|percentage)"')
_TIME_KEY = re.compile(rf'"(medianMs|averageMs)"\s{{0,20}}:\s{{0,20}}({_NUMBER})')
_COMPUTE_TIME = re.compile(rf'"computeMs"\s{{0,20}}:\s{{0,20}}({_NUMBER})')
_TABLE_START = re.compile(r"=== Profile \(")
_ROW_PREFIX = re.compile(r"\[[\d/:\-]{8,30}\] \[I\] ")
_MIN_MATCHED = 0.9


def looks_like_profile(text: str) -> bool:
    """Tell whether text holds per-layer times from trtexec, as JSON or as a table."""
    return '"averageMs"' in text or '"medianMs"' in text or bool(_TABLE_START.search(text))


def with_profile(engine: EngineInfo, path: PathLike) -> EngineInfo:
    """Return the engine with the per-layer times from a profile file or a trtexec log."""
    text = read_text(path, "profile")
    tables, times = _TABLE_START.findall(undecorated(text)), profile_times(text)
    if not times:
        hint = " It is layer info: give it with --layer-info." if '"Layers"' in text else ""
        raise InputError(
            f"{path} holds no per-layer times.{hint} Record a profile with trtexec "
            "--exportProfile=FILE --separateProfileRun."
        )
    timed = with_matched_times(engine, times, str(path))
    if len(tables) > 1:
        notes = (*timed.evidence.notes, f"Used the last of {len(tables)} timing tables in {path}.")
        return dataclasses.replace(timed, evidence=dataclasses.replace(timed.evidence, notes=notes))
    return timed


def profile_times(text: str) -> Times:
    """Return the per-layer times in a profile file, or in the last table of a trtexec log."""
    tables = _TABLE_START.split(undecorated(text))[1:]
    return _table_times(tables[-1]) if tables else times_in(text)


def with_matched_times(engine: EngineInfo, times: Times, label: str) -> EngineInfo:
    """Return the engine with these times, or raise InputError if too few match its layers."""
    timed = with_times(engine, times)
    matched = sum(layer.ms is not None for layer in timed.layers)
    kernels = [layer for layer in timed.layers if layer.is_kernel]
    untimed = sum(layer.ms is None for layer in kernels)
    if matched < _MIN_MATCHED * len(times) or untimed > (1 - _MIN_MATCHED) * len(kernels):
        raise InputError(
            f"{label} is cut off or is the profile of another engine: {matched} of its "
            f"{len(times)} entries match the {len(engine.layers)} layers. Export the profile and "
            "the layer info in one trtexec run."
        )
    notes = list(engine.evidence.notes)
    if untimed or matched < len(times):
        notes.append(
            f"Kernels without a time: {untimed}. Times without a layer: {len(times) - matched}."
        )
    evidence = dataclasses.replace(engine.evidence, notes=tuple(notes))
    return dataclasses.replace(timed, evidence=evidence)


def with_times(engine: EngineInfo, times: Times) -> EngineInfo:
    """Give each layer its time, by its name and, where a name repeats, by its occurrence."""
    queues: dict[str, deque[float]] = defaultdict(deque)
    for name, ms in times:
        queues[name].append(ms)
    layers = [
        layer._replace(ms=queues[layer.name].popleft() if queues[layer.name] else None)
        for layer in engine.layers
    ]
    return dataclasses.replace(engine, layers=layers)


def latency_in(text: str) -> Latency:
    """Return the latency in the file of trtexec --exportTimes, which leaves out the warm-up."""
    samples = [float(ms) for ms in _COMPUTE_TIME.findall(text)]
    if not samples or not text.rstrip().endswith("]"):
        raise BackendError("trtexec's file of times is empty or cut off. Check the free space.")
    low, median, high = statistics.quantiles(samples, n=4) if len(samples) > 1 else samples * 3
    return Latency(median, low, high, len(samples))


def times_in(text: str) -> Times:
    """Return the layers' names and times in the file of trtexec --exportProfile."""
    try:
        entries = [entry for entry in json.loads(text, strict=False) if "name" in entry]
        times = [(str(e["name"]), float(e.get("medianMs", e.get("averageMs")))) for e in entries]
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        # trtexec writes names unescaped, so a quote or backslash in one breaks the JSON.
        times = []
        for entry in _NAME_KEY.split(text)[1:]:
            end = _NAME_END.search(entry)
            if end and (found := dict(_TIME_KEY.findall(entry, end.start()))):
                ms = found.get("medianMs") or found["averageMs"]
                times.append((entry[: end.start()], float(ms)))
    return [(name, ms) for name, ms in times if 0 <= ms < math.inf]


def _table_times(table: str) -> Times:
    """Return the times in the table of trtexec --dumpProfile, which has the name first or last."""
    rows = [_ROW_PREFIX.sub("", line, 1).strip(" ") for line in table.split("\n")[1:]]
    rows = [row for row in rows if row]
    if not rows:
        return []
    columns = 4 if "Median" in rows[0] else 3
    times = []
    for row in rows[1:]:
        if rows[0].startswith("Layer"):
            name, *numbers = row.rsplit(None, columns) or [""]
        else:
            *numbers, name = row.split(None, columns) or [""]
        if name == "Total" or len(numbers) < columns or not re.fullmatch(_NUMBER, numbers[-2]):
            break
        times.append((name, float(numbers[-2])))
    return times
