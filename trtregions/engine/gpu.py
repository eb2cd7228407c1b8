"""Asks the NVIDIA driver which GPU a build would use."""

import ctypes
import functools
import sys
from typing import NamedTuple

from trtregions.targets.gpus import JETSON_SMS, Gpu, jetson_with, recognized

# CUdevice_attribute: the compute capability's major and minor, the multiprocessors, and kHz
_ATTRIBUTES = (75, 76, 16, 13)


class Device(NamedTuple):
    """A GPU as the driver describes it."""

    name: str
    sm: int
    driver: int  # the newest CUDA that it serves, as 12040 for 12.4
    multiprocessors: int = 0
    ghz: float = 0

    @property
    def figures(self) -> Gpu | None:
        """The listed GPU that this is."""
        if self.is_jetson and self.multiprocessors:
            return jetson_with(self.sm, self.multiprocessors, self.ghz)
        return recognized(self.name)

    @property
    def cuda_version(self) -> str:
        return f"{self.driver // 1000}.{self.driver % 1000 // 10}"

    @property
    def is_jetson(self) -> bool:
        return self.sm in JETSON_SMS


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def driver_status() -> str | None:
    """Return the driver's message when it is initialized, or None if there is no driver."""
    cuda, text = _driver(), ctypes.c_char_p()
    if cuda is None:
        return None
    cuda.cuGetErrorString(cuda.cuInit(0), ctypes.byref(text))
    return (text.value or b"unknown error").decode()


@functools.cache
def current_gpu() -> Device | None:
    """Return the first visible CUDA device, or None if none answers."""
    if (cuda := _driver()) is None:
        return None
    device, driver, values = ctypes.c_int(), ctypes.c_int(), [ctypes.c_int() for _ in _ATTRIBUTES]
    name = ctypes.create_string_buffer(256)
    failed = (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.byref(device), 0)
        or cuda.cuDeviceGetName(name, len(name), device)
        or any(
            cuda.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
            for value, attribute in zip(values, _ATTRIBUTES, strict=True)
        )
        or cuda.cuDriverGetVersion(ctypes.byref(driver))
    )
    if failed:
        return None
    major, minor, multiprocessors, khz = (value.value for value in values)
    return Device(name.value.decode(), major * 10 + minor, driver.value, multiprocessors, khz / 1e6)
