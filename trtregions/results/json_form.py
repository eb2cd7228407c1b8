"""Converts a result to the JSON of its command."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

SCHEMA = 1


class Result:
    """The base of the commands' results, which gives each its JSON form."""

    def to_dict(self) -> dict[str, Any]:
        """Return the result as the command's JSON, with the schema version."""
        return {"schema": SCHEMA, **plain(self)}


def plain(value: Any) -> Any:
    """Convert a value to dictionaries, lists and scalars, without fields that equality ignores."""
    if value is None or isinstance(value, str | int | float):
        return value
    if dataclasses.is_dataclass(value):
        kind: Any = type(value)
        value = {key: getattr(value, key) for key in _keys(kind)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value]


@functools.cache
def _keys(kind: Any) -> list[str]:
    return [entry.name for entry in dataclasses.fields(kind) if entry.compare]
