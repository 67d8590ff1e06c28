"""Searching each method's options with Optuna, on validation students alone.

A search is deterministic and each of its runs is stored, so repeating it is resuming it.
"""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
import tomli_w
from optuna import distributions
from scipy.stats import qmc

from ktbench.errors import KtbenchError
from ktbench.experiment.benchmark import require_writable
from ktbench.experiment.grid import Watcher, run_grid
from ktbench.experiment.plan import Say, plan_cells, prepare, strategy_specs
from ktbench.experiment.record import Run
from ktbench.experiment.settings import ASSIST_2009, DEMO, Settings
from ktbench.experiment.workers import start_workers
from ktbench.files import write_atomically
from ktbench.training.spec import StrategySpec

# The defaults, then points spread evenly over the space; later trials follow the best so far.
_SPREAD_TRIALS = 7
_DIGITS = 2


@dataclass(frozen=True)
class Trial:
    options: dict[str, Any]
    """As `--set` takes them."""
    auroc: float | None
    """The mean final AUROC on validation students; None if a run failed."""


@dataclass
class Search:
    """One strategy's trials. The first has its defaults."""

    spec: StrategySpec
    space: dict[tuple[str, str], tuple[Any, Any]]
    trials: list[Trial] = field(default_factory=list)
    _study: optuna.Study = field(default_factory=lambda: optuna.create_study(direction="maximize"))

    def best(self) -> Trial | None:
        scored = (trial for trial in self.trials if trial.auroc is not None)
        return max(scored, key=lambda trial: trial.auroc or 0, default=None)

    def ask(self) -> dict[str, Any]:
        number = len(self.trials)
        names = {f"{method}.{name}": each for (method, name), each in self.space.items()}
        ranges = {name: _range(*each) for name, each in names.items()}
        if number == 0:
            self._study.enqueue_trial({name: default for name, (default, _) in names.items()})
        elif number < _SPREAD_TRIALS and ranges:
            # Sobol's first two points are a corner and the centre, where defaults tend to lie.
            (point,) = qmc.Sobol(len(ranges), scramble=False).fast_forward(number + 1).random()
            self._study.enqueue_trial(
                dict(zip(ranges, map(_at, ranges.values(), point), strict=True))
            )
        self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=number)
        with warnings.catch_warnings(action="ignore"):  # that a default lies outside its range
            self._asked = self._study.ask(ranges)
        self._options = {
            name: float(f"{value:.{_DIGITS}g}") if number and isinstance(value, float) else value
            for name, value in self._asked.params.items()
        }
        return self._options

    def tell(self, runs: Sequence[Run]) -> None:
        failed = any(run.info.failure for run in runs)
        scores = [] if failed else [run.info.summary()["auroc"] for run in runs]
        defined = [score for score in scores if score is not None]
        self.trials.append(Trial(self._options, fmean(defined) if defined else None))
        # A failure counts as the worst score, so that the search leaves that region.
        self._study.tell(self._asked, self.trials[-1].auroc or 0.0)


def _range(default: Any, space: Any) -> distributions.BaseDistribution:
    if isinstance(space, list):
        return distributions.CategoricalDistribution(list(dict.fromkeys([default, *space])))
    low, high = space
    if isinstance(default, int):
        return distributions.IntDistribution(low, high, log=low > 0)
    return distributions.FloatDistribution(low, high, log=low > 0)


def _at(space: Any, share: float) -> Any:
    """The value that lies `share` of the way through an Optuna distribution."""
    if isinstance(space, distributions.CategoricalDistribution):
        return space.choices[int(share * len(space.choices))]
    low, high = space.low, space.high
    value = low * (high / low) ** share if space.log else low + (high - low) * share
    return round(value) if isinstance(space, distributions.IntDistribution) else float(value)


def tune(
    settings: Settings,
    folder: Path,
    trials: int,
    *,
    jobs: int | None = None,
    device: str = "auto",
    scheduler: str | None = None,
    watcher: Watcher | None = None,
    say: Say = lambda message: None,
) -> list[Search]:
    """Give each strategy `trials` grids, and write the best options to `folder/tuned.toml`."""
    specs = strategy_specs(settings)
    _require_tunable(settings, specs)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    table, schools = prepare(settings, None, say)
    with start_workers(table, jobs, scheduler, settings.folds * len(specs)) as workers:
        searches = [
            Search(spec, workers.call("ktbench.experiment.steps:inspect_options", spec))
            for spec in specs
        ]
        require_writable(folder)
        for number in range(trials):
            say(f"Trial {number + 1} of {trials}")
            # A method with nothing to search keeps its defaults, whose runs are then stored.
            options = {name: value for each in searches for name, value in each.ask().items()}
            cells = plan_cells(
                settings.changed(options), table, schools, workers, device, "validation"
            )
            runs = run_grid(cells, workers, folder / "trials", watcher)
            for search in searches:
                search.tell([run for run in runs if run.info.strategy.label == search.spec.label])
    _write_tuned(settings, searches, folder / "tuned.toml")
    return searches


def _require_tunable(settings: Settings, specs: Sequence[StrategySpec]) -> None:
    if not settings.full_recipe().validation_share:
        raise KtbenchError("Tuning needs validation students: add --set validation_share=0.15.")
    name, count = Counter(m.name for spec in specs for m in spec.methods).most_common(1)[0]
    if count > 1:
        raise KtbenchError(f"{name} appears {count} times; tune it in one strategy at a time.")


def _write_tuned(settings: Settings, searches: Sequence[Search], path: Path) -> None:
    """A benchmark file that stands by itself, wherever it is run from."""
    for search in searches:
        best = search.best()
        settings = settings.changed({m.name: m.options for m in search.spec.methods})
        settings = settings.changed(best.options if best else {})
    own_file = settings.data not in (None, DEMO, ASSIST_2009)
    settings = settings.changed(
        data=str(Path(settings.data or "").resolve()) if own_file else None,
        strategies=["+".join(m.path or m.name for m in each.spec.methods) for each in searches],
        description=f"Options tuned on the validation students of {settings.name}",
    )
    keys = settings.model_dump(mode="json", exclude_none=True, exclude={"name"})
    write_atomically(path, tomli_w.dumps(keys).encode())
