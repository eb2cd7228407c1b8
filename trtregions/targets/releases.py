"""Says which releases of classic TensorRT run on a GPU, and which first parsed an operator."""

from typing import NamedTuple

from trtregions.errors import InputError
from trtregions.targets.target import ANY_MINOR, Release, release_of, spelled


class Releases(NamedTuple):
    """The first and last release for a GPU, and the one to assume. None sets no limit."""

    first: Release | None = None
    last: Release | None = None
    usual: Release | None = None


_PASCAL = Releases(last=(8, 6), usual=(8, 6))
_BLACKWELL = Releases(first=(10, 8))
# From NVIDIA's release notes and JetPack's contents. An Orin usually has JetPack 6.1 or 6.2.
RELEASES = {
    60: _PASCAL,
    61: _PASCAL,
    70: Releases(last=(10, 4), usual=(10, 4)),
    72: Releases(last=(8, 5), usual=(8, 5)),
    87: Releases(usual=(10, 3)),
    100: _BLACKWELL,
    103: _BLACKWELL,
    110: _BLACKWELL,
    120: _BLACKWELL,
    121: Releases(first=(10, 14)),
}
# From onnx-tensorrt's tables of operators and TensorRT's changelog
FIRST_PARSED = {
    "LayerNormalization": (8, 6),
    "GroupNormalization": (8, 6),
    "Gelu": (10, 0),
    "Mish": (10, 0),
    "DeformConv": (10, 1),
    "BlackmanWindow": (10, 4),
    "HammingWindow": (10, 4),
    "HannWindow": (10, 4),
    "STFT": (10, 5),
    "Attention": (10, 14),
    "RMSNormalization": (10, 15),
    "RotaryEmbedding": (10, 15),
    "TensorScatter": (10, 15),
    "Swish": (11, 0),
    "DFT": (11, 2),
}
GROUP_NORM_OF_OPSET_21, GRID_SAMPLE_IN_3D = (10, 9), (11, 2)
WITHOUT_DLA = (10, 8), (11, 3)


def release_for(sm: int | None, given: str | None) -> Release | None:
    """Return the release to predict for, or raise InputError if the given one lacks this GPU."""
    first, last, usual = RELEASES.get(sm or 0, Releases())
    if not (release := release_of(given)):
        return usual
    if last and release == (last[0], ANY_MINOR):
        return last
    if (first and release < first) or (last and release > last):
        span = f"from {spelled(first)} on" if first else f"up to {spelled(last or release)}"
        raise InputError(
            f"TensorRT {given} does not run on sm{sm}, which has the releases {span}. Change "
            "--release, or leave it out."
        )
    return release
