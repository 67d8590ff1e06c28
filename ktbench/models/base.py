"""The contract between a knowledge-tracing model and Avalanche."""

import torch
from torch import Tensor, nn

from ktbench.data.vocabulary import PADDING
from ktbench.data.windows import PROBLEM, SKILLS


class KnowledgeTracer(nn.Module):
    """Maps x [B, T, columns] to [B, 2, T] class scores, as stock Avalanche code expects.

    A subclass defines `logits`. Step t of `x` holds the answer to step t - 1, so a model must
    never let a step read a later one.
    """

    def logits(self, x: Tensor) -> Tensor:
        """[B, T] log-odds of a right answer."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        half = torch.where(x[..., PROBLEM] != PADDING, self.logits(x) / 2, 0)
        return torch.stack([-half, half], dim=1)

    def stepwise_layers(self) -> list[str]:
        """The Linear and Embedding layers whose output at a step adds to that step's logit alone.

        The loss is convex in their weights and its curvature is cheap to compute exactly.
        """
        return []


class Table(nn.Embedding):
    """An embedding whose gradient is one scatter; torch's own loops over the rows on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, 1).expand(-1, self.embedding_dim)
        return self.weight.gather(0, rows).view(*input.shape, self.embedding_dim)


class Effects(Table):
    """A table that starts at zero, with a unit Gaussian prior on each entry.

    A row that was never trained stays zero, and so changes no prediction.
    """

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)


def log_odds(output: Tensor) -> Tensor:
    """[B, T] log-odds of a right answer, from a model's [B, 2, T] output."""
    return output[:, 1] - output[:, 0]


def skill_slots(x: Tensor) -> tuple[Tensor, Tensor]:
    """[B, T, K] skill numbers, and [B, T, K, 1] weights that average over those in use."""
    skills = x[..., SKILLS].long()
    used = skills != PADDING
    return skills, (used / used.sum(-1, keepdim=True).clamp(min=1)).unsqueeze(-1)
