"""Tiny made-up schools, and ways to learn and to forge their models."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import ktbench
from ktbench.cli.main import app
from ktbench.data.folds import TEST, split_students
from ktbench.files import read_arrays, write_arrays
from ktbench.handoff.model_file import KIND, VERSION

SMALL = {"epochs": 2, "width": 8, "window": 8}
TABLE = ktbench.simulate(3, 12, 20)


def log(school):
    """One of TABLE's schools as a user's log, with ids that are easy to find."""
    frame = TABLE.select([f"school-{school}"]).frame
    return pd.DataFrame(
        {
            "school_id": frame["school"].astype(str),
            "user_id": "pupil#" + frame["student"].astype(str),
            "problem_id": frame["problem"].astype(str),
            "skill_id": frame["skills"].astype(str).str.replace("\x1f", "_"),
            "correct": frame["correct"].astype("Int8"),
            "order_id": np.arange(len(frame)),
        }
    )


def begin(data=None, **options):
    options["settings"] = SMALL | options.get("settings", {})
    return ktbench.learn(log(1) if data is None else data, **options)


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def contents(path):
    header, arrays = read_arrays(Path(path), KIND, VERSION)
    return json.loads(header), arrays


def forged(source, target, change):
    """A copy with a valid checksum, after `change(header, arrays)`."""
    header, arrays = contents(source)
    change(header, arrays)
    write_arrays(target, KIND, VERSION, json.dumps(header), arrays)
    return target


def held_out_auroc(predictions, school):
    """By scikit-learn, on the students that `ktbench run --folds 1` tests."""
    students = sorted(set(predictions["user_id"]))
    split = split_students(school, students, fold=0, folds=1, split_seed=0, validation_share=0)
    tested = predictions[predictions["user_id"].isin(np.array(students)[split == TEST])]
    return roc_auc_score(tested["correct"].astype(int), tested["probability"])
