"""Finds layer lists in text: one-line dumps and verbose build logs.

Nothing in these forms is quoted, so fields are cut at their known keys. Lines are split at
"\\n" alone, because Metadata holds characters that `splitlines` and `strip` would remove.
"""

import re
from typing import NamedTuple

from trtregions.engine.layers import Record
from trtregions.targets import gpus
from trtregions.targets.gpus import Gpu

_LOG_PREFIX = re.compile(r"(?:\[[\d/:\-. TZ]{8,30}\] ?)?(?:\[(?:[VIWE]|TRT)\] ?)*")
_DECORATION = re.compile(r"\x1b\[[\d;]{0,20}m|^\d{4}-\d\d-\d\dT[\d:.]{8,20}Z ", re.MULTILINE)
_DUMP_FIELD = re.compile(r", (?:Conv)?(TacticName|Origin|StreamId|Groups): ([^,]*)")
_DUMP_WEIGHTS = re.compile(r', (?:Conv)?Weights: \{"Type": "(\w+)"(?:, "Count": (\d{1,18}))?')
_DUMP_TENSOR = re.compile(
    r", Dimensions: \[([-\d, ]{0,200})\], (?:Strides: \[[-\d, ]{0,400}\], )?"
    r"(?:StrideOrder: \[[\d, ]{0,100}\], )?(?:Format/)?Datatype: ([^,}]{0,200})"
    r"(, Format: [^,}]{0,200})?"
)
_TENSOR_LIST = re.compile(r", (Inputs|Constants|Outputs): \[(?=\]| ?\{)")
_BUILD_LAYER = re.compile(r"Layer\((\w+)\): ")
_BUILD_TENSOR = re.compile(
    r"(?: \((\w{1,20})\[([-\d,: ]{0,200})\]\)|\[(\w{1,20})\(([-\d,: ]{0,200})\)\])(?:, |$)"
)
_LIST_START = re.compile(r"(?:^|\] )\s*Layers:\s*$|Engine Layer Information:")
_DUMP_END = re.compile(r"Bindings:|I/O Tensors:|&&&& (?:PASSED|FAILED)|Starting inference")
_BUILD_END = re.compile(r"Engine built in|&&&& (?:PASSED|FAILED)")
_INTEGER = re.compile(r"-?\d{1,18}")
_VERSION = re.compile(r"TensorRT(?:-RTX)? version: ([\d.]{1,20})|\[TensorRT v(\d{4,6})\]")
_TARGET = re.compile(r"Compute Capability: (\d{1,2})\.(\d)")
_DEVICE_NAME = re.compile(r"Selected Device: ([\w .()-]{1,80})")
_DEVICE_FIGURES = [
    re.compile(rf"\b{label}: ([0-9]{{1,5}}(?:\.[0-9]{{1,6}})?)")
    for label in ("SMs", "Compute Clock Rate", "Memory Bus Width", "Memory Clock Rate")
]


class Listing(NamedTuple):
    """The list of one engine's layers in a log."""

    form: str  # "dump" or "build"
    records: list[Record | str]


def undecorated(text: str) -> str:
    """Remove the colour codes, timestamps and spaces that terminals, CI and web pages add."""
    return _DECORATION.sub("", text).replace("\xa0", " ")


def find_listings(text: str) -> list[Listing]:
    """Return one list of layers for each engine in a log.

    A dump replaces the briefer build-log list of the same engine.
    """
    listings: list[Listing] = []
    form = None  # of the list that is open
    names_follow = False
    for raw in undecorated(text).split("\n"):
        prefix = _LOG_PREFIX.match(raw)
        line = raw[prefix.end() if prefix else 0 :].strip(" \t")
        found: tuple[str, Record | str] | None = None
        if line.startswith("Name: ") and ", LayerType: " in line:
            found = "dump", _dump_record(line)
        elif (start := _BUILD_LAYER.match(line)) and ", Tactic: " in line:
            found = "build", _build_record(start[1], line[start.end() :])
        elif line in ("Layers:", "Bindings:", "I/O Tensors:") or "Layer Information" in line:
            form, names_follow = None, line == "Layers:"
        elif names_follow and line and not (prefix and prefix.end()):
            found = "dump", line
        elif line:
            names_follow = False
        if found:
            names_follow = names_follow and isinstance(found[1], str)
            if form != found[0]:
                form = found[0]
                listings.append(Listing(form, []))
            listings[-1].records.append(found[1])
    return _without_repeats(listings)


def is_cut_off(text: str) -> bool:
    """Tell whether a log ends inside a list of layers, or before trtexec finished its engine."""
    lines = [line for line in undecorated(text).split("\n") if line.strip()]
    headers = [i for i, line in enumerate(lines) if _LIST_START.search(line)]
    if not headers:
        return False  # bare layers, as grep leaves them
    after = lines[headers[-1] + 1 :]
    is_dump = "Layers:" in lines[headers[-1]]
    if any(map((_DUMP_END if is_dump else _BUILD_END).search, after)):
        return False
    if any("&&&& RUNNING" in line for line in lines):
        return True  # Before its engine, a build may list one that it only calibrates with.
    whole = after if text.endswith("\n") else after[:-1]
    is_excerpt = headers[-1] == 0 and text.endswith("\n")
    return not is_excerpt and not any(map(_closes_a_list, whole))


