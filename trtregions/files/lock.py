"""Keeps two runs from writing one output, whose state and scratch files they would share."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from trtregions.errors import InputError
from trtregions.files.outputs import is_stream


@contextmanager
def sole_writer(output: Path) -> Iterator[None]:
    """Hold a lock beside `output`, or raise an InputError. The system frees a killed run's."""
    if is_stream(output):
        yield
        return
    target = output.resolve()
    path = target.with_name(f".{target.name}.lock")
    try:
        lock = filelock.FileLock(path).acquire(blocking=False).lock
    except filelock.Timeout:
        raise InputError(
            f"Another run is writing {output}. Wait for it to end, or choose another output path."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes it on release instead.
            path.unlink()
        lock.release()
