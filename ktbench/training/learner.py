"""One model under one strategy. The benchmark, the checks and the hand-off all train through it."""

import json
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor, nn

from ktbench.errors import KtbenchError
from ktbench.evaluation.scorer import Scorer
from ktbench.evaluation.scores import Scores
from ktbench.experiment.record import Cost
from ktbench.recipe import Recipe
from ktbench.scenario import SchoolExperience
from ktbench.training.carried import Carried, Lesson
from ktbench.training.hidden import (
    differences,
    learner_picture,
    survives_storage,
    trainer_attributes,
)
from ktbench.training.method import Method
from ktbench.training.monitor import Monitor
from ktbench.training.reachable import reachable, whole_arrays
from ktbench.training.strategy import Strategy


class _AlreadyTrained(SupervisedPlugin):
    """Stands in for the epochs of a school whose result is known."""

    def __init__(self, result: Carried) -> None:
        super().__init__()
        self._result = result

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        _load_weights(strategy.model, self._result)
        strategy.clock.train_iterations = self._result.values["steps"]


class Learner:
    def __init__(
        self, strategy: Strategy, model: nn.Module, recipe: Recipe, seed: int, device: str = "cpu"
    ) -> None:
        # A constructor that draws random numbers must draw the same ones each time.
        torch.default_generator.manual_seed(seed)
        self.methods = strategy.plugins()
        self.trainer = strategy.template(
            model=model,
            recipe=recipe,
            plugins=self.methods,
            seed=seed,
            device=device,
            **strategy.template_options,
        )
        self._plain = [p.name for p in strategy.parts if not issubclass(p.cls, Method)]
        self._strategy, self._when_new = strategy, learner_picture(self.trainer, self.methods)
        self._changed_globals: list[str] = []

    def learn(self, train: SchoolExperience, validation: SchoolExperience) -> Lesson:
        monitor = Monitor(validation, self.trainer.recipe.patience)
        steps_before = self.trainer.clock.train_iterations
        seconds = self._train(train, monitor)
        cost = Cost(
            seconds=seconds,
            steps=self.trainer.clock.train_iterations - steps_before,
            responses_seen=int(monitor.responses_seen),
            carried_bytes=self._carried_bytes(),
        )
        return Lesson(tuple(monitor.epochs), cost)

    def adopt(self, train: SchoolExperience, result: Carried, lesson: Lesson) -> Lesson:
        """Learn a first school from naive training's result, for methods that are idle there."""
        epochs, self.trainer.train_epochs = self.trainer.train_epochs, 0
        seconds = lesson.cost.seconds + self._train(train, _AlreadyTrained(result))
        self.trainer.train_epochs = epochs
        changes = {"seconds": seconds, "carried_bytes": self._carried_bytes()}
        return Lesson(lesson.epochs, lesson.cost.model_copy(update=changes))

    def _train(self, train: SchoolExperience, first_plugin: SupervisedPlugin) -> float:
        start = time.perf_counter()
        self.trainer.plugins.insert(0, first_plugin)
        self.trainer.train(train, eval_streams=[])
        self.trainer.plugins.remove(first_plugin)
        seconds = time.perf_counter() - start
        self._changed_globals = self._strategy.changed_globals()
        return seconds

    def score(
        self, experiences: Iterable[SchoolExperience]
    ) -> tuple[dict[str, Scores], dict[str, np.ndarray]]:
        for method in self.methods:
            method.before_eval(self.trainer)
        result = Scorer(model=self.trainer.model, device=self.trainer.device).score(experiences)
        for method in self.methods:
            method.after_eval(self.trainer)
        return result

    def hidden_state(self) -> list[str]:
        """What would be lost if this learner were rebuilt from `carried()`, in words."""
        if self._plain:
            return [f"{name} is not a ktbench.Method with a `state`" for name in self._plain]
        changed = differences(self._when_new, learner_picture(self.trainer, self.methods))
        return [f"{name} was changed" for name in changed + self._changed_globals] + [
            f"state[{key!r}] is neither a plain tensor nor plain JSON"
            for method in self.methods
            for key, value in method.state.items()
            if not isinstance(key, str) or not survives_storage(value)
        ]

    def carried(self) -> Carried:
        clock = self.trainer.clock
        named = {f"weights/{k}": v for k, v in self.trainer.model.state_dict().items()}
        named |= {"schools": clock.train_exp_counter, "steps": clock.train_iterations}
        for index, method in enumerate(self.methods):
            named |= {f"state/{index}/{key}": value for key, value in method.state.items()}
            named[f"keys/{index}"] = {
                key: isinstance(value, Tensor) and not value.is_cpu
                for key, value in method.state.items()
            }
        return Carried(
            {k: v.detach().cpu().numpy().copy() for k, v in named.items() if isinstance(v, Tensor)},
            json.loads(json.dumps({k: v for k, v in named.items() if not isinstance(v, Tensor)})),
        )

    def restore(self, carried: Carried) -> None:
        """Go on from `carried`, whose tables may have fewer rows than this model's."""
        _load_weights(self.trainer.model, carried)
        self.trainer.clock.train_exp_counter = carried.values["schools"]
        self.trainer.clock.train_iterations = carried.values["steps"]
        for index, method in enumerate(self.methods):
            state = carried.under(f"state/{index}/")
            method.state.clear()
            # A file keeps no order, and a sum over the state rounds by its order.
            for key, on_device in carried.values[f"keys/{index}"].items():
                value = state[key]
                if isinstance(value, np.ndarray):
                    value = torch.tensor(value, device=self.trainer.device if on_device else "cpu")
                method.state[key] = value

    def kept_objects(self) -> list[Any]:
        """All that the strategy keeps alive between schools, apart from the model."""
        trainer = self.trainer
        added = [v for k, v in vars(trainer).items() if k not in trainer_attributes()]
        model = (trainer.model, *trainer.model.parameters())
        return list(reachable([*trainer.plugins, *added], stop_at=(trainer, *model)))

    def _carried_bytes(self) -> int:
        return sum(array.nbytes for array in whole_arrays(self.kept_objects()))


def _load_weights(model: nn.Module, carried: Carried) -> None:
    stored, current = carried.under("weights/"), model.state_dict()
    for name, weight in current.items():
        array = stored.get(name)
        if array is None or array.shape[1:] != weight.shape[1:] or array.size > weight.numel():
            raise KtbenchError(f"The stored weights do not fit the model at {name!r}.")
        weight.view(-1)[: array.size] = torch.tensor(array).view(-1)
