"""Shows a command's progress: as a bar on a terminal, and in a log as one line for each step."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from trtregions.engine.progress import Progress, SearchStep
from trtregions.report.wording import best_so_far, visible


@contextmanager
def shown_progress() -> Iterator[Progress]:
    """Yield the callback that shows each step on standard error."""
    if not sys.stderr.isatty():
        yield _Log()
        return
    from trtregions.report.progress_bar import ProgressBar  # Rich takes long to import.

    with ProgressBar() as bar:
        yield bar.show


class _Log:
    """Writes each step once."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, step: str) -> None:
        if step not in self._seen and not step.endswith(("starting", "parsing")):
            self._seen.add(step)
            best = best_so_far(step.status()) if isinstance(step, SearchStep) else ""
            click.echo(f"{visible(step)}...{best and f' ({best})'}", err=True)
