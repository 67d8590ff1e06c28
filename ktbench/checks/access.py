"""Checks of what a method sees and keeps. Each returns, or raises `Failed` or `NotApplicable`."""

import numpy as np
import torch

from ktbench.checks.trial import ROUNDING, Failed, NotApplicable, Trial, with_windows
from ktbench.data.windows import IGNORED
from ktbench.errors import KtbenchError
from ktbench.training.learner import Learner

_SIZE_OPTIONS = ("size", "mem_size", "buffer_size", "memory_size", "capacity")
_SIZE_PER_SCHOOL = "patterns_per_experience"
# Far fewer windows than a school of the trial has.
_SMALL_BUFFER = 6


def with_open_streams(trial: Trial) -> Learner:
    """Trained as in a plain Avalanche loop, where `origin_stream` leads to the whole benchmark."""
    learner = trial.learner()
    for stage in range(len(trial.stages)):
        trial.predict(learner)
        learner.learn(trial.benchmark.train_stream[stage], trial.school(stage)[1])
    return learner


def sees_one_school(trial: Trial) -> None:
    if trial.strategy.regime == "pooled":
        raise NotApplicable("It pools the schools.")
    if not np.array_equal(trial.predict(with_open_streams(trial)), trial.usual.predictions[-1]):
        raise Failed(
            "It learns differently when experience.origin_stream leads to other schools and to "
            "the test students. Read strategy.experience alone; carry the rest in self.state."
        )


def ignores_test_students(trial: Trial) -> None:
    advice = "Remove the hooks that it leaves on the model, which also run during scoring."
    if any(found["test"] for found in trial.usual.sightings):
        raise Failed(f"It keeps test students' rows. {advice}")
    learner = trial.learner()
    others = list(trial.benchmark.validation_stream)
    for stage in range(len(trial.stages)):
        trial.predict(learner, others)
        learner.learn(*trial.school(stage))
    if np.abs(trial.predict(learner) - trial.usual.predictions[-1]).max() > ROUNDING:
        raise Failed(f"Its model depends on which students were scored earlier. {advice}")
    # The next step's input holds this step's answer.
    school = trial.benchmark.test_stream[0]
    early = torch.arange(school.y.shape[1]) < school.y.shape[1] // 4
    y = school.y.where(early, IGNORED)
    whole, cut = (
        trial.predict(learner, [with_windows(school, x, y)])
        for x in (school.x, school.x * early[:, None])
    )
    if np.abs(whole - cut).max() > ROUNDING:
        raise Failed(f"A prediction depends on later steps, which hold its answer. {advice}")


def keeps_no_rows(trial: Trial) -> None:
    if any(part.keeps_student_data for part in trial.strategy.parts):
        raise NotApplicable("It is listed as keeping student data.")
    for school, found in enumerate(trial.usual.sightings, start=1):
        if found:
            raise Failed(
                f"After school {school} it keeps rows of {found.total()} windows alive. Drop them "
                "from its state, attributes, globals and the model, and use self.scratch within a "
                "school; or declare keeps_student_data = True."
            )


def keeps_to_its_size(trial: Trial) -> None:
    parts = trial.strategy.parts
    changes, limit = [], 0
    for part in parts:
        names = [name for name in (*_SIZE_OPTIONS, _SIZE_PER_SCHOOL) if name in part.options]
        if part.keeps_student_data and not names:
            raise NotApplicable(f"{part.name} has no option named size.")
        changes.append({names[0]: _SMALL_BUFFER} if part.keeps_student_data else {})
        schools = len(trial.stages) if _SIZE_PER_SCHOOL in changes[-1] else 1
        limit += sum(changes[-1].values()) * schools
    if not limit:
        raise NotApplicable("It has no buffer.")
    try:
        learner = trial.learner(trial.with_options(changes))
    except KtbenchError:
        raise NotApplicable(f"Its size cannot be as small as {_SMALL_BUFFER}.") from None
    kept = max(found.total() for found in trial.run(learner, inspected=True).sightings)
    if kept > limit:
        raise Failed(
            f"With room for {limit} windows it keeps {kept} alive. A slice or a dataset's subset "
            "holds on to the whole school: copy the rows out, or use ktbench.WindowBuffer."
        )
