"""Defines one set of names for data types, whether they come from ONNX or from TensorRT."""

# Keyed by TensorProto.DataType.
FROM_ONNX = {
    1: "fp32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
    8: "string", 9: "bool", 10: "fp16", 11: "fp64", 12: "uint32", 13: "uint64", 16: "bf16",
    17: "fp8", 18: "fp8e4m3fnuz", 19: "fp8e5m2", 20: "fp8e5m2fnuz", 21: "uint4", 22: "int4",
    23: "fp4", 24: "e8m0", 25: "uint2", 26: "int2",
}  # fmt: skip
TO_ONNX = {name: code for code, name in FROM_ONNX.items()}

HALF = frozenset({"fp16", "bf16"})
FLOAT = HALF | {"fp32", "fp64"}
LOW_PRECISION = frozenset({"int8", "uint8", "fp8", "int4", "fp4"})
FP16_MAX = 65504.0
LARGEST = {"fp16": FP16_MAX, "bf16": 3.38e38, "fp32": 3.4e38}

_BITS = {
    **dict.fromkeys(("int2", "uint2"), 2),
    **dict.fromkeys(("int4", "uint4", "fp4"), 4),
    **dict.fromkeys(("fp16", "bf16", "int16", "uint16"), 16),
    **dict.fromkeys(("fp32", "int32", "uint32"), 32),
    **dict.fromkeys(("fp64", "int64", "uint64"), 64),
}


def bits(dtype: str) -> int:
    """Return the width of one element in bits. A type that is not listed counts as 8."""
    return _BITS.get(dtype, 8)
