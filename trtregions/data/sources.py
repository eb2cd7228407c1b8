"""Reads data as people store it, a piece at a time."""

import base64
import codecs
import io
import json
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from trtregions.data.extras import as_array
from trtregions.data.images import Images, read_images
from trtregions.data.scripts import function_in, users_code
from trtregions.errors import InputError
from trtregions.files.inputs import ARRAY_SUFFIXES, IMAGE_SUFFIXES, PathLike, files_in, script_parts
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.text.phrases import listing

Data = PathLike | Images | Mapping[str, Any] | Iterable[Mapping[str, Any]]
_JSON_BUFFER = 1 << 22


class Column(NamedTuple):
    """An array whose elements are read in order."""

    shape: tuple[int, ...]
    take: Callable[[int], Array]  # the next so many elements


class Group(NamedTuple):
    """Arrays that belong together: one file's, or one feed's."""

    label: str
    columns: Mapping[str, Column]
    is_feed: bool = False  # meant to go into the model as it is


def groups(data: Data, graph: Graph, notes: list[str]) -> Iterator[Group]:
    """Yield the arrays of a file, a folder, a loader script or a mapping, by file or by feed.

    `notes` gets what a user should know of how they were read.
    """
    if isinstance(data, Images):
        for path, name, values in read_images(data, graph, notes):
            yield Group(str(path), _in_memory({name: values}))
    elif isinstance(data, Mapping):
        yield Group("The data", _in_memory(data))
    elif not isinstance(data, str | os.PathLike):
        yield from _feeds("The data", data)
    elif script := script_parts(os.fspath(data)):
        loader = function_in(os.fspath(data), "load_data")
        yield from _feeds(script[0], _called(loader), Path(script[0]).resolve().parent)
    elif Path(data).is_dir():
        yield from _folder(Path(data), graph, notes)
    elif Path(data).suffix.lower() == ".json":
        yield from _feeds(str(data), _polygraphy_json(Path(data)))
    else:
        yield from _files({Path(data).stem: Path(data)})


def _called(loader: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    yield from loader()


def _feeds(label: str, feeds: Iterable[Any], folder: Path | None = None) -> Iterator[Group]:
    stream, end = _called(lambda: feeds), object()
    while True:
        with users_code(label, folder):
            feed = next(stream, end)
            if feed is end:
                return
            if not isinstance(feed, Mapping):
                raise InputError(
                    f"{label} must give dictionaries of arrays by input name, "
                    f"not {type(feed).__name__}."
                )
            columns = _in_memory(feed)
        yield Group(label, columns, is_feed=True)


def _in_memory(arrays: Mapping[str, Any]) -> dict[str, Column]:
    return {name: _column_of(as_array(array)) for name, array in arrays.items()}


def _column_of(array: Array) -> Column:
    position = 0

    def take(count: int) -> Array:
        nonlocal position
        position += count
        return np.asarray(array.flat[position - count : position], array.dtype)

    return Column(array.shape, take)


def _folder(folder: Path, graph: Graph, notes: list[str]) -> Iterator[Group]:
    """Yield each file as a group, except that files named after the inputs go together."""
    by_folder: dict[Path, list[Path]] = {}
    files = files_in(folder)
    for path in (path for path in files if path.suffix.lower() in ARRAY_SUFFIXES):
        by_folder.setdefault(path.parent, []).append(path)
    if not by_folder and any(path.suffix.lower() in IMAGE_SUFFIXES for path in files):
        yield from groups(Images(folder), graph, notes)
    elif not by_folder:
        raise InputError(f"The folder {folder} has no .npy, .npz or image file. Put samples there.")
    others: list[str] = []
    for paths in by_folder.values():
        sets = _numbered_sets([p for p in paths if p.suffix.lower() == ".npy"], graph.inputs)
        taken = {path for own in sets for path in own.values()}
        for path in (path for path in paths if path not in taken):
            if sets and not _has_inputs(path, graph.inputs):
                sets[0][path.name] = path
            else:
                yield from _files({path.stem: path})
        for own in sets:
            yield from _files(own)
        others += (str(p) for own in sets for n, p in own.items() if n not in graph.inputs)
    if others:
        notes.append(f"Not samples, since no input is named so: {listing(others, 3)}.")


def _has_inputs(archive: Path, inputs: Collection[str]) -> bool:
    try:
        with np.load(archive) as stored:
            return set(inputs) <= set(stored.files)
    except _READ_ERRORS as error:
        raise _unreadable(archive, error) from None


def _numbered_sets(paths: list[Path], inputs: Collection[str]) -> list[dict[str, Path]]:
    """Group files as x.npy with y.npy, and x_1.npy with y_1.npy, if each group has all inputs."""
    sets: dict[str, dict[str, Path]] = {}
    for path in paths:
        # An input's own name may end in a number.
        name = max((name for name in inputs if path.stem.startswith(name)), key=len, default="")
        number = re.search(r"[-_. ]*\(?\d+\)?$", path.stem.removeprefix(name))
        end = number[0] if number else ""
        sets.setdefault(end, {})[path.stem.removesuffix(end)] = path
    whole = [own for own in sets.values() if own.keys() >= set(inputs)]
    rest = {p.stem: p for own in sets.values() if own not in whole for p in own.values()}
    return [whole[0] | rest, *whole[1:]] if whole else []


def _files(named: Mapping[str, Path]) -> Iterator[Group]:
    """Yield one group of these files. An .npy file's array has the name that it is given."""
    columns, paths = {}, list(named.values())
    with ExitStack() as stack:
        for stem, path in named.items():
            try:
                file = stack.enter_context(path.open("rb"))
                if path.suffix.lower() == ".npy":
                    columns[stem] = _stored_column(file, path)
                    continue
                archive = stack.enter_context(zipfile.ZipFile(file))
                for name in archive.namelist():
                    member = stack.enter_context(archive.open(name))
                    columns[name.removesuffix(".npy")] = _stored_column(member, path)
            except _READ_ERRORS as error:
                raise _unreadable(path, error) from None
        yield Group(str(paths[0].parent if paths[1:] else paths[0]), columns)


_READ_ERRORS = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def _stored_column(file: IO[bytes], path: Path) -> Column:
    npy: Any = np.lib.format
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)

    def take(count: int) -> Array:
        try:
            return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
        except _READ_ERRORS as error:
            raise _unreadable(path, error) from None

    if is_fortran:  # Its samples are interleaved.
        return _column_of(take(math.prod(shape)).reshape(shape, order="F"))
    return Column(shape, take)


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError(
        f"Cannot read the data {path}: {getattr(error, 'strerror', None) or error}. Write it with "
        "numpy.savez(path, INPUT_NAME=array), with samples along the first axis."
    )


def _polygraphy_json(path: Path) -> Iterator[dict[str, Array]]:
    import ijson

    advice = "Save a list of feeds of NumPy arrays, as `polygraphy run --save-inputs` does."
    try:
        with path.open("rb") as file:
            text = codecs.EncodedFile(file, "utf-8", json.detect_encoding(file.peek(4)))
            for feed in ijson.items(text, "item", buf_size=_JSON_BUFFER):
                yield {
                    name: np.load(io.BytesIO(base64.b64decode(entry["array"])))
                    for name, entry in feed.items()
                }
    except OSError as error:
        raise InputError(f"Cannot read the data {path}: {error.strerror}.") from None
    except (ijson.JSONError, ValueError, EOFError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is cut off, or is not Polygraphy's JSON. {advice}") from None
