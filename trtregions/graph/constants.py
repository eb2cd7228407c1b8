"""Reads constant tensors only when they are asked for, wherever they are stored."""

import math
import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper, numpy_helper

from trtregions.errors import InputError
from trtregions.graph import dtypes, spill

Array = npt.NDArray[Any]
_MOST_STEERING_VALUES = 256
# Each mapping holds a file open, and a process may have as few as 256.
_LEAST_MAPPED_BYTES, _MOST_MAPPINGS = 1 << 20, 160
_MAPPED_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.INT8)
_mappings: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


class Extent(NamedTuple):
    """Where a tensor's bytes lie in an external data file."""

    location: str
    offset: int
    length: int


def byte_size(tensor: TensorProto) -> int:
    """Return the size of a tensor's data, wherever it is stored."""
    width = dtypes.bits(dtypes.FROM_ONNX.get(tensor.data_type, ""))
    return (math.prod(tensor.dims) * width + 7) // 8


def is_external(tensor: TensorProto) -> bool:
    """Tell whether a tensor's values lie in a file beside the model."""
    return tensor.data_location == TensorProto.EXTERNAL


def extent(tensor: TensorProto) -> Extent:
    """Return where an external tensor's bytes lie."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    offset = str(entries.get("offset") or 0)
    if not offset.isdecimal() or len(offset) > 19 or min(tensor.dims, default=0) < 0:
        raise InputError(f"The tensor {tensor.name} is damaged. Export the model again.")
    return Extent(str(entries.get("location", "")), int(offset), byte_size(tensor))


def set_extent(tensor: TensorProto, where: Extent) -> None:
    """Make a tensor external, with its bytes at `where`."""
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in where._asdict().items():
        tensor.external_data.add(key=key, value=str(value))


def embed(tensor: TensorProto, data: bytes) -> None:
    """Make an external tensor hold its bytes itself."""
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    tensor.raw_data = data


def absent(dims: Sequence[int], dtype: str) -> TensorProto:
    """Return a tensor that has a type and a shape, and no values."""
    tensor = TensorProto(dims=dims, data_type=dtypes.TO_ONNX[dtype])
    set_extent(tensor, Extent("absent weights", 0, 0))
    return tensor


def is_small(dims: Sequence[int]) -> bool:
    """Tell whether a constant is small enough for its values to steer a compiler, as a Mul by 1."""
    return math.prod(dims) <= _MOST_STEERING_VALUES


def would_spill(length: int) -> bool:
    """Tell whether a new constant of this many bytes goes to a file."""
    return spill.is_spilling() and length >= spill.SMALLEST_BYTES


def spilled(tensor: TensorProto) -> TensorProto:
    """Move a new constant's bytes to a file, if a large model is being edited."""
    if not would_spill(byte_size(tensor)) or not tensor.HasField("raw_data"):
        return tensor
    moved = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
    set_extent(moved, Extent(spill.spill(tensor.raw_data), 0, byte_size(tensor)))
    return moved


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """Yield the graphs among a node's attributes."""
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == AttributeProto.GRAPHS:
            yield from attribute.graphs


def nested_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield `graph` and every graph inside it."""
    pending = [graph]
    while pending:
        current = pending.pop()
        yield current
        pending.extend(inner for node in current.node for inner in subgraphs(node))


def inner_nodes(node: NodeProto) -> list[NodeProto]:
    """Return the nodes of a node's subgraphs, at any depth."""
    return [inner for top in subgraphs(node) for g in nested_graphs(top) for inner in g.node]


def stored_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    """Yield every initializer and tensor attribute, at any depth."""
    for current in nested_graphs(graph):
        yield from current.initializer
        for node in current.node:
            yield from (a.t for a in node.attribute if a.type == AttributeProto.TENSOR)


