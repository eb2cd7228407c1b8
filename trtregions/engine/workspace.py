"""Holds what the builds of one command share: a private folder, a connection, a timing cache."""

import tempfile
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from trtregions.errors import UnfinishedBuildError
from trtregions.files.cleanup import Watch, cleaning

_T = TypeVar("_T")


class Workspace(ExitStack):
    """The resources of one command's builds, made on first use and released together."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[Hashable, Any] = {}

    @property
    def folder(self) -> Path:
        """The private temporary folder, which is removed even if this process is killed."""
        return self._guarded[0]

    @property
    def watch(self) -> Watch:
        """A function that takes the id of the build process, so that it cannot outlive this one."""
        return self._guarded[1]

    @cached_property
    def _guarded(self) -> tuple[Path, Watch]:
        try:
            folder = Path(tempfile.mkdtemp(prefix="trtregions-"))
            return folder, self.enter_context(cleaning(folder))
        except OSError as error:
            raise no_room(error) from None

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Return the value for `key`, and call `make` for it only the first time."""
        if key not in self._made:
            self._made[key] = make()
        made: _T = self._made[key]
        return made


_current = ContextVar[Workspace | None]("workspace", default=None)


@contextmanager
def workspace() -> Iterator[Workspace]:
    """Yield the open workspace, else a new one. As a decorator, it spans a function's builds."""
    if (existing := _current.get()) is not None:
        yield existing
        return
    with Workspace() as own:
        token = _current.set(own)
        try:
            yield own
        finally:
            _current.reset(token)


def no_room(error: OSError) -> UnfinishedBuildError:
    """Return the error for a temporary folder that is full or cannot be written."""
    return UnfinishedBuildError(
        f"Cannot run the build in the temporary folder: {error}. Free space or set TMPDIR."
    )
