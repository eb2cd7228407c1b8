"""Lists GPUs with their published multiprocessor counts, clocks, bandwidths and caches."""

import re
from typing import NamedTuple

from trtregions.errors import InputError
from trtregions.targets import architectures as rates

JETSON_SMS = (53, 62, 72, 87, 110)
SMS = tuple(rates.ARCHITECTURES)
_FILLER = re.compile(r"nvidia|geforce|tesla|jetson|gpu|maxn|[^a-z0-9]")


class Gpu(NamedTuple):
    """The figures of one GPU from which kernel times are estimated."""

    name: str
    sm: int
    multiprocessors: int
    ghz: float  # the boost clock
    gb_per_s: float
    l2_mb: float
    is_geforce: bool = False
    base_ghz: float | None = None  # only where it is under two thirds of the boost clock
    tensor_share: float = 1  # of the Tensor Core rate that its architecture has
    is_power_capped: bool = False  # a Jetson below its fastest mode

    @property
    def family(self) -> str:
        return rates.architecture(self.sm).family

    @property
    def sustained_share(self) -> float:
        """The share of its peak that a power limit leaves it: halfway down to the base clock."""
        return (1 + (self.base_ghz or self.ghz) / self.ghz) / 2

    def has_tensor_cores(self, precision: str | None) -> bool:
        """Tell whether Tensor Cores multiply in this type. FP32 means TF32."""
        own = rates.architecture(self.sm)
        if not own.tensor_cores * self.tensor_share or precision not in rates.AGAINST_FP16:
            return False
        if precision in rates.INTEGER_TYPES:
            return own.has_int8_tensor_cores
        return own.has_tf32 or precision != "fp32"

    def peak(self, precision: str | None, tensor_cores: bool = True) -> float:
        """Return the peak operations per second of matrix products, or else of plain FP32 code."""
        own = rates.architecture(self.sm)
        rate: float = own.cuda_cores
        if tensor_cores and precision and self.has_tensor_cores(precision):
            rate = own.tensor_cores * self.tensor_share * rates.AGAINST_FP16[precision]
            rate /= 2 if self.is_geforce and precision in rates.HALVED_ON_GEFORCE else 1
        elif tensor_cores:
            rate = rates.PACKED_RATES.get(precision or "", rate)
        return self.multiprocessors * self.ghz * 1e9 * rate


