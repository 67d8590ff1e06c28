"""Turning a typed strategy into Avalanche plugins and a template."""

import json
import sys
import warnings
from functools import cache
from typing import Any, cast, get_args

from avalanche.training.templates import SupervisedTemplate

from ktbench.errors import KtbenchError, KtbenchWarning, unknown_name
from ktbench.experiment.record import MethodInfo, Regime, StrategyInfo
from ktbench.files import digest
from ktbench.source import source_hash
from ktbench.training.hidden import differences, globals_picture
from ktbench.training.method import Method
from ktbench.training.part import Part, load_part
from ktbench.training.spec import StrategySpec, parse_strategy
from ktbench.training.trainer import SchoolTrainer

_REPLACED_BY_TRAINER = (
    "train_dataset_adaptation",
    "make_train_dataloader",
    "make_optimizer",
    "check_model_and_optimizer",
)


class Strategy:
    """The classes and options behind a `StrategySpec`, checked."""

    def __init__(self, spec: StrategySpec) -> None:
        self.label = spec.label
        self.parts = [load_part(method) for method in spec.methods]
        regimes: set[Any] = {getattr(part.cls, "regime", "sequential") for part in self.parts}
        if len(regimes) > 1:
            raise KtbenchError(
                f"{spec.label} combines methods that take the schools differently: "
                f"{' and '.join(sorted(regimes))}."
            )
        (regime,) = regimes
        if regime not in get_args(Regime):
            raise unknown_name(f"regime of {spec.label}:", str(regime), get_args(Regime))
        self.regime = cast(Regime, regime)
        self.template, self.template_options = self._template()
        self.idle_on_first_school = self.template is SchoolTrainer and all(
            # A promise is not inherited: a subclass may do anything.
            vars(part.cls).get("idle_on_first_school", False)
            for part in self.parts
        )
        self._globals = [
            globals_picture(part.classes) if part.file_hash else _globals_when_loaded(part.classes)
            for part in self.parts
        ]

    def changed_globals(self) -> list[str]:
        """The globals and class attributes in which the methods have put something.

        A user's file is loaded afresh for each run. Installed code is not, so there it is an error.
        """
        changed = []
        for part, then in zip(self.parts, self._globals, strict=True):
            names = differences(then, globals_picture(part.classes))
            if names and not part.file_hash:
                raise KtbenchError(
                    f"{part.name} changes {names[0]}, which would carry one fold's students into "
                    "another. Keep it in self.state."
                )
            changed += names
        return changed

    def plugins(self) -> list[Any]:
        """New ones each time: a reused plugin would leak one run into the next."""
        return [part.plugin() for part in self.parts if not part.is_template]

    def info(self) -> StrategyInfo:
        methods = (
            MethodInfo(
                name=part.name,
                options=json.loads(json.dumps(part.options, default=repr)),
                source=_source_of(part),
            )
            for part in self.parts
        )
        return StrategyInfo(
            label=self.label,
            methods=tuple(methods),
            regime=self.regime,
            keeps_student_data=any(part.keeps_student_data for part in self.parts),
        )

    def warn(self) -> None:
        for part in self.parts:
            messages = []
            if part.stock:
                messages.append(f"Avalanche's {part.name} is not sound here: {part.stock.trouble}.")
            elif not hasattr(part.cls, "keeps_student_data"):
                messages.append(
                    f"{part.name} does not set keeps_student_data, so it is listed as keeping some."
                )
            if not part.stock and (hooks := _unused_scoring_code(part)):
                messages.append(
                    f"{part.name} defines {hooks[0]}, which is never called: methods do not see "
                    "the students scored. Only before_eval and after_eval run."
                )
            for message in messages:
                warnings.warn(message, KtbenchWarning, stacklevel=2)

    def _template(self) -> tuple[type[SchoolTrainer], dict[str, Any]]:
        own = [(part.cls, part.options) for part in self.parts if part.is_template]
        own += [(t, {}) for part in self.parts if (t := getattr(part.cls, "template", None))]
        if len(own) > 1:
            raise KtbenchError(f"{self.label} combines two templates, and a run has one.")
        template, options = own[0] if own else (SchoolTrainer, {})
        if issubclass(template, SchoolTrainer):
            return template, options
        for name in _REPLACED_BY_TRAINER:
            if getattr(template, name) is not getattr(SupervisedTemplate, name):
                raise KtbenchError(
                    f"{template.__name__} overrides {name}, which the recipe also decides. "
                    "Subclass ktbench.SchoolTrainer to change it."
                )
        if clash := options.keys() & {"rate", "responses"}:
            raise KtbenchError(f"The trainer has its own {min(clash)!r}: rename that option.")

        # Avalanche would refuse the template's options on their way through SchoolTrainer.
        def with_options(trainer: Any, **kwargs: Any) -> None:
            template.__init__(trainer, **kwargs, **options)

        configured = type(template.__name__, (template,), {"__init__": with_options})
        return type(template.__name__, (SchoolTrainer, configured), {}), {}


def make_method(name: str, /, **options: Any) -> Any:
    """A new plugin for a `SchoolTrainer`, by the name or file that `--strategies` takes."""
    spec = parse_strategy(name)
    strategy = Strategy(spec.with_defaults({method.name: options for method in spec.methods}))
    if len(strategy.parts) > 1 or strategy.template is not SchoolTrainer:
        raise KtbenchError(f"{name} is not a single plugin.")
    if strategy.regime == "pooled":
        raise KtbenchError(f"{name} pools the schools: use Avalanche's JointTraining in a loop.")
    strategy.warn()
    return strategy.plugins()[0]


def _source_of(part: Part) -> str:
    bases = (base for each in part.classes for base in each.__mro__)
    ours = {base.__module__ for base in bases if base.__module__.startswith("ktbench.")}
    modules = [sys.modules[name] for name in ours | {each.__module__ for each in part.classes}]
    installed = [module for module in modules if "__ktbench_hash__" not in vars(module)]
    return digest([source_hash(installed), part.file_hash])


@cache
def _globals_when_loaded(classes: tuple[type, ...]) -> dict[str, Any]:
    return globals_picture(classes)


def _unused_scoring_code(part: Part) -> list[str]:
    base = SupervisedTemplate if part.is_template else Method
    names = (
        name for name in dir(base) if "_eval_" in name and name.startswith(("before", "after"))
    )
    return [
        name
        for name in (("eval", "eval_epoch") if part.is_template else names)
        if getattr(part.cls, name, getattr(base, name)) is not getattr(base, name)
    ]
