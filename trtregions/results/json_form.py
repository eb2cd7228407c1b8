"""How a result becomes the JSON of its command."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

SCHEMA = 1


class Result:
    def to_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **plain(self)}


def plain(value: Any) -> Any:
    """Dictionaries, lists and scalars only, without the fields that equality ignores."""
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
