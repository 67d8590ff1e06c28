"""One method of a strategy: finding its class, and checking its options."""

import contextlib
import inspect
import json
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from avalanche.core import BasePlugin
from avalanche.training import plugins as stock_plugins
from avalanche.training.templates import SupervisedTemplate

from ktbench.errors import KtbenchError, unknown_name
from ktbench.recipe import validated
from ktbench.training.method import Method, require_known_hooks
from ktbench.training.spec import METHODS, MethodSpec
from ktbench.training.stock import STOCK_PLUGINS, StockPlugin
from ktbench.training.user_file import describe, load_file

_SET_BY_TRAINER = frozenset(inspect.signature(SupervisedTemplate.__init__).parameters)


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


def load_part(spec: MethodSpec) -> Part:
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
