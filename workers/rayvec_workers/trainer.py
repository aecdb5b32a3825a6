"""A trainer: pulls the rows that a batch touches, trains on them, and returns its changes."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from rayvec_workers.kernels import Backend
from rayvec_workers.kernels.choosing import make_kernel
from rayvec_workers.records import (
    TABLES,
    Batch,
    Bits,
    LocalTable,
    Model,
    RoundReport,
    Tally,
    Vocabulary,
)
from rayvec_workers.rows import aligned_rows, blocks
from rayvec_workers.shard import Shard
from rayvec_workers.shard_client import ShardClient, sent_bytes
from rayvec_workers.threads import Threads

if TYPE_CHECKING:
    from rayvec_workers.transfer import Survey

Item = TypeVar("Item")
Result = TypeVar("Result")

_NO_TICKET = -1  # for a pull that no push follows


class PieceReader(Protocol):
    """A corpus, from which a trainer can read a few pieces for itself."""

    def read(self, pieces: range) -> pa.Table: ...


class Feed(Protocol):
    """A trainer's shares, which are made in advance."""

    def take(self, pieces: range) -> pa.Table: ...

    def close(self) -> None: ...


class Received(NamedTuple):
    """A share that is ready to be trained."""

    batch: Batch
    survey: Survey | None
    tally: Tally


