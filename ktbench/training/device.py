"""Choosing where to train."""

import re

import torch

from ktbench.errors import KtbenchError


def resolve_device(name: str) -> str:
    """`auto` is the first CUDA card if there is one, else the CPU."""
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:[0-9]+)?", name):
        raise KtbenchError(f"Unknown device {name!r}. Use auto, cpu, cuda, cuda:N or mps.")
    if name == "mps" and not torch.backends.mps.is_available():
        raise KtbenchError("The device mps is not available on this machine.")
    cards = torch.cuda.device_count() if name.startswith("cuda") else None
    if cards is not None and int(name.partition(":")[2] or 0) >= cards:
        raise KtbenchError(f"The device {name} is not available: torch sees {cards} CUDA cards.")
    return name
