"""Runs a compiler beside other work, which would otherwise wait for it with idle cores."""

import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from trtregions.engine.progress import Progress

_T = TypeVar("_T")


@contextmanager
def in_background(work: Callable[[Progress], _T]) -> Iterator[Future[_T]]:
    """Start `work` in a thread. Once the block has ended, its next report of progress stops it."""
    has_ended = threading.Event()

    def progress(_: str) -> None:
        if has_ended.is_set():
            raise CancelledError

    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(contextvars.copy_context().run, work, progress)
        finally:
            has_ended.set()
