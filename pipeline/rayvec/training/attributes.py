"""Fitting the attributes' rows, once the last round is over."""

from __future__ import annotations

from typing import Any

import numpy as np

from rayvec.cluster.actors import Actors
from rayvec.model.composed import means
from rayvec.model.features import FeatureTable
from rayvec.training.tables import ShardRows, Tables
from rayvec_workers.records import TABLES, Array, Features
from rayvec_workers.rows import blocks
from rayvec_workers.threads import one_blas_thread

_SAMPLE_BYTES = 2**27  # of vectors that the fit goes by: those of the most frequent tokens
_RIDGE, _STEPS = 2.0, 50


def fit_attributes(actors: Actors, of_model: FeatureTable, free: Array) -> None:
    """Makes the attributes' rows say all that they can of their tokens, where `free` allows.

    Training leaves it open how a token's vector is split between its own row and its attributes'
    rows. An item that is only listed has no own row, so it needs the attributes to hold whatever
    their tokens have in common. They are therefore fitted to the tokens' vectors, by ridge
    regression, and the own rows make up for the change. No seen token's vector moves.

    A frozen token has its attributes `of_model`, and so takes part, though the actors compose its
    vector without them.
    """
    tables, words = Tables.of(actors), actors.features.words
    for table in TABLES if free.any() else ():
        if (features := actors.features.of_tokens[table]) is None:
            continue
        rows, ids = ShardRows(tables.shards, table), words + np.flatnonzero(free)
        sample = np.arange(min(words, _SAMPLE_BYTES // (4 * rows.dim)))
        shared = (of_model.of_tokens[table] or features).taken(sample)
        shared = shared.filtered(shared.rows >= words)
        missed = tables.vectors(table).take(sample) - means(shared, rows)
        # Each token's equation is in sums, or those with few attributes would count the most.
        changes = _ridge(_incidence(shared, ids), missed * shared.sizes[:, None])
        tables.shards.write(table, ids, rows.take(ids) + changes)
        for part in blocks(words, rows.dim):
            moved = _incidence(features.taken(np.arange(part.start, part.stop)), ids) @ changes
            tables.shards.write(table, part, rows.take(part) - moved)


def _incidence(features: Features, ids: Array) -> Any:
    """Returns a sparse matrix: for each token, which of these rows it has."""
    from scipy import sparse

    starts, rows = (among := features.among(ids, 0)).filtered(among.rows >= 0)
    shape = (len(starts) - 1, len(ids))
    return sparse.csr_array((np.ones(len(rows), np.float32), rows, starts), shape)


def _ridge(matrix: Any, targets: Array) -> Array:
    """Returns the X that minimises |matrix · X − targets|² + ridge · |X|², by conjugate
    gradients."""
    from scipy.sparse.linalg import LinearOperator, cg

    shape, diagonal = (matrix.shape[1], targets.shape[1]), matrix.power(2).sum(axis=0) + _RIDGE
    size = (shape[0] * shape[1],) * 2

    def normal(flat: Array) -> Array:
        return (matrix.T @ (matrix @ flat.reshape(shape))).ravel() + _RIDGE * flat

    scaled = LinearOperator(size, lambda flat: (flat.reshape(shape) / diagonal[:, None]).ravel())
    wanted = (matrix.T @ targets).ravel()
    with one_blas_thread():
        solution, _ = cg(LinearOperator(size, normal), wanted, rtol=1e-4, maxiter=_STEPS, M=scaled)
    return solution.reshape(shape).astype(np.float32)
