"""Lists GPUs with their published multiprocessor counts, boost clocks and memory bandwidths."""

import re
from typing import NamedTuple

from trtregions.errors import InputError

# Dense operations per multiprocessor and clock, on the CUDA cores and in FP16 on the Tensor Cores.
# A multiply-add is two. These follow from NVIDIA's published peaks; SM 121 is taken to be as 120.
_RATES = {
    70: (128, 1024), 72: (128, 1024), 75: (128, 1024), 80: (128, 2048), 86: (256, 1024),
    87: (256, 2048), 89: (256, 1024), 90: (256, 4096), 100: (256, 8192), 110: (256, 8192),
    120: (256, 1024), 121: (256, 1024),
}  # fmt: skip
_AGAINST_FP16 = {"fp32": 0.5, "bf16": 1, "fp16": 1, "int8": 2, "uint8": 2, "fp8": 2, "fp4": 4}
_HALVED_ON_GEFORCE = ("fp32", "bf16")  # they accumulate in FP32
_FIRST_SM_WITH_TF32 = 80
_FILLER = re.compile(r"nvidia|geforce|tesla|jetson|gpu|[^a-z0-9]")

JETSON_SMS = (53, 62, 72, 87, 110)


class Gpu(NamedTuple):
    """The figures of one GPU from which kernel times are estimated."""

    name: str
    sm: int
    multiprocessors: int
    ghz: float
    gb_per_s: float
    is_geforce: bool = False

    def peak(self, precision: str | None, tensor_cores: bool = True) -> float:
        """Return the peak operations per second. FP32 means TF32 where the GPU has it."""
        plain, half = _RATES[self.sm] if self.sm in _RATES else (_RATES[70][0], 0)
        factor = _AGAINST_FP16.get(precision or "", 0)
        if not tensor_cores or (precision == "fp32" and self.sm < _FIRST_SM_WITH_TF32):
            factor = 0
        elif self.is_geforce and precision in _HALVED_ON_GEFORCE:
            factor /= 2
        return self.multiprocessors * self.ghz * 1e9 * max(half * factor, plain)


# The first of each compute capability is the typical one. H100, H200 and B200 have the clock that
# their published Tensor Core peaks imply, which is below their boost clock.
GPUS = {
    "v100": Gpu("V100", 70, 80, 1.530, 900),
    "xavier-agx": Gpu("AGX Xavier", 72, 8, 1.377, 136.5),
    "xavier-nx": Gpu("Xavier NX", 72, 6, 1.100, 59.7),
    "t4": Gpu("T4", 75, 40, 1.590, 320),
    "titan-rtx": Gpu("TITAN RTX", 75, 72, 1.770, 672),
    "rtx2080ti": Gpu("RTX 2080 Ti", 75, 68, 1.545, 616, True),
    "a100": Gpu("A100", 80, 108, 1.410, 1935),
    "a30": Gpu("A30", 80, 56, 1.440, 933),
    "rtx3090": Gpu("RTX 3090", 86, 82, 1.695, 936, True),
    "rtx3080": Gpu("RTX 3080", 86, 68, 1.710, 760, True),
    "rtx3070": Gpu("RTX 3070", 86, 46, 1.725, 448, True),
    "rtx3060": Gpu("RTX 3060", 86, 28, 1.777, 360, True),
    "rtx3060-laptop": Gpu("RTX 3060 Laptop", 86, 30, 1.425, 336, True),
    "a10": Gpu("A10", 86, 72, 1.695, 600),
    "a40": Gpu("A40", 86, 84, 1.740, 696),
    "rtx-a6000": Gpu("RTX A6000", 86, 84, 1.800, 768),
    "orin-agx": Gpu("AGX Orin", 87, 16, 1.300, 204.8),
    "orin-nx": Gpu("Orin NX", 87, 8, 0.918, 102.4),
    "orin-nano": Gpu("Orin Nano", 87, 8, 0.625, 68.2),
    "orin-nano-super": Gpu("Orin Nano Super", 87, 8, 1.020, 102.4),
    "rtx4090": Gpu("RTX 4090", 89, 128, 2.520, 1008, True),
    "rtx4080": Gpu("RTX 4080", 89, 76, 2.505, 717, True),
    "rtx4070": Gpu("RTX 4070", 89, 46, 2.475, 504, True),
    "rtx4060": Gpu("RTX 4060", 89, 24, 2.460, 272, True),
    "l4": Gpu("L4", 89, 58, 2.040, 300),
    "l40s": Gpu("L40S", 89, 142, 2.520, 864),
    "rtx6000-ada": Gpu("RTX 6000 Ada", 89, 142, 2.505, 960),
    "h100": Gpu("H100", 90, 132, 1.830, 3352),
    "h100-pcie": Gpu("H100 PCIe", 90, 114, 1.620, 2039),
    "h200": Gpu("H200", 90, 132, 1.830, 4800),
    "b200": Gpu("B200", 100, 148, 1.856, 8000),
    "thor": Gpu("Thor", 110, 20, 1.575, 273),
    "rtx5090": Gpu("RTX 5090", 120, 170, 2.407, 1792, True),
    "rtx5080": Gpu("RTX 5080", 120, 84, 2.617, 960, True),
    "rtx5070": Gpu("RTX 5070", 120, 48, 2.512, 672, True),
    "rtx-pro6000": Gpu("RTX PRO 6000", 120, 188, 2.617, 1792),
    "dgx-spark": Gpu("GB10", 121, 48, 2.418, 273),
}
SMS = tuple(_RATES)


def gpu_named(text: str) -> Gpu:
    """Return the GPU of this name, or raise InputError if there are no figures for it."""
    if gpu := recognized(text):
        return gpu
    raise InputError(
        f"There are no figures for the GPU {text}. Choose the nearest of {', '.join(GPUS)}; "
        "or give its compute capability with --sm."
    )


def recognized(text: str) -> Gpu | None:
    """Look a GPU up by our key or the driver's name, and return None if it is not listed.

    Case does not matter, and a memory size or form factor may follow the name.
    """
    words = re.split(r"[\s_-]+", text.lower())
    while words:
        if gpu := _BY_SPELLING.get(_squeezed("".join(words))):
            return gpu
        if not re.fullmatch(r"\d+gb?|sxm\d?|pcie|hbm\d?e?|generation", words.pop()):
            break
    return None


def typical(sm: int) -> Gpu:
    """Return the typical GPU of this compute capability, or of the nearest one that is listed."""
    return min(GPUS.values(), key=lambda gpu: abs(gpu.sm - sm))


def _squeezed(text: str) -> str:
    """Reduce a GPU's name to lower-case letters and digits, without brand words."""
    return _FILLER.sub("", text.lower())


_BY_SPELLING = {_squeezed(text): gpu for key, gpu in GPUS.items() for text in (key, gpu.name)}
