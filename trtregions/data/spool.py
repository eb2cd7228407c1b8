"""Keeps batches on disk, so that memory does not grow with the samples."""

import hashlib
import tempfile
import threading
import weakref
from collections.abc import Mapping

import numpy as np

from trtregions.errors import InputError
from trtregions.graph.constants import Array

Batch = dict[str, Array]


class Spool:
    """A list of batches in a temporary file, which several threads may read."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._entries: list[tuple[int, tuple[str, ...]]] = []
        self._objects: list[Batch] = []  # what NumPy could store only as a pickle
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def append(self, batch: Mapping[str, Array]) -> None:
        with self._lock:
            try:
                plain = {name: a for name, a in batch.items() if not a.dtype.hasobject}
                self._objects.append({n: a for n, a in batch.items() if n not in plain})
                self._entries.append((self._file.seek(0, 2), tuple(plain)))
                for array in plain.values():
                    np.save(self._file, array, allow_pickle=False)
            except OSError as error:
                raise InputError(
                    f"Cannot keep the data in {tempfile.gettempdir()}: {error.strerror or error}. "
                    "Give fewer samples, or set TMPDIR to a folder with room."
                ) from None

    def digest(self) -> str:
        found = hashlib.sha256(repr(self._entries).encode())
        with self._lock:
            self._file.seek(0)
            while piece := self._file.read(1 << 24):
                found.update(piece)
        return found.hexdigest()

    def __getitem__(self, index: int) -> Batch:
        offset, names = self._entries[index]
        with self._lock:
            self._file.seek(offset)
            return {name: np.load(self._file) for name in names} | self._objects[index]
