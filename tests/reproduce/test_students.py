from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse, stats

from ktbench.reproduce.claims import claims_about_data
from ktbench.reproduce.students import Students, _jaccard, jackknife
from tests.reproduce.made_up_paper import simulated_schools

TABLE = simulated_schools()


def overlap(frame, one, other):
    a, b = (set(frame["problem"][frame["school"] == school]) for school in (one, other))
    return len(a & b) / len(a | b)


def test_overlap_and_its_interval_equal_a_slow_jackknife():
    def lead(frame):
        return overlap(frame, "1998", "5049") - overlap(frame, "1998", "5117")

    frame, variance = TABLE.frame, 0
    for _, rows in frame.groupby("school", observed=True):
        without = np.array([lead(frame[frame["student"] != each]) for each in set(rows["student"])])
        variance += 11 / 12 * ((without - without.mean()) ** 2).sum()
    found = Students(TABLE).closer("1998", to="5049", than="5117")
    assert found.value == pytest.approx(lead(frame))
    assert (found.low, found.high) == pytest.approx(
        stats.t.interval(0.95, 11, lead(frame), variance**0.5)
    )
    assert Students(TABLE).overlap("5117", "5049").value == overlap(frame, "5117", "5049")


def test_the_share_of_right_answers_has_the_students_t_interval():
    table = TABLE.rows(TABLE.frame.groupby("student", observed=True).cumcount().to_numpy() < 3)
    answers = table.select(["1998"]).frame.groupby("student", observed=True)["correct"]
    assert set(answers.size()) == {3}
    found = Students(table).share_right("1998")
    expected = stats.ttest_1samp(answers.mean(), 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(expected)


def test_equally_close_schools_are_rarely_called_different():
    rng = np.random.default_rng(0)
    popularity = rng.beta(0.3, 10, 300)

    def school():
        return sparse.csr_matrix(
            rng.random((12, 300)) < popularity * rng.lognormal(size=(12, 1)), dtype=int
        )

    def lead(totals):
        return _jaccard(totals["a"], totals["b"]) - _jaccard(totals["a"], totals["c"])

    found = [jackknife({name: school() for name in "abc"}, lead) for _ in range(200)]
    assert np.mean([each.excludes_zero for each in found]) <= 0.07


@pytest.mark.parametrize(
    ("apart", "share", "verdict"), [("5117", 0.3, "supported"), ("5049", 0.7, "contradicted")]
)
def test_claims_about_the_data_follow_what_was_planted(apart, share, verdict):
    frame = TABLE.frame
    problems = frame["problem"].astype(str) + np.where(frame["school"] == apart, "x", "")
    correct = (np.random.default_rng(0).random(len(frame)) < share).astype(np.int8)
    table = replace(TABLE, frame=frame.assign(problem=problems.astype("category"), correct=correct))
    assert [each.verdict for each in claims_about_data(Students(table))] == [verdict] * 2


def test_the_embedding_puts_schoolmates_together():
    points = Students(simulated_schools(20, 80)).embedding()
    centres = np.array([each.mean(axis=0) for each in points.values()])
    for place, each in enumerate(points.values()):
        nearest = np.linalg.norm(each[:, None] - centres, axis=2).argmin(axis=1)
        assert each.shape == (20, 2)
        assert np.mean(nearest == place) > 0.8
