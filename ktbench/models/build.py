"""Building a model by name."""

import torch

from ktbench.data.vocabulary import Vocabulary
from ktbench.errors import KtbenchError
from ktbench.models.base import KnowledgeTracer
from ktbench.models.logistic import Logistic
from ktbench.recipe import Recipe, get_recipe
from ktbench.registry import Registry

BUILT_IN = {
    "sakt": "ktbench.models.sakt:build_sakt",
    "logistic": "ktbench.models.build:build_logistic",
}
MODELS = Registry("model", "ktbench.models", lambda: BUILT_IN)


def build_logistic(vocabulary: Vocabulary, recipe: Recipe) -> Logistic:
    """Logistic regression on the problem, its skills and the student's history."""
    return Logistic(vocabulary)


def make_model(
    vocabulary: Vocabulary, name: str = "sakt", recipe: str | Recipe = "standard", *, seed: int = 0
) -> KnowledgeTracer:
    """A new model whose weights depend on `seed` alone; the global generator is left as it was."""
    build = MODELS.load(name)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = build(vocabulary, get_recipe(recipe))
    if not isinstance(model, KnowledgeTracer):
        raise KtbenchError(f"The model {name!r} is not a ktbench.KnowledgeTracer.")
    return model
