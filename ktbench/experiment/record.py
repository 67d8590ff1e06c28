"""What one finished or failed run leaves behind. Reports read nothing else."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, JsonValue

from ktbench.evaluation import matrix as matrices
from ktbench.evaluation.scores import Scores
from ktbench.files import digest

Regime = Literal["sequential", "pooled", "separate"]
"""One model learns school after school; one model learns all at once; or each has its own."""


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class DataSource(_Stored):
    name: str
    fingerprint: str
    """Of the schools that take part, not of the whole file."""
    simulated: bool
    official: str | None
    caveat: str | None


class Setup(_Stored):
    """What runs must share to be ranked in one table."""

    data: DataSource
    schools: tuple[str, ...]
    """Sorted."""
    folds: int
    split_seed: int
    model: str
    model_source: str
    """A hash of the model's code."""
    recipe: dict[str, JsonValue]
    """Every setting of the recipe, its `name` among them."""
    scored_on: Literal["test", "validation"] = "test"
    """Tuning scores validation students alone, and stores no predictions."""

    def comparable_part(self) -> dict[str, JsonValue]:
        """The setup less what only describes it, such as the data file's name."""
        return {**self.model_dump(mode="json"), "data": self.data.fingerprint}

    @cached_property
    def key(self) -> str:
        return digest(self.comparable_part())


class MethodInfo(_Stored):
    name: str
    options: dict[str, JsonValue]
    source: str
    """A hash of the method's code."""


class StrategyInfo(_Stored):
    label: str
    """As typed: `ewc`, `ewc:strength=10` or `ewc+replay`."""
    methods: tuple[MethodInfo, ...]
    regime: Regime
    keeps_student_data: bool

    @cached_property
    def key(self) -> str:
        """Runs of one label with other options or code have another key, and another row."""
        return digest(self.model_dump(mode="json"))


class Stage(_Stored):
    """Every school's test scores after learning `learned`, which is empty before training."""

    learned: tuple[str, ...]
    scores: dict[str, Scores]


class Epoch(_Stored):
    stage: int
    """The index of the stage that this epoch leads to."""
    epoch: int
    train_loss: float
    validation_loss: float | None
    validation_auroc: float | None


class Cost(_Stored):
    seconds: float = 0.0
    """Spent training, the strategy's own work included; scoring test students is left out."""
    steps: int = 0
    responses_seen: int = 0
    carried_bytes: int = 0
    """The most that was carried from one school to the next, besides the weights."""

    def then(self, later: "Cost") -> "Cost":
        return Cost(
            seconds=self.seconds + later.seconds,
            steps=self.steps + later.steps,
            responses_seen=self.responses_seen + later.responses_seen,
            carried_bytes=max(self.carried_bytes, later.carried_bytes),
        )


class RunInfo(_Stored):
    """A run without its predictions. Nothing here is at student level."""

    benchmark: str
    setup: Setup
    strategy: StrategyInfo
    order: tuple[str, ...]
    """A pooled run ignores the order: it is trained once and stored under each order."""
    fold: int
    seed: int
    versions: dict[str, str]
    finished_at: str
    """ISO 8601, UTC."""
    failure: str | None = None
    """Why the run failed. A failed run has only the stages that it reached."""
    stages: tuple[Stage, ...] = ()
    """Before training, then one per school; a pooled run has one for all schools."""
    epochs: tuple[Epoch, ...] = ()
    cost: Cost = Cost()

    @property
    def id(self) -> str:
        return digest([self.setup.key, self.strategy.key, self.order, self.fold, self.seed])

    def matrix(self, metric: str = "auroc") -> np.ndarray:
        """[stages, schools in the order learned], NaN where undefined."""
        rows = [[getattr(stage.scores[s], metric) for s in self.order] for stage in self.stages]
        return np.array(rows, dtype=float)

    def final_stage(self, school: str) -> int:
        """The stage whose model serves `school` in the end."""
        if self.strategy.regime == "separate":
            return self.order.index(school) + 1
        return len(self.stages) - 1

    def final_scores(self) -> dict[str, Scores]:
        return {s: self.stages[self.final_stage(s)].scores[s] for s in self.order}

    def summary(self) -> dict[str, float | None]:
        """A finished run's headline scores: means over schools, and AUROC along the stream."""
        final = self.final_scores().values()
        columns = {
            metric: np.array([getattr(scores, metric) for scores in final], dtype=float)
            for metric in ("auroc", "auprc", "auprc_wrong", "accuracy", "log_loss", "base_rate")
        }
        summary = {metric: matrices.mean_of_defined(row) for metric, row in columns.items()}
        summary["worst_auroc"] = min((s.auroc for s in final if s.auroc is not None), default=None)
        sequential = self.strategy.regime == "sequential"
        matrix = self.matrix()
        for measure in (matrices.forgetting, matrices.backward_transfer, matrices.forward_transfer):
            summary[measure.__name__] = measure(matrix) if sequential else None
        return summary


@dataclass(frozen=True, eq=False)
class Predictions:
    """One school's N test responses, in an order that all runs on a fold share."""

    student: np.ndarray
    """[N] int32: a number for each of the school's students, the same in every fold. Not an id."""
    correct: np.ndarray
    """[N] int8."""
    running_average: np.ndarray
    """[N] float32: the student's smoothed share of earlier right answers, the floor."""
    probability: dict[int, np.ndarray]
    """[N] float32 by stage: all stages of a stream of up to 16 schools, else the final one."""


@dataclass(frozen=True, eq=False)
class Run:
    info: RunInfo
    predictions: dict[str, Predictions]
    """By school; empty for a failed run."""

    def final_probability(self, school: str) -> np.ndarray:
        return self.predictions[school].probability[self.info.final_stage(school)]
