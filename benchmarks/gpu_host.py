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
from collections import defaultdict
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import psutil

from common import arguments, fresh, run_parts, show, sized, standard
from rayvec.cluster.actors import Actors
from rayvec.cluster.costs import LINK, MEASURED
from rayvec.cluster.needs import Workload
from rayvec.cluster.plan import Plan, make_plan
from rayvec.corpus.stream import BLOCK_PIECES, EncodedText, Flow, warm_up
from rayvec.options.sections import ClusterOptions, ModelOptions
from rayvec.progress import Progress
from rayvec.runtime import Node
from rayvec.runtime.connection import connect
from rayvec.store.account import Account
from rayvec.store.checkpoints import Checkpoints
from rayvec.store.pieces import PIECE_TOKENS, file_tokens
from rayvec.store.prepared import ENCODED
from rayvec.training.recovery import Recovery
from rayvec.training.rounds import Training
from rayvec_workers.kernels import Backend
from rayvec_workers.records import Vocabulary
from rayvec_workers.rows import blocks
from rayvec_workers.storage.location import Location
from rayvec_workers.trainer import Trainer
from steps import Clock, Repeating, connected_shard, drawn_files, sample_round

CORES, TOKENS, WORDS = 8, sized(10**10, 10**8), sized(2_000_000, 20_000)
GPUS, _FEW = 8, 16
OPTIONS = ModelOptions.of(standard("skipgram-ns", dim=128, epochs=1))


class HostOnly(Trainer):
    """Its device does nothing. It takes the Triton kernel's waves, and copies what would travel."""

    def __init__(self, model: Any, words: Any, threads: int, _: Backend) -> None:
        import torch

        from rayvec_workers.kernels.gpu import damping, torch_engine, triton_engine, wave

        def launch(it: Any, *_: Any) -> Any:
            return it.rates.new_zeros(it.lanes).sum(), it.tokens.new_zeros(it.lanes).sum()

        engine = dataclasses.replace(
            triton_engine.engine_for(torch.device("cpu")), train=launch, most_in_flight=None
        )
        with mock.patch.object(torch_engine, "TORCH", engine):
            damping._SAMPLES = _FEW
            wave.RING_POSITIONS = 2**30  # one negative for a piece
            super().__init__(model, words, threads, Backend("torch"))
        torch.set_num_threads(1)  # or its idle threads would spin on the clock
        self.kernel.damping.hot_noise = self.kernel.damping.hot_noise[:_FEW]
        self.kernel._upload = lambda array: torch.tensor(array)[:_FEW]
        self.kernel.packer = self.transfer.packer = _host_only_packer(self.width)


