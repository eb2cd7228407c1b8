"""Where trtexec runs: here, or on an ssh host. Each has a private folder for its files."""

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


class Machine(Protocol):
    name: str

    def path(self, name: str) -> str:
        """Of a file in the private folder."""

    def put(self, name: str, size: int, chunks: Iterable[bytes], progress: Progress) -> None: ...

    def take(self, name: str) -> bytes:
        """Read the file and remove it. Empty if there is none."""

    def has(self, path: str) -> bool: ...

    def find(self, program: str, patterns: Sequence[str]) -> str | None:
        """The program on PATH, else the last match of the first pattern that has any."""

    def run(self, command: Sequence[str], timeout: float, progress: Progress) -> tuple[int, str]:
        """The exit code, negative for a signal, and all that it printed."""


class Here:
    name = "this machine"

    def path(self, name: str) -> str:
        with workspace() as shared:
            return f"{shared.folder}{os.sep}{name}"

    def put(self, name: str, size: int, chunks: Iterable[bytes], progress: Progress) -> None:
        try:
            with Path(self.path(name)).open("wb") as file:
                file.writelines(chunks)
        except OSError as error:
            raise no_room(error) from None

    def take(self, name: str) -> bytes:
        file = Path(self.path(name))
        content = file.read_bytes() if file.exists() else b""
        file.unlink(missing_ok=True)
        return content

    def has(self, path: str) -> bool:
        return Path(path).is_file()

    def find(self, program: str, patterns: Sequence[str]) -> str | None:
        expand = os.path.expanduser
        matches = (sorted(glob.glob(expand(pattern)), reverse=True) for pattern in patterns)  # noqa: PTH207
        candidates = [expand(program), *(match for own in matches for match in own)]
        return next(filter(None, map(shutil.which, candidates)), None)

    def run(self, command: Sequence[str], timeout: float, progress: Progress) -> tuple[int, str]:
        try:
            code = supervise(command, Path(self.path("output.txt")), timeout, progress, "building")
        except OSError as error:
            raise BackendError(f"Cannot run {command[0]}: {error.strerror}.") from None
        return code, self.take("output.txt").decode(errors="replace")


def machine_for(host: str | None) -> Machine:
    if host is None:
        return Here()
    with workspace() as shared:
        return shared.once(("host", host), lambda: shared.enter_context(Host(host)))
