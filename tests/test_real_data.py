"""The figures that the product must reach on real schools."""

from ktbench import run_benchmark

PLAIN_SAKT = {"inputs": "skills", "width": 64, "heads": 4, "learning_rate": 0.003, "epochs": 5}


def test_plain_sakt_on_pooled_skills_lands_in_the_published_range(real_data, tmp_path):
    board = run_benchmark(
        data=real_data / "assist2009_pooled.csv.gz",
        strategies=["naive"],
        folds=1,
        settings=PLAIN_SAKT,
        out=tmp_path,
    )
    assert 0.72 <= board.set_index("strategy").loc["naive", "auroc"] <= 0.76


def test_the_main_job_ranks_strategies_as_it_should(real_data, tmp_path):
    board = run_benchmark(
        "assist09-3",
        data=real_data / "assist2009_schools.csv",
        strategies=["naive", "ewc", "replay", "laplace", "joint"],
        jobs=1,
        out=tmp_path,
    ).set_index("strategy")
    auroc, forgetting = board["auroc"], board["forgetting"]
    assert 0.725 <= auroc["joint"] < 0.8
    assert auroc["laplace"] >= max(0.74, auroc["joint"] - 0.005)
    assert max(forgetting["ewc"], forgetting["replay"]) < forgetting["naive"]
