"""See which ONNX nodes TensorRT fused, and fix the Q/DQ pairs that cost speed.

The names in `__all__` are the public API. They load on first use, which keeps `--help` quick.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from trtregions._version import __version__
from trtregions.errors import BackendError, BuildError, InputError, TrtRegionsError

if TYPE_CHECKING:
    from trtregions.api.pictures import draw, save_csv, save_html
    from trtregions.api.placement import compare, inspect_qdq
    from trtregions.api.regions import export, inspect
    from trtregions.api.tuning import tune
    from trtregions.api.validation import coverage, save_layer_info, validate, validate_all
    from trtregions.options import BuildOptions, Recording, SearchOptions
    from trtregions.results import Comparison, Coverage, Inspection, QdqReport, Tuning, Validation

__all__ = [
    "BackendError",
    "BuildError",
    "BuildOptions",
    "Comparison",
    "Coverage",
    "InputError",
    "Inspection",
    "QdqReport",
    "Recording",
    "SearchOptions",
    "TrtRegionsError",
    "Tuning",
    "Validation",
    "__version__",
    "compare",
    "coverage",
    "draw",
    "export",
    "inspect",
    "inspect_qdq",
    "save_csv",
    "save_html",
    "save_layer_info",
    "tune",
    "validate",
    "validate_all",
]

_HOMES = {
    "api.pictures": "draw save_csv save_html",
    "api.placement": "compare inspect_qdq",
    "api.regions": "export inspect",
    "api.tuning": "tune",
    "api.validation": "coverage save_layer_info validate validate_all",
    "options": "BuildOptions Recording SearchOptions",
    "results": "Comparison Coverage Inspection QdqReport Tuning Validation",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"trtregions.{module}"), name)
        raise AttributeError(f"module 'trtregions' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
