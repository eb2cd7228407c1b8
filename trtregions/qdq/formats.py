"""Defines the number formats that Q/DQ nodes store values in.

Other code asks a format what it does, and never compares its name. `targets/` says where each runs.
This module imports nothing heavy.
"""

from dataclasses import dataclass

FIRST_OPSET_WITH_AXIS = 13
FIRST_OPSET_WITH_HALF_SCALES = 19


@dataclass(frozen=True)
class Format:
    """One way to store numbers: as codes from `low` to `high`, which a scale multiplies."""

    name: str  # as --precision spells it
    dtype: str  # ONNX's type for the codes
    low: float
    high: float
    mantissa_bits: int | None = None  # None where the codes are integers
    min_exponent: int = 0  # of the smallest normal code
    block_size: int | None = None  # None: one scale for an activation or for a weight's channel
    scale_dtype: str | None = None  # of the blocks' scales, where those are quantized too
    covers_activations: bool = True  # False where only weights are stored so
    first_opset: int = 10  # in which QuantizeLinear has this type
    custom_ops: tuple[str, str] | None = None  # NVIDIA's Q and DQ, for older opsets
    dynamic_op: str | None = None  # NVIDIA's Q that finds an activation's block scales as it runs
    fallback: "Format | None" = None  # for the layers that cannot take it

    @property
    def label(self) -> str:
        return self.name.upper()

    @property
    def is_integer(self) -> bool:
        """Whether its steps are even, so that outliers cost all other values their precision.

        Only such a format gains from clipping and smoothing.
        """
        return self.mantissa_bits is None

    @property
    def smallest(self) -> float:
        """Its smallest code above 0."""
        return 2.0 ** (self.min_exponent - (self.mantissa_bits or 0))

    @property
    def is_unsigned(self) -> bool:
        return self.low == 0

    @property
    def signed(self) -> "Format":
        """The signed format of the same width, which TensorRT reads this one as."""
        return BY_DTYPE[self.dtype.removeprefix("u")] if self.is_unsigned else self

    @property
    def is_tunable(self) -> bool:
        """Whether single pairs can be added and rescaled, which takes one scale for a tensor."""
        return self in WRITABLE.values() and not self.block_size

    @property
    def in_8_bits(self) -> "Format":
        """The format of the layers that cannot take this one, or itself if it has 8 bits."""
        return self.fallback or self


def _integer(bits: int, is_signed: bool, first_opset: int) -> Format:
    name = f"{'' if is_signed else 'u'}int{bits}"
    low = -(2 ** (bits - 1)) if is_signed else 0
    return Format(name, name, low, low + 2**bits - 1, first_opset=first_opset)


INT8 = _integer(8, True, 10)
FP8 = Format(
    "fp8", "fp8", -448, 448, mantissa_bits=3, min_exponent=-6, first_opset=19,
    custom_ops=("TRT_FP8QuantizeLinear", "TRT_FP8DequantizeLinear"),
)  # fmt: skip
INT4 = Format(
    "int4", "int4", -8, 7, block_size=128, covers_activations=False, first_opset=21, fallback=INT8
)
NVFP4 = Format(
    "nvfp4", "fp4", -6, 6, mantissa_bits=1, block_size=16, scale_dtype="fp8", first_opset=23,
    dynamic_op="TRT_FP4DynamicQuantize", fallback=FP8,
)  # fmt: skip
MXFP8 = Format(
    "mxfp8", "fp8", -448, 448, mantissa_bits=3, min_exponent=-6, block_size=32, scale_dtype="e8m0",
    first_opset=23, dynamic_op="TRT_MXFP8DynamicQuantize",
)  # fmt: skip
# TensorRT takes no INT32, and quantizers store biases in it.
INT32 = _integer(32, True, 10)

_ONLY_READ = (
    _integer(8, False, 10),
    _integer(16, True, 21),
    _integer(16, False, 21),
    _integer(4, False, 21),
    _integer(2, True, 25),
    _integer(2, False, 25),
    _integer(32, False, 25),
    Format("fp8e4m3fnuz", "fp8e4m3fnuz", -240, 240, 3, -7, first_opset=19),
    Format("fp8e5m2", "fp8e5m2", -57344, 57344, 2, -14, first_opset=19),
    Format("fp8e5m2fnuz", "fp8e5m2fnuz", -57344, 57344, 2, -15, first_opset=19),
)
BY_DTYPE = {known.dtype: known for known in (INT8, FP8, INT4, NVFP4, INT32, *_ONLY_READ)}
WRITABLE = {known.name: known for known in (INT8, FP8, INT4, NVFP4)}
FP16, BF16, AUTO = "fp16", "bf16", "auto"
FIRST_OPSET_WITH_BF16_LAYERS = 22
PRECISIONS = (*WRITABLE, FP16, BF16, AUTO)
