"""Converts between the records of TensorRT's engine inspector and typed layers."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from trtregions.engine.layers import (
    CHANNELS_LAST,
    LINEAR,
    MYELIN_STEP,
    VECTORIZED,
    EngineInfo,
    Layer,
    LayerTensor,
    Record,
    Weights,
)

PREDICTED_KEY = "Predicted"  # marks the records that trtregions makes up: "known" or "unknown"
NODES_KEY = "Nodes"  # our own list, for names that Metadata cannot hold
_CONSTANT_NAME = re.compile(
    r"dconst|_const-lit|(?:_constant|_(?:scale|shift)_w)[A-Z]\w*$|_alpha$|(?<!mul)_beta$"
)
_MENTION_START = "[ONNX Layer: "
_MENTION_BREAK = re.compile(r"\][\x1e\x1f]?\[ONNX Layer: ")
# The first match wins, so a word comes before any that it contains.
_TYPE_WORDS = {
    "uint8": "uint8", "int8": "int8", "int4": "int4", "fp8": "fp8", "fp4": "fp4", "e8m0": "e8m0",
    "bf16": "bf16", "bfloat": "bf16", "fp16": "fp16", "half": "fp16", "fp32": "fp32",
    "float": "fp32", "double": "fp64", "uint64": "uint64", "int64": "int64", "int32": "int32",
    "bool": "bool",
}  # fmt: skip
_TYPE_NAMES = {"fp32": "Float", "fp16": "Half", "fp64": "Double"}
_FORMAT_NAMES = {
    LINEAR: "Row major linear",
    CHANNELS_LAST: "Channel major format where channel % 8 == 0",
    VECTORIZED: "Thirty-two wide channel vectorized row major",
}
_VECTORS = {"thirty-two": 32, "sixteen": 16, "four": 4, "two": 2}


def read_layer(record: Record | str, ms: float | None) -> Layer:
    """Convert one inspector record, or a bare layer name, to a layer with the time `ms`.

    Raise TypeError, ValueError, KeyError or AttributeError for a malformed record.
    """
    if isinstance(record, str):
        record = {"Name": record}
    inputs = _tensors(record.get("Inputs"))
    # TensorRT 10 lists a generated kernel's constants among its inputs.
    may_mix = "Constants" not in record and MYELIN_STEP.search(_text(record["Name"]))
    stored = tuple(t for t in inputs if _CONSTANT_NAME.search(t.name)) if may_mix else ()
    return Layer(
        name=_text(record["Name"]),
        type=_text(record.get("LayerType")),
        inputs=tuple(tensor for tensor in inputs if tensor not in stored),
        constants=_tensors(record.get("Constants")) + stored,
        outputs=_tensors(record.get("Outputs")),
        mentions=tuple(map(_text, record[NODES_KEY]))
        if NODES_KEY in record
        else parse_metadata(_text(record.get("Metadata"))),
        tactic=_text(record.get("TacticName")),
        origin=_text(record.get("Origin")),
        weights=_weights(record),
        is_predicted=PREDICTED_KEY in record,
        is_unknown=record.get(PREDICTED_KEY) == "unknown",
        ms=ms,
    )


def records_of(engine: EngineInfo) -> Sequence[Record | str]:
    """Return an engine's records for saving. `read_layer` gives its layers back from them."""
    return engine.records or list(map(_predicted_record, engine.layers))


def _predicted_record(layer: Layer) -> Record:
    def described(tensors: Sequence[LayerTensor]) -> list[Record]:
        return [
            {
                "Name": tensor.name,
                "Dimensions": list(tensor.dims),
                "Datatype": _TYPE_NAMES.get(tensor.dtype or "", (tensor.dtype or "").capitalize()),
                "Format": _FORMAT_NAMES.get(tensor.format or "", ""),
            }
            for tensor in tensors
        ]

    record = {
        "Name": layer.name,
        "LayerType": layer.type,
        "Inputs": described(layer.inputs),
        "Constants": described(layer.constants),
        "Outputs": described(layer.outputs),
        "TacticName": layer.tactic,
        "Origin": layer.origin,
        **metadata_of(layer.mentions),
        PREDICTED_KEY: "unknown" if layer.is_unknown else "known",
    }
    if weights := layer.weights:
        record["Weights"] = {"Type": weights.dtype, "Count": weights.size or 0}
        record["Groups"] = weights.groups
    return record


def parse_metadata(text: str) -> tuple[str, ...]:
    """Return the distinct ONNX node names in a layer's Metadata."""
    start, end = text.find(_MENTION_START), text.rfind("]")
    if start < 0 or end < start:
        return ()
    return tuple(dict.fromkeys(_MENTION_BREAK.split(text[start + len(_MENTION_START) : end])))


def metadata_of(names: Sequence[str]) -> Record:
    """Return the fields of a record that name these nodes.

    Beside Metadata, there is a list of our own where Metadata cannot hold the names.
    """
    text = "\x1f".join(f"{_MENTION_START}{name}]" for name in names)
    is_faithful = parse_metadata(text) == tuple(dict.fromkeys(names))
    return {"Metadata": text} if is_faithful else {"Metadata": text, NODES_KEY: list(names)}


def _text(value: object) -> str:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"expected text, found {value!r:.40}")
    return value or ""


def _weights(record: Record) -> Weights | None:
    prefix = "Conv" if "ConvWeights" in record else ""  # as in a Conv that took in a pool
    found = record.get(f"{prefix}Weights")
    if not isinstance(found, dict):
        return None
    size, groups = min(int(found.get("Count", 0)), 1 << 40), int(record.get(f"{prefix}Groups", 1))
    return Weights(_dtype(_text(found.get("Type"))), size if size > 0 else None, max(groups, 1))


def _tensors(records: Any) -> tuple[LayerTensor, ...]:
    return tuple(
        LayerTensor(
            _text(record.get("Name")),
            tuple(min(int(dim), 1 << 40) for dim in record.get("Dimensions", ())[:16]),
            _dtype(_text(record.get("Datatype") or record.get("Format/Datatype"))),
            _format(_text(record.get("Format") or record.get("Format/Datatype"))),
        )
        for record in records or ()
    )


@functools.lru_cache(maxsize=256)
def _dtype(description: str) -> str | None:
    lowered = description.lower()
    return next((name for word, name in _TYPE_WORDS.items() if word in lowered), None)


@functools.lru_cache(maxsize=256)
def _format(description: str) -> str | None:
    """Return the memory layout in a format's description, as NVIDIA's documentation writes it.

    Most of TensorRT 10's layers state none.
    """
    lowered = description.lower()
    if width := next((n for word, n in _VECTORS.items() if f"{word} wide" in lowered), None):
        return f"NC/{width}HW{width}"
    if "channel major" in lowered:
        return "NHWC" + "".join(re.findall(r"% (\d{1,3})", lowered))
    return "linear" if "row major" in lowered else "transposed" if "transposed" in lowered else None
