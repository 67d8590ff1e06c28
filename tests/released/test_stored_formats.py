"""Files as each released format version wrote them, from simulated data. Never write them anew."""

import json
from pathlib import Path

import pytest

import ktbench
from ktbench.experiment.settings import load_settings

every_version = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("version-*")), ids=lambda folder: folder.name
)


def expected(folder, key):
    return json.loads((folder / "expected.json").read_text())[key]


@every_version
def test_results_give_their_leaderboard(folder):
    board = ktbench.load_leaderboard(folder / "results").set_index("strategy")
    assert board["auroc"].to_dict() == pytest.approx(expected(folder, "auroc"))
    assert (board["auroc_low"] < board["auroc"]).all() and board["simulated"].all()


@every_version
def test_a_model_predicts_as_it_did_and_learns_another_school(folder):
    model = ktbench.load_model(folder / "model.ktb")
    every_eighth = model.predict(folder / "log.csv")["probability"].tolist()[::8]
    assert every_eighth == pytest.approx(expected(folder, "probability"), abs=1e-5)
    later = ktbench.learn(folder / "log.csv", schools=["school-3"], start=model)
    assert later.held_out["school"].tolist() == ["school-3"]
    assert later.predict(folder / "log.csv")["probability"].tolist()[::8] != every_eighth


@every_version
def test_a_benchmark_file_keeps_its_meaning(folder):
    settings = load_settings(folder / "benchmark.toml")
    assert (settings.folds, settings.seeds, settings.split_seed) == (2, 3, 4)
    assert list(settings.schools) == ["school-2", "school-1"] and settings.orders == "all"
    assert settings.full_recipe().width == 8
    assert settings.method_options()["ewc"] == {"strength": 3}
