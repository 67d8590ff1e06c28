"""One school's responses as the model's input, cut into windows.

A step of the input `x` holds the problem, the student's previous answer, the history features
and then one slot per skill. It never holds its own answer, which is in `y` alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ktbench.data.history import FEATURES, history_features, running_average
from ktbench.data.table import UNANSWERED, ResponseTable
from ktbench.data.vocabulary import Vocabulary, split_skills
from ktbench.errors import KtbenchError

PROBLEM = 0
PREVIOUS_ANSWER = 1
HISTORY = slice(2, 2 + len(FEATURES))
SKILLS = slice(HISTORY.stop, None)
IGNORED = -100
MOST_SKILLS = 32


@dataclass(frozen=True, eq=False)
class SchoolSteps:
    """A school's N responses in the table's order."""

    school: str
    students: list[str]
    student: np.ndarray
    """[N] positions in `students`."""
    x: np.ndarray
    """[N, columns] float32."""
    correct: np.ndarray
    running_average: np.ndarray

    def windows(self, keep: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """x [W, length, columns] and y [W, length] of the students whose responses `keep` marks.

        Each window holds one student, padded at the end; reading them in turn gives the
        responses in their order.
        """
        student = self.student[keep]
        position = (np.arange(len(student)) - np.searchsorted(student, student)) % length
        window = np.cumsum(position == 0) - 1
        count = int(np.sum(position == 0))
        x = np.zeros((count, length, self.x.shape[1]), np.float32)
        y = np.full((count, length), IGNORED, np.int64)
        x[window, position] = self.x[keep]
        y[window, position] = np.where(self.correct == UNANSWERED, IGNORED, self.correct)[keep]
        return x, y


def school_steps(table: ResponseTable, vocabulary: Vocabulary) -> Iterator[SchoolSteps]:
    """Each school in turn, so that only one school's features are being built at a time."""
    frame = table.frame
    school, student, problem, skill_set = (
        frame[column].cat.codes.to_numpy() for column in ("school", "student", "problem", "skills")
    )
    problem_numbers = vocabulary.problem_numbers(frame["problem"].cat.categories)
    skill_codes, skill_numbers = _skill_slots(table, vocabulary)
    bounds = np.searchsorted(school, np.arange(len(table.schools) + 1))
    for name, start, stop in zip(table.schools, bounds[:-1], bounds[1:], strict=True):
        rows = slice(start, stop)
        codes, who = np.unique(student[rows], return_inverse=True)
        correct = frame["correct"].to_numpy()[rows]
        answer = np.where(correct == UNANSWERED, 0, 2 * correct - 1)
        sets = skill_set[rows]
        x = np.empty((len(who), SKILLS.start + skill_numbers.shape[1]), np.float32)
        x[:, PROBLEM] = problem_numbers[problem[rows]]
        x[:, PREVIOUS_ANSWER] = np.roll(answer, 1) * (np.diff(who, prepend=-1) == 0)
        x[:, HISTORY] = history_features(
            who, problem[rows].astype(np.int64), sets, skill_codes[sets], answer
        )
        x[:, SKILLS] = skill_numbers[sets]
        students = list(frame["student"].cat.categories[codes])
        yield SchoolSteps(name, students, who, x, correct, running_average(who, answer))


def _skill_slots(table: ResponseTable, vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
    """Each skill set as a row of slots, twice: by the table's own codes and by vocabulary.

    The codes keep the histories of skills that the vocabulary lacks apart from each other.
    """
    skill_sets = [split_skills(text) for text in table.frame["skills"].cat.categories]
    slots = max(1, *map(len, skill_sets))
    if slots > MOST_SKILLS:
        raise KtbenchError(
            f"An answer in {table.name} has {slots} skills; the limit is {MOST_SKILLS}."
        )
    listed = [skill for skills in skill_sets for skill in skills]
    used = np.arange(slots) < np.array([len(skills) for skills in skill_sets])[:, None]
    codes, numbers = np.zeros((2, *used.shape), np.int64)
    codes[used] = np.unique(listed, return_inverse=True)[1] + 1
    numbers[used] = vocabulary.skill_numbers(listed)
    return codes, numbers