# The first of each compute capability is the typical one. H100, H200, B200 and B300 have the clock
# that their published Tensor Core peaks imply. A Jetson is in its fastest power mode.
GPUS = {
    "v100": Gpu("V100", 70, 80, 1.530, 900, 6),
    "xavier-agx": Gpu("AGX Xavier", 72, 8, 1.377, 136.5, 0.5),
    "xavier-nx": Gpu("Xavier NX", 72, 6, 1.100, 59.7, 0.5),
    "t4": Gpu("T4", 75, 40, 1.590, 320, 4, base_ghz=0.585),
    "titan-rtx": Gpu("TITAN RTX", 75, 72, 1.770, 672, 6),
    "rtx2080ti": Gpu("RTX 2080 Ti", 75, 68, 1.545, 616, 5.5, is_geforce=True),
    "gtx1660ti": Gpu("GTX 1660 Ti", 75, 24, 1.770, 288, 1.5, is_geforce=True, tensor_share=0),
    "gtx1650": Gpu("GTX 1650", 75, 14, 1.665, 128, 1, is_geforce=True, tensor_share=0),
    "a100": Gpu("A100", 80, 108, 1.410, 1935, 40),
    "a30": Gpu("A30", 80, 56, 1.440, 933, 24, base_ghz=0.930),
    "rtx3090": Gpu("RTX 3090", 86, 82, 1.695, 936, 6, is_geforce=True),
    "rtx3080": Gpu("RTX 3080", 86, 68, 1.710, 760, 5, is_geforce=True),
    "rtx3070": Gpu("RTX 3070", 86, 46, 1.725, 448, 4, is_geforce=True),
    "rtx3060": Gpu("RTX 3060", 86, 28, 1.777, 360, 3, is_geforce=True),
    "rtx3060-laptop": Gpu("RTX 3060 Laptop", 86, 30, 1.425, 336, 3, is_geforce=True),
    "a10": Gpu("A10", 86, 72, 1.695, 600, 6, base_ghz=0.885),
    "a40": Gpu("A40", 86, 84, 1.740, 696, 6),
    "rtx-a6000": Gpu("RTX A6000", 86, 84, 1.800, 768, 6),
    "orin-agx": Gpu("AGX Orin", 87, 16, 1.300, 204.8, 4),
    "orin-agx-32gb": Gpu("AGX Orin 32GB", 87, 14, 0.930, 204.8, 4),
    "orin-nx": Gpu("Orin NX", 87, 8, 0.918, 102.4, 2),
    "orin-nx-super": Gpu("Orin NX Super", 87, 8, 1.173, 102.4, 2),
    "orin-nano": Gpu("Orin Nano", 87, 8, 0.625, 68.2, 2),
    "orin-nano-super": Gpu("Orin Nano Super", 87, 8, 1.020, 102.4, 2),
    "rtx4090": Gpu("RTX 4090", 89, 128, 2.520, 1008, 72, is_geforce=True),
    "rtx4080": Gpu("RTX 4080", 89, 76, 2.505, 717, 64, is_geforce=True),
    "rtx4070": Gpu("RTX 4070", 89, 46, 2.475, 504, 36, is_geforce=True),
    "rtx4060": Gpu("RTX 4060", 89, 24, 2.460, 272, 24, is_geforce=True),
    "l4": Gpu("L4", 89, 58, 2.040, 300, 48, base_ghz=0.795),
    "l40s": Gpu("L40S", 89, 142, 2.520, 864, 96, base_ghz=1.110),
    "rtx6000-ada": Gpu("RTX 6000 Ada", 89, 142, 2.505, 960, 96, base_ghz=0.915),
    "h100": Gpu("H100", 90, 132, 1.830, 3352, 50),
    "h100-pcie": Gpu("H100 PCIe", 90, 114, 1.620, 2039, 50),
    "h200": Gpu("H200", 90, 132, 1.830, 4800, 50),
    "h20": Gpu("H20", 90, 78, 1.980, 4000, 60, tensor_share=0.234),
    "b200": Gpu("B200", 100, 148, 1.856, 8000, 126),
    "b300": Gpu("B300", 103, 148, 1.856, 8000, 126),
    "thor": Gpu("Thor", 110, 20, 1.575, 273, 32),
    "rtx5090": Gpu("RTX 5090", 120, 170, 2.407, 1792, 96, is_geforce=True),
    "rtx5080": Gpu("RTX 5080", 120, 84, 2.617, 960, 64, is_geforce=True),
    "rtx5070": Gpu("RTX 5070", 120, 48, 2.512, 672, 48, is_geforce=True),
    "rtx-pro6000": Gpu("RTX PRO 6000", 120, 188, 2.617, 1792, 128),
    "dgx-spark": Gpu("GB10", 121, 48, 2.418, 273, 24),
}
# The multiprocessors, clock and bandwidth that nvpmodel leaves each Jetson, by watts
POWER_MODES: dict[str, dict[int, tuple[int, float, float]]] = {
    "xavier-agx": {30: (8, 0.905, 102.4), 15: (8, 0.675, 85.3), 10: (4, 0.522, 68.2)},
    "xavier-nx": {20: (6, 1.100, 59.7), 15: (6, 1.100, 51.2), 10: (6, 0.803, 51.2)},
    "orin-agx": {50: (16, 0.816, 204.8), 30: (8, 0.612, 204.8), 15: (6, 0.408, 136.5)},
    "orin-nx": {25: (8, 0.408, 102.4), 15: (4, 0.612, 102.4), 10: (4, 0.612, 68.2)},
    "orin-nano": {15: (8, 0.625, 68.2), 7: (4, 0.408, 68.2)},
    "orin-nano-super": {25: (8, 0.918, 102.4), 15: (8, 0.612, 68.2), 7: (4, 0.408, 68.2)},
    "thor": {120: (20, 1.386, 273)},
}


