"""Runs samples side by side."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")
_MOST_THREADS = 8  # Each holds one sample's tensors.


def parallel_map(function: Callable[[_T], _R], items: Iterable[_T]) -> Iterator[_R]:
    """Map on all cores and in order, with only a few items in memory at a time."""
    count = min(_usable_cores(), _MOST_THREADS)
    pending: deque[Future[_R]] = deque()
    with ThreadPoolExecutor(count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _usable_cores() -> int:
    """Return how many cores this process may use, which taskset or a cpuset can limit."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
