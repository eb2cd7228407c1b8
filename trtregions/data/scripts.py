"""Loads functions from the user's own Python files: a data loader or a metric."""

import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from trtregions.errors import InputError, TrtRegionsError
from trtregions.files.inputs import script_parts


def function_in(reference: str, default_name: str) -> Callable[..., Any]:
    """Run FILE.py, and return the function that FILE.py:FUNCTION or `default_name` names."""
    path, name = script_parts(reference) or (reference, "")
    if not Path(path).is_file():
        raise InputError(f"Cannot find the script {path}. Write it as FILE.py:FUNCTION.")
    with users_code(path, Path(path).resolve().parent):
        function: Callable[..., Any] | None = runpy.run_path(path).get(name or default_name)
    if not callable(function):
        raise InputError(
            f"{path} defines no function {name or default_name}. Name one as {path}:FUNCTION."
        )
    return function


@contextmanager
def users_code(label: str, folder: Path | None = None) -> Iterator[None]:
    """Guard a call of the user's code.

    It can import its neighbours, cannot print into our JSON, and fails with its own line.
    """
    before = list(sys.path)
    sys.path[:0] = [str(folder)] if folder else []
    try:
        with redirect_stdout(sys.stderr):
            yield
    except TrtRegionsError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if label.startswith(frame.filename)]
        place = f" in line {lines[-1]}" if lines else ""
        raise InputError(f"{label} failed{place}: {type(error).__name__}: {error}") from error
    finally:
        sys.path[:] = before