def _host_only_packer(width: int) -> Any:
    import torch

    from rayvec_workers.kernels.gpu import packing, tables

    class Packer(packing.DevicePacker):
        """The driver copies pageable memory once on its way to a GPU, and once on its way back."""

        few = torch.full((_FEW, width), 0.01)

        def tables(self, sizes: Any, _: int, *rest: Any) -> Any:
            rows = [self.few[:1].expand(size, width) for size in sizes]
            return list(map(tables.TableOnDevice, rows, *rest))

        def unpack(self, *described: Any) -> None:
            *coding, indexes, pulled, _ = described
            for block in blocks(len(indexes), width, 2**25):
                some = [array[block].copy()[:_FEW] for array in (indexes, pulled)]
                super().unpack(*coding, *some, self.few[: len(some[0])].clone())

        def pack(self, *described: Any) -> None:
            *coding, indexes, pulled, _, push = described
            for block in blocks(len(indexes), width, 2**25):
                some = [array[block].copy()[:_FEW] for array in (indexes, pulled)]
                push[block] = np.zeros_like(push[block])
                super().pack(*coding, *some, self.few[: len(some[0])], push[block][:_FEW].copy())

    return Packer(torch.device("cpu"))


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
    flow = plan_for(whole, 1).flows[0]

    class Marking(Progress):
        def advance(self, status: Any) -> None:
            """The first fifth of the words is left out, for the starts of processes."""
            cursor = recovery.state.cursor
            if (not marks and cursor > corpus.pieces / 5) or cursor == corpus.pieces:
                marks.append((_cpu_seconds(), cursor))

    class AsOnAGpu(Actors):
        def _plan(self) -> Plan:
            """A GPU node's rounds and executions, in as many tasks as there are cores here."""
            plan, (node,) = plan_for(load, 1), self._nodes()
            here = [dataclasses.replace(plan.trainers[0], node=node.id, gpus=0)]
            flows = [Flow(flow.ahead, int(node.cpus))]
            return dataclasses.replace(plan, trainers=here, shards=here, flows=flows)

    with connect("local") as runtime, mock.patch("rayvec.cluster.actors.Trainer", HostOnly):
        options = ClusterOptions(backend="torch")
        actors = AsOnAGpu(load, Vocabulary(corpus.counts), options, runtime, Marking())
        recovery = Recovery(actors, Checkpoints(corpus.folder / "checkpoint"), math.inf)
        Training(corpus, actors, recovery, None).run(lambda: None)
    (before, cursor), (after, *_) = marks
    seconds: dict[str, float] = defaultdict(float)
    busiest = max(it - before.get(key, ("", 0))[1] for key, (_, it) in after.items() if key > 0)
    for pid, (title, total) in after.items():
        if pid > 0:
            continue
        kind = "trainer" if "Host" in title else "driver" if "driver" in title else "ray"
        kind = "stream" if title.startswith(("ray::IDLE", "ray::Read")) else kind
        seconds[kind] += total - before.get(pid, ("", 0))[1]
    trained = (corpus.pieces - cursor) * PIECE_TOKENS
    # The stream is at most two legs ahead. Taking it to be that far makes its cost no lower.
    streamed = max(
        trained / 2, trained - 2 * (flow.ahead + actors.plan.longest_share) * PIECE_TOKENS
    )
    each = {
        it: 1e9 * its / (streamed if it == "stream" else trained) for it, its in seconds.items()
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
    """One node's part of a round, measured as `steps.py` does it."""
    corpus, load = drawn_corpus(given, TOKENS // 10)
    plan, clock = plan_for(load, GPUS), Clock()
    words = plan.longest_share * PIECE_TOKENS
    warm_up()
    with clock.step("stream"):
        rows = EncodedText.of(corpus, OPTIONS).read(range(plan.longest_share))
    stream = clock.seconds["stream"].sum()
    with clock.timing_threads():
        trainer = HostOnly(load.model, Vocabulary(corpus.counts), CORES, Backend())
        trainer.follow(Repeating, rows)
        shard = connected_shard(trainer, GPUS, clock)
        for _ in range(2):  # the first also touches fresh memory
            sample = sample_round(trainer, shard, plan.longest_share, clock, plan.longest_share)

    def on_all_cores(*steps: str) -> float:
        return 1e9 * sum(sample[it][0] + sample[it][1] / CORES for it in steps) / words

    sent, per_block = sample["bytes"] / words, 1 / (BLOCK_PIECES * PIECE_TOKENS)
    # The stream, the survey and the calls run while the device trains. It waits for the rest.
    beside = {
        "stream": (1e9 * stream / words + MEASURED.block.threaded * per_block) / CORES,
        "survey": on_all_cores("survey"),
        "calls": 1e9 * sample["compute"].sum() / words,
    }
    waiting = {
        "copies": on_all_cores("unpack", "pack"),
        "shard": on_all_cores("serve", "commit"),
        "sockets": 1e9 * MEASURED.moved_byte.seconds(2 * sent, CORES),
        "link": 1e9 * sent / LINK,
    }
    show(part="several", words_in_a_share=words, bytes_a_word=sent)
    show(part="several", unit=f"ns a word on {CORES} cores", **beside, **waiting)
    for device in (math.inf, 100e6):
        total = max(1e9 / device, sum(beside.values())) + sum(waiting.values())
        show(part="several", device=device / 1e6, million_words_a_second_each=1e3 / total)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument(
        "--words", type=int, default=sized(15 * 10**8, 10**8), help="that `lone` streams"
    )
    run_parts(parser, lone, several)