def gpu_named(text: str) -> Gpu:
    """Return the GPU of this name, or raise InputError if there are no figures for it."""
    if gpu := recognized(text):
        return gpu
    module = recognized(re.sub(r"(?i)\d+ ?w$", "", text))
    if module and (modes := power_modes(module)):
        raise InputError(
            f"There are no figures for {text}. Choose from {', '.join(modes)}, or leave out the "
            "watts for the fastest mode."
        )
    raise InputError(
        f"There are no figures for the GPU {text}. Choose the nearest of {', '.join(GPUS)}; "
        "or give its compute capability with --sm."
    )


def recognized(text: str) -> Gpu | None:
    """Look a GPU up by our key or the driver's name, and return None if it is not listed.

    Case does not matter, and a power mode, memory size or form factor may follow the name.
    """
    words = re.split(r"[\s_-]+", text.lower())
    while words:
        if gpu := _BY_SPELLING.get(_squeezed("".join(words))):
            return gpu
        if not re.fullmatch(r"\d+gb?|sxm\d?|pcie|hbm\d?e?|generation", words.pop()):
            break
    return None


def power_modes(gpu: Gpu) -> list[str]:
    """Return the keys of the power modes of a Jetson that is in its fastest one."""
    modules = (key for key in POWER_MODES if GPUS[key] == gpu)
    return [f"{key}-{watts}w" for key in modules for watts in POWER_MODES[key]]


def typical(sm: int) -> Gpu:
    """Return the typical GPU of this compute capability, or of the nearest one that is listed."""
    return min(GPUS.values(), key=lambda gpu: abs(gpu.sm - sm))


def from_figures(name: str, sm: int, multiprocessors: int, ghz: float, gb_per_s: float) -> Gpu:
    """Return a GPU with the figures that its driver states, and the rest from the list.

    One that is not listed gets the cache of the listed one that is nearest in size.
    """
    like = recognized(name)
    if not like:
        nearest = min(
            GPUS.values(), key=lambda g: (abs(g.sm - sm), abs(g.multiprocessors - multiprocessors))
        )
        like = nearest._replace(
            is_geforce="GeForce" in name, base_ghz=None, tensor_share=int("GTX" not in name)
        )
    short = re.sub(r"^(?:NVIDIA |GeForce |Tesla )+", "", name)
    return like._replace(
        name=short, sm=sm, multiprocessors=multiprocessors, ghz=ghz, gb_per_s=gb_per_s
    )


def jetson_with(sm: int, multiprocessors: int, top_ghz: float) -> Gpu | None:
    """Return the Jetson that has this top clock, in its fastest mode with these multiprocessors.

    The driver calls every Orin "Orin", and states the module's top clock in any power mode.
    """
    modules = [key for key, gpu in GPUS.items() if gpu.sm == sm]
    fitting = [key for key in modules if GPUS[key].multiprocessors >= multiprocessors]
    if not fitting:
        return None
    key = min(fitting, key=lambda key: abs(GPUS[key].ghz - top_ghz))
    modes = (GPUS[key], *(_in_mode(key, watts) for watts in POWER_MODES.get(key, ())))
    resized = GPUS[key]._replace(multiprocessors=multiprocessors)
    return next((gpu for gpu in modes if gpu.multiprocessors == multiprocessors), resized)


def _in_mode(key: str, watts: int) -> Gpu:
    fastest, (multiprocessors, ghz, gb_per_s) = GPUS[key], POWER_MODES[key][watts]
    gpu = fastest._replace(multiprocessors=multiprocessors, ghz=ghz, gb_per_s=gb_per_s)
    return gpu._replace(name=f"{gpu.name} {watts}W", is_power_capped=gpu != fastest)


def _squeezed(text: str) -> str:
    """Reduce a GPU's name to lower-case letters and digits, without brand words."""
    return _FILLER.sub("", text.lower())


_IN_MODES = {f"{k}-{w}w": _in_mode(k, w) for k, modes in POWER_MODES.items() for w in modes}
_BY_SPELLING = {
    _squeezed(text): gpu for key, gpu in (GPUS | _IN_MODES).items() for text in (key, gpu.name)
}
