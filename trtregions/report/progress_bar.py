"""Draws the progress bar: the step, a search's best model so far, and the time left."""

import datetime
import time

from rich import progress_bar
from rich.console import Console, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from trtregions.engine.progress import SearchStep, Status
from trtregions.report.wording import best_so_far, visible

_BAR_WIDTH = 16


class ProgressBar(Live):
    """One line on standard error that redraws itself, and is gone at the end."""

    def __init__(self) -> None:
        self._step, self._begun = "reading", time.monotonic()
        super().__init__(console=Console(stderr=True), transient=True, redirect_stdout=False)

    def __enter__(self) -> "ProgressBar":
        super().__enter__()
        return self

    def show(self, step: str) -> None:
        """Go on to a step."""
        self._step = step
        self.refresh()

    def get_renderable(self) -> RenderableType:
        step, elapsed = self._step, time.monotonic() - self._begun
        status = step.status() if isinstance(step, SearchStep) else Status()
        left = status.seconds_left
        bar = progress_bar.ProgressBar(
            None if left is None else elapsed + left, elapsed, _BAR_WIDTH
        )
        clock = _clock(elapsed) if left is None else f"about {_clock(left)} left"
        words = "; ".join(filter(None, [visible(step), best_so_far(status)]))
        line = Table.grid(Column(no_wrap=True), Column(no_wrap=True), Column(), padding=(0, 1))
        line.add_row(bar, Text(clock), Text(words))
        return line


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds))).removeprefix("0:")
