"""Keeps batches on disk, so that memory does not grow with the samples."""

import math
import tempfile
import threading
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from trtregions.errors import InputError
from trtregions.graph.constants import Array

Batch = dict[str, Array]


class _Stored(NamedTuple):
    """Where an array's bytes lie in the file."""

    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Spool:
    """A list of batches in a temporary file, which several threads may read."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._entries: list[dict[str, _Stored]] = []
        self._objects: list[Batch] = []  # the arrays of Python objects, which stay in memory
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def append(self, batch: Mapping[str, Array]) -> None:
        """Store a batch at the end."""
        plain, entry = {name: a for name, a in batch.items() if not a.dtype.hasobject}, {}
        with self._lock:
            try:
                for name, array in plain.items():
                    entry[name] = _Stored(self._file.seek(0, 2), array.dtype, array.shape)
                    self._file.write(array.tobytes())
                self._file.flush()
            except OSError as error:
                raise InputError(
                    f"Cannot keep the data in {tempfile.gettempdir()}: {error.strerror or error}. "
                    "Give fewer samples, or set TMPDIR to a folder with room."
                ) from None
            self._entries.append(entry)
            self._objects.append({name: a for name, a in batch.items() if name not in plain})

    def digest(self) -> str:
        """Return a hash of all the stored numbers."""
        found = xxhash.xxh3_128(repr(self._entries).encode())
        with self._lock:
            self._file.seek(0)
            while piece := self._file.read(1 << 24):
                found.update(piece)
        return found.hexdigest()

    def __getitem__(self, index: int) -> Batch:
        batch = {}
        for name, (offset, dtype, shape) in self._entries[index].items():
            content = bytearray(math.prod(shape) * dtype.itemsize)
            with self._lock:
                self._file.seek(offset)
                self._file.readinto(content)
            batch[name] = np.ndarray(shape, dtype, content)
        return batch | self._objects[index]
