"""A trainer's side of the exchange: pulling the rows that a batch needs, and packing pushes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from rayvec_workers.compiled import readonly
from rayvec_workers.layout import Layout
from rayvec_workers.method.loads import Loads
from rayvec_workers.method.stiffness import sample_moment, window_moment
from rayvec_workers.packing import pack_changes, unpack_rows
from rayvec_workers.records import (
    INPUT,
    Array,
    Batch,
    Changes,
    LocalTable,
    Model,
    Moment,
    Push,
    Vocabulary,
)
from rayvec_workers.rows import aligned_rows
from rayvec_workers.shard import Shard
from rayvec_workers.shard_client import ShardClient


@dataclass(frozen=True)
class _Touched:
    """The rows of one table that a batch touches, shard after shard as the local table has them."""

    ids: Array
    loads: Array
    indexes: list[Array]  # by shard: within it
    spans: list[slice]  # by shard: of the local table

    @classmethod
    def of(cls, loads: Array, layout: Layout) -> _Touched:
        own = (layout.find(shard, slice(0, len(loads)))[0] for shard in range(layout.shards))
        indexes = [np.flatnonzero(loads[positions]).astype(np.int32) for positions in own]
        ids = np.concatenate([layout.ids(*pair) for pair in enumerate(indexes)])
        edges = itertools.pairwise([0, *itertools.accumulate(map(len, indexes))])
        return cls(ids, loads[ids].astype(np.float32), indexes, [slice(*pair) for pair in edges])


@dataclass(frozen=True)
class Pulled:
    touched: list[_Touched]
    packed: list[list[Array]]  # as they came: by shard, then table
    tables: list[LocalTable]

    def moments(self, model: Model, batch: Batch, samples: int) -> list[Moment]:
        """What the merge needs to know of each table, from so many sampled rows."""
        with np.errstate(all="ignore"):  # the driver reports divergence
            moments = [
                sample_moment(table.rows[:, : model.dim], touched.loads, samples)
                for table, touched in zip(self.tables, self.touched, strict=True)
            ]
            if model.architecture == "cbow":
                load = moments[INPUT].load
                moments[INPUT] = window_moment(model, batch, self.tables[INPUT], load, samples)
        return moments


class Transfer:
    def __init__(self, model: Model, words: Vocabulary, loads: Loads, width: int) -> None:
        self.model, self.frozen, self.width = model, words.frozen, width
        self.loads, self.threads = loads, loads.threads
        self.free_memory()

    def free_memory(self) -> None:
        self._memory = aligned_rows(0, self.width)  # reused, as fresh pages are slow to touch

    def warm_up(self) -> None:
        self.loads.of(Batch.empty())
        row, packed = aligned_rows(2, self.width), np.zeros((2, self.model.dim), np.uint16)
        self._changes(row, packed)
        self._unpack(packed, row)

    def pull(self, shards: ShardClient, batch: Batch) -> Pulled:
        touched = [_Touched.of(loads, shards.layout) for loads in self.loads.of(batch)]
        by_shard = zip(*(rows.indexes for rows in touched), strict=True)
        packed = shards.each(Shard.pull, [(indexes,) for indexes in by_shard])
        inputs, outputs = (len(rows.ids) for rows in touched)
        if len(self._memory) < inputs + outputs:
            self.free_memory()
            self._memory = aligned_rows(inputs + outputs, self.width)
        tables, memory = [], np.split(self._memory[: inputs + outputs], [inputs])
        for table, rows in enumerate(touched):
            slots = np.zeros(self.model.rows(table), np.int32)
            slots[rows.ids] = np.arange(len(rows.ids))
            tables.append(LocalTable(memory[table], slots, self.frozen[table]))
            for values, span in zip(packed, rows.spans, strict=True):
                self._unpack(values[table], memory[table][span])
        return Pulled(touched, packed, tables)

    def push(self, pulled: Pulled, shard: int) -> Push:
        """What has changed in one shard's rows since they were pulled."""
        push = []
        for table, (rows, local) in enumerate(zip(pulled.touched, pulled.tables, strict=True)):
            own = rows.spans[shard]
            values = self._changes(local.rows[own], pulled.packed[shard][table])
            free = slice(None) if local.frozen is None else ~local.frozen[rows.ids[own]]
            push.append(Changes(rows.indexes[shard][free], values[free], rows.loads[own][free]))
        return push

    def _unpack(self, packed: Array, rows: Array) -> None:
        self.threads.on_parts(lambda at: unpack_rows(readonly(packed[at]), rows[at]), len(rows))

    def _changes(self, after: Array, before: Array) -> Array:
        packed = np.empty_like(before)
        self.threads.on_parts(
            lambda at: pack_changes(after[at], readonly(before[at]), packed[at]), len(packed)
        )
        return packed
