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
    "KtbenchWarning": "errors",
    # Data
    "ResponseTable": "data.table",
    "read_responses": "data.read",
    "simulate": "data.simulate",
    # Your own Avalanche loop
    "Recipe": "recipe",
    "get_recipe": "recipe",
    "make_benchmark": "scenario",
    "make_model": "models.build",
    "make_method": "training.strategy",
    "ResponseLoss": "training.criterion",
    "SchoolTrainer": "training.trainer",
    "SchoolScores": "evaluation.metrics",
    "ScoreMatrix": "evaluation.metrics",
    "WandbLogger": "reporting.wandb_logger",
    # Writing a method or a model
    "IGNORED": "data.windows",
    "KnowledgeTracer": "models.base",
    "log_odds": "models.base",
    "Method": "training.method",
    "option": "training.method",
    "Regulariser": "training.penalty",
    "QuadraticPull": "training.penalty",
    "PathRegulariser": "training.path",
    "Rehearsal": "training.buffer",
    "WindowBuffer": "training.buffer",
    "Curvature": "training.curvature",
    "fisher_diagonal": "training.importance",
    "output_sensitivity": "training.importance",
    "flat_gradient": "training.gradients",
    "set_gradient": "training.gradients",
    "check_strategy": "checks.suite",
    # Grids and their results
    "run_benchmark": "experiment.benchmark",
    "load_leaderboard": "reporting.leaderboard",
    # Handing a model on
    "learn": "handoff.learning",
    "load_model": "handoff.model",
    "TrainedModel": "handoff.model",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ktbench' has no attribute {name!r}")
    return getattr(import_module(f"ktbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
