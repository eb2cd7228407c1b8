"""Finds NVIDIA's installed packages, checks that they fit the GPU, and says what to install."""

import importlib.metadata
import importlib.util
import platform
import sys
from pathlib import Path
from typing import NamedTuple

from trtregions.engine.gpu import Device
from trtregions.targets import facts
from trtregions.targets.target import release_of

MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
INSTALL_RTX = 'pip install "tensorrt-rtx>=1.7,<1.8"'
INSTALL_RUNTIME = "pip install nvidia-cuda-runtime-cu12"
_JETSON_MARK = Path("/etc/nv_tegra_release")


class Package(NamedTuple):
    """An installed compiler package. Its `identity` tells installations apart in cache keys."""

    version: str  # empty where no metadata says
    cuda: int | None  # the major version that it was built for
    identity: object


def package(backend: str) -> Package | None:
    """Return the installed package of a backend, or None.

    It is found without importing it, which is slow and can crash.
    """
    module = MODULES[backend]
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        return None
    found = {cuda: _version(f"{module}_cu{cuda}") for cuda in (13, 12, 11)}
    cuda = next((cuda for cuda, version in found.items() if version), None)
    version = _version(module) or (found[cuda] if cuda else "")
    return Package(version, cuda, version or file_state(Path(spec.origin)))


def incompatibility(backend: str, gpu: Device) -> str | None:
    """Return why an installed compiler cannot run on this GPU, as far as the versions tell."""
    if backend == "rtx":
        if gpu.sm not in facts.RTX_SMS:
            return f"TensorRT-RTX does not support the {gpu.name} (sm{gpu.sm})"
        if gpu.driver < facts.RTX_CUDA_VERSION:
            return "TensorRT-RTX does not support this driver, which is older than CUDA 13"
        return None
    found = package(backend)
    if found and found.cuda and found.cuda > gpu.driver // 1000:
        return (
            f"TensorRT {found.version} is for CUDA {found.cuda}, and the driver has "
            f"CUDA {gpu.cuda_version}"
        )
    release, dropped = release_of(found.version if found else None), _first_release_without(gpu)
    if found and release and dropped and release >= dropped:
        return f"TensorRT {found.version} does not support the {gpu.name} (sm{gpu.sm})"
    return None


def install_classic(gpu: Device | None) -> str:
    """Return the command that installs classic TensorRT bindings that fit this machine."""
    if is_jetson(gpu):
        # JetPack's bindings are a system package, and those on PyPI refuse a Jetson.
        return (
            "sudo apt install python3-libnvinfer && "
            f"python3 -m venv --system-site-packages {sys.prefix if _in_venv() else '.venv'}"
        )
    cuda = 12 if gpu and (gpu.driver < 13000 or _first_release_without(gpu)) else 13
    cuda = min(cuda, gpu.driver // 1000) if gpu else cuda
    wanted = f"tensorrt-cu{cuda}"
    if gpu and (dropped := _first_release_without(gpu)):
        name = wanted if dropped > (10, 0) else "tensorrt"
        wanted = '"{}<{}.{}"'.format(name, *dropped)
    found = package("tensorrt")
    if not found or not found.cuda:
        return f"pip install {wanted}"
    old = f"tensorrt-cu{found.cuda}"
    return f"pip uninstall -y tensorrt {old} {old}-libs {old}-bindings && pip install {wanted}"


def is_jetson(gpu: Device | None) -> bool:
    """Tell whether this machine is a Jetson, by its system or its GPU."""
    return _JETSON_MARK.exists() or "tegra" in platform.release() or bool(gpu and gpu.is_jetson)


def file_state(path: Path) -> tuple[str, int, int]:
    """Return a file's path, size and modification time, for use in a cache key."""
    state = path.stat()
    return str(path), state.st_size, state.st_mtime_ns


def _first_release_without(gpu: Device) -> tuple[int, int] | None:
    return next((release for release, least in facts.LEAST_SM if gpu.sm < least), None)


def _in_venv() -> bool:
    return sys.prefix != sys.base_prefix


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return ""
