"""Lists the arithmetic rates of each compute capability, as NVIDIA's published peaks imply them."""

from typing import NamedTuple


class Architecture(NamedTuple):
    """A compute capability, with its dense operations per multiprocessor and clock.

    A multiply-add is two operations.
    """

    family: str
    cuda_cores: int  # in FP32
    tensor_cores: int  # in FP16
    has_tf32: bool = True
    has_int8_tensor_cores: bool = True


# SM 121 is taken to be as 120.
ARCHITECTURES = {
    70: Architecture("Volta", 128, 1024, has_tf32=False, has_int8_tensor_cores=False),
    72: Architecture("Xavier", 128, 1024, has_tf32=False),
    75: Architecture("Turing", 128, 1024, has_tf32=False),
    80: Architecture("Ampere", 128, 2048),
    86: Architecture("Ampere", 256, 1024),
    87: Architecture("Orin", 256, 2048),
    89: Architecture("Ada", 256, 1024),
    90: Architecture("Hopper", 256, 4096),
    100: Architecture("Blackwell", 256, 8192),
    103: Architecture("Blackwell", 256, 8192, has_int8_tensor_cores=False),
    110: Architecture("Blackwell", 256, 8192),
    120: Architecture("Blackwell", 256, 1024),
    121: Architecture("Blackwell", 256, 1024),
}
_BEFORE_TENSOR_CORES = Architecture("pre-Volta", 256, 0, False, False)

# The Tensor Cores' rate for each type, where FP16 is 1
AGAINST_FP16 = {"fp32": 0.5, "bf16": 1, "fp16": 1, "int8": 2, "uint8": 2, "fp8": 2, "fp4": 4}
# These sum in FP32, which a GeForce does at half the rate.
HALVED_ON_GEFORCE = ("fp32", "bf16", "fp8")
INTEGER_TYPES = ("int8", "uint8")
# The CUDA cores' rates for packed types: pairs of halves, and DP4A
PACKED_RATES = {"fp16": 256, "int8": 512, "uint8": 512}


def architecture(sm: int) -> Architecture:
    """Return the rates of a compute capability, or of the last one listed before it."""
    listed = max((known for known in ARCHITECTURES if known <= sm), default=None)
    return ARCHITECTURES[listed] if listed else _BEFORE_TENSOR_CORES
