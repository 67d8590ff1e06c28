import torch
from torch.nn import functional

from ktbench import IGNORED, get_recipe, log_odds, make_benchmark, make_model, simulate
from tests.by_hand import DESCENT, new_learner, teach


def test_laplace_on_the_logistic_model_ends_near_the_joint_optimum():
    recipe = get_recipe(
        DESCENT, window=32, optimizer="adam", momentum=0.8, learning_rate=0.1, prior=1,
        decay=0.98, epochs=100, validation_share=0,
    )  # fmt: skip
    benchmark = make_benchmark(simulate(3, 25, 40), recipe=recipe)
    x, y = (torch.cat([getattr(each, key) for each in benchmark.train_stream]) for key in "xy")

    def objective(model):
        squares = (model.problem.weight**2).sum() + (model.skill.weight**2).sum()
        return functional.cross_entropy(model(x), y, reduction="sum") + squares / 2

    best = make_model(benchmark.vocabulary, "logistic", recipe)
    solver = torch.optim.LBFGS(best.parameters(), max_iter=150, line_search_fn="strong_wolfe")

    def evaluate():
        solver.zero_grad()
        (value := objective(best)).backward()
        return value

    solver.step(evaluate)

    def distance(strategy):
        model = make_model(benchmark.vocabulary, "logistic", recipe)
        teach(new_learner(strategy, recipe, model), benchmark=benchmark)
        with torch.no_grad():
            gap = (log_odds(model(x)) - log_odds(best(x)))[y != IGNORED]
            return float(objective(model) - objective(best)), float(gap.abs().mean())

    excess, gap = distance("laplace:strength=1:rare_below=0")
    naive_excess, naive_gap = distance("naive:rate=1")
    assert -0.05 < excess < naive_excess / 25
    assert gap < naive_gap / 5
