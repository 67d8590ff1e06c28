"""SAKT's attention block."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_MASK_LEVELS = 2**16


class Dropout(nn.Dropout):
    """Dropout that cuts four decisions from each random draw; the rate is rounded to 1/65536.

    On a CPU, drawing one number per element is a quarter of a training step.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0 or input.device.type != "cpu":
            return super().forward(input)
        dropped = round(self.p * _MASK_LEVELS)
        draws = torch.empty(math.ceil(input.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
        levels = draws.view(torch.int16)[: input.numel()].view(input.shape).to(input.dtype)
        mask = levels.ge_(dropped - _MASK_LEVELS // 2).mul_(_MASK_LEVELS / (_MASK_LEVELS - dropped))
        return input * mask


class AttentionBlock(nn.Module):
    """Exercises attend to earlier interactions, then pass a feed-forward layer."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width) for _ in range(4))
        self.attention_norm = nn.LayerNorm(width)
        self.hidden, self.project = nn.Linear(width, width), nn.Linear(width, width)
        self.output_norm = nn.LayerNorm(width)
        self.dropout = Dropout(dropout)

    def forward(self, exercises: Tensor, interactions: Tensor) -> Tensor:
        """Both are [B, T, width]; interaction t is the one just before exercise t."""
        attended = functional.scaled_dot_product_attention(
            self._by_head(self.query(exercises)),
            self._by_head(self.key(interactions)),
            self._by_head(self.value(interactions)),
            is_causal=True,
        )
        attended = self.merge(attended.transpose(1, 2).flatten(2))
        state = self.attention_norm(exercises + self.dropout(attended))
        return self.output_norm(state + self.dropout(self.project(self.hidden(state).relu())))

    def weights(self, exercises: Tensor, interactions: Tensor) -> Tensor:
        """[B, heads, T, T]: the attention that `forward` pays, which its fused kernel hides."""
        query, key = self._by_head(self.query(exercises)), self._by_head(self.key(interactions))
        match = query @ key.transpose(-1, -2) / math.sqrt(query.shape[-1])
        return match.masked_fill(torch.ones_like(match).triu(1) > 0, -math.inf).softmax(-1)

    def _by_head(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(-1, (self.heads, -1)).transpose(1, 2)
