"""What learning a school leaves behind, in forms that need no torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ktbench.experiment.record import Cost, Epoch


@dataclass(frozen=True)
class Lesson:
    """What learning one school took."""

    epochs: tuple[Epoch, ...]
    cost: Cost


@dataclass(frozen=True, eq=False)
class Carried:
    """All that one school passes to the next, as arrays and JSON."""

    arrays: dict[str, np.ndarray]
    """`weights/NAME`, and `state/K/NAME` for the K-th method of the strategy."""
    values: dict[str, Any]
    """`schools` and `steps` so far, the methods' JSON values as `state/K/NAME`, and as `keys/K`
    each state's keys in order, with whether the value lived on an accelerator."""

    def under(self, prefix: str) -> dict[str, Any]:
        items = (*self.arrays.items(), *self.values.items())
        return {key.removeprefix(prefix): value for key, value in items if key.startswith(prefix)}
