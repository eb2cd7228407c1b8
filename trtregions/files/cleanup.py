"""Cleans up after a run that is killed, from a process that waits for a pipe to close.

This file is also that process's script, so it imports nothing of the package.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator

Watch = Callable[[int | None], None]


@contextlib.contextmanager
def cleaning(folder: os.PathLike[str]) -> Iterator[Watch]:
    """Remove `folder` when the block or this process ends, even if the process is killed.

    It yields a function that takes the id of a process to kill at that point too, or None.
    """
    # In a session of its own, a signal to the terminal's processes does not reach it.
    with subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, os.fspath(folder)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    ) as cleaner:

        def watch(pid: int | None) -> None:
            assert cleaner.stdin
            with contextlib.suppress(OSError):
                cleaner.stdin.write(b"%d\n" % (pid or 0))

        yield watch


def _wait_and_clean(folder: str) -> None:
    pids = [0, *map(int, sys.stdin.buffer)]
    if pids[-1]:
        with contextlib.suppress(OSError):
            os.kill(pids[-1], getattr(signal, "SIGKILL", signal.SIGTERM))
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _wait_and_clean(sys.argv[1])
