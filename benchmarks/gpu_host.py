"""What the host does for each word while a GPU trains, and the speed that this allows.

No GPU is needed. The host's own steps run at full size. Its calls to torch are all made, but on a
few values and with no kernel, so they cost only what a call does. The text is drawn from 2 million
words, as if from 10 billion.

`lone` runs the product's stream, round loop and trainer on a private Ray, and counts the CPU time
of all its processes. `several` does one node's part of a full-length round, in this process.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import psutil

from common import arguments, fresh, run_parts, show, sized, standard
from rayvec.cluster.actors import Actors
from rayvec.cluster.needs import Workload
from rayvec.cluster.plan import Plan, make_plan
from rayvec.corpus.stream import Stream
from rayvec.options.sections import ClusterOptions, ModelOptions
from rayvec.progress import Progress
from rayvec.runtime import Flow, Node
from rayvec.runtime.connection import connect
from rayvec.runtime.inline import Inline
from rayvec.store.account import Account
from rayvec.store.checkpoints import Checkpoints
from rayvec.store.pieces import PIECE_TOKENS, file_tokens
from rayvec.store.prepared import ENCODED
from rayvec.training.recovery import Recovery
from rayvec.training.rounds import Training
from rayvec_workers.kernels import Backend
from rayvec_workers.layout import Layout
from rayvec_workers.method.stiffness import stiffness_by_table
from rayvec_workers.records import Vocabulary
from rayvec_workers.shard import Shard
from rayvec_workers.shard_client import ShardClient
from rayvec_workers.storage.location import Location
from rayvec_workers.trainer import Trainer
from steps import drawn_files

CORES, TOKENS, WORDS = 8, sized(10**10, 10**8), sized(2_000_000, 20_000)
_FEW = 16
OPTIONS = ModelOptions.of(standard("skipgram-ns", dim=128, epochs=1))


class HostOnly(Trainer):
    """Its device does nothing. It takes the Triton kernel's waves, and copies what would travel."""

    def __init__(self, model: Any, words: Any, threads: int, _: Backend) -> None:
        import torch

        from rayvec_workers.kernels.gpu import damping, torch_engine, triton_engine

        def launch(wave: Any, *_: Any) -> Any:
            return wave.rates.new_zeros(wave.lanes).sum(), wave.tokens.new_zeros(wave.lanes).sum()

        engine = dataclasses.replace(
            triton_engine.engine_for(torch.device("cpu")), train=launch, most_in_flight=None
        )
        with mock.patch.object(torch_engine, "TORCH", engine):
            damping._SAMPLES = _FEW
            super().__init__(model, words, 1, Backend("torch"))
        self.kernel.damping.hot_noise = self.kernel.damping.hot_noise[:_FEW]
        self.kernel._upload = lambda array: torch.tensor(array)[:_FEW]
        self.kernel.sync = self._copy_rows

    def _copy_rows(self) -> None:
        """The driver copies pageable memory once on its way to a GPU, and once on its way back."""
        staging = np.empty((2**15, self.width), np.float32)
        for table in self.kernel.local:
            for start in range(0, len(table.rows), len(staging)):
                block = table.rows[start : start + len(staging)]
                staging[: len(block)] = block
                block[:] = staging[: len(block)]


