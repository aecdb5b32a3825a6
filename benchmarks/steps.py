"""Measures what each step of a round costs, for the model in `rayvec.cluster.costs`.

One real trainer and one real shard do one node's part of sampled rounds, at full size. With n
nodes, a trainer's requests to the n shards are as good as n trainers' requests to one shard, as
every shard has rows of the same frequencies. So the one shard takes them all.

Their work is cut for 16 threads, and run on one. CPU time inside the threads' jobs counts as
threaded, and all the rest as serial. So does the handing out of each job, which holds the GIL.
"""

from __future__ import annotations

import contextlib
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa
from scipy.optimize import nnls

from common import show, sized
from rayvec.cluster.costs import Cost, Costs
from rayvec.cluster.needs import Workload
from rayvec.corpus.stream import Visit, load_block, thresholds
from rayvec.runtime import Flow, Placement, Runtime
from rayvec.store.pieces import PIECE_TOKENS, EncodedFile, Pieces
from rayvec_workers.compiled import readonly
from rayvec_workers.kernels import Backend
from rayvec_workers.layout import Layout
from rayvec_workers.method.packing import Coding, pack_rows
from rayvec_workers.method.stiffness import stiffness_by_table
from rayvec_workers.records import Batch, Bits, Vocabulary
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

    def map(self, threads: Threads, work: Callable[[Any], Any], items: Any) -> list[Any]:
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

    def call(self, number: int, method: str, _: int, message: Any) -> Any:
        with self.clock.step("serve"):
            return getattr(self.shard, method)(number, message)

    def as_they_come(self, calls: Sequence[Any]) -> Iterator[tuple[int, Any]]:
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


def _parts(blocks: list[pa.Table], pieces: int) -> tuple[list[slice], list[pa.Table]]:
    """The first so many pieces."""
    firsts = itertools.accumulate(map(len, blocks), initial=0)
    parts = [slice(pieces - first) for first in list(firsts)[:-1] if first < pieces]
    return parts, blocks[: len(parts)]


def _sample(
    trainer: Trainer, shard: Shard, blocks: list[pa.Table], pieces: int, clock: Clock
) -> Any:
    """One round, as `Trainer.train` has it. Returns its sizes and each step's seconds."""
    clock.seconds.clear()
    model, transfer, nodes = trainer.model, trainer.transfer, shard.layout.shards
    parts, own = _parts(blocks, pieces)
    with clock.step("survey"):
        batch, survey, _ = trainer.received.pop(trainer.receive(Bits(6, 4), parts, *own))
    with clock.step("unpack"):
        pulled = transfer.pull(trainer.shards, survey, 0)
    trainer.kernel.attach(pulled.tables)
    some = Batch.from_arrow(*_parts(blocks, min(pieces, _TRAINED_PIECES)))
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
    limits, options = thresholds(counts, load.options), load.options
    with clock.step("stream"):
        visits = (Visit(0, number, file, 1) for number, file in enumerate(files))
        blocks = [load_block(visit, folder, options, 2**40, limits) for visit in visits]
    streamed = clock.seconds["stream"].sum() / sum(file.tokens for file in files)
    with mock.patch.object(Threads, "map", lambda *arguments: clock.map(*arguments)):
        trainer = Trainer(load.model, Vocabulary(counts), threads, Backend())
        trainer.prepare_to_exchange()
        for count, shares in rounds.items():
            shard = Shard(load.model, Layout(count), 0, threads)
            shard.prepare_to_exchange()
            shard.initialise()
            shard.tables[1][:] = shard.tables[0][: len(shard.tables[1])]
            trainer.connect(ShardClient(load.model, shard.layout, _OneShard(shard, clock)))
            for pieces in shares:
                samples.append(sample := _sample(trainer, shard, blocks, pieces, clock))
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


class _Peer:
    def take(self, message: Any) -> None:
        """Has only to receive it."""

    def send(self, caller: Any, size: int, times: int) -> float:
        """Returns its own CPU time."""
        message, began = np.ones(size, np.uint8), time.process_time()
        for _ in range(times // 8):
            list(caller.as_they_come([caller.call(0, "take", message) for _ in range(8)]))
        return time.process_time() - began

    def work(self) -> float:
        """The time of a fixed piece of work, of about a second."""
        rows, began = np.ones((2**16, 100), np.float32), time.perf_counter()
        for _ in range(sized(60, 1)):
            rows @ rows[:100]
        return time.perf_counter() - began


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.system + times.softirq


def rays_costs(runtime: Runtime) -> dict[str, Any]:
    """Between actors on two nodes. The whole machine's CPU time counts, so nothing else may run."""
    nodes = [node.id for node in runtime.nodes() if node.cpus]
    sender, receiver = peers = [runtime.start(_Peer, Placement(node)) for node in nodes[:2]]

    def sending(size: int, times: int) -> tuple[float, float]:
        """The sender's nanoseconds for a message, and the whole machine's."""
        began, clock = _busy_seconds(), time.monotonic()
        call = runtime.call(sender, "send", runtime.caller([receiver]), size, times)
        (own,) = runtime.get([call])
        whole = _busy_seconds() - began - idle * (time.monotonic() - clock)
        return 1e9 * own / times, 1e9 * whole / times

    idle = 0.0
    sending(large := 2**22, few := sized(200, 8))  # touches the stores' pages
    idle = -_busy_seconds()
    time.sleep(pause := sized(4, 0.5))
    idle = (idle + _busy_seconds()) / pause  # what Ray spends on nothing
    _, call = sending(100, 8 * few)
    # Past 100 KB a message goes through the store.
    (own_small, stored_call), (own, whole) = sending(small := 2**17, 4 * few), sending(large, few)
    stored = (own - own_small) / (large - small)
    moved = ((whole - stored_call) / (large - small) - stored) / 2
    pairs = np.array([runtime.get([runtime.call(it, "work") for it in peers]) for _ in range(10)])
    spread = float(np.std((pairs[:, 0] - pairs[:, 1]) / pairs.mean(axis=1)) / 2**0.5)
    for peer in peers:
        runtime.stop(peer)
    for count in (8, few):
        began = time.process_time()
        list(runtime.stream(lambda _: pa.table({"a": [0]}), range(count), flow=Flow(count)))
    return {
        "call": Cost(round(call / 2, -3), 0),
        "stored_message": Cost(round((stored_call - call) / 2, -3), 0),
        "stored_byte": Cost(round(stored, 2), 0),
        "moved_byte": Cost(0, round(moved, 2)),
        "block": Cost(round(1e9 * (time.process_time() - began) / count, -4), 0),
        "spread": round(spread, 3),
        "background": round(idle / len(runtime.nodes()), 3),
    }


def faster(costs: Costs, times: float) -> Costs:
    """The costs on a processor that is so many times as fast."""
    each = {k: Cost(*np.divide(v, times)) for k, v in vars(costs).items() if isinstance(v, Cost)}
    return replace(costs, **each)
