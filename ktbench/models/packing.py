"""Short windows side by side in one row, so that the attention blocks do little work on padding."""

import numpy as np
import torch
from torch import Tensor


class Packing:
    """A layout of a batch's windows in as few rows as first fit finds, on the CPU."""

    def __init__(self, real: Tensor) -> None:
        """`real` is [B, T], false at padding. A window ends after its last real step."""
        windows, steps = real.shape
        step = np.arange(steps)
        lengths = (real.numpy() * (step + 1)).max(1)
        starts, rows = _first_fit(lengths.tolist(), steps)
        inside = step < lengths[:, None]
        places = (starts[:, None] + step) * inside
        # A place left over holds the batch's last step, and nothing reads its result.
        sources = np.full(rows * steps, windows * steps - 1)
        sources[places[inside]] = np.flatnonzero(inside)
        window = (sources // steps).reshape(rows, 1, steps, 1)
        allowed = (window == window.mT) & (step <= step[:, None])
        self._places, self._sources = torch.from_numpy(places), torch.from_numpy(sources)
        self.mask = torch.from_numpy(np.where(allowed, np.float32(0), -np.inf))
        """[rows, 1, T, T]: 0 where a step may attend, which is backwards in its own window."""

    def pack(self, tensor: Tensor) -> Tensor:
        """From [B, T, width] to [rows, T, width]."""
        return tensor.flatten(0, 1).index_select(0, self._sources).view(-1, *tensor.shape[1:])

    def unpack(self, tensor: Tensor) -> Tensor:
        """From [rows, T] to [B, T], with arbitrary values at padding."""
        return tensor.flatten()[self._places]


def _first_fit(lengths: list[int], steps: int) -> tuple[np.ndarray, int]:
    """Where each window starts, counted across rows, and how many rows that takes."""
    starts, used = np.zeros(len(lengths), np.int64), [0]
    for window in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
        length = lengths[window]
        row = next((row for row, count in enumerate(used) if count + length <= steps), len(used))
        if row == len(used):
            used.append(0)
        starts[window] = row * steps + used[row]
        used[row] += length
    return starts, len(used)
