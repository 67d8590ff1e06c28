"""A benchmark's settings, from a TOML file and the user's changes to it."""

import re
import tomllib
import warnings
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from ktbench.errors import KtbenchError, KtbenchWarning, unknown_name
from ktbench.recipe import STRICT, Recipe, get_recipe, validated
from ktbench.training.spec import METHODS, parse_strategy
from ktbench.training.stock import stock_plugin_name

DEMO, ASSIST_2009 = "demo", "assist2009"
_LARGEST_FILE = 1_000_000
_SET_DIRECTLY = ("recipe", "split_seed", "min_students")


class Reading(BaseModel):
    """Arguments of `read_responses`."""

    model_config = STRICT
    columns: dict[str, str] | None = None
    dates: str | None = None
    encoding: str = "utf-8"


class Settings(BaseModel):
    """The keys of a benchmark file. docs/running.md explains them."""

    model_config = STRICT | ConfigDict(coerce_numbers_to_str=True)

    version: Literal[1] = 1
    name: str
    description: str = ""
    data: str | None = None
    read: Reading = Reading()
    schools: tuple[str, ...] | None = None
    min_students: int = Field(default=0, ge=0)
    strategies: tuple[str, ...] = Field(default=("naive", "ewc", "replay", "joint"), min_length=1)
    model: str = "sakt"
    recipe: str = "standard"
    orders: str = "given"
    folds: int = Field(default=5, ge=1)
    seeds: int = Field(default=1, ge=1)
    split_seed: int = 0
    set: dict[str, Any] = {}
    """Recipe settings, and a table of options per method."""

    @field_validator("orders")
    @classmethod
    def _known_orders(cls, orders: str) -> str:
        if not re.fullmatch(r"given|all|0*[1-9][0-9]*", orders):
            raise ValueError("it must be given, all or a positive number")
        return orders

    def full_recipe(self) -> Recipe:
        changes = {key: value for key, value in self.set.items() if not isinstance(value, dict)}
        if "name" in changes:
            raise KtbenchError("A recipe is chosen with recipe=NAME; its name cannot be set.")
        return get_recipe(self.recipe, **changes)

    def method_options(self) -> dict[str, dict[str, Any]]:
        return {key: value for key, value in self.set.items() if isinstance(value, dict)}

    def changed(self, changes: Mapping[str, Any] | None = None, /, **keys: Any) -> "Settings":
        """With the `keys` that are not None, and with `changes` as `--set` takes them."""
        values = self.model_dump() | {
            key: value for key, value in keys.items() if value is not None
        }
        for key, value in (changes or {}).items():
            method, dot, name = key.rpartition(".")
            if key in _SET_DIRECTLY:
                values[key] = value
            elif dot or isinstance(value, dict):
                method, options = (method, {name: value}) if dot else (key, value)
                method = stock_plugin_name(method) or method
                if not isinstance(values["set"].setdefault(method, {}), dict):
                    raise KtbenchError(f"{method} is a recipe setting, and has no options.")
                values["set"][method] |= options
            elif key in Settings.model_fields and key != "name":
                raise KtbenchError(f"{key} is not given through `set`: use --{key} or its own key.")
            else:
                values["set"][key] = value
        return validated(Settings, values, "setting")


def benchmark_names() -> list[str]:
    entries = files("ktbench.benchmarks").iterdir()
    return sorted(
        each.name.removesuffix(".toml") for each in entries if each.name.endswith(".toml")
    )


def load_settings(benchmark: str | Path) -> Settings:
    """A named benchmark, or a TOML file, whose paths count from its own folder."""
    if str(benchmark) in benchmark_names():
        text = (files("ktbench.benchmarks") / f"{benchmark}.toml").read_text("utf-8")
        return Settings(name=str(benchmark), **tomllib.loads(text))
    path = Path(benchmark)
    if path.suffix.lower() != ".toml":
        if path.is_file():
            raise KtbenchError(f"{path} is not a .toml benchmark. For a log, use --data {path}.")
        raise unknown_name("benchmark", str(benchmark), benchmark_names())
    settings = validated(Settings, {"name": path.stem, **_read_toml(path)}, f"key in {path}:")
    own_file = settings.data not in (None, DEMO, ASSIST_2009)
    return settings.changed(
        settings.set,
        set={},
        data=str(path.parent / Path(settings.data or "").expanduser()) if own_file else None,
        strategies=[_beside(path, strategy) for strategy in settings.strategies],
    )


def starting_settings(benchmark: str | Path | None, data: str | None) -> Settings:
    """With data and no benchmark, the standard recipe on that data; with neither, the demo."""
    if benchmark is None and data not in (None, DEMO):
        return Settings(name=Path(data or "").resolve().name.partition(".")[0] or "data", data=data)
    return load_settings(benchmark or DEMO).changed(data=data)


def with_user_changes(base: Settings, changes: Mapping[str, Any], **keys: Any) -> Settings:
    """As `Settings.changed`, refusing settings that would have no effect: likely typos.

    A file may also hold options for methods that do not run this time.
    """
    settings = base.changed(changes, **keys)
    running = {m.name for text in settings.strategies for m in parse_strategy(text).methods}
    typed, known = Settings(name="").changed(changes).method_options(), METHODS.names()
    for method in settings.method_options().keys() - running:
        if method in typed:
            raise unknown_name("method among this run's strategies:", method, running)
        if method not in known:
            if get_close_matches(method, running):
                raise unknown_name("method in [set]:", method, running)
            message = f"The options of {method!r} are unused: no such method runs."
            warnings.warn(message, KtbenchWarning, stacklevel=2)
    if "min_students" in changes and settings.schools is not None:
        raise KtbenchError("min_students chooses schools, but the schools are already named.")
    return settings


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise KtbenchError(f"{path} is over 1 MB, the limit for a benchmark file.")
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise KtbenchError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise KtbenchError(f"{path} is not UTF-8 text: save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise KtbenchError(f"{path} is not valid TOML: {error}.") from error


def _beside(path: Path, strategy: str) -> str:
    return re.sub(r"[^+]+\.py\b", lambda file: str(path.parent / file[0]), strategy)


def listed(text: str | Iterable[Any] | None) -> list[str] | None:
    """`a, b` as a list; None stays None."""
    if text is None:
        return None
    items = text.split(",") if isinstance(text, str) else text
    return [str(item).strip() for item in items if str(item).strip()]
