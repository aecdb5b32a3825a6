"""H, the stiffness of a table's rows: the loss's curvature for one unit of load.

For a pair, that is the sigmoid's slope times x xᵀ, where x is the vector that the row multiplies.
Its mean is about the same for every row of a table: the second moment of the other table's rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rayvec_workers.records import INPUT, TABLES, Array, Batch, LocalTable, Model, Moment, Touched

SAMPLES = 4096  # rows in one round's estimate, over all the trainers
DIRECTIONS = 8  # that `stiffest` finds
FEEDBACK = 0.3  # κ: a row with a share s of its table's load is stiffer by κ · s; see `merge`
# κ is higher by this times the square of the largest share in the other table. A row that bears
# most of a table's load turns within a round, towards whichever row pulls it most.
_HOT_FEEDBACK = 10
_BLOCK = 128  # rows, in `drawn_by_load`
_WIDEST_WINDOW = 8  # a wider one has a steadier mean, so this errs on the stiff side

# The sigmoid's mean slope, with a margin: taking rows for half as stiff as they are makes 64
# trainers oscillate, while taking them for too stiff only slows them a little.
_SLOPES = {
    ("skipgram", "ns"): 0.25,
    ("skipgram", "hs"): 0.25,
    ("cbow", "ns"): 0.13,
    ("cbow", "hs"): 0.2,
}
# H is a mean over all rows. A row that meets only the tokens of its own topic is stiffer than that
# along their direction, so the merge takes H so many times: for input rows, and for output rows.
_TOPIC_MARGINS = {
    ("skipgram", "ns"): (4, 4),
    ("skipgram", "hs"): (2, 6),
    ("cbow", "ns"): (1, 1),
    ("cbow", "hs"): (1, 6),
}
# CBOW loses by such a margin on prose, where a window's mean hardly has a topic. So its margin is
# at least this much times the square of the windows' `agreement`.
_AGREEMENT_MARGIN = 6


def triangle(matrix: Array) -> Array:
    """Returns a symmetric matrix as it travels: its upper triangle, in float32."""
    return matrix[np.triu(np.ones(matrix.shape, bool))].astype(np.float32)


def square(values: Array) -> Array:
    """Undoes `triangle`."""
    matrix = np.zeros((math.isqrt(2 * len(values)),) * 2)
    matrix[np.triu(np.ones(matrix.shape, bool))] = values
    return matrix + np.triu(matrix, 1).T


def drawn_by_load(touched: Touched, samples: int) -> Array:
    """Returns ids drawn ∝ load, at even steps through the cumulative load."""
    loads = touched.loads
    if len(loads) < 4 * samples * _BLOCK:
        cumulative = np.cumsum(loads, dtype=np.float64)
        return touched.ids[cumulative.searchsorted(_steps(samples, cumulative[-1]))]
    # A running sum is slow, so among many rows it is taken only in the blocks that are drawn.
    firsts = np.arange(0, len(loads), _BLOCK)
    ends = np.cumsum(np.add.reduceat(loads, firsts), dtype=np.float64)
    drawn = ends.searchsorted(steps := _steps(samples, ends[-1]))
    places = (firsts[drawn, None] + np.arange(_BLOCK)).clip(max=len(loads) - 1)
    within = np.cumsum(loads[places], axis=1, dtype=np.float64) + np.append(0, ends)[drawn, None]
    passed = (within < steps[:, None]).sum(axis=1).clip(max=_BLOCK - 1)
    return touched.ids[places[np.arange(samples), passed]]


def _steps(samples: int, total: float) -> Array:
    return (np.arange(samples) + 0.5) * (total / samples)


def sample_moment(table: LocalTable, touched: Touched, dim: int, samples: int) -> Moment:
    """Returns the mean of x xᵀ over rows x drawn ∝ load."""
    if not len(touched.ids):
        return Moment(triangle(np.zeros((dim, dim))), 0.0)
    drawn = np.ascontiguousarray(table.take(drawn_by_load(touched, samples))[:, :dim])
    load = float(touched.loads.sum(dtype=np.float64))
    return Moment(triangle(drawn.T @ drawn) / samples, load, float(touched.loads.max()) / load)


def window_moment(
    model: Model, batch: Batch, inputs: LocalTable, of_words: Moment, samples: int
) -> Moment:
    """Returns the mean of h hᵀ for CBOW, where h is a window's mean.

    In prose that varies far less than its words do, and in sessions of one topic hardly less.
    """
    if not of_words.load or not len(inputs.rows):
        return Moment(triangle(np.zeros((model.dim,) * 2)), 0.0)
    widest, numbers = min(model.window, _WIDEST_WINDOW), np.arange(samples)
    at = (numbers * len(batch.tokens) // samples)[:, None]
    line = batch.line_starts.searchsorted(at, "right")
    places = at + np.arange(-widest, widest + 1)
    reach = widest if model.fixed_window else 1 + numbers[:, None] % widest
    real = (places >= batch.line_starts[line - 1]) & (places < batch.line_starts[line])
    real &= (places != at if model.context == "both" else places < at) & (abs(places - at) <= reach)
    rows = np.ascontiguousarray(
        inputs.take(batch.tokens[np.where(real, places, at)])[..., : model.dim]
    )
    weights = (real / np.maximum(1, real.sum(axis=1, keepdims=True))).astype(np.float32)
    means = np.einsum("sw,swd->sd", weights, rows)
    if not len(means := means[real.any(axis=1)]):
        return replace(of_words, mean=np.zeros_like(of_words.mean))
    agreement = means.var(axis=0).sum() / (rows[real].var(axis=0).sum() + 1e-30)
    mean = triangle(means.T @ means) / len(means)
    return replace(of_words, mean=mean, agreement=min(1.0, float(agreement)))


@dataclass(frozen=True)
class Stiffness:
    """H = Q diag(λ) Qᵀ."""

    directions: Array  # Q
    values: Array  # λ
    feedback: float = 0.0  # κ, over the round's load on the whole table

    @classmethod
    def of(cls, matrix: Array, feedback: float = 0.0) -> Stiffness:
        values, directions = np.linalg.eigh(matrix)
        values = np.maximum(values, 1e-9).astype(np.float32)
        return cls(directions.astype(np.float32), values, feedback)


class PackedStiffness(NamedTuple):
    """A table's stiffness as it travels to the shards."""

    triangle: Array
    feedback: float = 0.0

    def unpacked(self) -> Stiffness:
        return Stiffness.of(square(self.triangle), self.feedback)


