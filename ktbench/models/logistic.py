"""Logistic regression on the problem, its skills and the student's history."""

import torch
from torch import Tensor, nn

from ktbench.data.history import FEATURES
from ktbench.data.vocabulary import Vocabulary
from ktbench.data.windows import HISTORY, PROBLEM
from ktbench.models.base import Effects, KnowledgeTracer, skill_slots

# The prior's standard deviations, in logits.
_PROBLEM_SPREAD = 0.8
_SKILL_SPREAD = 0.8
_SKILL_SLOPE_SPREAD = 0.2


class Logistic(KnowledgeTracer):
    """An ease per problem and per skill, and weights on the history that each skill adjusts."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.problem = Effects(vocabulary.problem_rows, 1)
        self.skill = Effects(vocabulary.skill_rows, 1 + len(FEATURES))
        self.history = nn.Linear(len(FEATURES), 1)
        nn.init.zeros_(self.history.weight)
        nn.init.zeros_(self.history.bias)

    def logits(self, x: Tensor) -> Tensor:
        history = x[..., HISTORY]
        skills, share = skill_slots(x)
        skill_inputs = nn.functional.pad(history * _SKILL_SLOPE_SPREAD, (1, 0), value=_SKILL_SPREAD)
        by_skill = (self.skill(skills) * (share * skill_inputs.unsqueeze(2))).sum((2, 3))
        ease = self.problem(x[..., PROBLEM].long())
        return by_skill + torch.add(self.history(history), ease, alpha=_PROBLEM_SPREAD).squeeze(-1)

    def stepwise_layers(self) -> list[str]:
        return ["problem", "skill", "history"]
