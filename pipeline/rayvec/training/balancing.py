"""Sharing the vectors' size out between the two tables, under negative sampling.

Multiplying the input vectors by a symmetric matrix, and the output vectors by its inverse, changes
no u·v. So the objective leaves that split open. Yet it sets the cosines, and how fast each table
learns.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rayvec.cluster.actors import Actors
from rayvec.training.tables import Tables
from rayvec_workers.records import TABLES, Array
from rayvec_workers.shard import Shard
from rayvec_workers.threads import one_blas_thread

_RATIO = 3.0  # the output offset over the input offset; one skip-gram trainer reaches about 2
_FREQUENT, _SAMPLES = 2**15, 4096


def _sample(actors: Actors) -> list[Array]:
    """Returns some frequent words' vectors from each table."""
    words = min(actors.model.vocabulary_size, _FREQUENT)
    ids = np.arange(0, words, -(-words // _SAMPLES))
    return [Tables.of(actors).vectors(table).take(ids).astype(np.float64) for table in TABLES]


def level_tables(actors: Actors) -> None:
    """Levels the tables' second moments, in the directions where the input table's is larger.

    Exact gradient descent would keep them equal. But skip-gram's blocks push an output row the same
    way several times running, and merging such short runs lets the input table grow at the other's
    cost.

    Where the output table is larger, training itself keeps it so. Stretching the input rows there
    would be undone in the frequent ones, and so repeated until the rare ones grew without bound.
    """
    samples = _sample(actors)
    if all(np.isfinite(rows).all() for rows in samples):  # else the next loss shows divergence
        actors.on_shards(Shard.multiply, levelling(samples))


@one_blas_thread()
def levelling(samples: Sequence[Array]) -> list[Array]:
    """Returns the matrix for each table, from a sample of its rows."""
    dim = samples[0].shape[1]
    inputs, outputs = (rows.T @ rows / len(rows) for rows in samples)
    # The start's moment is also added to both, for the directions in which the sample has nothing.
    start = np.eye(dim) / (12 * dim)
    inputs, outputs = inputs + start, outputs + 2 * start
    # With A² = square, A · inputs · A = A⁻¹ · outputs · A⁻¹.
    root, inverse_root = _powers(inputs, 0.5, -0.5)
    (middle,) = _powers(root @ outputs @ root, 0.5)
    square = inverse_root @ middle @ inverse_root
    return [it.astype(np.float32) for it in _powers(square, 0.5, -0.5, most=1)]


def _powers(matrix: Array, *exponents: float, most: float = np.inf) -> list[Array]:
    """Returns powers of a positive definite matrix, whose eigenvalues are first cut to `most`."""
    values, directions = np.linalg.eigh(matrix)
    return [directions * values.clip(1e-12, most) ** power @ directions.T for power in exponents]


def balance_tables(actors: Actors) -> None:
    """Moves most of the common offset into the output table, at the end of a run.

    Negative sampling learns a bias, as an offset that all input vectors share, against an opposite
    one in the output vectors. An offset in the input vectors blurs their cosines. One trainer's
    noise happens to push it into the output table, and merging averages that noise away. So every
    run sets the split, whatever its number of trainers.
    """
    if actors.model.loss != "ns":
        return
    inputs, outputs = (rows.mean(axis=0) for rows in _sample(actors))
    offset = float(np.linalg.norm(inputs))
    opposite = -float(outputs @ inputs) / offset if offset else 0.0
    # Without an opposite offset, too little has been learned for there to be a bias.
    if offset / 10 < opposite < _RATIO * offset:
        factor = (opposite / offset / _RATIO) ** 0.5
        actors.on_shards(Shard.stretch, (inputs / offset).astype(np.float32), (factor, 1 / factor))