class Constants:
    """The initializers and Constant nodes of one graph, by tensor name."""

    def __init__(self, tensors: dict[str, TensorProto], model_path: Path | None) -> None:
        self.tensors = tensors
        self._model_path = model_path
        self._files: dict[str, Path] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    @property
    def total_bytes(self) -> int:
        return sum(map(byte_size, self.tensors.values()))

    def value(self, name: str, limit: int | None = 1 << 20) -> Array | None:
        """Return a constant's values, or None if they are absent, damaged or over `limit`."""
        tensor = self.tensors.get(name)
        if tensor is None or (limit is not None and math.prod(tensor.dims) > limit):
            return None
        if is_external(tensor):
            if (mapped := self._mapped(tensor)) is not None:
                return mapped
            data = self.external_bytes(tensor)
            if data is None:
                return None
            tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        try:
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError):
            return None

    def _mapped(self, tensor: TensorProto) -> Array | None:
        """Map a large weight from its file, so that the system may drop it from memory again."""
        where = extent(tensor)
        is_plain = tensor.data_type in _MAPPED_TYPES and sys.byteorder == "little"
        is_worth_it = where.length >= _LEAST_MAPPED_BYTES and len(_mappings) < _MOST_MAPPINGS
        if not is_plain or not is_worth_it or where.offset % 4 or not self.holds(where):
            return None
        dtype, file = (
            helper.tensor_dtype_to_np_dtype(tensor.data_type),
            self.data_file(where.location),
        )
        mapped = np.memmap(file, dtype, "r", where.offset, tuple(tensor.dims))
        _mappings[id(mapped)] = mapped
        return np.asarray(mapped)

    def external_bytes(self, tensor: TensorProto) -> bytes | None:
        """Read an external tensor's bytes. The result is None where its file lacks them."""
        where = extent(tensor)
        if not self.holds(where):
            return None
        with self.data_file(where.location).open("rb") as file:
            file.seek(where.offset)
            return file.read(where.length)

    def is_present(self, name: str) -> bool:
        """Tell whether a tensor's data is there. Only an external constant's can be missing."""
        tensor = self.tensors.get(name)
        return tensor is None or not is_external(tensor) or self.holds(extent(tensor))

    def holds(self, where: Extent) -> bool:
        """Tell whether the data file is there, and long enough."""
        file = self.data_file(where.location)
        return file.is_file() and file.stat().st_size >= where.offset + where.length

    def missing(self, where: Extent) -> str:
        """Return the message for a data file that does not hold `where`."""
        file = self.data_file(where.location)
        state = "is cut off or is a Git LFS pointer" if file.is_file() else "is missing"
        return f"The model's data file {file} {state}. Put the whole file there."

    def require(self, tensors: Iterable[TensorProto]) -> None:
        """Raise an InputError if the external data of any of `tensors` is missing."""
        for where in map(extent, filter(is_external, tensors)):
            if not self.holds(where):
                raise InputError(self.missing(where))

    def resolve_locations(self, tensors: Sequence[TensorProto]) -> Path | None:
        """Point external tensors at their real files, since parsers refuse symlinks.

        Returns the folder that the new locations start from.
        """
        extents = [extent(tensor) for tensor in tensors]
        files = {where.location: self.data_file(where.location) for where in extents}
        if not files:
            return None
        root = Path(os.path.commonpath([file.parent for file in files.values()]))
        for tensor, where in zip(tensors, extents, strict=True):
            location = files[where.location].relative_to(root).as_posix()
            set_extent(tensor, where._replace(location=location))
        return root

    def data_file(self, location: str) -> Path:
        """Return the file that `location` names, which may not lie outside the model's folder."""
        if location not in self._files:
            try:
                self._files[location] = spill.spilled_file(location) or self._find(location)
            except (OSError, RuntimeError, ValueError) as error:
                raise InputError(f"Cannot open the external data {location!r}: {error}.") from None
        return self._files[location]

    def _find(self, location: str) -> Path:
        model = self._model_path or Path("model.onnx")
        # A hub's cache links both the model and its data into one folder of blobs.
        folders = [model.parent.resolve(), model.resolve().parent]
        written = PureWindowsPath(location)  # knows both kinds of separator
        if not written.anchor and ".." not in written.parts:
            candidates = [folder / location for folder in folders]
            file = next((c for c in candidates if c.exists()), candidates[0]).resolve()
            if any(file.is_relative_to(folder) for folder in folders):
                return file
        raise InputError(
            f"The external data {location} points outside the model's folder, {folders[0]}. "
            "Save the model again with its data file beside it."
        )
