"""Defines the errors that reach users. Each message names the cause and the way out."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trtregions.findings.records import Finding


class TrtRegionsError(Exception):
    """Base of every error that trtregions raises on purpose."""

    exit_code = 2


class InputError(TrtRegionsError):
    """Raised when a file, option or name that the user gave cannot be used."""


class BackendError(TrtRegionsError):
    """Raised when the compiler is missing, or cannot do what was asked on this machine."""

    exit_code = 3


class BuildError(BackendError):
    """Raised when the compiler rejects the model, crashes or runs out of time."""

    findings: "tuple[Finding, ...]" = ()  # what in the model blocks the build
    nodes: frozenset[str] = frozenset()  # that the compiler's message names, or whose results
    partial: Any = None  # from `validate`: the Validation of the parts around what no TensorRT has
    _rest: Any = None  # the Attribution that `partial` is made from


class UnfinishedBuildError(BuildError):
    """Raised when a build runs out of time or room, or is killed. The model is not to blame."""


class AccuracyError(TrtRegionsError):
    """Raised when no model reaches the accuracy that was asked for, so none is written."""

    exit_code = 1


def listed(headline: str, reasons: list[str], most: int = 5) -> str:
    """Return an error message: the headline, then a line for each of the first distinct reasons."""
    distinct = list(dict.fromkeys(reasons))
    more = [f"... and {len(distinct) - most} more errors."] if len(distinct) > most else []
    return "\n".join([f"{headline}:", *distinct[:most], *more])
