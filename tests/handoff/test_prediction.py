import io

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ktbench
from ktbench import KtbenchError
from ktbench.handoff import prediction
from tests.handoff.chains import SMALL, begin, log

COLUMNS = ["user_id", "problem_id", "skill_id", "correct"]
KNOWN = log(1)[["problem_id", "skill_id"]].drop_duplicates().head(4).to_numpy().tolist()
QUESTIONS = st.sampled_from([*KNOWN, ["new", "new skill"], ["untagged", ""]])
STUDENTS = st.tuples(
    st.lists(st.tuples(QUESTIONS, st.integers(0, 1)), max_size=18), st.lists(QUESTIONS, max_size=3)
).filter(any)


def rows_of(student, answers, questions=()):
    rows = [(student, *question, correct) for question, correct in answers]
    rows += [(student, *question, None) for question in questions]
    return pd.DataFrame(rows, columns=COLUMNS).astype({"correct": "Int8"})


def predicted(model, frame):
    return model.predict(frame.assign(order_id=range(len(frame))))["probability"].to_numpy()


@settings(max_examples=12)
@given(st.lists(STUDENTS, min_size=1, max_size=3), st.sampled_from([5, 1000]))
def test_each_row_is_scored_from_its_students_earlier_answers_alone(model, students, chunk):
    frames = [rows_of(f"s{number}", *student) for number, student in enumerate(students)]
    expected = []
    for answers, questions in students:
        expected += list(predicted(model, rows_of("s", answers))) if answers else []
        for question in questions:
            expected.append(predicted(model, rows_of("s", [*answers, (question, 1)]))[-1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prediction, "_ROWS_AT_ONCE", chunk)
        np.testing.assert_allclose(predicted(model, pd.concat(frames)), expected, atol=1e-6)


def test_an_answer_changes_only_later_predictions(model):
    answers = [(KNOWN[step % 4], step % 2) for step in range(12)]
    before = predicted(model, rows_of("s", answers))
    answers[5] = (answers[5][0], 0)
    after = predicted(model, rows_of("s", answers))
    np.testing.assert_array_equal(before[:6], after[:6])
    assert before[6] != after[6]


def test_rows_come_in_the_files_order_whatever_the_schools(model):
    data = pd.concat([log(2), log(1)], ignore_index=True)
    shuffled = data.sample(frac=1, random_state=0)
    result = model.predict(shuffled.drop(columns="school_id"))
    assert result["row"].tolist() == list(range(1, len(data) + 1))
    assert result[COLUMNS].to_numpy().tolist() == shuffled[COLUMNS].to_numpy().tolist()
    by_school = model.predict(ktbench.read_responses(data))["probability"]
    np.testing.assert_allclose(result["probability"], by_school[shuffled.index], atol=1e-6)


def test_unknown_problems_and_skills_are_neutral_and_counted(model):
    questions = [("x", "new"), ("y", "new"), ("y", "newer"), ("x", "")]
    result = model.predict(rows_of("s", [], questions).assign(order_id=range(4)))
    np.testing.assert_allclose(result["probability"], result["probability"][3], atol=1e-6)
    notes = " ".join(result.attrs["notes"])
    assert "2 problems, in 4 of 4 rows" in notes and "2 skills, in 3 of 4 rows" in notes
    assert "this log has none" in model.predict(log(1).drop(columns="skill_id")).attrs["notes"][-1]


def test_attention_equals_torchs_own(model):
    window, data = SMALL["window"], rows_of("7", [(KNOWN[s % 4], s % 2) for s in range(11)], KNOWN)
    block, inputs = model._network.blocks[0], []
    with block.register_forward_pre_hook(lambda _, pair: inputs.append(pair)):
        weights = model.attention(data, 7)
    assert weights["step"].max() == 12
    np.testing.assert_allclose(weights.groupby(["block", "head", "step"])["weight"].sum(), 1, 1e-5)
    for number, (exercises, interactions) in enumerate(inputs):
        query, key = (
            each[0].unflatten(-1, (block.heads, -1)).transpose(0, 1)
            for each in (block.query(exercises), block.key(interactions))
        )
        identity = torch.eye(window).expand(block.heads, -1, -1)
        expected = torch.nn.functional.scaled_dot_product_attention(
            query, key, identity, is_causal=True
        )
        part = weights[(weights["step"] - 1) // window == number]
        assert len(part)
        for row in part.itertuples():
            at = row.head - 1, (row.step - 1) % window, row.earlier_step % window
            assert row.weight == pytest.approx(expected[at].item(), abs=1e-6)
    assert len(inputs) == 2
    earlier = weights[weights["earlier_step"] > 0]
    assert (earlier["earlier_step"] < earlier["step"]).all()
    named = data["problem_id"][earlier["earlier_step"] - 1]
    assert earlier["earlier_problem_id"].tolist() == named.tolist()


def test_plot_shows_one_window_and_keeps_ids_as_text(model):
    data = rows_of("$\\x$", [((f"$\\p{step}$", "1"), step % 2) for step in range(11)])
    figure = model.plot_attention(data, "$\\x$", step=10)
    figure.savefig(io.BytesIO())
    axes = figure.axes[0]
    labels = [text.get_text() for text in axes.get_yticklabels()]
    assert labels == ["9: $\\p8$ ✗", "10: $\\p9$ ✓", "11: $\\p10$ ✗"]
    np.testing.assert_allclose(axes.images[0].get_array().mean(1), 1, 1e-5)
    model.plot_attention(data.head(1), "$\\x$").savefig(io.BytesIO())


def test_attention_needs_sakt_a_known_student_and_a_real_step(model):
    student = log(1)["user_id"][0]
    with pytest.raises(KtbenchError, match="has no attention"):
        begin(model="logistic").attention(log(1), student)
    with pytest.raises(KtbenchError, match="no student 'nobody'"):
        model.attention(log(1), "nobody")
    with pytest.raises(KtbenchError, match="not 0"):
        model.plot_attention(log(1), student, step=0)