class Trainer:
    """Trains batches. Between rounds it holds nothing that matters, unless it keeps its rows."""

    def __init__(self, model: Model, words: Vocabulary, threads: int, backend: Backend) -> None:
        # These load Numba, and the driver imports this class only to name its methods.
        from rayvec_workers.method.examples import Objective
        from rayvec_workers.method.loads import Loads
        from rayvec_workers.transfer import Transfer

        self.model, self.frozen, self.threads = model, words.frozen, Threads(threads)
        self.objective = objective = Objective.of(model, words.counts)
        self.kernel = make_kernel(backend, model, words.counts, objective, self.threads)
        composers = {}
        if any(words.features):
            from rayvec_workers.kernels.features import FeatureKernel

            self.kernel = kernel = FeatureKernel(self.kernel, model, words, objective, self.threads)
            composers = kernel.composers
        self.width = -(-model.dim // self.kernel.row_multiple) * self.kernel.row_multiple
        loads = Loads(objective, len(words.counts), self.threads)
        self.transfer = Transfer(model, words, loads, self.width, self.kernel.packer, composers)
        self.received: dict[int, Received] = {}  # by ticket
        self._feed: Feed | None = None
        self._surveying = threading.Lock()
        self.kernel.warm_up()
        pa.array([0]).to_numpy()  # Arrow takes a while over its first conversion

    def ping(self) -> None:
        """Returns once the calls before it have."""

    def prepare_to_exchange(self) -> None:
        """Compiles pulling and pushing, or loads them from the cache."""
        with self._surveying:
            self.transfer.warm_up()

    def rehearse(self, work: Callable[[], None]) -> None:
        """Does some work in this process, for what that imports and starts."""
        work()

    def connect(self, shards: ShardClient, borrows: bool = False) -> list[int]:
        """Takes the shards to work with, and forgets any rows that it kept. One that `borrows`
        trains the rows of its one shard where they are, which must be in this process.

        Returns the shards that it can reach only by a slow way.
        """
        self.shards, self.kept, self.rounds_ahead = shards, list[LocalTable](), 0
        self.borrowed = shards.each(Shard.lend, [(self.width,)])[0] if borrows else []
        self.kernel.packer.free_memory()
        self.kernel.attach([])
        return shards.open()

    def follow(self, open_feed: Callable[[Item], Feed], source: Item) -> None:
        """From now on, takes its shares from a new feed, which begins to make them."""
        if self._feed:
            self._feed.close()
        self._feed = open_feed(source)

    def receive(self, ticket: int, bits: Bits | None, pieces: range) -> None:
        """Takes its share of the next round from the feed, and finds the rows that it will touch.

        The driver calls this during the round before. So it runs while the shards merge and the
        slower trainers finish; or, in a thread of its own, at once. One that keeps the rows has no
        `bits`, as it packs nothing.
        """
        assert self._feed
        started, rows = time.perf_counter(), self._feed.take(pieces)
        taken, batch = time.perf_counter(), Batch.from_arrow(rows, self.threads.joined)
        survey = None if bits is None else self._survey(batch, bits)
        tally = Tally(input_seconds=taken - started, pull_seconds=time.perf_counter() - taken)
        self.received[ticket] = Received(batch, survey, tally)

    def _survey(self, batch: Batch, bits: Bits) -> Survey:
        with self._surveying:
            return self.transfer.survey(batch, self.shards.layout, bits)

    def _take(self, ticket: int) -> Received:
        for earlier in list(self.received):
            if earlier < ticket:  # of a try that was given up
                del self.received[earlier]
        return self.received.pop(ticket)

    def train(self, ticket: int, samples: int) -> RoundReport:
        """Trains a share that it has received, and gives each shard a push."""
        (batch, survey, received), started = self._take(ticket), time.perf_counter()
        assert survey is not None
        pulled = self.transfer.pull(self.shards, survey, ticket)
        self.kernel.attach(pulled.tables)
        pull = Tally(pulled_bytes=pulled.sent_bytes, pull_seconds=time.perf_counter() - started)
        tally = received + pull + self._compute(batch)
        started = time.perf_counter()
        self.kernel.sync()
        self.kernel.attach([])
        staging, size = self.transfer.push(self.shards, pulled, ticket)
        moments = self.transfer.moments(pulled, batch, samples)
        list(self.shards.as_they_come(staging))
        size, seconds = size + sent_bytes(moments), time.perf_counter() - started
        return RoundReport(tally + Tally(pushed_bytes=size, push_seconds=seconds), moments)

    def train_kept(self, ticket: int) -> Tally:
        """Trains a share that it has received as the only trainer, which keeps every row."""
        batch, _, received = self._take(ticket)
        self.rounds_ahead += 1
        return received + self._keep_rows() + self._compute(batch)

    def flush(self, round_number: int) -> Tally:
        """Writes the rows that it kept, which have had so many rounds, back to the shards."""
        started = time.perf_counter()
        self.kernel.sync()
        for table, local in enumerate([] if self.borrowed else self.kept):
            for ids in blocks(len(local.rows), self.model.dim):
                self.shards.write(table, ids, local.rows[ids, : self.model.dim])
        rounds = (round_number - self.rounds_ahead, round_number)
        self.shards.each(Shard.seal, [rounds] * self.shards.layout.shards)
        self.rounds_ahead, seconds = 0, time.perf_counter() - started
        return Tally(pushed_bytes=self._copied_bytes, push_seconds=seconds)

    def measure(self, keeps_rows: bool, source: PieceReader, pieces: range) -> Tally:
        """Takes the loss of some pieces, and learns nothing from them."""
        batch = Batch.from_arrow(source.read(pieces), self.threads.joined)
        batch = batch._replace(rates=np.zeros_like(batch.rates))
        if keeps_rows:
            self._keep_rows()
            tally = self._compute(batch)
        else:
            survey = self._survey(batch, Bits(8, 8))
            self.kernel.attach(self.transfer.pull(self.shards, survey, _NO_TICKET).tables)
            tally = self._compute(batch)
            self.kernel.attach([])
        return tally + Tally(chance_loss=tally.pairs * self.objective.chance_loss(batch.tokens))

    def run(self, job: Callable[[ShardClient, Item], Result], item: Item) -> Result:
        """Runs a job that reads the rows here, and not in the driver: writing vectors, say."""
        return job(self.shards, item)

    def _compute(self, batch: Batch) -> Tally:
        started = time.perf_counter()
        return self.kernel.train(batch) + Tally(compute_seconds=time.perf_counter() - started)

    @property
    def _copied_bytes(self) -> int:
        return 0 if self.borrowed else self.model.table_bytes

    def _keep_rows(self) -> Tally:
        """Reads the whole model, unless it has it already."""
        if self.kept:
            return Tally()
        started, tables = time.perf_counter(), []
        for table in TABLES:
            count = self.model.rows(table)
            rows = self.borrowed[table] if self.borrowed else aligned_rows(count, self.width)
            for ids in () if self.borrowed else blocks(count, self.model.dim):
                rows[ids, : self.model.dim] = self.shards.read(table, ids)
            tables.append(LocalTable(rows, np.arange(count, dtype=np.int32), self.frozen[table]))
        self.kept = tables
        self.kernel.attach(tables)
        seconds = time.perf_counter() - started
        return Tally(pulled_bytes=self._copied_bytes, pull_seconds=seconds)
