"""The model's tables where they are while it trains, seen as finished vectors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayvec.cluster.actors import Actors
from rayvec.corpus.features import FeatureTable
from rayvec.vectors.composed import ComposedRows, SubwordRows, own_rows
from rayvec.vectors.stored import ChosenRows, Rows, Stored
from rayvec_workers.records import INPUT, TABLES, Array
from rayvec_workers.rows import blocks
from rayvec_workers.shard_client import ShardClient


@dataclass(frozen=True)
class ShardRows:
    shards: ShardClient
    table: int

    @property
    def count(self) -> int:
        return self.shards.model.rows(self.table)

    @property
    def dim(self) -> int:
        return self.shards.model.dim

    def blocks(self) -> Iterator[Array]:
        return map(self.take, blocks(self.count, self.dim))

    def take(self, ids: Array | slice) -> Array:
        return self.shards.read(self.table, ids)


@dataclass(frozen=True)
class Tables:
    shards: ShardClient
    features: FeatureTable

    @classmethod
    def of(cls, actors: Actors) -> Tables:
        return cls(actors.client, actors.features)

    def vectors(self, table: int) -> Rows:
        """A row for each word, and for each token that only --attributes lists."""
        rows, features = ShardRows(self.shards, table), self.features.of_tokens[table]
        return rows if features is None else ComposedRows(features, rows)

    def write(self, table: int, ids: Array, vectors: Array) -> None:
        """Gives some words these vectors, by changing their own rows."""
        if (features := self.features.of_tokens[table]) is not None:
            vectors = own_rows(features.taken(ids), ShardRows(self.shards, table), vectors)
        self.shards.write(table, ids, vectors)

    def subwords(self) -> SubwordRows | None:
        features, rows = self.features, ShardRows(self.shards, INPUT)
        if features.subwords is None or features.buckets is None:
            return None
        order = np.argsort(features.buckets)
        held = ChosenRows(rows, order + features.first_bucket)
        return SubwordRows(features.subwords, features.buckets[order], held)

    def model(self, tokens: pa.Array, counts: Array) -> Stored:
        """All of it, for a vocabulary of these words."""
        if listed := len(self.features.listed):
            tokens = pa.concat_arrays([tokens, self.features.listed])
            counts = np.pad(counts, (0, listed))
        inputs, outputs = map(self.vectors, TABLES)
        is_tree = self.shards.model.loss == "hs"
        return Stored(
            "this epoch's model",
            tokens,
            counts,
            [inputs] if is_tree else [inputs, outputs],
            nodes=lambda: outputs if is_tree else None,
            listed=listed,
            subwords=self.subwords,
        )
