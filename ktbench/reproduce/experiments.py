"""Every experiment of the paper, planned and run as one grid."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ktbench.data.table import ResponseTable
from ktbench.errors import KtbenchError
from ktbench.experiment.benchmark import require_writable
from ktbench.experiment.grid import Watcher, run_grid
from ktbench.experiment.plan import Say, load_table, plan_cells, prepare
from ktbench.experiment.record import Run
from ktbench.experiment.settings import Settings, load_settings
from ktbench.experiment.workers import start_workers
from ktbench.reproduce.paper import SCENARIO_2, SCENARIOS, SCHOOLS, STREAMS, Stream

RECIPES = ("paper", "standard")
SEQUENTIAL = ("naive", "ewc")
# Disjoint models ignore the order. This one starts with the largest school, and the first school
# is trained once for all strategies.
DISJOINT_STREAM = SCENARIO_2


def strategies_of(stream: Stream) -> tuple[str, ...]:
    """The grid trains joint once, and stores it under both scenarios."""
    joint = ("joint",) if stream in SCENARIOS else ()
    disjoint = ("disjoint",) if stream == DISJOINT_STREAM else ()
    return (*SEQUENTIAL, *joint, *disjoint)


def experiment_settings(changes: Mapping[str, Any] | None = None, **keys: Any) -> list[Settings]:
    """Each stream in each recipe, changed as by `Settings.changed`. The first has every school."""
    experiments = [
        load_settings(stream.benchmark).changed(
            changes, recipe=recipe, strategies=strategies_of(stream), **keys
        )
        for recipe in RECIPES
        for stream in STREAMS
    ]
    for settings in experiments:
        settings.full_recipe()  # A bad setting is refused before any download.
    return experiments


def paper_schools(settings: Settings, say: Say) -> ResponseTable:
    table = load_table(settings)
    if missing := [school for school in SCHOOLS if school not in table.schools]:
        raise KtbenchError(
            f"{table.name} has no school {' or '.join(missing)}. The paper's experiments need "
            f"the ASSISTments 2009 schools {', '.join(SCHOOLS)}. For other schools, use "
            "`ktbench run --data FILE`."
        )
    return prepare(settings, table, say)[0]


def run_experiments(
    experiments: list[Settings],
    table: ResponseTable,
    folder: Path,
    *,
    jobs: int | None = None,
    device: str = "auto",
    scheduler: str | None = None,
    watcher: Watcher | None = None,
) -> list[Run]:
    runs = sum(each.folds * each.seeds * len(each.strategies) for each in experiments)
    with start_workers(table, jobs, scheduler, runs) as workers:
        cells = [
            cell
            for settings in experiments
            for cell in plan_cells(settings, table, settings.schools or (), workers, device)
        ]
        require_writable(folder)
        # Fold by fold, slow and quick recipes alternate, and the estimate of the time left holds.
        cells.sort(key=lambda cell: cell.info.fold)
        return run_grid(cells, workers, folder, watcher)
