"""Running a user's strategy file, afresh each time so that no run sees another's globals."""

import importlib
import linecache
import sys
import traceback
from pathlib import Path
from types import ModuleType

from ktbench.errors import KtbenchError
from ktbench.files import digest
from ktbench.source import source_hash

_helpers_loaded: set[str] = set()


def load_file(source: str, path: str) -> ModuleType:
    """A new module from this text, with new copies of the helpers that lie beside `path`."""
    module = ModuleType(f"ktbench_user_{digest([source, path])}")
    vars(module).update(__file__=path, __ktbench_source__=source)
    sys.modules[module.__name__] = module
    # Tracebacks then show these lines, also on a worker that lacks the file.
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    folder = Path(path).parent
    while _helpers_loaded:
        sys.modules.pop(_helpers_loaded.pop(), None)
    callers_own = {name: sys.modules.pop(name) for name in _loaded_from(folder)}
    # Last, so that a helper never shadows a library.
    sys.path.append(str(folder))
    importlib.invalidate_caches()
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        vars(module)["__ktbench_hash__"] = source_hash([module])
    except (Exception, SystemExit) as error:
        raise KtbenchError(f"Cannot load {path}: {describe(error)}") from error
    finally:
        del sys.path[-1 - sys.path[::-1].index(str(folder))]
        _helpers_loaded.update(_loaded_from(folder) - callers_own.keys())
        sys.modules.update(callers_own)
    return module


def _loaded_from(folder: Path) -> set[str]:
    """The modules that were imported from the folder's files and packages."""
    tops = {each.stem for each in folder.glob("*") if each.stem not in ("ktbench", "__main__")}
    return {
        name
        for name, module in list(sys.modules.items())
        if (top := name.partition(".")[0]) in tops
        and str(getattr(module, "__file__", "")).startswith(str(folder / top))
    }


def describe(error: BaseException) -> str:
    """One line for an error, with its place in the user's own file if it passed through one."""
    text = str(error) if isinstance(error, KtbenchError) else f"{type(error).__name__}: {error}"
    places = [
        f" ({frame.f_code.co_filename.rpartition('/')[2]}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if "__ktbench_source__" in frame.f_globals
    ]
    return " ".join(text.split()) + "".join(places[-1:])