def stiffest(model: Model, drawn: Array, last: Stiffness | None) -> Stiffness:
    """Returns H's stiffest directions, stiffest first, from a sample of the vectors that the rows
    multiply.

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
    values = np.maximum.accumulate(values[::-1])[::-1] * _SLOPES[model.architecture, model.loss]
    return Stiffness(directions.T.astype(np.float32), values.clip(max=1e30).astype(np.float32))


def stiffness_by_table(model: Model, moments: Sequence[Sequence[Moment]]) -> list[PackedStiffness]:
    """Returns each table's H and κ, from each trainer's moments of both.

    The shards decompose it: in the driver, BLAS's threads would spin on long after they were done.
    """
    loads = [sum(of_trainer[table].load for of_trainer in moments) or 1.0 for table in TABLES]

    def mean(table: int) -> Array:
        parts = (of_trainer[table] for of_trainer in moments)
        return np.sum([m.mean.astype(np.float64) * (m.load / loads[table]) for m in parts], axis=0)

    agreement = (
        sum(of_trainer[INPUT].agreement * of_trainer[INPUT].load for of_trainer in moments)
        / loads[INPUT]
    )
    # Only a true pair has a topic. The margins are for 5 negatives, and more leave it less load.
    topical = min(1, 6 / (model.negative + 1)) if model.loss == "ns" else 1
    mode, packed = (model.architecture, model.loss), []
    for table in TABLES:
        margin = max(1, topical * _TOPIC_MARGINS[mode][table], _AGREEMENT_MARGIN * agreement**2)
        stiffness = (_SLOPES[mode] * margin * mean(1 - table)).astype(np.float32)
        other = [of_trainer[1 - table] for of_trainer in moments]
        top_share = sum(moment.top_share * moment.load for moment in other) / loads[1 - table]
        feedback = FEEDBACK + _HOT_FEEDBACK * top_share**2
        packed.append(PackedStiffness(stiffness, feedback / loads[table]))
    return packed
