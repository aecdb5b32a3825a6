"""Measures what each step of a round costs, for the model in `rayvec.cluster.costs`.

One real trainer and one real shard do one node's part of sampled rounds, at full size. With n
nodes, a trainer's requests to the n shards are as good as n trainers' requests to one shard, as
every shard has rows of the same frequencies. So the one shard takes them all.

Their work is cut for 16 threads, and run on one. CPU time inside the threads' jobs counts as
threaded, and all the rest as serial. So does the handing out of each job, which holds the GIL.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import pickle
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
from scipy.optimize import nnls

from common import show, sized
from rayvec.cluster.costs import Cost, Costs
from rayvec.cluster.needs import Workload
from rayvec.corpus.stream import EncodedText, thresholds, warm_up
from rayvec.store.pieces import PIECE_TOKENS, EncodedFile, Pieces
from rayvec_workers.compiled import readonly
from rayvec_workers.kernels import Backend
from rayvec_workers.layout import Layout
from rayvec_workers.method.packing import Coding, pack_rows
from rayvec_workers.method.stiffness import stiffness_by_table
from rayvec_workers.records import Bits, Vocabulary
from rayvec_workers.shard import Shard
from rayvec_workers.shard_client import ShardClient
from rayvec_workers.storage.location import Location
from rayvec_workers.threads import Threads
from rayvec_workers.trainer import Trainer

_TRAINED_PIECES = sized(
    1500, 5
)  # of a longer share, only so many are trained, on all the share's rows
_FILE_PIECES, _LINE = sized(2000, 20), 25


def _job_seconds() -> float:
    """The CPU time of handing a thread a job that has nothing to do."""
    coding, threads = Coding.of(2, 1, 0), Threads(16)
    none = (readonly(np.zeros(0, np.int32)), np.zeros((1, 2), np.float32), coding.room_for(0, 4))
    for _ in range(2):
        began = time.process_time()
        for _ in range(100):
            threads.on_each(lambda _: pack_rows(coding, 0, Bits(4, 4), *none))
    return (time.process_time() - began) / 1600


@dataclass
class Clock:
    """Adds CPU seconds up by step, as (serial, threaded)."""

    job: float = field(default_factory=_job_seconds)
    seconds: dict[str, Any] = field(default_factory=lambda: defaultdict(lambda: np.zeros(2)))
    name: str = ""
    since: float = 0.0

    def _book(self, kind: int) -> None:
        self.seconds[self.name][kind] += time.process_time() - self.since
        self.since = time.process_time()

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        self._book(0)
        outer, self.name = self.name, name
        yield
        self._book(0)
        self.name = outer

    def timing_threads(self) -> Any:
        """Returns a context in which all threads' jobs run in the caller's, on this clock."""
        return mock.patch.multiple(
            Threads,
            map=lambda *arguments: self.map(*arguments),
            imap=lambda *arguments: iter(self.map(*arguments)),
        )

    def map(self, threads: Threads, work: Callable[[Any], Any], items: Any) -> list[Any]:
        items = list(items)  # making them is serial
        self._book(0)
        results, times = [], [0.0]
        for item in items:
            results.append(work(item))
            times.append(time.process_time() - self.since)
            self.since += times[-1]
        if self.name == "compute":  # the first thread takes all the pieces
            self.seconds[self.name][1] += sum(times)
        else:  # a job that outlasts the others' even share runs alone meanwhile
            alone = max(0.0, max(times) - sum(times) / threads.count)
            handing = self.job * len(results) * (threads.count > 1 and len(results) > 1)
            self.seconds[self.name] += (alone + handing, sum(times) - alone)
        return results


@dataclass
class _OneShard:
    """Passes the calls for all the shards to one, as calls from as many trainers."""

    shard: Shard
    clock: Clock
    jobs: list[Callable[[], Any]] = field(default_factory=list)

    def open(self) -> list[int]:
        return []

    def call(self, number: int, method: str, _: int, message: Any) -> Any:
        """The trainers' pulls run side by side, so their jobs are gathered, and run together."""

        def gather(_: Threads, work: Callable[[Any], Any], items: Any) -> None:
            self.jobs += [functools.partial(work, item) for item in items]

        if method == "pull":  # a request changes its form on the way, in its peers' threads
            self.jobs.append(lambda: pickle.loads(pickle.dumps(message, 5)))
        with mock.patch.object(Threads, "map", gather), self.clock.step("serve"):
            return getattr(self.shard, method)(number, message)

    def as_they_come(self, calls: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        with self.clock.step("serve"):
            self.clock.map(self.shard.threads, operator.call, self.jobs)
        self.jobs = []
        return enumerate(calls)


def drawn_files(
    counts: Any, pieces: int, folder: Location, size: int = _FILE_PIECES
) -> list[EncodedFile]:
    """Encoded files of text that is drawn from the counts."""
    rng, numbers, files = np.random.default_rng(0), np.arange(size), []
    tokens, ids = size * PIECE_TOKENS, np.arange(len(counts), dtype=np.int32)
    lines = np.arange(0, tokens + 1, _LINE)
    piece_lines = np.arange(0, len(lines), PIECE_TOKENS // _LINE)
    for first in range(0, pieces, size):
        text = rng.permutation(np.repeat(ids, rng.multinomial(tokens, counts / counts.sum())))
        its = Pieces(numbers + first, piece_lines, lines, text)
        files.append(its.write(folder / f"{first}.arrow", durable=False))
    return files


class Repeating:
    """A feed that gives the first pieces of the same rows, whichever are asked for."""

    def __init__(self, rows: pa.Table) -> None:
        self.rows = rows

    def take(self, pieces: range) -> pa.Table:
        return self.rows[: len(pieces)]

    def close(self) -> None:
        """It has no work in hand."""


def connected_shard(trainer: Trainer, nodes: int, clock: Clock) -> Shard:
    """Returns a shard that stands for all those of so many nodes."""
    shard = Shard(trainer.model, Layout(nodes), 0, trainer.threads.count)
    trainer.prepare_to_exchange()
    shard.prepare_to_exchange()
    shard.initialise()
    shard.tables[1][:] = shard.tables[0][: len(shard.tables[1])]
    trainer.connect(ShardClient(trainer.model, shard.layout, _OneShard(shard, clock)))
    return shard


def sample_round(trainer: Trainer, shard: Shard, pieces: int, clock: Clock, trained: int) -> Any:
    """One round, as `Trainer.train` has it, but only so many pieces are `trained`. Returns its
    sizes and each step's seconds."""
    clock.seconds.clear()
    model, transfer, nodes = trainer.model, trainer.transfer, shard.layout.shards
    with clock.step("survey"):
        trainer.receive(0, Bits(6, 4), range(pieces))
    batch, survey, _ = trainer.received.pop(0)
    with clock.step("unpack"):
        pulled = transfer.pull(trainer.shards, survey, 0)
    trainer.kernel.attach(pulled.tables)
    some = batch.part(slice(0, min(pieces, trained)))
    with clock.step("compute"):
        trainer.kernel.train(some)
    with clock.step("pack"):
        _, pushed = transfer.push(trainer.shards, pulled, 0)
        moments = transfer.moments(pulled, batch, max(64, 4096 // nodes))
    groups = list(itertools.chain(*shard.requests.values()))
    merged = sum(
        len(np.unique(np.concatenate([it.indexes for it in groups if it.table == table])))
        for table in (0, 1)
    )
    stiffness = stiffness_by_table(model, [moments])
    with clock.step("commit"):
        shard.commit(shard.round, range(nodes), stiffness)
    sizes = {"nodes": nodes, "pieces": pieces, "tokens": len(batch.tokens), "one": 1}
    sizes |= {"rows": sum(len(it.indexes) for it in groups), "merged": merged}
    takes_all = transfer.loads.takes_all_outputs(sizes["tokens"])
    return sizes | {
        "drawn": 0 if takes_all else sizes["tokens"],
        "trained": len(some.tokens),
        "bytes": pulled.sent_bytes + pushed,
        **clock.seconds,
    }


def _fit(samples: list[dict[str, Any]], steps: list[str], sizes: list[str]) -> list[Cost]:
    """A cost for each of the sizes, such that the steps' relative error is least."""
    amounts = np.array([[sample[size] for size in sizes] for sample in samples], float)
    times = np.array([sum(sample[step] for step in steps) for sample in samples])
    weights = 1 / times.sum(axis=1)
    columns = [nnls(amounts * weights[:, None], its * weights * 1e9)[0] for its in times.T]
    return [Cost(*(float(f"{it:.2g}") for it in pair)) for pair in zip(*columns, strict=True)]


def our_costs(
    load: Workload,
    counts: Any,
    text: tuple[Location, Sequence[EncodedFile]],
    threads: int,
    rounds: dict[int, Sequence[int]],
) -> dict[str, Any]:
    """`rounds` gives, for each number of nodes, the lengths of the shares to try."""
    clock, samples, (folder, files) = Clock(), [], text
    source = EncodedText(folder, files, load.options, thresholds(counts, load.options), {})
    warm_up()
    with clock.step("stream"):
        rows = source.read(range(sum(file.pieces for file in files)))
    streamed = clock.seconds["stream"].sum() / sum(file.tokens for file in files)
    with clock.timing_threads():
        trainer = Trainer(load.model, Vocabulary(counts), threads, Backend())
        trainer.follow(Repeating, rows)
        for count, shares in rounds.items():
            shard = connected_shard(trainer, count, clock)
            for pieces in shares:
                samples.append(
                    sample := sample_round(trainer, shard, pieces, clock, _TRAINED_PIECES)
                )
                steps = ("survey", "unpack", "pack", "serve", "commit")
                show(
                    **{key: sample[key] for key in ("nodes", "pieces", "rows", "bytes")},
                    **{f"{step}_ms": (1e3 * sample[step]).round(1).tolist() for step in steps},
                    compute_ns_a_token=1e9 * sample["compute"].sum() / sample["trained"],
                )
    long = [sample for sample in samples if sample["pieces"] >= _TRAINED_PIECES]
    trained = statistics.median(it["compute"].sum() / it["trained"] for it in long)
    trainers = _fit(samples, ["survey", "unpack", "pack"], ["tokens", "drawn", "rows", "nodes"])
    shards = _fit(samples, ["serve", "commit"], ["rows", "merged", "nodes", "one"])
    names = "surveyed_token drawn_token trainer_row trainer_peer "
    names += "shard_row merged_row shard_peer commit"
    return dict(zip(names.split(), trainers + shards, strict=True)) | {
        "streamed_token": Cost(0, round(1e9 * float(streamed), 1)),
        "trained_token": Cost(0, round(1e9 * trained)),
    }


def faster(costs: Costs, times: float) -> Costs:
    """The costs on a processor that is so many times as fast."""
    each = {k: Cost(*np.divide(v, times)) for k, v in vars(costs).items() if isinstance(v, Cost)}
    return replace(costs, **each)
