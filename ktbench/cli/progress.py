"""A grid's progress on standard error: a bar on a terminal, plain lines in a log."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from ktbench.cli.console import say, stderr
from ktbench.results.progress import Watcher
from ktbench.results.record import Run
from ktbench.text import counted

_SECONDS_BETWEEN_LINES = 10


class ProgressDisplay(Watcher):
    def __init__(self, on_stored: Callable[[Run], None] = lambda run: None) -> None:
        self._on_stored = on_stored
        self._bar = Progress(
            BarColumn(),
            TextColumn("{task.description}"),
            console=stderr,
            transient=True,
            disable=not stderr.is_terminal,
        )
        self._task = self._bar.add_task("Reading the data and loading Avalanche", total=None)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if stderr.is_terminal:
            self._bar.stop()

    def planned(self, total: int, stored: int) -> None:
        self._total, self._left, self._finished, self._done = total, total - stored, stored, 0.0
        self._began, self._last_line = time.monotonic(), 0.0
        say(counted(total, "run") + (f", {stored} of them already finished." if stored else "."))
        self._bar.update(self._task, total=self._left, completed=0, description="Training")

    def progressed(self, amount: float) -> None:
        self._done += amount
        self._show()

    def stalled(self, message: str) -> None:
        say(message)

    def finished(self, run: Run, fresh: bool) -> None:
        self._finished += fresh
        if run.info.failure:
            where = f"fold {run.info.fold}, seed {run.info.seed}"
            say(f"{run.info.strategy.label} failed on {where}: {run.info.failure}")
        self._on_stored(run)
        if fresh:
            self._show()

    def _show(self) -> None:
        now = time.monotonic()
        left = (now - self._began) * max(self._left / self._done - 1, 0)
        status = f"{self._finished}/{self._total} runs, {timedelta(seconds=round(left))} left"
        self._bar.update(self._task, completed=self._done, description=status)
        if not stderr.is_terminal and now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            say(status)
