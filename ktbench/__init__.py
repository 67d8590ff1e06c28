"""Continual knowledge tracing for Avalanche.

The names in `__all__` are the public API; every other module and name is private.
They load on first use, because importing Avalanche takes seconds.
"""

from importlib import import_module
from pathlib import Path
from typing import Any

__version__ = "0.1.0"

# In a checkout, strategies/ and benchmarks/ lie beside this package instead of inside it.
_checkout = Path(__file__).parent.parent
if not (Path(__file__).parent / "strategies").is_dir():
    __path__.append(str(_checkout))

_HOMES = {
    "KtbenchError": "errors",
    "ResponseTable": "data.table",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ktbench' has no attribute {name!r}")
    return getattr(import_module(f"ktbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
