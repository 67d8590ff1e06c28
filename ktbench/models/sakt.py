"""SAKT (Pandey and Karypis 2019), plain and with the standard recipe's inputs."""

import torch
from torch import Tensor, nn

from ktbench.data.history import FEATURES
from ktbench.data.vocabulary import PADDING, UNKNOWN, Vocabulary
from ktbench.data.windows import HISTORY, PREVIOUS_ANSWER, PROBLEM
from ktbench.models.attention import AttentionBlock
from ktbench.models.base import Effects, KnowledgeTracer, Table, skill_slots
from ktbench.models.logistic import Logistic
from ktbench.models.packing import Packing
from ktbench.recipe import Recipe

_EMBEDDING_SPREAD = 0.1
# Below this width, packing costs what it saves.
_NARROWEST_PACKED = 128


class Sakt(KnowledgeTracer):
    """The attention blocks and the prediction layer. A subclass embeds the inputs."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            AttentionBlock(recipe.width, recipe.heads, recipe.dropout) for _ in range(recipe.blocks)
        )
        self.position = Table(recipe.window, recipe.width)
        self.output = nn.Linear(recipe.width, 1)

    def embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[B, T, width] twice: each step's exercise, and the interaction just before it."""
        raise NotImplementedError

    def logits(self, x: Tensor) -> Tensor:
        state, interactions = self._placed(x)
        # Importances trace the layers window by window, in evaluation mode; a GPU would stall.
        if not (self.training and x.is_cpu and state.shape[-1] >= _NARROWEST_PACKED):
            return self._read_out(state, interactions, None)
        packing = Packing(x[..., PROBLEM] != PADDING)
        packed = self._read_out(packing.pack(state), packing.pack(interactions), packing.mask)
        return packing.unpack(packed)

    def _read_out(self, state: Tensor, interactions: Tensor, mask: Tensor | None) -> Tensor:
        for block in self.blocks:
            state = block(state, interactions, mask)
        return self.output(state).squeeze(-1)

    def attention(self, x: Tensor) -> Tensor:
        """[B, blocks, heads, T, T]. Column 0 is the window's start, column k its step k - 1."""
        state, interactions = self._placed(x)
        weights = []
        for block in self.blocks:
            assert isinstance(block, AttentionBlock)
            weights.append(block.weights(state, interactions))
            state = block(state, interactions)
        return torch.stack(weights, dim=1)

    def stepwise_layers(self) -> list[str]:
        return ["output"]

    def _placed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        exercises, interactions = self.embed(x)
        steps = torch.arange(x.shape[1], device=x.device).expand(x.shape[:2])
        return exercises, interactions + self.position(steps)


class PlainSakt(Sakt):
    """As published: one embedding per exercise, and one per exercise and answer."""

    def __init__(self, vocabulary: Vocabulary, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.on_skills = recipe.inputs == "skills"
        rows = vocabulary.skill_rows if self.on_skills else vocabulary.problem_rows
        self.exercise = Table(rows, recipe.width)
        self.interaction = Table(2 * rows, recipe.width)

    def embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        was_right = x[..., PREVIOUS_ANSWER, None] > 0
        if not self.on_skills:
            problems = x[..., PROBLEM].long()
            interactions = _one_step_later(2 * problems + was_right[..., 0].roll(-1, 1))
            return self.exercise(problems), self.interaction(interactions)
        skills, share = skill_slots(x)
        # Answers without a skill share one row, and a window's start takes the padding row.
        skills[..., 0].clamp_(min=UNKNOWN)
        share[..., 0, 0] += share.sum((2, 3)) == 0
        interactions = _one_step_later(2 * skills + was_right.roll(-1, 1))
        earlier_share = torch.cat([torch.full_like(share[:, :1], 1 / share.shape[2]), share], 1)
        return (
            (self.exercise(skills) * share).sum(2),
            (self.interaction(interactions) * earlier_share[:, :-1]).sum(2),
        )


class HistorySakt(Sakt):
    """SAKT on skills and the student's history, added to the logistic model's logit.

    A problem has one number, its ease: most are answered too rarely to learn a vector for.
    """

    def __init__(self, vocabulary: Vocabulary, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.context = nn.Linear(len(FEATURES), recipe.width)
        self.answer = Table(3, recipe.width)
        self.skill = Effects(vocabulary.skill_rows, recipe.width)
        self.linear = Logistic(vocabulary)
        for table in (self.position, self.answer):
            nn.init.normal_(table.weight, std=_EMBEDDING_SPREAD)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        skills, share = skill_slots(x)
        skill = (self.skill(skills) * (share * _EMBEDDING_SPREAD)).sum(2)
        exercises = skill + self.context(x[..., HISTORY])
        answers = self.answer(x[..., PREVIOUS_ANSWER].long() + 1)
        return exercises, _one_step_later(exercises) + answers

    def logits(self, x: Tensor) -> Tensor:
        return super().logits(x) + self.linear.logits(x)

    def stepwise_layers(self) -> list[str]:
        return ["output", *(f"linear.{name}" for name in self.linear.stepwise_layers())]


def build_sakt(vocabulary: Vocabulary, recipe: Recipe) -> Sakt:
    """Self-attentive knowledge tracing, on the inputs that the recipe names."""
    return (HistorySakt if recipe.inputs == "history" else PlainSakt)(vocabulary, recipe)


def _one_step_later(steps: Tensor) -> Tensor:
    return torch.cat([torch.full_like(steps[:, :1], PADDING), steps[:, :-1]], dim=1)
