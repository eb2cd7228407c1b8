"""What the builds of one command share: a private folder, a connection and a timing cache."""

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
    def __init__(self) -> None:
        super().__init__()
        self._made: dict[Hashable, Any] = {}

    @property
    def folder(self) -> Path:
        return self._guarded[0]

    @property
    def watch(self) -> Watch:
        """Takes the process that is building, so that it cannot outlive this one."""
        return self._guarded[1]

    @cached_property
    def _guarded(self) -> tuple[Path, Watch]:
        try:
            folder = Path(tempfile.mkdtemp(prefix="trtregions-"))
            return folder, self.enter_context(cleaning(folder))
        except OSError as error:
            raise no_room(error) from None

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._made:
            self._made[key] = make()
        made: _T = self._made[key]
        return made


_current = ContextVar[Workspace | None]("workspace", default=None)


@contextmanager
def workspace() -> Iterator[Workspace]:
    """The one that is open, else a new one. As a decorator, it spans a function's builds."""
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
    return UnfinishedBuildError(
        f"Cannot run the build in the temporary folder: {error}. Free space or set TMPDIR."
    )
