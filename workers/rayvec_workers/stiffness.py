"""H, the stiffness of a table's rows: the second moment of the vectors that they multiply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rayvec_workers.records import Array, Moment

SAMPLES = 4096  # rows in one round's estimate, over all the trainers


def sample_moment(rows: Array, loads: Array, samples: int) -> Moment:
    """The mean of x xᵀ over rows x drawn ∝ load, at even steps through the cumulative load."""
    if not len(rows):
        return Moment(np.zeros((rows.shape[1],) * 2, np.float32), 0.0)
    cumulative = np.cumsum(loads, dtype=np.float64)
    steps = (np.arange(samples) + 0.5) * (cumulative[-1] / samples)
    drawn = rows[np.searchsorted(cumulative, steps)]
    return Moment(drawn.T @ drawn / samples, float(cumulative[-1]))


@dataclass(frozen=True)
class Stiffness:
    """H = Q diag(λ) Qᵀ."""

    directions: Array  # Q
    values: Array  # λ

    @classmethod
    def of(cls, moments: Sequence[Moment]) -> Stiffness:
        """From the trainers' moments of the other table."""
        total = sum(moment.load for moment in moments) or 1.0
        mean = np.sum([m.mean.astype(np.float64) * (m.load / total) for m in moments], axis=0)
        values, directions = np.linalg.eigh(mean)
        return cls(directions.astype(np.float32), np.maximum(values, 1e-9).astype(np.float32))
