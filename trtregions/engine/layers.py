"""The layer model, and the one reader of inspector records that every source goes through."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trtregions.graph import dtypes

Record = dict[str, Any]  # one entry of the inspector's "Layers"

_NOT_KERNELS = frozenset(
    {"noop", "constant", "signal", "wait", "shape_call", "custom_layer", "shapehosttodevice",
     "devicetoshapehost", "cjmp", "jmp", "trainstation"}
)  # fmt: skip
_MULTIPLIES = re.compile(r"conv|gemm|correlation|matrixmul|fullyconn", re.IGNORECASE)
_GENERATED = re.compile(r"__myl_([A-Za-z]*)")
_ONLY_MOVES = re.compile(r"(?:Move?|Tran?|Resh?|Cast?|Conc?|Slic?|Repl?)+")
_MENTION_START = "[ONNX Layer: "
_MENTION_BREAK = re.compile(r"\][\x1e\x1f]?\[ONNX Layer: ")
# The first match wins, so a word comes before any that it contains.
_TYPE_WORDS = {
    "uint8": "uint8", "int8": "int8", "int4": "int4", "fp8": "fp8", "fp4": "fp4", "e8m0": "e8m0",
    "bf16": "bf16", "bfloat": "bf16", "fp16": "fp16", "half": "fp16", "fp32": "fp32",
    "float": "fp32", "double": "fp64", "uint64": "uint64", "int64": "int64", "int32": "int32",
    "bool": "bool",
}  # fmt: skip


class LayerTensor(NamedTuple):
    name: str
    dims: tuple[int, ...]  # negative where dynamic
    dtype: str | None

    @property
    def size(self) -> int:
        return math.prod(dim for dim in self.dims if dim >= 0)

    @property
    def bytes(self) -> int:
        return self.size * dtypes.bits(self.dtype) // 8 if self.dtype else 0


class Layer(NamedTuple):
    name: str
    type: str  # "" where the source gives names only
    inputs: tuple[LayerTensor, ...]
    constants: tuple[LayerTensor, ...]
    outputs: tuple[LayerTensor, ...]
    mentions: tuple[str, ...]  # the ONNX node names in Metadata
    tactic: str
    origin: str  # why a Reformat exists
    weights: str | None  # the data type of a classic layer's weights
    ms: float | None = None

    @property
    def is_kernel(self) -> bool:
        if not self.type:
            return not self.name.startswith(("dummy_shape_call", "entry^bb", "exit^bb"))
        return self.type.lower() not in _NOT_KERNELS

    @property
    def is_reformat(self) -> bool:
        return "Reformat" in self.type or self.name.startswith("Reformatting CopyNode")

    @property
    def is_opaque(self) -> bool:
        return self.type in ("Myelin", "DLA") or self.name.startswith("{ForeignNode[")

    @property
    def stems(self) -> str:
        """The operations in a generated kernel's name, such as `FcAddRelu`."""
        found = _GENERATED.match(self.name)
        return found[1] if found else ""

    @property
    def only_moves(self) -> bool:
        """Whether it does no more than copy, pad, reorder or convert."""
        return self.is_reformat or bool(_ONLY_MOVES.fullmatch(self.stems))

    @property
    def is_attention(self) -> bool:
        return "_gemm_mha" in self.name or "fmha" in self.tactic.lower()

    @property
    def multiplies(self) -> bool:
        """Whether this is a convolution or matrix-product kernel."""
        if self.is_attention or _MULTIPLIES.search(self.type):
            return True
        return "Fc" in self.stems or "Cor" in self.stems or "Deco" in self.stems


class Latency(NamedTuple):
    """Milliseconds for one inference, measured without the profiler."""

    median: float
    low: float  # lower quartile
    high: float  # upper quartile
    runs: int


@dataclass(frozen=True)
class Evidence:
    source: str  # inspector, rtx-plan, mock or file
    version: str | None = None
    target: str | None = None
    compiler: str = "tensorrt"  # whose fusion rules apply: tensorrt or rtx
    recorded_from: str | None = None  # the source of a file that trtregions saved
    file: str | None = None
    optimization_level: int | None = None
    cached: bool = field(default=False, compare=False)  # a result is the same either way
    notes: tuple[str, ...] = ()

    @property
    def is_mock(self) -> bool:
        return "mock" in (self.source, self.recorded_from)


@dataclass(frozen=True)
class Plan:
    """The layers of one engine, for one optimization profile."""

    evidence: Evidence
    records: Sequence[Record | str]
    layers: Sequence[Layer]
    latency: Latency | None = None
    input_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


def read_layer(record: Record | str) -> Layer:
    """Raises TypeError, ValueError, KeyError or AttributeError for a malformed record."""
    if isinstance(record, str):
        record = {"Name": record}
    weights = record.get("Weights")
    return Layer(
        name=_text(record["Name"]),
        type=_text(record.get("LayerType")),
        inputs=_tensors(record.get("Inputs")),
        constants=_tensors(record.get("Constants")),
        outputs=_tensors(record.get("Outputs")),
        mentions=parse_metadata(_text(record.get("Metadata"))),
        tactic=_text(record.get("TacticName")),
        origin=_text(record.get("Origin")),
        weights=_dtype(_text(weights.get("Type"))) if isinstance(weights, dict) else None,
    )


def parse_metadata(text: str) -> tuple[str, ...]:
    start, end = text.find(_MENTION_START), text.rfind("]")
    if start < 0 or end < start:
        return ()
    return tuple(dict.fromkeys(_MENTION_BREAK.split(text[start + len(_MENTION_START) : end])))


def format_metadata(names: Sequence[str]) -> str:
    return "\x1f".join(f"{_MENTION_START}{name}]" for name in names)


def _text(value: object) -> str:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"expected text, found {value!r:.40}")
    return value or ""


def _tensors(records: Any) -> tuple[LayerTensor, ...]:
    return tuple(
        LayerTensor(
            _text(record.get("Name")),
            tuple(min(int(dim), 1 << 40) for dim in record.get("Dimensions", ())[:16]),
            _dtype(_text(record.get("Datatype") or record.get("Format/Datatype"))),
        )
        for record in records or ()
    )


@functools.lru_cache(maxsize=256)
def _dtype(description: str) -> str | None:
    lowered = description.lower()
    return next((name for word, name in _TYPE_WORDS.items() if word in lowered), None)
