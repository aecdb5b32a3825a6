"""H, the stiffness of a table's rows: the loss's curvature for one unit of load.

For a pair, that is the sigmoid's slope times x xᵀ, where x is the vector that the row multiplies.
Its mean is about the same for every row of a table: the second moment of the other table's rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rayvec_workers.records import INPUT, OUTPUT, Array, Batch, LocalTable, Model, Moment, Touched

SAMPLES = 4096  # rows in one round's estimate, over all the trainers
DIRECTIONS = 8  # that `stiffest` finds
_WIDEST_WINDOW = 8  # a wider one has a steadier mean, so this errs on the stiff side

# The sigmoid's mean slope, with a margin: taking rows for half as stiff as they are makes 64
# trainers oscillate, while taking them for too stiff only slows them a little. Skip-gram gets the
# steepest, 1/4: with 0.2, 64 trainers lose over an analogy point at the default rate.
_MERGE_SLOPES = {
    ("skipgram", "ns"): 0.25,
    ("skipgram", "hs"): 0.25,
    ("cbow", "ns"): 0.13,
    ("cbow", "hs"): 0.2,
}


def triangle(matrix: Array) -> Array:
    """A symmetric matrix as it travels: its upper triangle, in float32."""
    return matrix[np.triu(np.ones(matrix.shape, bool))].astype(np.float32)


def square(values: Array) -> Array:
    """Undoes `triangle`."""
    matrix = np.zeros((math.isqrt(2 * len(values)),) * 2)
    matrix[np.triu(np.ones(matrix.shape, bool))] = values
    return matrix + np.triu(matrix, 1).T


def drawn_by_load(touched: Touched, samples: int) -> Array:
    """Ids drawn ∝ load, at even steps through the cumulative load."""
    cumulative = np.cumsum(touched.loads, dtype=np.float64)
    steps = (np.arange(samples) + 0.5) * (cumulative[-1] / samples)
    return touched.ids[np.searchsorted(cumulative, steps)]


def sample_moment(table: LocalTable, touched: Touched, dim: int, samples: int) -> Moment:
    """The mean of x xᵀ over rows x drawn ∝ load."""
    if not len(touched.ids):
        return Moment(triangle(np.zeros((dim, dim))), 0.0)
    drawn = table.rows[table.slots[drawn_by_load(touched, samples)], :dim]
    return Moment(triangle(drawn.T @ drawn) / samples, float(touched.loads.sum(dtype=np.float64)))


def window_moment(
    model: Model, batch: Batch, inputs: LocalTable, load: float, samples: int
) -> Moment:
    """The mean of h hᵀ for CBOW, where h is a window's mean.

    In prose that varies far less than its words do, and in sessions of one topic hardly less.
    """
    if not load or not len(inputs.rows):
        return Moment(triangle(np.zeros((model.dim,) * 2)), 0.0)
    widest, numbers = min(model.window, _WIDEST_WINDOW), np.arange(samples)
    at = (numbers * len(batch.tokens) // samples)[:, None]
    line = batch.line_starts.searchsorted(at, "right")
    places = at + np.arange(-widest, widest + 1)
    reach = widest if model.fixed_window else 1 + numbers[:, None] % widest
    real = (places >= batch.line_starts[line - 1]) & (places < batch.line_starts[line])
    real &= (places != at if model.context == "both" else places < at) & (abs(places - at) <= reach)
    rows = inputs.rows[inputs.slots[batch.tokens[np.where(real, places, at)]], : model.dim]
    weights = (real / np.maximum(1, real.sum(axis=1, keepdims=True))).astype(np.float32)
    means = np.einsum("sw,swd->sd", weights, rows)
    return Moment(triangle(means.T @ means) / max(1, int(real.any(axis=1).sum())), load)


@dataclass(frozen=True)
class Stiffness:
    """H = Q diag(λ) Qᵀ."""

    directions: Array  # Q
    values: Array  # λ

    @classmethod
    def of(cls, matrix: Array) -> Stiffness:
        values, directions = np.linalg.eigh(matrix)
        return cls(directions.astype(np.float32), np.maximum(values, 1e-9).astype(np.float32))


def stiffest(model: Model, drawn: Array, last: Stiffness | None) -> Stiffness:
    """H's stiffest directions, stiffest first, from a sample of the vectors that the rows multiply.

    It is a power iteration, which goes on from the `last` result, as H changes slowly. einsum
    spares it BLAS's threads, which would spin on beside those that train.
    """
    across = np.ascontiguousarray(np.nan_to_num(drawn, posinf=0, neginf=0).T, np.float64)
    drawn = np.ascontiguousarray(across.T)
    directions = (
        last.directions.T.astype(np.float64) if last else drawn[:: len(drawn) // DIRECTIONS]
    )
    for _ in range(1 if last else 4):
        pulled = np.einsum("ks,ds->dk", np.einsum("kd,sd->ks", directions, drawn), across)
        directions = np.ascontiguousarray(np.linalg.qr(pulled).Q.T)
    values = np.square(np.einsum("kd,sd->ks", directions, drawn)).mean(axis=1)
    values = (
        np.maximum.accumulate(values[::-1])[::-1] * _MERGE_SLOPES[model.architecture, model.loss]
    )
    return Stiffness(directions.T.astype(np.float32), values.clip(max=1e30).astype(np.float32))


def stiffness_by_table(model: Model, moments: Sequence[Sequence[Moment]]) -> list[Array]:
    """Each table's H, as a triangle, from each trainer's moments of both.

    The shards decompose it: in the driver, BLAS's threads would spin on long after they were done.
    """

    def mean(of_a_table: list[Moment]) -> Array:
        total = sum(moment.load for moment in of_a_table) or 1.0
        return np.sum([m.mean.astype(np.float64) * (m.load / total) for m in of_a_table], axis=0)

    slope = _MERGE_SLOPES[model.architecture, model.loss]
    means = [mean([own[other] for own in moments]) for other in (OUTPUT, INPUT)]
    return [(slope * it).astype(np.float32) for it in means]
