"""Defines where trtexec runs: here, or on an ssh host. Each has a private folder for its files."""

import glob
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

from trtregions.engine.process import supervise
from trtregions.engine.progress import Progress
from trtregions.engine.ssh import Host
from trtregions.engine.workspace import no_room, workspace
from trtregions.errors import BackendError
from trtregions.text.phrases import natural_order


class Machine(Protocol):
    """A machine that can hold files and run trtexec."""

    name: str

    def path(self, name: str) -> str:
        """Return the path of a file in the private folder."""

    def put(self, name: str, size: int, chunks: Iterable[bytes], progress: Progress) -> None:
        """Write a file of `size` bytes to the private folder."""

    def take(self, name: str) -> bytes:
        """Read a file in the private folder and remove it. Return no bytes if there is none."""

    def has(self, path: str) -> bool:
        """Tell whether there is a file at `path`, which may lie outside the private folder."""

    def find(self, program: str, patterns: Sequence[str]) -> str | None:
        """Return the program on PATH, else the newest match of the first pattern that has any."""

    def run(self, command: Sequence[str], timeout: float, progress: Progress) -> tuple[int, str]:
        """Run a command, and return its exit code (negative for a signal) and all its output."""


class Here:
    """The local `Machine`, whose private folder is the workspace's."""

    name = "this machine"

    def path(self, name: str) -> str:
        """Return the path of a file in the private folder."""
        with workspace() as shared:
            return f"{shared.folder}{os.sep}{name}"

    def put(self, name: str, size: int, chunks: Iterable[bytes], progress: Progress) -> None:
        """Write a file to the private folder."""
        try:
            with Path(self.path(name)).open("wb") as file:
                file.writelines(chunks)
        except OSError as error:
            raise no_room(error) from None

    def take(self, name: str) -> bytes:
        """Read a file in the private folder and remove it. Return no bytes if there is none."""
        file = Path(self.path(name))
        content = file.read_bytes() if file.exists() else b""
        file.unlink(missing_ok=True)
        return content

    def has(self, path: str) -> bool:
        """Tell whether there is a file at `path`."""
        return Path(path).is_file()

    def find(self, program: str, patterns: Sequence[str]) -> str | None:
        """Return the program on PATH, else the newest match of the first pattern that has any."""
        expand = os.path.expanduser
        found = (glob.glob(expand(pattern)) for pattern in patterns)  # noqa: PTH207
        matches = (sorted(own, key=natural_order, reverse=True) for own in found)
        candidates = [expand(program), *(match for own in matches for match in own)]
        return next(filter(None, map(shutil.which, candidates)), None)

    def run(self, command: Sequence[str], timeout: float, progress: Progress) -> tuple[int, str]:
        """Run a command in a child process, and return its exit code and all its output."""
        try:
            code = supervise(command, Path(self.path("output.txt")), timeout, progress, "building")
        except OSError as error:
            raise BackendError(f"Cannot run {command[0]}: {error.strerror}.") from None
        return code, self.take("output.txt").decode(errors="replace")


def machine_for(host: str | None) -> Machine:
    """Return this machine, or the workspace's one connection to `host`."""
    if host is None:
        return Here()
    with workspace() as shared:
        return shared.once(("host", host), lambda: shared.enter_context(Host(host)))
