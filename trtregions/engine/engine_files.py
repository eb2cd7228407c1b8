"""Recognizes a built engine by its first bytes."""

from trtregions.files.inputs import PathLike, first_bytes

_MAGIC = (b"ptrt", b"ftrt")
_LENGTH_BYTES, _LONGEST_HEADER = 4, 1 << 24


def engine_start(path: PathLike) -> int | None:
    """Return the offset of the engine in a file, or None if it holds none.

    Ultralytics writes a length and its metadata as JSON ahead of it.
    """
    head = first_bytes(path, _LENGTH_BYTES + 1)
    if head.startswith(_MAGIC):
        return 0
    start = _LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES], "little")
    if head[_LENGTH_BYTES:] != b"{" or start > _LONGEST_HEADER:
        return None
    return start if first_bytes(path, start + len(_MAGIC[0])).endswith(_MAGIC) else None
