"""Vectors that are the mean of several rows: a token's own, and those of its features."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayvec.model.rows import ChosenRows, Rows
from rayvec.model.subwords import Subwords
from rayvec_workers.records import Array, Features

_ROW_BYTES = 128 * 2**20  # that are read at once


def sums(features: Features, rows: Rows) -> Array:
    """Returns the sum of each token's rows."""
    from scipy import sparse

    features, totals = features.filtered(features.rows >= 0), [np.zeros((0, rows.dim), np.float32)]
    step = max(1, _ROW_BYTES // (4 * rows.dim))
    firsts = np.flatnonzero(np.diff(features.starts[:-1] // step, prepend=-1)).tolist()
    for first, stop in zip(firsts, [*firsts[1:], len(features.sizes)], strict=False):
        starts, ids = features.taken(np.arange(first, stop))
        coded = pa.array(ids).dictionary_encode()
        distinct, places = coded.dictionary.to_numpy(), coded.indices.to_numpy()
        shape, ones = (stop - first, len(distinct)), np.ones(len(ids), np.float32)
        totals.append(sparse.csr_array((ones, places, starts), shape) @ rows.take(distinct))
    return np.concatenate(totals)


def means(features: Features, rows: Rows) -> Array:
    values = sums(features, rows) / features.sizes.clip(1).astype(np.float32)[:, None]
    alone = np.flatnonzero(features.sizes == 1)
    if len(alone := alone[features.rows[features.starts[alone]] >= 0]):  # a sum makes −0 into +0
        values[alone] = rows.take(features.rows[features.starts[alone]])
    return values


def own_rows(features: Features, rows: Rows, vectors: Array) -> Array:
    """Returns what the tokens' own rows must be for their means to equal `vectors`."""
    others = features.rows.copy()
    others[features.starts[:-1]] = -1
    scaled = vectors * features.sizes.astype(np.float32)[:, None]
    return scaled - sums(features._replace(rows=others), rows)


@dataclass(frozen=True)
class ComposedRows(Rows):
    """Each token's vector, composed when it is asked for."""

    features: Features
    rows: Rows

    @property
    def count(self) -> int:
        return len(self.features.starts) - 1

    @property
    def dim(self) -> int:
        return self.rows.dim

    def take(self, ids: Array) -> Array:
        return means(self.features.taken(ids), self.rows)


@dataclass(frozen=True)
class SubwordRows:
    """The buckets of n-grams that a model holds. Any other bucket is a row of zeros."""

    subwords: Subwords
    load: Callable[[], tuple[Array, Rows]]  # the buckets' numbers in any order, and their rows

    @functools.cached_property
    def _sorted(self) -> tuple[Array, Rows]:
        buckets, rows = self.load()
        return buckets[order := np.argsort(buckets)], ChosenRows(rows, order)

    @property
    def buckets(self) -> Array:
        """Their numbers, rising."""
        return self._sorted[0]

    @property
    def rows(self) -> Rows:
        return self._sorted[1]

    def features_of(self, tokens: pa.Array) -> Features:
        return self.subwords.buckets_of(tokens).among(self.buckets, 0)

    def vectors_of(self, words: Sequence[str]) -> Array:
        """Composes unseen words' vectors. One that shares no bucket with the model gets zeros."""
        return means(self.features_of(pa.array(words, pa.large_string())), self.rows)
