"""A strategy on three small made-up schools, in the variations that the checks compare."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from avalanche.benchmarks import EagerCLStream
from torch import Tensor
from torch.nn import functional

from ktbench.checks.rows import Sighting, find_rows, mark_responses
from ktbench.data.simulate import simulate
from ktbench.data.windows import IGNORED
from ktbench.models.build import make_model
from ktbench.recipe import get_recipe
from ktbench.scenario import SchoolExperience, alone, make_benchmark
from ktbench.training.carried import Carried
from ktbench.training.learner import Learner
from ktbench.training.spec import StrategySpec, parse_strategy
from ktbench.training.strategy import Strategy

WINDOW = 32
RECIPE = get_recipe(
    window=WINDOW, width=8, heads=2, dropout=0.2, batch_size=6, epochs=2, patience=2
)
NAIVE = parse_strategy("naive:rate=1")
# Predictions closer than this differ by rounding alone.
ROUNDING = 2e-5


class Failed(Exception):
    """What is wrong with the method, and what to do about it."""


class NotApplicable(Exception):
    """Why a check says nothing about this method."""


@dataclass
class Trace:
    """What a run left after each school."""

    predictions: list[np.ndarray] = field(default_factory=list)
    carried: list[Carried] = field(default_factory=list)
    hidden_state: list[str] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)

    def gap(self, other: "Trace") -> float:
        """The largest difference between the two runs' predictions."""
        return float(np.abs(np.array(self.predictions) - np.array(other.predictions)).max())


class Trial:
    def __init__(self, spec: StrategySpec, model: str) -> None:
        self.spec, self.strategy, self._model = spec, Strategy(spec), model
        self.benchmark = make_benchmark(simulate(3, 12, 40), recipe=RECIPE)
        mark_responses(self.benchmark)
        pooled = self.strategy.regime == "pooled"
        self.stages = [[0, 1, 2]] if pooled else [[0], [1], [2]]

    @cached_property
    def usual(self) -> Trace:
        """The run that a benchmark would make."""
        return self.run(inspected=True)

    def with_options(self, options: Iterable[Mapping[str, Any]]) -> StrategySpec:
        """The strategy, with some options of each of its methods changed."""
        pairs = zip(self.spec.methods, options, strict=True)
        methods = (replace(each, options={**each.options, **changes}) for each, changes in pairs)
        return replace(self.spec, methods=tuple(methods))

    def learner(self, spec: StrategySpec | None = None, seed: int = 0, **settings: Any) -> Learner:
        recipe = get_recipe(RECIPE, **settings)
        model = make_model(self.benchmark.vocabulary, self._model, recipe, seed=seed)
        return Learner(Strategy(spec or self.spec), model, recipe, seed)

    def school(self, stage: int, padding: int = 0) -> tuple[SchoolExperience, SchoolExperience]:
        """A stage's training and validation students, cut off from the rest of the benchmark."""
        train, validation = (
            alone([stream[place] for place in self.stages[stage]], stage)
            for stream in (self.benchmark.train_stream, self.benchmark.validation_stream)
        )
        x = functional.pad(train.x, (0, 0, 0, padding))
        y = functional.pad(train.y, (0, padding), value=IGNORED)
        return with_windows(train, x, y), validation

    def predict(self, learner: Learner, students: list[Any] | None = None) -> np.ndarray:
        _, probabilities = learner.score(students or self.benchmark.test_stream)
        return np.concatenate(list(probabilities.values()))

    def run(
        self, learner: Learner | None = None, *, padding: int = 0, inspected: bool = False
    ) -> Trace:
        trace, learner = Trace(), learner or self.learner()
        self.predict(learner)
        for stage in range(len(self.stages)):
            learner.learn(*self.school(stage, padding))
            trace.predictions.append(self.predict(learner))
            if not np.isfinite(trace.predictions[-1]).all():
                raise FloatingPointError(f"predictions are NaN after school {stage + 1}")
            if inspected:
                trace.sightings.append(find_rows(learner, self.benchmark))
                trace.hidden_state = trace.hidden_state or learner.hidden_state()
                trace.carried += [] if trace.hidden_state else [learner.carried()]
        return trace


def with_windows(school: SchoolExperience, x: Tensor, y: Tensor) -> SchoolExperience:
    changed = SchoolExperience(school.school, x, y)
    EagerCLStream(school.origin_stream.name, [changed])
    changed.current_experience = school.current_experience
    return changed
