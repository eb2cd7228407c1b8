"""Keeps the compiler's answers in the user's cache folder. It never holds a timing."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import platformdirs

from trtregions.errors import InputError
from trtregions.files.outputs import write_file

_FORMAT = "layers-1"


def cache_folder() -> Path:
    """Return the cache folder: TRTREGIONS_CACHE_DIR if it is set, else the user's own."""
    chosen = os.environ.get("TRTREGIONS_CACHE_DIR")
    return Path(chosen) if chosen else platformdirs.user_cache_path("trtregions", appauthor=False)


def cache_key(*parts: object) -> str:
    """Hash the `repr` of the parts, and the cache's format, into a key."""
    return hashlib.sha256(repr((_FORMAT, *parts)).encode()).hexdigest()


def load(key: str) -> dict[str, Any] | None:
    """Return the cached result for a key, or None if the entry is absent or damaged."""
    try:
        checksum, _, body = _path(key).read_bytes().partition(b"\n")
    except OSError:
        return None
    return json.loads(body) if checksum == _checksum(key, body) else None


def store(key: str, result: dict[str, Any]) -> None:
    """Save a result under a key.

    The rename is atomic, so runs can share the folder. A failure only costs a rebuild.
    """
    body = json.dumps(result).encode()
    with contextlib.suppress(OSError, InputError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        write_file(_path(key), _checksum(key, body) + b"\n" + body)


def _path(key: str) -> Path:
    return cache_folder() / f"{key}.layers"


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).hexdigest().encode()
