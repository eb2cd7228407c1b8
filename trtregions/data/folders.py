"""Works out which of a folder's .npy and .npz files belong together."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from trtregions.text.phrases import listing


def file_sets(
    files: Sequence[Path], inputs: Collection[str], notes: list[str]
) -> Iterator[dict[str, Path]]:
    """Yield each file alone, except that those named after the inputs go together, by name.

    Other files beside these are taken for labels, and `notes` says so.
    """
    by_folder, others = defaultdict(list), list[str]()
    for path in files:
        by_folder[path.parent].append(path)
    for paths in by_folder.values():
        sets = _numbered_sets([path for path in paths if path.suffix.lower() == ".npy"], inputs)
        taken = {path for own in sets for path in own.values()}
        for path in (path for path in paths if path not in taken):
            if sets and _lacks_inputs(path, inputs):
                sets[0][path.name] = path
            else:
                yield {path.stem: path}
        yield from sets
        others += (str(path) for own in sets for name, path in own.items() if name not in inputs)
    if others:
        notes.append(f"Not samples, since no input is named so: {listing(others, 3)}.")


def _lacks_inputs(archive: Path, inputs: Collection[str]) -> bool:
    try:
        with zipfile.ZipFile(archive) as stored:
            return not {f"{name}.npy" for name in inputs} <= set(stored.namelist())
    except (OSError, zipfile.BadZipFile):
        return False  # Its reader will say what is wrong.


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
