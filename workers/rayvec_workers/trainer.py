"""A trainer: pulls the rows that a batch touches, trains on them, and returns its changes."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa

from rayvec_workers.kernels import Backend, make_kernel
from rayvec_workers.records import (
    TABLES,
    Batch,
    LocalTable,
    Model,
    Push,
    RoundReport,
    Tally,
    Vocabulary,
)
from rayvec_workers.rows import aligned_rows, blocks
from rayvec_workers.shard import Shard
from rayvec_workers.shard_client import ShardClient
from rayvec_workers.threads import Threads

Item = TypeVar("Item")
Result = TypeVar("Result")


class Trainer:
    """Trains batches. Between rounds it holds nothing that matters, unless it keeps its rows."""

    def __init__(self, model: Model, words: Vocabulary, threads: int, backend: Backend) -> None:
        # These load Numba, and the driver imports this class only to name its methods.
        from rayvec_workers.method.examples import Objective
        from rayvec_workers.method.loads import Loads
        from rayvec_workers.transfer import Transfer

        self.model, self.frozen, pool = model, words.frozen, Threads(threads)
        objective = Objective.of(model, words.counts)
        self.kernel = make_kernel(backend, model, words.counts, objective, pool)
        self.width = -(-model.dim // self.kernel.row_multiple) * self.kernel.row_multiple
        self.transfer = Transfer(
            model, words, Loads(objective, len(words.counts), pool), self.width
        )
        self.kernel.warm_up()
        pa.array([0]).to_numpy()  # Arrow takes a while over its first conversion

    def ping(self) -> None:
        """Returns once the calls before it have."""

    def prepare_to_exchange(self) -> None:
        """Compiles pulling and pushing, or loads them from the cache."""
        self.transfer.warm_up()

    def connect(self, shards: ShardClient) -> None:
        """Takes the shards to work with, and forgets any rows that it kept."""
        self.shards, self.kept, self.rounds_ahead = shards, list[LocalTable](), 0
        self.transfer.free_memory()
        self.kernel.attach([])

    def train(
        self, samples: int, parts: Sequence[slice], *blocks: pa.Table
    ) -> tuple[RoundReport, *tuple[Push, ...]]:
        """Trains one round on these parts of the stream's blocks. Each shard gets a push."""
        batch, started = Batch.from_arrow(parts, blocks), time.perf_counter()
        pulled = self.transfer.pull(self.shards, batch)
        self.kernel.attach(pulled.tables)
        pull_seconds = time.perf_counter() - started
        tally = self._compute(batch)
        started = time.perf_counter()
        self.kernel.sync()
        self.kernel.attach([])
        pushes = [self.transfer.push(pulled, shard) for shard in range(self.shards.layout.shards)]
        moments = pulled.moments(self.model, batch, samples)
        rows = sum(len(table.rows) for table in pulled.tables)
        tally += Tally(
            pulled_bytes=rows * (4 + 2 * self.model.dim),
            pushed_bytes=rows * (8 + 2 * self.model.dim),
            pull_seconds=pull_seconds,
            push_seconds=time.perf_counter() - started,
        )
        return (RoundReport(tally, moments), *pushes)

    def train_kept(self, parts: Sequence[slice], *blocks: pa.Table) -> Tally:
        """Trains one round as the only trainer, which keeps every row."""
        self.rounds_ahead += 1
        return self._keep_rows() + self._compute(Batch.from_arrow(parts, blocks))

    def flush(self, round_number: int) -> Tally:
        """Writes the rows that it kept, which have had so many rounds, back to the shards."""
        started = time.perf_counter()
        self.kernel.sync()
        for table, local in enumerate(self.kept):
            for ids in blocks(len(local.rows), self.model.dim):
                self.shards.write(table, ids, local.rows[ids, : self.model.dim])
        rounds = (round_number - self.rounds_ahead, round_number)
        self.shards.each(Shard.seal, [rounds] * self.shards.layout.shards)
        self.rounds_ahead, seconds = 0, time.perf_counter() - started
        return Tally(pushed_bytes=self.model.table_bytes, push_seconds=seconds)

    def measure(self, keeps_rows: bool, parts: Sequence[slice], *blocks: pa.Table) -> Tally:
        """Takes the loss of some pieces, and learns nothing from them."""
        batch = Batch.from_arrow(parts, blocks)
        batch = batch._replace(rates=np.zeros_like(batch.rates))
        if keeps_rows:
            self._keep_rows()
            return self._compute(batch)
        self.kernel.attach(self.transfer.pull(self.shards, batch).tables)
        tally = self._compute(batch)
        self.kernel.attach([])
        return tally

    def run(self, job: Callable[[ShardClient, Item], Result], item: Item) -> Result:
        """Runs a job that reads the rows here, and not in the driver: writing vectors, say."""
        return job(self.shards, item)

    def _compute(self, batch: Batch) -> Tally:
        started = time.perf_counter()
        return self.kernel.train(batch) + Tally(compute_seconds=time.perf_counter() - started)

    def _keep_rows(self) -> Tally:
        """Reads the whole model, unless it has it already."""
        if self.kept:
            return Tally()
        started, tables = time.perf_counter(), []
        for table in TABLES:
            count = self.model.rows(table)
            rows = aligned_rows(count, self.width)
            for ids in blocks(count, self.model.dim):
                rows[ids, : self.model.dim] = self.shards.read(table, ids)
            tables.append(LocalTable(rows, np.arange(count, dtype=np.int32), self.frozen[table]))
        self.kept = tables
        self.kernel.attach(tables)
        seconds = time.perf_counter() - started
        return Tally(pulled_bytes=self.model.table_bytes, pull_seconds=seconds)
