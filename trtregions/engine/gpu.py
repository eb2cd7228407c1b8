"""Asks the NVIDIA driver which GPU a build would use."""

import ctypes
import functools
import sys
from typing import NamedTuple

from trtregions.targets.gpus import JETSON_SMS

_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


class Device(NamedTuple):
    """A GPU as the driver describes it."""

    name: str
    sm: int
    driver: int  # the newest CUDA that it serves, as 12040 for 12.4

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
    device, major, minor, driver = (ctypes.c_int() for _ in range(4))
    name = ctypes.create_string_buffer(256)
    failed = (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.byref(device), 0)
        or cuda.cuDeviceGetName(name, len(name), device)
        or cuda.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
        or cuda.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
        or cuda.cuDriverGetVersion(ctypes.byref(driver))
    )
    return (
        None
        if failed
        else Device(name.value.decode(), major.value * 10 + minor.value, driver.value)
    )
