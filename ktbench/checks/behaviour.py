"""Checks of how a method trains. Each returns, or raises `Failed` or `NotApplicable`."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from avalanche.core import SupervisedPlugin
from torch import nn

from ktbench.checks.trial import NAIVE, ROUNDING, WINDOW, Failed, NotApplicable, Trial
from ktbench.errors import KtbenchError
from ktbench.training.method import Method
from ktbench.training.part import Part


def is_deterministic(trial: Trial) -> None:
    if gap := trial.usual.gap(trial.run()):
        raise Failed(
            f"Two runs with one seed differ by {gap:.2g}. Draw random numbers inside hooks, from "
            "the global generators of torch, NumPy or random, which are seeded for you. Keep "
            "nothing in files or in other modules: they outlive a run."
        )


def differs_from_naive(trial: Trial) -> None:
    parts = trial.strategy.parts
    if all(part.name == "naive" or part.options.get(_strength(part)) == 0 for part in parts):
        raise NotApplicable("It is naive, or has strength 0.")
    if trial.strategy.regime == "pooled":
        raise NotApplicable("It pools the schools, which naive does not.")
    if trial.usual.gap(trial.run(trial.learner(NAIVE))) <= ROUNDING:
        advice = [f"Avalanche's {p.name}: {p.stock.trouble}." for p in parts if p.stock] or [
            "See that the penalty reaches strategy.loss with its gradient, that remembered "
            "weights are copies (.detach().clone()), and that the default strength is large enough."
        ]
        raise Failed(" ".join(["Its predictions equal naive's, so it does nothing.", *advice]))


def is_naive_at_strength_zero(trial: Trial) -> None:
    strengths = [_strength(part) for part in trial.strategy.parts]
    if not any(strengths) or trial.strategy.regime != "sequential":
        raise NotApplicable("It has no option named strength, or is not sequential.")
    try:
        off = trial.learner(trial.with_options({name: 0} if name else {} for name in strengths))
    except KtbenchError:
        raise NotApplicable("Its strength cannot be 0.") from None
    # In a combination, the methods without a strength go on working.
    others = tuple(m for m, name in zip(trial.spec.methods, strengths, strict=True) if not name)
    plain = trial.learner(replace(trial.spec, methods=others) if others else NAIVE)
    if (gap := trial.run(off).gap(trial.run(plain))) > ROUNDING:
        raise Failed(
            f"At strength 0 its predictions still differ from naive's by {gap:.2g}. Multiply "
            "all that it changes by the strength, and leave the model and optimiser as they were."
        )


def _strength(part: Part) -> str:
    name = part.stock.strength if part.stock else "strength"
    return name if name and name in part.options else ""


class _Draws(SupervisedPlugin):
    """Records how far the random generators have moved."""

    def __init__(self) -> None:
        super().__init__()
        self.positions: list[Any] = []

    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        states = torch.get_rng_state().numpy(), *np.random.get_state()
        self.positions.append([np.asarray(state).tobytes() for state in states])

    after_training_exp = after_update


def ignores_padding(trial: Trial) -> None:
    traces, draws = [], []
    for padding in (0, WINDOW):
        # Dropout masks depend on the shape of a batch.
        learner = trial.learner(dropout=0, window=2 * WINDOW)
        draws.append(_Draws())
        learner.trainer.plugins.append(draws[-1])
        traces.append(trial.run(learner, padding=padding))
    if (gap := traces[0].gap(traces[1])) > ROUNDING:
        if any(a != b for a, b in zip(*(each.positions for each in draws), strict=False)):
            raise NotApplicable(
                "It draws random numbers for padding too, so the two runs cannot be compared."
            )
        raise Failed(
            f"More padding changes its predictions by {gap:.2g}. Sum over the steps where "
            "y != ktbench.IGNORED and divide by their number, instead of taking .mean()."
        )


class _Modes(SupervisedPlugin):
    """Records the schools on which a step ran without the recipe's dropout."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._layers = _layers_dropping(model)
        self.schools: list[int] = []

    def before_forward(self, strategy: Any, **kwargs: Any) -> None:
        if not strategy.model.training or _layers_dropping(strategy.model) < self._layers:
            self.schools.append(strategy.clock.train_exp_counter + 1)


def _layers_dropping(model: nn.Module) -> int:
    return sum(isinstance(m, nn.Dropout) and m.training and m.p > 0 for m in model.modules())


def leaves_dropout_on(trial: Trial) -> None:
    learner = trial.learner()
    modes = _Modes(learner.trainer.model)
    learner.trainer.plugins.append(modes)
    trial.run(learner)
    if modes.schools:
        raise Failed(
            f"It trains without dropout on school {modes.schools[0]}, unlike the methods that it "
            "is ranked against. Call strategy.model.train() after each strategy.model.eval()."
        )


def resumes(trial: Trial) -> None:
    if len(trial.stages) == 1:
        raise NotApplicable("It trains once, so there is nothing to resume.")
    if not all(issubclass(part.cls, Method) for part in trial.strategy.parts):
        raise NotApplicable(
            "Only a ktbench.Method has a state to save. An interrupted run starts again, and "
            "`ktbench learn` cannot hand it on."
        )
    advice = "Keep all that must reach the next school in self.state, as tensors or JSON values."
    if trial.usual.hidden_state:
        raise Failed(f"Saving would lose something: {trial.usual.hidden_state[0]}. {advice}")
    # Another seed overwrites whatever the first run left in globals or class attributes.
    trial.run(trial.learner(seed=1))
    for stage, carried in enumerate(trial.usual.carried[:-1], start=1):
        learner = trial.learner()
        learner.restore(carried)
        learner.learn(*trial.school(stage))
        if not np.array_equal(trial.predict(learner), trial.usual.predictions[stage]):
            raise Failed(f"Resumed after school {stage}, it gives other predictions. {advice}")


def idles_as_promised(trial: Trial) -> None:
    if not trial.strategy.idle_on_first_school or len(trial.stages) == 1:
        raise NotApplicable("It makes no such promise.")
    naive, learner = trial.learner(NAIVE), trial.learner()
    lesson = naive.learn(*trial.school(0))
    broken_promise = Failed(
        "A grid would give it naive's first school, but it acts or gathers something during "
        "that school. Set idle_on_first_school = False in its class."
    )
    try:
        learner.adopt(trial.school(0)[0], naive.carried(), lesson)
    except Exception as error:
        raise broken_promise from error
    for stage, expected in enumerate(trial.usual.predictions[:2]):
        if stage:
            learner.learn(*trial.school(stage))
        if not np.array_equal(trial.predict(learner), expected):
            raise broken_promise
