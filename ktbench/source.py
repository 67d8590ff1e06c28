"""Hashing the code behind a result, so that a result of other code is never reused."""

import ast
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

from ktbench.files import digest

# The parts of ktbench that decide what a model learns. Readers and reports do not.
_OURS = (
    "ktbench.data.folds",
    "ktbench.data.history",
    "ktbench.data.vocabulary",
    "ktbench.data.windows",
    "ktbench.models",
    "ktbench.scenario",
    "ktbench.strategies",
    "ktbench.training",
)
_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]


def source_hash(roots: Iterable[ModuleType]) -> str:
    """Of these modules and the code that they import, short of other people's libraries."""
    sources: dict[str, str] = {}
    waiting = list(roots)
    packages = {module.__name__.partition(".")[0] for module in waiting} - {"avalanche"}
    while waiting:
        module = waiting.pop()
        if module.__name__ not in sources:
            sources[module.__name__] = source = _source(module)
            waiting += [each for each in _imports(module, source) if _counts(each, packages)]
    return digest(sorted(sources.values()))


def _source(module: ModuleType) -> str:
    try:
        return getattr(module, "__ktbench_source__", None) or inspect.getsource(module)
    except (OSError, TypeError):  # an empty or compiled module
        return ""


def _counts(module: ModuleType, packages: set[str]) -> bool:
    package, file = module.__name__.partition(".")[0], getattr(module, "__file__", None)
    if package == "ktbench":
        return module.__name__.startswith(_OURS)
    if package in packages or file is None:
        return file is not None
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not installed and not any(Path(file).is_relative_to(folder) for folder in _LIBRARIES)


def _imports(module: ModuleType, source: str) -> Iterator[ModuleType]:
    for node in ast.walk(ast.parse(source)):
        found: list[object] = []
        if isinstance(node, ast.Import):
            found = [sys.modules.get(alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            name = resolve_name("." * node.level + (node.module or ""), module.__package__)
            parent = sys.modules.get(name)
            values = [getattr(parent, alias.name, None) for alias in node.names]
            homes = [sys.modules.get(getattr(value, "__module__", "")) for value in values]
            found = [parent, *values, *homes]
        yield from (each for each in found if isinstance(each, ModuleType))
