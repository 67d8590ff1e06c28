"""Turning a typed strategy into Avalanche plugins and a template."""

import contextlib
import inspect
import json
import sys
import warnings
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any, cast, get_args

from avalanche.core import BasePlugin
from avalanche.training import plugins as stock_plugins
from avalanche.training.templates import SupervisedTemplate

from ktbench.errors import KtbenchError, KtbenchWarning, unknown_name
from ktbench.experiment.record import MethodInfo, Regime, StrategyInfo
from ktbench.files import digest
from ktbench.recipe import validated
from ktbench.source import source_hash
from ktbench.training.hidden import differences, globals_picture
from ktbench.training.method import Method, require_known_hooks
from ktbench.training.spec import METHODS, MethodSpec, StrategySpec, parse_strategy
from ktbench.training.stock import STOCK_PLUGINS, StockPlugin
from ktbench.training.trainer import SchoolTrainer
from ktbench.training.user_file import describe, load_file

_SET_BY_TRAINER = frozenset(inspect.signature(SupervisedTemplate.__init__).parameters)
_REPLACED_BY_TRAINER = (
    "train_dataset_adaptation",
    "make_train_dataloader",
    "make_optimizer",
    "check_model_and_optimizer",
)


@dataclass(frozen=True)
class Part:
    """One method of a strategy: a `Method`, or a plain Avalanche plugin or template."""

    name: str
    cls: type
    options: dict[str, Any]
    file_hash: str | None = None
    """Of a user's file and its helpers, as they were loaded."""

    @property
    def classes(self) -> tuple[type, ...]:
        return self.cls, getattr(self.cls, "template", None) or self.cls

    @property
    def is_template(self) -> bool:
        return issubclass(self.cls, SupervisedTemplate)

    @property
    def stock(self) -> StockPlugin | None:
        return _stock(self.cls)

    @property
    def keeps_student_data(self) -> bool:
        if self.stock:
            return self.stock.keeps_student_data
        return bool(getattr(self.cls, "keeps_student_data", True))

    def plugin(self) -> Any:
        return self.cls(**self.options)


class Strategy:
    """The classes and options behind a `StrategySpec`, checked."""

    def __init__(self, spec: StrategySpec) -> None:
        self.label = spec.label
        self.parts = [_part(method) for method in spec.methods]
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


def _part(spec: MethodSpec) -> Part:
    cls = method_class(spec)
    for owner in (*cls.__mro__, *getattr(getattr(cls, "template", None), "__mro__", ())):
        if not owner.__module__.startswith(("avalanche.", "ktbench.training.")):
            require_known_hooks(owner)
    kind = f"{spec.name} option"
    file_hash = getattr(sys.modules[cls.__module__], "__ktbench_hash__", None)
    if issubclass(cls, Method):
        options = validated(cls.Options, spec.options, kind).model_dump()
        return Part(spec.name, cls, options, file_hash)
    options = plain_options(cls)
    for name, value in spec.options.items():
        if name not in options:
            raise unknown_name(kind, name, options)
        options[name] = _literal(value)
    if missing := [name for name, value in options.items() if value is inspect.Parameter.empty]:
        raise KtbenchError(f"{spec.name} needs an option, as in {spec.name}:{missing[0]}=VALUE.")
    return Part(spec.name, cls, options, file_hash)


def plain_options(cls: type) -> dict[str, Any]:
    """A plain plugin's or template's options are its constructor's, with their defaults."""
    defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(cls.__init__).parameters.items()  # type: ignore[misc]
        if name not in ("self", "recipe", "seed")
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        and not (issubclass(cls, SupervisedTemplate) and name in _SET_BY_TRAINER)
    }
    stock = _stock(cls)
    return defaults | (stock.defaults if stock else {})


def _stock(cls: type) -> StockPlugin | None:
    return STOCK_PLUGINS.get(cls.__name__) if cls.__module__.startswith("avalanche.") else None


def _literal(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError):
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    with contextlib.suppress(ValueError):
        return float(value)
    return value


def method_class(spec: MethodSpec) -> type:
    if spec.source is not None:
        return _class_in(load_file(spec.source, spec.path or spec.name), spec.path or spec.name)
    if spec.name not in METHODS.names():
        known = [name for name in dir(stock_plugins) if name.endswith("Plugin")]
        if spec.name not in known:
            raise unknown_name("Avalanche plugin", spec.name, known)
        return getattr(stock_plugins, spec.name)
    try:
        found = METHODS.load(spec.name)
    except KtbenchError:
        raise
    except Exception as error:
        raise KtbenchError(f"Cannot load the strategy {spec.name!r}: {describe(error)}") from error
    if isinstance(found, ModuleType):
        return _class_in(found, found.__name__)
    if not isinstance(found, type) or not {BasePlugin, SupervisedTemplate} & set(found.__mro__):
        raise KtbenchError(
            f"The entry point {spec.name!r} must name a ktbench.Method, an Avalanche plugin or "
            "template, or a module that defines one."
        )
    return found


def _class_in(module: ModuleType, where: str) -> type:
    defined = [
        each
        for each in vars(module).values()
        if isinstance(each, type) and each.__module__ == module.__name__
    ]
    for base in (Method, SupervisedTemplate, BasePlugin):
        classes = [each for each in defined if base in each.__mro__]
        leaves = {a for a in classes if not any(a in b.__mro__[1:] for b in classes)}
        if len(leaves) > 1:
            names = " and ".join(sorted(each.__name__ for each in leaves))
            raise KtbenchError(f"{where} defines {names}. Keep one method in a file.")
        if leaves:
            return leaves.pop()
    raise KtbenchError(f"{where} defines no ktbench.Method, Avalanche plugin or template.")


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
