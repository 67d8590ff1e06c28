"""Forgetting and transfer, from the score of every school at every stage.

A matrix is [1 + S, S]: row 0 is before training, row k is after the k-th school, and the
columns are the schools in the order learned. NaN marks an undefined score, and a mean leaves
such schools out.
"""

import numpy as np


def mean_of_defined(values: np.ndarray) -> float | None:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else None


def forgetting(matrix: np.ndarray) -> float | None:
    """Best score since a school was learned, less its final one; over all schools but the last."""
    earlier = range(matrix.shape[1] - 1)
    return mean_of_defined(np.array([matrix[k + 1 : -1, k].max() - matrix[-1, k] for k in earlier]))


def backward_transfer(matrix: np.ndarray) -> float | None:
    """Final score less the score just after learning; over all schools but the last."""
    return mean_of_defined((matrix[-1] - matrix.diagonal(-1))[:-1])


def forward_transfer(matrix: np.ndarray) -> float | None:
    """Score just before learning less the untrained score; over all schools but the first."""
    return mean_of_defined((matrix.diagonal() - matrix[0])[1:])
