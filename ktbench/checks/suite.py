"""Whether a method is sound: every check, in turn."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from ktbench.checks import access, behaviour
from ktbench.checks.trial import Failed, NotApplicable, Trial
from ktbench.models.build import MODELS
from ktbench.training.device import one_thread
from ktbench.training.spec import parse_strategy
from ktbench.training.user_file import describe


@dataclass(frozen=True)
class CheckResult:
    name: str
    outcome: Literal["passed", "failed", "not applicable", "skipped"]
    detail: str = ""
    """For a failure, what is wrong and what to do; otherwise why the check did not run."""


def _trains(trial: Trial) -> None:
    try:
        _ = trial.usual
    except FloatingPointError as error:
        raise Failed(
            f"It diverges: {error}. Lower its strength, and look for a division by zero."
        ) from error
    except Exception as error:
        try:
            access.with_open_streams(trial)
        except Exception:
            raise error from None
        raise Failed(
            f"It stops with {describe(error)}, unless experience.origin_stream leads to other "
            "schools or to the test students. Read strategy.experience alone."
        ) from error


TRAINS, DETERMINISTIC = "trains", "deterministic"
# Each check, and the one that must pass for it to mean anything.
CHECKS: dict[str, tuple[Callable[[Trial], None], str | None]] = {
    TRAINS: (_trains, None),
    DETERMINISTIC: (behaviour.is_deterministic, TRAINS),
    "differs from naive": (behaviour.differs_from_naive, TRAINS),
    "equals naive at strength 0": (behaviour.is_naive_at_strength_zero, DETERMINISTIC),
    "ignores padding": (behaviour.ignores_padding, DETERMINISTIC),
    "leaves dropout on": (behaviour.leaves_dropout_on, TRAINS),
    "resumes from its state": (behaviour.resumes, DETERMINISTIC),
    "is idle on the first school": (behaviour.idles_as_promised, DETERMINISTIC),
    "ignores test students": (access.ignores_test_students, DETERMINISTIC),
    "sees one school at a time": (access.sees_one_school, DETERMINISTIC),
    "keeps no student rows": (access.keeps_no_rows, TRAINS),
    "keeps to its buffer size": (access.keeps_to_its_size, TRAINS),
}


def check_strategy(strategy: str | Path, *, model: str = "sakt") -> list[CheckResult]:
    """Test a strategy, named as for `--strategies`, on small made-up schools.

    It is sound if no result has the outcome `failed`.
    """
    return list(check_results(str(strategy), model))


def check_results(strategy: str, model: str) -> Iterator[CheckResult]:
    spec = parse_strategy(strategy)
    MODELS.load(model)
    with contextlib.redirect_stdout(sys.stderr):
        trial = Trial(spec, model)
    trial.strategy.warn()
    passed: set[str | None] = {None}
    for name, (_, needs) in CHECKS.items():
        if needs not in passed:
            cause = needs if TRAINS in passed else TRAINS
            yield CheckResult(name, "skipped", f"It needs {cause!r} to pass.")
            continue
        result = run_check(name, trial)
        passed |= {name} if result.outcome == "passed" else set()
        yield result


def run_check(name: str, trial: Trial) -> CheckResult:
    # Avalanche's deprecation notices override filters, so they are recorded and dropped.
    with (
        one_thread(),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(record=True),
        contextlib.redirect_stdout(sys.stderr),
    ):
        try:
            CHECKS[name][0](trial)
        except NotApplicable as reason:
            return CheckResult(name, "not applicable", str(reason))
        except Failed as failure:
            return CheckResult(name, "failed", str(failure))
        except (Exception, SystemExit) as error:
            detail = f"It stops with {describe(error)}. Fix that, and check again."
            return CheckResult(name, "failed", detail)
    return CheckResult(name, "passed")
