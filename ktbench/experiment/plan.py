"""From settings to the list of runs, checking everything before any training."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ktbench.data.folds import fewest_students, require_enough_students, school_order
from ktbench.data.read import read_responses
from ktbench.data.simulate import simulate
from ktbench.data.table import ResponseTable
from ktbench.errors import KtbenchError, unknown_name
from ktbench.experiment.record import DataSource, RunInfo, Setup
from ktbench.experiment.settings import ASSIST_2009, DEMO, Reading, Settings
from ktbench.experiment.workers import Workers
from ktbench.training.spec import StrategySpec, parse_strategy

Say = Callable[[str], None]
MOST_SCHOOLS = 500
MOST_RUNS = 100_000
_MOST_NAMED = 12


@dataclass(frozen=True)
class Cell:
    """A run to be made. `info` has no results yet."""

    info: RunInfo
    strategy: StrategySpec
    idle_on_first_school: bool
    device: str


def load_table(settings: Settings) -> ResponseTable:
    if settings.data is None:
        raise KtbenchError(f"{settings.name} names no data: pass a log with --data FILE.")
    if settings.data == DEMO:
        if settings.read != Reading():
            raise KtbenchError("demo is simulated, so options for reading a log do not apply.")
        return simulate()
    if settings.data == ASSIST_2009:
        from ktbench.data.download import official_file

        return read_responses(official_file(), **settings.read.model_dump())
    return read_responses(settings.data, **settings.read.model_dump())


def choose_schools(table: ResponseTable, settings: Settings, say: Say) -> list[str]:
    """The schools in their given order: as named, or else all that are large enough."""
    students = dict(table.summary()[["school", "students"]].to_numpy())
    if settings.schools is not None:
        schools = school_order(settings.schools)
        for school in schools:
            if school not in students:
                raise unknown_name(f"school in {table.name}:", school, students)
            require_enough_students(school, students[school], settings.folds)
    else:
        fewest = max(settings.min_students, fewest_students(settings.folds))
        schools = sorted((s for s in students if students[s] >= fewest), key=lambda s: (len(s), s))
        small = [school for school in students if students[school] < fewest]
        if not schools:
            raise KtbenchError(
                f"Every school in {table.name} is too small: {fewest} students are needed, and "
                f"the largest has {max(students.values())}."
            )
        if small:
            named = ", ".join(small[:_MOST_NAMED]) + (", ..." if len(small) > _MOST_NAMED else "")
            say(f"Left out {len(small)} of the schools, with under {fewest} students: {named}")
    if len(schools) > MOST_SCHOOLS:
        raise KtbenchError(
            f"{len(schools)} schools are too many: each is scored after every other, and the "
            f"limit is {MOST_SCHOOLS}. Choose some with --schools or --set min_students=N."
        )
    return schools


def strategy_specs(settings: Settings) -> list[StrategySpec]:
    specs = [parse_strategy(text) for text in settings.strategies]
    label, count = Counter(spec.label for spec in specs).most_common(1)[0]
    if count > 1:
        raise KtbenchError(f"The strategy {label!r} is listed {count} times.")
    return [spec.with_defaults(settings.method_options()) for spec in specs]


def school_orders(schools: Sequence[str], settings: Settings) -> list[tuple[str, ...]]:
    """The given order first. Asking for more orders keeps those of a smaller number."""
    possible = math.factorial(len(schools))
    wanted = {"given": 1, "all": possible}.get(settings.orders) or int(settings.orders)
    if wanted > possible:
        raise KtbenchError(f"{len(schools)} schools have only {possible} orders, not {wanted}.")
    if wanted * settings.folds * settings.seeds * len(settings.strategies) > MOST_RUNS:
        raise KtbenchError(
            f"That is over {MOST_RUNS:,} runs, the limit for a grid. Ask for fewer orders "
            "(--orders N), folds or seeds."
        )
    if settings.orders == "all":
        return list(itertools.permutations(schools))
    orders, shuffler = {tuple(schools): None}, random.Random(settings.split_seed)
    while len(orders) < wanted:
        orders[tuple(sorted(schools, key=lambda _: shuffler.random()))] = None
    return list(orders)


def plan_cells(
    settings: Settings,
    table: ResponseTable,
    schools: Sequence[str],
    workers: Workers,
    device: str,
    scored_on: Literal["test", "validation"] = "test",
) -> list[Cell]:
    """Every run of the grid, fold by fold, so that a worker keeps using one fold's windows."""
    specs, recipe = strategy_specs(settings), settings.full_recipe()
    orders = school_orders(schools, settings)
    # A worker loads the methods and sees the device; this process never imports torch.
    found = workers.call("ktbench.experiment.steps:inspect_grid", specs, settings.model, device)
    table = table.select(schools)
    setup = Setup(
        data=DataSource(
            name=table.name,
            fingerprint=table.fingerprint,
            simulated=table.simulated,
            official=table.official,
            caveat=table.caveat,
        ),
        schools=tuple(sorted(schools)),
        folds=settings.folds,
        split_seed=settings.split_seed,
        model=settings.model,
        model_source=found["model_source"],
        recipe=recipe.model_dump(mode="json"),
        scored_on=scored_on,
    )
    cells = []
    for fold, seed, order in itertools.product(range(setup.folds), range(settings.seeds), orders):
        for spec, (strategy, idle) in zip(specs, found["strategies"], strict=True):
            info = RunInfo(
                benchmark=settings.name,
                setup=setup,
                strategy=strategy,
                order=order,
                fold=fold,
                seed=seed,
                versions={},
                finished_at="",
            )
            cells.append(Cell(info, spec, idle, found["device"]))
    return cells


def prepare(
    settings: Settings, table: ResponseTable | None, say: Say
) -> tuple[ResponseTable, list[str]]:
    """The table of the schools that take part, and their order, after the quick checks."""
    settings.full_recipe()
    strategy_specs(settings)
    table = table or load_table(settings)
    for note in (*table.notes, *filter(None, [table.caveat])):
        say(note)
    schools = choose_schools(table, settings, say)
    school_orders(schools, settings)
    return replace(table.select(schools), notes=()), schools
