"""Hashing the code behind a result, so that a result of other code is never reused."""

import ast
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

from ktbench.files import digest

# The parts of ktbench that decide what a model learns. Readers and reports do not.
_OURS = (
    "ktbench.data.folds",
    "ktbench.data.history",
    "ktbench.data.vocabulary",
    "ktbench.data.windows",
    "ktbench.evaluation.metrics",
    "ktbench.evaluation.scorer",
    "ktbench.evaluation.scores",
    "ktbench.models",
    "ktbench.scenario",
    "ktbench.strategies",
    "ktbench.training",
)
_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_sources: WeakKeyDictionary[ModuleType, str] = WeakKeyDictionary()


def source_hash(roots: Iterable[ModuleType]) -> str:
    """Of these modules and the code that they import, short of other people's libraries."""
    return digest(sorted(_source(module) for module in own_modules(roots)))


def own_modules(roots: Iterable[ModuleType]) -> list[ModuleType]:
    """These modules, and what they import of their own packages, of loose files and of ktbench."""
    found: dict[str, ModuleType] = {}
    waiting = list(roots)
    packages = {module.__name__.partition(".")[0] for module in waiting} - {"avalanche"}
    while waiting:
        module = waiting.pop()
        if module.__name__ not in found:
            found[module.__name__] = module
            waiting += [each for each in _imports(module) if _counts(each, packages)]
    return list(found.values())


def _source(module: ModuleType) -> str:
    """As first read, since the file may be edited while the old code goes on running."""
    if module not in _sources:
        try:
            text = vars(module).get("__ktbench_source__") or inspect.getsource(module)
        except (OSError, TypeError):  # an empty or compiled module
            text = ""
        _sources[module] = text
    return _sources[module]


def _counts(module: ModuleType, packages: set[str]) -> bool:
    package, file = module.__name__.partition(".")[0], getattr(module, "__file__", None)
    if package == "ktbench":
        return module.__name__.startswith(_OURS)
    if package in packages or file is None:
        return file is not None
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not installed and not any(Path(file).is_relative_to(folder) for folder in _LIBRARIES)


def _imports(module: ModuleType) -> Iterator[ModuleType]:
    for name, level, attribute in _imported_names(_source(module)):
        if level and not module.__package__:
            continue
        parent = sys.modules.get(resolve_name("." * level + name, module.__package__))
        value = getattr(parent, attribute, None)
        home = sys.modules.get(getattr(value, "__module__", ""))
        yield from (each for each in (parent, value, home) if isinstance(each, ModuleType))


@cache
def _imported_names(source: str) -> list[tuple[str, int, str]]:
    """Each as its module, how many dots lead that, and the name taken from it if there is one."""
    names = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                names += [(alias.name, 0, "") for alias in node.names]
            case ast.ImportFrom():
                names += [(node.module or "", node.level, alias.name) for alias in node.names]
            case ast.Attribute(value=ast.Name(id="ktbench")):
                names.append(("ktbench", 0, node.attr))
    return names
