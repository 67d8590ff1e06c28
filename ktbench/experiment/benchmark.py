"""A whole benchmark, from settings to stored runs."""

import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ktbench.data.read import read_responses
from ktbench.data.table import ResponseTable
from ktbench.errors import KtbenchError, KtbenchWarning
from ktbench.experiment.grid import Watcher, run_grid
from ktbench.experiment.plan import Say, plan_cells, prepare, school_orders
from ktbench.experiment.record import Run
from ktbench.experiment.settings import Settings, listed, starting_settings, with_user_changes
from ktbench.experiment.workers import start_workers
from ktbench.reporting.leaderboard import build_leaderboards


def execute(
    settings: Settings,
    folder: Path,
    *,
    table: ResponseTable | None = None,
    jobs: int | None = None,
    device: str = "auto",
    scheduler: str | None = None,
    watcher: Watcher | None = None,
    say: Say = lambda message: None,
) -> list[Run]:
    table, schools = prepare(settings, table, say)
    orders = len(school_orders(schools, settings))
    runs = settings.folds * settings.seeds * orders * len(settings.strategies)
    with start_workers(table, jobs, scheduler, runs) as workers:
        cells = plan_cells(settings, table, schools, workers, device)
        require_writable(folder)
        return run_grid(cells, workers, folder, watcher)


def require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise KtbenchError(f"Cannot write results to {folder}: {error.strerror}.") from error


def run_benchmark(
    benchmark: str | Path | None = None,
    *,
    out: str | Path,
    data: ResponseTable | pd.DataFrame | str | Path | None = None,
    schools: Iterable[str | int] | None = None,
    strategies: Iterable[str] | None = None,
    model: str | None = None,
    orders: str | int | None = None,
    folds: int | None = None,
    seeds: int | None = None,
    settings: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    device: str = "auto",
    scheduler: str | None = None,
) -> pd.DataFrame:
    """What `ktbench run` does, with `settings` for its `--set`. Returns this grid's leaderboard."""
    data = read_responses(data) if isinstance(data, pd.DataFrame) else data
    table = data if isinstance(data, ResponseTable) else None
    source = table.name if table else None if data is None else str(data)
    chosen = with_user_changes(
        starting_settings(benchmark, source),
        settings or {},
        schools=listed(schools),
        strategies=listed(strategies),
        model=model,
        orders=orders,
        folds=folds,
        seeds=seeds,
    )
    notes: list[str] = []
    runs = execute(
        chosen,
        Path(out),
        table=table,
        jobs=jobs,
        device=device,
        scheduler=scheduler,
        say=notes.append,
    )
    failures = {f"{r.info.strategy.label} failed: {r.info.failure}" for r in runs if r.info.failure}
    for message in sorted(failures):
        warnings.warn(message, KtbenchWarning, stacklevel=2)
    board = build_leaderboards(runs)[0].records()
    board.attrs["data_notes"] = notes
    return board
