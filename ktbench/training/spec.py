"""A strategy as the user types it, such as `ewc:strength=10+replay`. Imports no torch."""

import pkgutil
import re
import tokenize
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from ktbench.errors import KtbenchError, unknown_name
from ktbench.registry import Registry
from ktbench.training.stock import stock_plugin_name

_LARGEST_FILE = 1_000_000


def built_in_methods() -> dict[str, str]:
    modules = pkgutil.iter_modules(import_module("ktbench.strategies").__path__)
    return {each.name.replace("_", "-"): f"ktbench.strategies.{each.name}" for each in modules}


METHODS = Registry("strategy", "ktbench.strategies", built_in_methods)


@dataclass(frozen=True)
class MethodSpec:
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    path: str | None = None
    source: str | None = None
    """The text of a user's file, which travels to workers that cannot see the file."""


@dataclass(frozen=True)
class StrategySpec:
    label: str
    methods: tuple[MethodSpec, ...]

    def with_defaults(self, options: Mapping[str, Mapping[str, Any]]) -> "StrategySpec":
        """With options by method name; those typed in the strategy itself win."""
        methods = (
            replace(m, options={**options.get(m.name, {}), **m.options}) for m in self.methods
        )
        return replace(self, methods=tuple(methods))


def parse_strategy(text: str) -> StrategySpec:
    methods, labels = [], []
    # A plus may also stand in a file's path, or in a number such as 1e+3.
    whole = text.endswith(".py") and Path(text).is_file()
    for part in [text] if whole else re.split(r"(?<![0-9.][eE])\+|\+(?![0-9])", text):
        target, *settings = (piece.strip() for piece in re.split(r":(?=\s*\w+\s*=)", part))
        options = dict(split_setting(setting) for setting in settings)
        methods.append(replace(_method(target), options=options))
        labels.append(":".join([methods[-1].name, *(f"{k}={v}" for k, v in options.items())]))
    return StrategySpec("+".join(labels), tuple(methods))


def split_setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise KtbenchError(f"Expected KEY=VALUE, not {text!r}.")
    return key.strip(), value.strip()


def is_taken(name: str) -> bool:
    """Whether a leaderboard's row of this name is something else's."""
    return name in (*METHODS.names(), "running-average")


def _method(target: str) -> MethodSpec:
    if target.endswith(".py"):
        path = Path(target).expanduser()
        if is_taken(path.stem):
            raise KtbenchError(f"{path} has the name of the strategy {path.stem!r}: rename it.")
        return MethodSpec(path.stem, path=str(path.resolve()), source=_read_source(path))
    if target in METHODS.names():
        return MethodSpec(target)
    if stock := stock_plugin_name(target):
        return MethodSpec(stock)
    if ":" in target:
        raise KtbenchError(f"Cannot read {target!r}. Options are written as in ewc:strength=10.")
    files = [file.name for file in Path().glob("*.py") if file.stem == target]
    raise unknown_name("strategy", target, METHODS.names() + files)


def _read_source(path: Path) -> str:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise KtbenchError(f"{path} is over 1 MB, the limit for a strategy's file.")
        with tokenize.open(path) as file:
            return file.read()
    except OSError as error:
        raise KtbenchError(f"Cannot read the strategy {path}: {error.strerror}.") from error
    except (SyntaxError, UnicodeDecodeError) as error:
        raise KtbenchError(f"{path} is not UTF-8 text: save it as UTF-8.") from error
