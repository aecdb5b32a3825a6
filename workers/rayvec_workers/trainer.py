"""A trainer: pulls the rows that a batch touches, trains on them, and returns its changes."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from rayvec_workers.compiled import readonly
from rayvec_workers.kernels import Backend, make_kernel
from rayvec_workers.method.examples import Objective
from rayvec_workers.method.loads import Loads
from rayvec_workers.method.stiffness import sample_moment, window_moment
from rayvec_workers.packing import pack_changes, unpack_rows
from rayvec_workers.records import (
    INPUT,
    OUTPUT,
    TABLES,
    Array,
    Batch,
    Changes,
    Group,
    LocalTable,
    Model,
    RoundReport,
    Tally,
    Words,
)
from rayvec_workers.rows import aligned_rows, blocks
from rayvec_workers.shard import Push, read_range, write_range
from rayvec_workers.threads import Threads

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Touched:
    """The rows of one table that a batch touches, shard after shard as the local table has them."""

    ids: Array
    loads: Array
    by_shard: list[slice]

    @classmethod
    def of(cls, loads: Array, shards: int) -> _Touched:
        parts = [np.flatnonzero(loads[k::shards]) * shards + k for k in range(shards)]
        ends = [0, *itertools.accumulate(map(len, parts))]
        ids = np.concatenate(parts).astype(np.int32)
        return cls(
            ids, loads[ids].astype(np.float32), [slice(*p) for p in itertools.pairwise(ends)]
        )

    def within(self, shard: int) -> Array:
        return self.ids[self.by_shard[shard]] // len(self.by_shard)


@dataclass(frozen=True)
class _Pulled:
    touched: list[_Touched]
    values: list[list[Array]]  # by shard, then table
    tables: list[LocalTable]


class Trainer:
    """Between rounds a trainer holds nothing that matters, unless it is told to keep its rows."""

    def __init__(self, model: Model, words: Words, threads: int, backend: Backend) -> None:
        self.model, self.threads = model, Threads(threads)
        objective = Objective.of(model, words.counts)
        self.frozen = words.frozen or (None, None)
        self.loads = Loads(objective, model.vocabulary_size, self.threads)
        self.kernel = make_kernel(backend, model, words.counts, objective, self.threads)
        self.width = -(-model.dim // self.kernel.lanes) * self.kernel.lanes
        self.kept: list[LocalTable] = []
        self.rounds_ahead = 0  # of the shards, in the kept rows
        self._memory = aligned_rows(0, self.width)  # reused, as fresh pages are slow to touch
        self.kernel.warm_up()
        pa.array([0]).to_numpy()  # Arrow takes a while over its first conversion

    def ping(self) -> None:
        """Returns once the calls before it have."""

    def prepare_to_exchange(self) -> None:
        """Compiles, or loads, what only rounds with an exchange need."""
        self.loads.of(Batch.empty())
        row, packed = aligned_rows(2, self.width), np.zeros((2, self.model.dim), np.uint16)
        self._changes(row, packed)
        self._unpack(packed, row)

    def connect(self, shards: Group) -> None:
        """Takes the shards to work with, and forgets any rows that it kept."""
        self.shards, self.kept, self.rounds_ahead = shards, [], 0
        self._memory = aligned_rows(0, self.width)
        self.kernel.attach([])

    def train(self, samples: int, parts: Sequence[slice], *blocks: pa.Table) -> tuple[Any, ...]:
        """One round on these rows of the stream's blocks: a report, then a push for each shard."""
        batch, started = _batch(parts, blocks), time.perf_counter()
        pulled = self._pull(batch)
        pull_seconds = time.perf_counter() - started
        tally = self._compute(batch)
        started = time.perf_counter()
        self.kernel.sync()
        self.kernel.attach([])
        pushes = [self._push(pulled, shard) for shard in range(len(self.shards))]
        with np.errstate(all="ignore"):  # the driver reports divergence
            moments = tuple(
                sample_moment(table.rows[:, : self.model.dim], touched.loads, samples)
                for table, touched in zip(pulled.tables, pulled.touched, strict=True)
            )
            if self.model.architecture == "cbow":
                inputs, load = pulled.tables[INPUT], moments[INPUT].load
                moments = (window_moment(self.model, batch, inputs, load, samples), moments[OUTPUT])
        rows = sum(len(touched.ids) for touched in pulled.touched)
        exchange = Tally(
            pulled_bytes=rows * (4 + 2 * self.model.dim),
            pushed_bytes=rows * (8 + 2 * self.model.dim),
            pull_seconds=pull_seconds,
            push_seconds=time.perf_counter() - started,
        )
        return (RoundReport(tally + exchange, moments), *pushes)

    def train_kept(self, parts: Sequence[slice], *blocks: pa.Table) -> RoundReport:
        """A lone trainer's round. Nothing it holds goes stale, so it keeps every row."""
        exchange = Tally() if self.kept else self._pull_all()
        self.rounds_ahead += 1
        return RoundReport(self._compute(_batch(parts, blocks)) + exchange)

    def flush(self, round_number: int) -> Tally:
        """Overwrites the shards' rows with those that it kept, which are after that round."""
        started = time.perf_counter()
        self.kernel.sync()
        for table, local in enumerate(self.kept):
            for ids in blocks(len(local.rows), self.model.dim):
                write_range(self.shards, table, ids, local.rows[ids, : self.model.dim])
        rounds = (round_number - self.rounds_ahead, round_number)
        self.shards.each("seal", [rounds] * len(self.shards))
        self.rounds_ahead, seconds = 0, time.perf_counter() - started
        return Tally(pushed_bytes=self.model.table_bytes, push_seconds=seconds)

    def measure(self, keeps_rows: bool, parts: Sequence[slice], *blocks: pa.Table) -> Tally:
        """The loss of some pieces, with nothing learned from them."""
        batch = _batch(parts, blocks)
        batch = dataclasses.replace(batch, rates=np.zeros_like(batch.rates))
        if not keeps_rows:
            self._pull(batch)
        elif not self.kept:
            self._pull_all()
        return self._compute(batch)

    def run(self, job: Callable[..., Result], *arguments: Any) -> Result:
        """Calls job(shards, *arguments) here, beside the rows: to write vectors out, say."""
        return job(self.shards, *arguments)

    def _compute(self, batch: Batch) -> Tally:
        started = time.perf_counter()
        return self.kernel.train(batch) + Tally(compute_seconds=time.perf_counter() - started)

    def _pull(self, batch: Batch) -> _Pulled:
        shards = range(len(self.shards))
        touched = [_Touched.of(loads, len(shards)) for loads in self.loads.of(batch)]
        values = self.shards.each("pull", [tuple(t.within(k) for t in touched) for k in shards])
        inputs, outputs = (len(rows.ids) for rows in touched)
        if len(self._memory) < inputs + outputs:
            self.kernel.attach([])
            del self._memory
            self._memory = aligned_rows(inputs + outputs, self.width)
        tables, memory = [], np.split(self._memory[: inputs + outputs], [inputs])
        for table, rows in enumerate(touched):
            slots = np.zeros(self.model.rows(table), np.int32)
            slots[rows.ids] = np.arange(len(rows.ids))
            tables.append(LocalTable(memory[table], slots, self.frozen[table]))
            for shard in shards:
                self._unpack(values[shard][table], memory[table][rows.by_shard[shard]])
        self.kernel.attach(tables)
        return _Pulled(touched, values, tables)

    def _pull_all(self) -> Tally:
        started, tables = time.perf_counter(), []
        for table in TABLES:
            count = self.model.rows(table)
            slots = np.arange(count, dtype=np.int32)
            local = LocalTable(aligned_rows(count, self.width), slots, self.frozen[table])
            for ids in blocks(count, self.model.dim):
                read_range(self.shards, table, ids, local.rows[ids, : self.model.dim])
            tables.append(local)
        self.kept = tables
        self.kernel.attach(tables)
        seconds = time.perf_counter() - started
        return Tally(pulled_bytes=self.model.table_bytes, pull_seconds=seconds)

    def _unpack(self, packed: Array, rows: Array) -> None:
        self.threads.on_parts(lambda at: unpack_rows(readonly(packed[at]), rows[at]), len(rows))

    def _changes(self, after: Array, before: Array) -> Array:
        packed = np.empty_like(before)
        self.threads.on_parts(
            lambda at: pack_changes(after[at], readonly(before[at]), packed[at]), len(packed)
        )
        return packed

    def _push(self, pulled: _Pulled, shard: int) -> Push:
        push = []
        for touched, local, before in zip(
            pulled.touched, pulled.tables, pulled.values[shard], strict=True
        ):
            own = touched.by_shard[shard]
            values = self._changes(local.rows[own], before)
            free = slice(None) if local.frozen is None else ~local.frozen[touched.ids[own]]
            push.append(
                Changes(touched.within(shard)[free], values[free], touched.loads[own][free])
            )
        return push


def _batch(parts: Sequence[slice], blocks: Sequence[pa.Table]) -> Batch:
    return Batch.from_arrow(
        pa.concat_tables(b[part] for part, b in zip(parts, blocks, strict=True))
    )
