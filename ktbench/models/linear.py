"""A linear layer that trains through oneDNN on the processors where torch's default is slow."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

# Below this width, the call costs what it saves.
_NARROWEST = 128


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if (
            self.training
            and min(self.weight.shape) >= _NARROWEST
            and input.is_cpu
            and input.dtype == torch.float32
            and onednn_is_faster()
            and torch.backends.mkldnn.enabled
            and not torch.is_autocast_enabled("cpu")
        ):
            return _OneDnnLinear.apply(input, self.weight, self.bias)
        return super().forward(input)


@cache
def onednn_is_faster() -> bool:
    """torch multiplies through MKL, which leaves AVX-512 unused on AMD's processors."""
    processor: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return (
        "AMD" in processor.get("cpu_name", "")
        and processor.get("avx512_f", False)
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        # The result may be a view, which a hook would not be allowed to change in place.
        return _onednn_linear(input, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        # oneDNN's product has no derivative, which a second-order method asks for here.
        linear = nn.functional.linear if torch.is_grad_enabled() else _onednn_linear
        slopes, inputs = slope.reshape(-1, len(weight)), input.reshape(-1, weight.shape[1])
        for_input, for_weight, for_bias = ctx.needs_input_grad
        return (
            linear(slope, weight.T) if for_input else None,
            linear(slopes.T, inputs.T) if for_weight else None,
            slopes.sum(0) if for_bias else None,
        )


def _onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
