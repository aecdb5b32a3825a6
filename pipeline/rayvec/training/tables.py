"""The model's tables where they are while it trains, seen as finished vectors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from rayvec.cluster.actors import Actors
from rayvec.model.composed import own_rows
from rayvec.model.features import FeatureTable
from rayvec.model.rows import Rows
from rayvec.model.trained import TrainedModel
from rayvec.store.specs import RunSpec
from rayvec_workers.records import TABLES, Array
from rayvec_workers.rows import blocks
from rayvec_workers.shard_client import ShardClient


@dataclass(frozen=True)
class ShardRows:
    """One table's `Rows`, read from the shards."""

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
    """Reads and writes tokens' whole vectors in the shards, composing them from any features."""

    shards: ShardClient
    features: FeatureTable

    @classmethod
    def of(cls, actors: Actors) -> Tables:
        return cls(actors.client, actors.features)

    def vectors(self, table: int) -> Rows:
        """Returns a row for each word, and for each token that only --attributes lists."""
        return self.features.vectors(table, ShardRows(self.shards, table))

    def write(self, table: int, ids: Array, vectors: Array) -> None:
        """Gives some words these vectors, by changing their own rows."""
        if (features := self.features.of_tokens[table]) is not None:
            vectors = own_rows(features.taken(ids), ShardRows(self.shards, table), vectors)
        self.shards.write(table, ids, vectors)

    def model(self, tokens: pa.Array, counts: Array, spec: RunSpec) -> TrainedModel:
        """Returns all of it as a model, for a vocabulary of these words."""
        tables = [ShardRows(self.shards, table) for table in TABLES]
        return self.features.model("this epoch's model", tables, tokens, counts, spec)
