"""Running a grid: what is left to do, in what order, and storing each result as it arrives."""

import contextlib
import heapq
import itertools
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ktbench.errors import KtbenchWarning
from ktbench.experiment.checkpoint import (
    Checkpoint,
    checkpoint_path,
    load_checkpoint,
    save_checkpoint,
)
from ktbench.experiment.plan import Cell
from ktbench.experiment.record import Run
from ktbench.experiment.store import load_run, run_path, save_run
from ktbench.experiment.workers import WorkerLost, Workers
from ktbench.files import DamagedFile

_DEATHS_ALLOWED = 2
_ABANDONED_AFTER_SECONDS = 3600


class Watcher:
    """Told how a grid is going. Amounts are in runs."""

    def planned(self, total: int, stored: int) -> None: ...

    def progressed(self, amount: float) -> None: ...

    def finished(self, run: Run, fresh: bool) -> None:
        """Called once the run is in the store."""


@dataclass
class _Job:
    """The next piece of work for some cells.

    A job that `opens` trains the first school that its cells share. Any other has one cell,
    or several that differ only in an order that their strategy ignores.
    """

    cells: list[Cell]
    opens: bool = False
    start: Any = None
    deaths: int = 0
    reported: float = 0.0
    rank: tuple[int, ...] = field(default=(0,))


def run_grid(
    cells: Sequence[Cell], workers: Workers, folder: Path, watcher: Watcher | None = None
) -> list[Run]:
    """The cells' runs, from the store where it has them. Failed runs are tried again."""
    return _Grid(workers, folder, watcher or Watcher()).run(cells)


class _Grid:
    def __init__(self, workers: Workers, folder: Path, watcher: Watcher) -> None:
        self._workers, self._folder, self._watcher = workers, folder, watcher
        self._runs: dict[str, Run] = {}
        self._ready: list[tuple[tuple[int, ...], int, _Job]] = []
        self._running: dict[Future[Any], _Job] = {}
        self._arrival = itertools.count()

    def run(self, cells: Sequence[Cell]) -> list[Run]:
        self._sweep_partial_files()
        self._runs = {cell.info.id: run for cell in cells if (run := self._stored(cell))}
        self._watcher.planned(len(cells), len(self._runs))
        for run in self._runs.values():
            self._watcher.finished(run, fresh=False)
        for place, job in enumerate(self._jobs([c for c in cells if c.info.id not in self._runs])):
            self._queue(replace(job, rank=(place,)))
        while self._ready or self._running:
            while self._ready and len(self._running) < self._workers.slots():
                self._submit(heapq.heappop(self._ready)[-1])
            # The timeout lets a cluster's new workers be noticed.
            for future in wait(self._running, 5, FIRST_COMPLETED).done:
                self._collect(future)
        return [self._runs[cell.info.id] for cell in cells]

    def _stored(self, cell: Cell) -> Run | None:
        path = run_path(self._folder, cell.info.id)
        if not path.exists():
            return None
        try:
            run = load_run(path)
        except DamagedFile as error:
            warnings.warn(f"{error} That run is redone.", KtbenchWarning, stacklevel=2)
            return None
        return run if run.info.failure is None and run.info.id == cell.info.id else None

    def _jobs(self, cells: Sequence[Cell]) -> list[_Job]:
        groups: dict[tuple[Any, ...], list[Cell]] = defaultdict(list)
        for cell in cells:
            info = cell.info
            shared = (info.setup.key, info.fold, info.seed)
            if info.strategy.regime == "pooled":
                groups["pooled", *shared, info.strategy.key].append(cell)
            elif cell.idle_on_first_school and not checkpoint_path(self._folder, info.id).exists():
                groups["opening", *shared, info.order[0]].append(cell)
            else:
                groups["alone", info.id].append(cell)
        return [
            _Job(group, key[0] == "opening" and len(group) > 1) for key, group in groups.items()
        ]

    def _queue(self, job: _Job) -> None:
        # By rank, begun work goes before new work, and few checkpoints are in memory at once.
        heapq.heappush(self._ready, (job.rank, next(self._arrival), job))

    def _submit(self, job: _Job) -> None:
        cell = job.cells[0]
        if job.opens:
            future = self._workers.submit("ktbench.experiment.steps:open_school", cell)
        else:
            job.start = job.start or load_checkpoint(self._folder, cell.info.id)
            future = self._workers.submit("ktbench.experiment.steps:advance", cell, job.start)
        self._running[future] = job

    def _collect(self, future: Future[Any]) -> None:
        job = self._running.pop(future)
        try:
            result = self._workers.result(future)
        except WorkerLost:
            if job.deaths < _DEATHS_ALLOWED:
                warnings.warn("A worker died; its run is retried.", KtbenchWarning, stacklevel=2)
                self._queue(replace(job, deaths=job.deaths + 1))
                return
            result = None if job.opens else _killed(job.cells[0])
        if job.opens:
            for place, cell in enumerate(job.cells):
                self._queue(_Job([cell], start=result, rank=(*job.rank, place)))
        elif isinstance(result, Checkpoint):
            save_checkpoint(self._folder, result)
            done = (len(result.run.info.stages) - 1) / len(result.run.info.order)
            self._watcher.progressed(done - job.reported)
            self._queue(replace(job, start=result, reported=done))
        else:
            self._watcher.progressed(len(job.cells) - job.reported)
            for cell in job.cells:
                info = result.info.model_copy(update={"order": cell.info.order})
                self._finish(cell, replace(result, info=info))

    def _finish(self, cell: Cell, run: Run) -> None:
        # Another command may have finished this run meanwhile; a failure must not replace that.
        if run.info.failure is None or not (stored := self._stored(cell)):
            save_run(self._folder, run)
        else:
            run = stored
        checkpoint_path(self._folder, cell.info.id).unlink(missing_ok=True)
        self._runs[cell.info.id] = run
        self._watcher.finished(run, fresh=True)

    def _sweep_partial_files(self) -> None:
        """Remove what killed commands left half-written, but not what a live one is writing."""
        for path in self._folder.glob("*/.*.partial"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    path.unlink()


def _killed(cell: Cell) -> Run:
    update = {
        "failure": f"its worker died {_DEATHS_ALLOWED + 1} times, perhaps for lack of memory",
        "finished_at": datetime.now(UTC).isoformat(timespec="microseconds"),
    }
    return Run(cell.info.model_copy(update=update), {})
