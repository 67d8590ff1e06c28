"""What a worker does for a grid: it takes one run a school further."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from platform import python_version
from typing import Any

from ktbench import __version__
from ktbench.data.table import ResponseTable
from ktbench.errors import KtbenchError
from ktbench.experiment.checkpoint import Checkpoint
from ktbench.experiment.plan import MOST_RUNS, Cell
from ktbench.experiment.record import Run, Stage
from ktbench.models.build import MODELS, make_model
from ktbench.recipe import Recipe
from ktbench.scenario import SchoolBenchmark, alone, make_benchmark
from ktbench.source import source_hash
from ktbench.training.carried import Carried, Lesson
from ktbench.training.device import resolve_device
from ktbench.training.learner import Learner
from ktbench.training.method import Method, search_spaces
from ktbench.training.spec import StrategySpec, parse_strategy
from ktbench.training.strategy import Strategy
from ktbench.training.user_file import describe

Opening = tuple[Carried, Lesson]
"""The first school, trained naively."""
# Predictions of every stage grow with the square of the number of schools.
_MOST_SCHOOLS_WITH_ALL_STAGES = 16
_FOLDS_KEPT = 2
_folds: dict[tuple[str, int], SchoolBenchmark] = {}


def get_ready(table: ResponseTable) -> None:
    """Nothing: importing this module is the work."""


def inspect_grid(
    table: ResponseTable, specs: Sequence[StrategySpec], model: str, device: str
) -> dict[str, Any]:
    """Load and check what a grid names."""
    strategies = [Strategy(spec) for spec in specs]
    for strategy in strategies:
        strategy.warn()
        try:
            strategy.plugins()
        except Exception as error:
            raise KtbenchError(f"Cannot create {strategy.label}: {describe(error)}") from error
    return {
        "strategies": [(each.info(), each.idle_on_first_school) for each in strategies],
        "model_source": model_source(model),
        "device": resolve_device(device),
    }


def inspect_options(
    table: ResponseTable, spec: StrategySpec
) -> dict[tuple[str, str], tuple[Any, Any]]:
    """By method and option, the default and the search space of each that `spec` leaves open."""
    return {
        (part.name, name): (part.options[name], space.values)
        for part, typed in zip(Strategy(spec).parts, spec.methods, strict=True)
        if issubclass(part.cls, Method)
        for name, space in search_spaces(part.cls).items()
        if name not in typed.options
    }


@cache
def model_source(model: str) -> str:
    builder = MODELS.load(model)
    return source_hash([sys.modules[builder.__module__], sys.modules[__name__]])


class Course:
    """A cell's learner beside its fold of the data."""

    def __init__(self, table: ResponseTable, cell: Cell, spec: StrategySpec | None = None) -> None:
        self._info = info = cell.info
        strategy = Strategy(spec or cell.strategy)
        same_method = spec is not None or strategy.info() == info.strategy
        if not same_method or model_source(info.setup.model) != info.setup.model_source:
            raise KtbenchError("the code changed during the grid, or differs between workers")
        recipe = Recipe.model_validate(info.setup.recipe)
        self.benchmark = _fold(table, cell, recipe)
        # Folds that shared their luck would look more certain than they are.
        seed = info.seed + info.fold * MOST_RUNS
        model = make_model(self.benchmark.vocabulary, info.setup.model, recipe, seed=seed)
        self.learner = Learner(strategy, model, recipe, seed, cell.device)
        pooled = strategy.regime == "pooled"
        self.stages = [info.setup.schools] if pooled else [(school,) for school in info.order]

    def learn(self, stage: int, opening: Opening | None = None) -> Lesson:
        """Learn the schools of `stages[stage]`, shown nothing of the others."""
        places = [self._info.setup.schools.index(school) for school in self.stages[stage]]
        train, validation = (
            alone([stream[place] for place in places], stage)
            for stream in (self.benchmark.train_stream, self.benchmark.validation_stream)
        )
        if opening and stage == 0:
            return self.learner.adopt(train, *opening)
        return self.learner.learn(train, validation)

    def scored(self, run: Run, learned: tuple[str, ...]) -> Run:
        """`run` with one more stage: every school's test scores as of now."""
        info, stage = run.info, len(run.info.stages)
        scores, probabilities = self.learner.score(self.benchmark.streams[info.setup.scored_on])
        scored = info.model_copy(
            update={"stages": (*info.stages, Stage(learned=learned, scores=scores))}
        )
        if info.setup.scored_on != "test":
            return Run(scored, {})
        separate = info.strategy.regime == "separate"
        final = learned if separate else scores if stage == len(self.stages) else ()
        predictions = dict(run.predictions)
        for school in scores if len(scores) <= _MOST_SCHOOLS_WITH_ALL_STAGES else final:
            earlier = predictions.get(school) or self.benchmark._test_responses[school]
            by_stage = {**earlier.probability, stage: probabilities[school]}
            predictions[school] = replace(earlier, probability=by_stage)
        return Run(scored, predictions)


def _fold(table: ResponseTable, cell: Cell, recipe: Recipe) -> SchoolBenchmark:
    setup, fold = cell.info.setup, cell.info.fold
    benchmark = _folds.pop((setup.key, fold), None)
    if len(_folds) >= _FOLDS_KEPT:
        del _folds[next(iter(_folds))]
    _folds[setup.key, fold] = benchmark or make_benchmark(
        table,
        setup.schools,
        recipe=recipe,
        fold=fold,
        folds=setup.folds,
        split_seed=setup.split_seed,
    )
    return _folds[setup.key, fold]


def open_school(table: ResponseTable, cell: Cell) -> Opening | None:
    """None if it fails: each run then meets the failure, and reports it, itself."""
    try:
        course = Course(table, cell, parse_strategy("naive"))
        lesson = course.learn(0)
    except Exception:
        return None
    return course.learner.carried(), lesson


def advance(
    table: ResponseTable, cell: Cell, start: Checkpoint | Opening | None
) -> Checkpoint | Run:
    """Learn the next school, and further ones for as long as the state cannot be stored."""
    run = start.run if isinstance(start, Checkpoint) else Run(cell.info, {})
    try:
        course = Course(table, cell)
        if isinstance(start, Checkpoint):
            course.learner.restore(start.carried)
        else:
            run = course.scored(run, ())
        for stage in range(len(run.info.stages) - 1, len(course.stages)):
            lesson = course.learn(stage, None if isinstance(start, Checkpoint) else start)
            run = course.scored(_with_lesson(run, lesson), course.stages[stage])
            if stage + 1 < len(course.stages) and not course.learner.hidden_state():
                return Checkpoint(run, course.learner.carried())
    except FloatingPointError as error:
        return _ended(Run(run.info, {}), f"diverged: {error}")
    except (Exception, SystemExit) as error:
        return _ended(Run(run.info, {}), describe(error))
    return _ended(run, None)


def _with_lesson(run: Run, lesson: Lesson) -> Run:
    update = {"epochs": run.info.epochs + lesson.epochs, "cost": run.info.cost.then(lesson.cost)}
    return replace(run, info=run.info.model_copy(update=update))


def _ended(run: Run, failure: str | None) -> Run:
    now = datetime.now(UTC).isoformat(timespec="microseconds")
    update = {"failure": failure, "finished_at": now, "versions": library_versions()}
    return replace(run, info=run.info.model_copy(update=update))


@cache
def library_versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("avalanche-lib", "torch", "numpy", "pandas")}
    return {"ktbench": __version__, "python": python_version(), **libraries}