def _closes_a_list(line: str) -> bool:
    prefix = _LOG_PREFIX.match(line)
    is_layer = ", LayerType: " in line or ", Tactic: " in line
    return bool(prefix and prefix.end() and line[prefix.end() :].strip()) and not is_layer


def logged_version(text: str) -> str | None:
    """Return the TensorRT version that a log states, in dotted form."""
    found = [dotted or packed for dotted, packed in _VERSION.findall(text)]
    version = next((v for v in found if "." in v), found[0] if found else None)
    if version and "." not in version and len(version) > 3:
        major, minor = (
            (version[:1], version[1]) if len(version) == 4 else (version[:2], version[2:4])
        )
        return f"{int(major)}.{int(minor)}.{int(version[-2:])}"
    return version


def logged_target(text: str) -> str | None:
    """Return the compute capability that a log states, as in "sm89"."""
    found = _TARGET.search(text)
    return f"sm{found[1]}{found[2]}" if found else None


def logged_gpu_name(text: str) -> str:
    """Return the name of the device that trtexec selected, or "" if the log has none."""
    return found[1].strip() if (found := _DEVICE_NAME.search(text)) else ""


def logged_gpu(text: str) -> Gpu | None:
    """Return the GPU's figures from trtexec's device section, or else by its name.

    A Jetson's clocks and bus there mislead, so they only tell which module it is.
    """
    name = logged_gpu_name(text)
    figures = [pattern.search(text) for pattern in _DEVICE_FIGURES]
    capability = _TARGET.search(text)
    if not name or not capability or not all(figures):
        return gpus.recognized(name)
    count, ghz, bits, memory_ghz = (float(figure[1]) for figure in figures if figure)
    sm = int(capability[1] + capability[2])
    if sm in gpus.JETSON_SMS and count:
        return gpus.jetson_with(sm, int(count), ghz)
    if not count * ghz * bits * memory_ghz:
        return gpus.recognized(name)
    return gpus.from_figures(name, sm, int(count), ghz, memory_ghz * bits / 4)


def _without_repeats(listings: list[Listing]) -> list[Listing]:
    kept: list[Listing] = []
    for listing in listings:
        if (
            kept
            and kept[-1].form == "build"
            and listing.form == "dump"
            and _same(kept[-1], listing)
        ):
            if isinstance(listing.records[0], dict):
                kept[-1] = listing
        else:
            kept.append(listing)
    return kept


def _same(build: Listing, dump: Listing) -> bool:
    built, dumped = (
        {record if isinstance(record, str) else record["Name"] for record in listing.records}
        for listing in (build, dump)
    )
    # A dump lists the kernels of a ForeignNode, where the build log lists the node.
    return all(name in dumped or "ForeignNode[" in name for name in built)


def _dump_record(line: str) -> Record:
    body, _, metadata = line.partition(", Metadata:")
    name, _, rest = body.removeprefix("Name: ").partition(", LayerType: ")
    record: Record = {"Name": name, "LayerType": rest.partition(",")[0]}
    pieces = _TENSOR_LIST.split(rest)
    for key, tensors in zip(pieces[1::2], pieces[2::2], strict=True):
        record[key] = [_dump_tensor(text) for text in tensors.split("{ Name: ")[1:]]
    record.update(_DUMP_FIELD.findall(pieces[-1]))
    if weights := _DUMP_WEIGHTS.search(pieces[-1]):
        record["Weights"] = {"Type": weights[1], "Count": int(weights[2] or 0)}
    record["Metadata"] = metadata.removeprefix(" ")
    return record


def _dump_tensor(text: str) -> Record:
    found = _DUMP_TENSOR.search(text)
    if not found:
        return {"Name": text.partition(", ")[0]}
    return {
        "Name": text[: found.start()].partition(", Location: ")[0],
        "Dimensions": _dimensions(found[1]),
        "Format/Datatype": (found[2] + (found[3] or "")).strip(),
    }


def _build_record(layer_type: str, text: str) -> Record:
    name, _, rest = text.partition(", Tactic: ")
    inputs, _, outputs = rest.partition(",")[2].removeprefix(" ").partition(" ->")
    return {
        "Name": name,
        "LayerType": layer_type,
        "Inputs": _build_tensors(inputs),
        "Outputs": _build_tensors(outputs.removeprefix(" ")),
    }


def _build_tensors(text: str) -> list[Record]:
    tensors, start = [], 0
    for found in _BUILD_TENSOR.finditer(text):
        tensors.append(
            {
                "Name": text[start : found.start()],
                "Dimensions": _dimensions(found[2] or found[4] or ""),
                "Format/Datatype": found[1] or found[3],
            }
        )
        start = found.end()
    return tensors


def _dimensions(text: str) -> list[int]:
    # "32:8" is 32 channels in vectors of 8.
    return [int(found[0]) for part in text.split(",") if (found := _INTEGER.search(part))]
