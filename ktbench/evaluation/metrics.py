"""Avalanche metric plugins that score responses, pooled over each school."""

from typing import Any

import numpy as np
import torch
from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from torch import Tensor

from ktbench.data.windows import IGNORED
from ktbench.evaluation import matrix as matrices
from ktbench.evaluation.scores import Scores, score
from ktbench.models.base import log_odds

_AVERAGED = ("auroc", "auprc", "auprc_wrong", "accuracy", "log_loss", "base_rate")


class SchoolScores(PluginMetric[dict[str, Scores]]):
    """Every score of each evaluated school, and their means over the schools of the call.

    Emits names such as `auroc/eval_phase/test_stream/Exp000` and `auroc/eval_phase/test_stream`,
    with None for a score that is undefined. `result()` and `probabilities` hold the latest
    `eval` call alone, by school.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self._scores: dict[str, Scores] = {}
        self.probabilities: dict[str, np.ndarray] = {}
        self._batches: list[tuple[Tensor, Tensor]] = []
        self._stream = ""

    def result(self) -> dict[str, Scores]:
        return dict(self._scores)

    def before_eval(self, strategy: Any) -> None:
        self.reset()

    def after_eval_iteration(self, strategy: Any) -> None:
        self._batches.append((strategy.mb_y.flatten(), log_odds(strategy.mb_output).flatten()))

    def after_eval_exp(self, strategy: Any) -> list[MetricValue]:
        if not self._batches:
            return []
        y, logits = (torch.cat(part).cpu() for part in zip(*self._batches, strict=True))
        self._batches = []
        experience, real = strategy.experience, y != IGNORED
        # In double precision, so that equal logits stay tied wherever they stand in the array.
        probability = logits[real].double().sigmoid().float().numpy()
        scores = score(y[real].numpy(), probability)
        self._scores[experience.school] = scores
        self.probabilities[experience.school] = probability
        self._stream = experience.origin_stream.name
        return self._values(
            strategy, scores.model_dump(), f"/Exp{experience.current_experience:03}"
        )

    def after_eval(self, strategy: Any) -> list[MetricValue]:
        if not self._scores:
            return []
        means = {name: matrices.mean_of_defined(self._row(name)) for name in _AVERAGED}
        return self._values(strategy, means)

    def _row(self, name: str) -> np.ndarray:
        return np.array([getattr(scores, name) for scores in self._scores.values()], dtype=float)

    def _values(self, strategy: Any, values: dict[str, Any], suffix: str = "") -> list[MetricValue]:
        where = f"eval_phase/{self._stream}_stream{suffix}"
        step = strategy.clock.train_iterations
        return [MetricValue(self, f"{name}/{where}", value, step) for name, value in values.items()]


class ScoreMatrix(SchoolScores):
    """`SchoolScores`, and the AUROC of every test school after each school that was learned.

    Evaluate the whole test stream before training and after each school. Each such call also
    emits `forgetting`, `backward_transfer` and `forward_transfer` over the schools learned so
    far; one that needs a skipped evaluation is None.
    """

    def __init__(self) -> None:
        super().__init__()
        self._learned: list[str] = []
        self._rows: dict[int, dict[str, float | None]] = {}

    def after_training_exp(self, strategy: Any) -> None:
        self._learned.append(strategy.experience.school)

    def after_eval(self, strategy: Any) -> list[MetricValue]:
        values = super().after_eval(strategy)
        # An evaluation in the middle of a school belongs to no stage.
        if self._stream != "test" or strategy._eval_streams is not None:
            return values
        row = self._rows.setdefault(len(self._learned), {})
        row |= {school: scores.auroc for school, scores in self._scores.items()}
        matrix = self.matrix()
        measures = (matrices.forgetting, matrices.backward_transfer, matrices.forward_transfer)
        return values + self._values(strategy, {each.__name__: each(matrix) for each in measures})

    def matrix(self) -> np.ndarray:
        """[1 + schools learned, schools learned], with row 0 before training; NaN if unknown."""
        stages = [self._rows.get(stage, {}) for stage in range(len(self._learned) + 1)]
        return np.array([[row.get(school) for school in self._learned] for row in stages], float)