def drawn_corpus(given: argparse.Namespace, tokens: int) -> tuple[Any, Workload]:
    """A corpus whose files are a few drawn ones, again and again; and the whole one's workload."""
    zipf = 1 / np.arange(1, WORDS + 1)
    counts = (TOKENS * zipf / zipf.sum()).astype(np.int64)
    folder, size = Location.of(fresh(given.work / "drawn")), file_tokens(TOKENS) // PIECE_TOKENS
    drawn = drawn_files(counts, 4 * size, (folder / ENCODED).make_folder(), size)
    files = list(itertools.islice(itertools.cycle(drawn), tokens // drawn[0].tokens))
    pieces, account = size * len(files), Account(tokens_read=drawn[0].tokens * len(files))
    corpus = SimpleNamespace(
        folder=folder, files=files, pieces=pieces, counts=counts, account=account
    )
    return corpus, Workload.of(OPTIONS, counts, TOKENS, TOKENS // PIECE_TOKENS)


def plan_for(load: Workload, gpus: int) -> Plan:
    nodes = [Node(f"{n}", CORES, 64 * 10**9, gpus=1) for n in range(gpus)]
    return make_plan(load, nodes, ClusterOptions(device="cuda"))


def _cpu_seconds() -> dict[int, tuple[str, float]]:
    """Each process's title and CPU time; and those of the actors' threads."""
    found, me = {}, psutil.Process()
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            title = "ray::driver" if process == me else process.cmdline()[0]
            found[-process.pid] = title, sum(process.cpu_times()[:2])
            for thread in process.threads() if "Host" in title else ():
                found[thread.id] = "thread", thread.user_time + thread.system_time
    return found


def lone(given: argparse.Namespace) -> None:
    corpus, whole = drawn_corpus(given, given.words)
    load, marks = dataclasses.replace(whole, pieces=corpus.pieces), []
    flow = plan_for(whole, 1).flow

    class Marking(Progress):
        def advance(self, status: Any) -> None:
            """The first fifth of the words is left out, for the starts of processes."""
            cursor = recovery.state.cursor
            if (not marks and cursor > corpus.pieces / 5) or cursor == corpus.pieces:
                marks.append((_cpu_seconds(), len(made) * corpus.files[0].tokens, cursor))

    class AsOnAGpu(Actors):
        def _plan(self) -> Plan:
            """A GPU node's rounds and executions, in as many tasks as there are cores here."""
            plan, (node,) = plan_for(load, 1), self._nodes()
            here = [dataclasses.replace(plan.trainers[0], node=node.id, gpus=0)]
            its = Flow(flow.ahead, int(node.cpus), [node.id])
            return dataclasses.replace(plan, trainers=here, shards=here, flow=its)

    from rayvec.runtime import ray_data

    def counted(*arguments: Any, refs: Any = ray_data._block_refs) -> Iterator[Any]:
        for ref in refs(*arguments):
            made.append(None)
            yield ref

    made: list[None] = []
    with (
        connect("local") as runtime,
        mock.patch("rayvec.cluster.actors.Trainer", HostOnly),
        mock.patch.object(ray_data, "_block_refs", counted),
    ):
        options = ClusterOptions(backend="torch")
        actors = AsOnAGpu(load, Vocabulary(corpus.counts), options, runtime, Marking())
        recovery = Recovery(actors, Checkpoints(corpus.folder / "checkpoint"), math.inf)
        Training(corpus, actors, recovery, None).run(lambda: None)
    (before, streamed, cursor), (after, *_) = marks
    seconds: dict[str, float] = defaultdict(float)
    busiest = max(it - before.get(key, ("", 0))[1] for key, (_, it) in after.items() if key > 0)
    for pid, (title, total) in after.items():
        if pid > 0:
            continue
        kind = "trainer" if "Host" in title else "driver" if "driver" in title else "ray"
        kind = "stream" if title.startswith(("ray::IDLE", "ray::Read")) else kind
        seconds[kind] += total - before.get(pid, ("", 0))[1]
    trained = (corpus.pieces - cursor) * PIECE_TOKENS
    each = {
        kind: 1e9 * its / (corpus.account.tokens_read - streamed if kind == "stream" else trained)
        for kind, its in seconds.items()
    }
    bounds = {
        "all_cores": CORES / sum(each.values()),
        "stream_tasks": flow.tasks / each["stream"],
        "busiest_trainer_thread": trained / busiest / 1e9,
        "one_driver_thread": 1 / each["driver"],
    }
    show(part="lone", unit="ns a word", **each)
    show(part="lone", unit="million words/s", **{name: 1e3 * it for name, it in bounds.items()})


def several(given: argparse.Namespace) -> None:
    """With a shard on every node, each shard serves as many rows as one trainer pulls."""
    corpus, load = drawn_corpus(given, TOKENS // 10)
    plan = plan_for(load, 8)
    seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def step(name: str) -> Iterator[None]:
        began = time.process_time()
        yield
        seconds[name] += time.process_time() - began

    trainer = HostOnly(load.model, Vocabulary(corpus.counts), 1, Backend())
    (shard := Shard(load.model, Layout(1), 0)).initialise()
    trainer.connect(ShardClient(load.model, Layout(1), Inline().caller([shard])))
    trainer.prepare_to_exchange(), shard.prepare_to_exchange()
    trainer.kernel.sync = step("copies")(trainer.kernel.sync)
    for _ in range(2):  # the first also touches fresh memory
        seconds.clear()
        with step("stream"):
            stream = Stream(corpus, OPTIONS, 0, Inline(), Flow())
            (share,) = stream.take([range(plan.longest_share)])
        with step("survey"):
            number = trainer.receive(plan.bits(plan.schedule.end), share.parts, *share.blocks)
        with step("exchange"):
            report = trainer.train(number, 0, 512)
            # Two pushes of every row make the work of a real merge, and are counted as one.
            shard.requests[1], shard.staged[1] = shard.requests[0], shard.staged[0]
        with step("merge"):
            shard.commit(shard.round, [0, 1], stiffness_by_table(load.model, [report.moments]))
    seconds["launches"] = report.tally.compute_seconds
    seconds["exchange"] += seconds.pop("merge") / 2 - seconds["launches"] - seconds["copies"]
    words, sent = (
        plan.longest_share * PIECE_TOKENS,
        report.tally.pulled_bytes + report.tally.pushed_bytes,
    )
    each = {name: 1e9 * its / words for name, its in seconds.items()}
    show(part="several", unit="ns a word", words_in_a_share=words, bytes=sent / words, **each)
    # The stream and the survey run while the device trains. The device waits for the exchange,
    # in which one thread makes the copies, and for the link.
    for device in (math.inf, 100e6):
        beside = (each["stream"] + each["survey"] + each["launches"]) / CORES
        waiting = each["exchange"] / CORES + each["copies"] + 1e9 * (sent / words) / (10e9 / 8)
        total = max(1e9 / device, beside, each["launches"]) + waiting
        show(part="several", device=device / 1e6, million_words_a_second_each=1e3 / total)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument(
        "--words", type=int, default=sized(15 * 10**8, 10**8), help="that `lone` streams"
    )
    run_parts(parser, lone, several)
