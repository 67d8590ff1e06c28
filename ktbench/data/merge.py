"""From clean rows to answers: in time order, each once, each student in one school.

The frames here hold integer columns: codes for `school`, `student`, `problem` and `skills`,
and `order`, `correct` and `row`.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ktbench.data.sheet import counted
from ktbench.data.table import SKILL_SEPARATOR, UNANSWERED

_MOMENT = ["school", "student", "order"]


def in_time_order(rows: pd.DataFrame) -> pd.DataFrame:
    """Sorted by school, student and order; ties keep the file's order."""
    order = np.lexsort([rows[name].to_numpy() for name in reversed(_MOMENT)])
    return rows.take(order).reset_index(drop=True)


def merge_rows(
    rows: pd.DataFrame, skill_sets: list[str], exact: bool, notes: list[str]
) -> pd.DataFrame:
    """One row for each answer, with all its skills. New sets are appended to `skill_sets`.

    Rows of one answer agree in student, order, problem and result. Without an `exact` order
    that also describes a second attempt, so they must then be adjacent and differ in skill.
    """
    identity = [*_MOMENT, "problem", "correct"]
    follows = _like_previous(rows, _MOMENT if exact else identity)
    involved = follows | np.append(follows[1:], False)
    if not involved.any():
        return rows
    tied = rows.loc[involved, ["problem", "correct", "skills"]]
    tied["group"] = np.cumsum(~follows[involved])
    if exact:
        answer = tied.groupby(["group", "problem", "correct"], sort=False).ngroup()
    else:
        tied["attempt"] = tied.groupby(["group", "skills"], sort=False).cumcount()
        answer = tied.groupby(["group", "attempt"], sort=False).ngroup()
    tied["answer"] = answer
    duplicate = tied.duplicated(["answer", "skills"]).to_numpy()
    further = answer.duplicated().to_numpy()
    firsts = tied[~further]

    if count := int(duplicate.sum()):
        notes.append(
            f"Dropped {counted(count, 'duplicate row')}: same student, order, problem, skills "
            "and result as another."
        )
    if count := int((further & ~duplicate).sum()):
        notes.append(
            f"Merged {counted(count, 'row')} repeating an answer for a further skill into that "
            "answer: as a step of its own, such a row would give its result away."
        )
    if count := int(firsts.duplicated(["group", "problem"]).sum()):
        notes.append(
            f"Kept {counted(count, 'row')} with another's student, order and problem but a "
            "different result, as further attempts in file order."
            if exact
            else f"Kept {counted(count, 'row')} repeating the row before as further attempts: "
            "without an exact order they cannot be told from duplicates."
        )

    skills = rows["skills"].to_numpy(np.int32, copy=True)
    skills[firsts.index] = _united(tied[~duplicate], skill_sets)
    keep = np.ones(len(rows), bool)
    keep[tied.index[further]] = False
    return rows.assign(skills=skills)[keep].reset_index(drop=True)


def note_unmerged_skills(answers: pd.DataFrame, notes: list[str]) -> None:
    """Without an exact order, rows of one answer that are not adjacent stay apart: say so."""
    identity = [*_MOMENT, "problem", "correct"]
    repeats = answers[answers.duplicated(identity, keep=False)]
    if count := int(repeats.drop_duplicates([*identity, "skills"]).duplicated(identity).sum()):
        notes.append(
            f"Kept {counted(count, 'row')} repeating an earlier problem and result under another "
            "skill. If such rows are the same answer, they give its result away and inflate "
            "scores: merge them by naming an exact order with --column order=NAME."
        )


def _like_previous(rows: pd.DataFrame, names: list[str]) -> np.ndarray:
    same = np.arange(len(rows)) > 0
    for name in names:
        values = rows[name].to_numpy()
        same[1:] &= values[1:] == values[:-1]
    return same


def _united(tied: pd.DataFrame, skill_sets: list[str]) -> np.ndarray:
    """The code of the union of each answer's skills. Answers are numbered as they appear."""
    answer, skills = tied["answer"].to_numpy(), tied["skills"].to_numpy(np.int64)
    turn = tied.groupby("answer", sort=False).cumcount()
    united = skills[turn == 0]
    # Every answer's second row at once, then every third: Python sees distinct pairs only.
    for number, at in sorted(turn.groupby(turn).indices.items()):
        if number:
            known = len(skill_sets)
            pair, pairs = pd.factorize(united[answer[at]] * known + skills[at])
            for one, other in zip(*np.divmod(pairs, known), strict=True):
                both = SKILL_SEPARATOR.join((skill_sets[one], skill_sets[other]))
                skill_sets.append(
                    SKILL_SEPARATOR.join(sorted(set(both.split(SKILL_SEPARATOR)) - {""}))
                )
            united[answer[at]] = known + pair
    return united


def one_school_each(rows: pd.DataFrame, students: Sequence[str], notes: list[str]) -> pd.DataFrame:
    """Keep a student who is in several schools in one, drawn in proportion to their answers.

    The first or the busiest school would be simpler, but would empty some experiences when
    these are years. The draw depends on the student's id alone.
    """
    starts = np.flatnonzero(~_like_previous(rows, ["school", "student"]))
    sizes = np.diff(starts, append=len(rows))
    stays = pd.DataFrame({"student": rows["student"].to_numpy()[starts], "size": sizes})
    shared = stays[stays["student"].duplicated(keep=False)]
    if shared.empty:
        return rows
    by_student = shared.groupby("student")["size"]
    draws = {code: _fraction(students[code]) for code in shared["student"].unique()}
    drawn = shared["student"].map(draws) * by_student.transform("sum")
    end = by_student.cumsum()
    keep = np.ones(len(stays), bool)
    keep[shared.index] = (end - shared["size"] <= drawn) & (drawn < end)
    notes.append(
        f"Found {counted(len(draws), 'student')} in more than one school. So that nobody is "
        "trained on in one school and tested in another, each stays in one, drawn by id in "
        f"proportion to their answers there; dropped {counted(sizes[~keep].sum(), 'answer')} "
        "given elsewhere. If schools reuse ids for different people, pass "
        "--column student=school+NAME, with your student column as NAME."
    )
    return rows[np.repeat(keep, sizes)].reset_index(drop=True)


def _fraction(student: str) -> float:
    checksum = hashlib.sha256(f"school of {student}".encode()).digest()
    return int.from_bytes(checksum[:4]) / 2**32


def drop_skipped_questions(rows: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Keep unanswered rows only after a student's last answer."""
    answered = rows["correct"] != UNANSWERED
    answer_follows = answered[::-1].groupby(rows["student"][::-1], sort=False).cummax()[::-1]
    skipped = ~answered & answer_follows
    if count := int(skipped.sum()):
        notes.append(f"Dropped {counted(count, 'row')} with no result before a later answer.")
    return rows[~skipped].reset_index(drop=True)
