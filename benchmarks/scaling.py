"""More nodes against one: two real nodes, the model beside them, and its projection for 8 and 32.

--link needs `tc` and a network namespace of its own, as `unshare --net` gives.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa

from common import (
    ON_RAY,
    RAYVEC,
    arguments,
    corpus_of,
    fresh,
    measure,
    run_parts,
    scores,
    show,
    sized,
    standard,
    train,
)
from rayvec.cluster.costs import MEASURED, Costs, project
from rayvec.cluster.needs import Workload, model_of
from rayvec.cluster.plan import make_plan
from rayvec.options.sections import ClusterOptions, ModelOptions
from rayvec.runtime import Node
from rayvec.runtime.connection import connect
from rayvec.runtime.inline import Inline
from rayvec.store.prepared import ENCODED, Corpus
from rayvec_workers.kernels import Backend
from rayvec_workers.layout import Layout
from rayvec_workers.method.stiffness import PackedStiffness, triangle
from rayvec_workers.records import Bits, Vocabulary
from rayvec_workers.shard import Shard
from rayvec_workers.shard_client import ShardClient
from rayvec_workers.storage.location import Location
from rayvec_workers.trainer import Trainer
from steps import drawn_files, faster, our_costs, rays_costs

SETTINGS = standard("skipgram-ns")


@contextlib.contextmanager
def local_cluster() -> Iterator[str]:
    script = [sys.executable, Path(__file__).parent.parent / "deploy/local_cluster.py"]
    with subprocess.Popen(script, stdout=subprocess.PIPE, text=True) as cluster:
        try:
            assert cluster.stdout
            line = next(line for line in cluster.stdout if line.startswith("RAY_ADDRESS"))
            yield line.split()[0].split("=")[1]
        finally:
            cluster.terminate()


@contextlib.contextmanager
def loopback_held_to(megabits: int) -> Iterator[None]:
    limit = f"tbf rate {megabits}mbit burst 1m latency 100ms"
    if megabits:
        if list(psutil.net_if_addrs()) != ["lo"]:
            sys.exit("--link slows the loopback, so it needs a network namespace of its own.")
        subprocess.run(f"tc qdisc add dev lo root {limit}".split(), check=True)
    try:
        yield
    finally:
        if megabits:
            subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


def two_nodes(given: argparse.Namespace) -> None:
    """One trainer and two in turn, on each link. The model's costs are measured in the same run."""
    folder, run = fresh(given.work / "prepared"), given.work / "nodes"
    measure([*RAYVEC, "prepare", corpus_of(given), "--output", folder, f"--address={ON_RAY}"])
    corpus = Corpus.open(Location.of(folder))
    tokens, options = corpus.account.tokens_kept, ModelOptions.of(SETTINGS)
    load = Workload.of(options, corpus.counts, tokens, corpus.pieces)
    text, rounds = (
        (corpus.folder / ENCODED, corpus.files),
        {2: sized([100, 500, 2000, 4000], [2, 5, 9, 14]) * 2},
    )
    with local_cluster() as address:
        with connect(address) as runtime:
            rays = rays_costs(runtime)
            background = rays.pop("background") * len(runtime.nodes())
        for megabits, count in itertools.product(given.link * given.repeats, (1, 2)):
            # Anew for each run, as a shared machine's speed drifts.
            ours = our_costs(load, corpus.counts, text, 1, rounds)
            # All the nodes' own processes run on the trainers' cores, unless there is a spare one.
            has_spare = count < len(os.sched_getaffinity(0))
            costs = Costs(**ours, **rays, background=0 if has_spare else background / count)
            with loopback_held_to(megabits):
                sent = psutil.net_io_counters().bytes_sent
                _, report = train(folder, run, **SETTINGS, trainers=count, address=address)
                sent = psutil.net_io_counters().bytes_sent - sent
            nodes = [Node(f"{n}", 1, 2**40) for n in range(count)]
            link = megabits * 1e6 / 8 / 2 or np.inf  # the two directions share the loopback
            predicted = project(make_plan(load, nodes, ClusterOptions()), costs, link)
            show(
                trainers=count,
                megabits=megabits,
                **{key: report[key] for key in ("train_seconds", "rounds", "bytes_per_word")},
                predicted_seconds=predicted.seconds,
                not_computing=1 - report["seconds"]["compute"] / report["train_seconds"],
                predicted_not_computing=predicted.exchange_share,
                loopback_mb=sent / 1e6,
                **report["seconds"],
                **scores(run, given.data),
            )


def projection(given: argparse.Namespace) -> None:
    """5 epochs of 10 billion words, 2 million of them distinct, on nodes of 16 cores."""
    tokens, zipf = 10**10, 1 / np.arange(1, 1 + sized(2_000_000, 20_000))
    counts = (tokens * zipf / zipf.sum()).astype(np.int64)
    load = Workload.of(ModelOptions.of(SETTINGS), counts, tokens, tokens // 2000)
    costs = MEASURED
    if not given.stored_costs:
        shares, folder = (
            sized([60, 400, 3000, 12_000, 40_000], [2, 5, 20]),
            Location.of(fresh(given.work / "drawn")),
        )
        text = folder.make_folder(), drawn_files(counts, max(shares), folder)
        ours = our_costs(load, counts, text, 16, {8: shares, 32: shares})
        folder.remove()
        with local_cluster() as address, connect(address) as runtime:
            print(costs := Costs(**ours, **rays_costs(runtime)))
    for speed in (1, 2):
        for count in (1, 8, 32):
            nodes = [Node(f"{n}", 16, 64 * 10**9) for n in range(count)]
            plan = make_plan(load, nodes, ClusterOptions())
            found = project(plan, faster(costs, speed))
            if count == 1:
                alone = found.seconds
            show(
                cpu_speed=speed,
                projected_nodes=count,
                rounds=sum(1 for _ in plan.schedule.rounds()),
                bytes_per_word=found.traffic / tokens / SETTINGS["epochs"],
                busiest_node_gb=found.busiest_node / 1e9,
                seconds=found.seconds,
                exchange_share=found.exchange_share,
                times_one_node=alone / found.seconds,
            )


def _round_of(words: int, rows: int, loss: str) -> Any:
    """A function that runs one round on so many words of the vocabulary, spread evenly."""
    rng, runtime = np.random.default_rng(0), Inline()
    model = model_of(ModelOptions(dim=32, loss=loss), words)
    trainers = [Trainer(model, Vocabulary(np.ones(words, np.int64)), 1, Backend()) for _ in "ab"]
    (shard := Shard(model, Layout(1), 0)).initialise()
    tokens = rng.choice(words, rows, replace=False).astype(np.int32)
    lines = pa.array(tokens.reshape(-1, 20, 50).tolist(), pa.list_(pa.list_(pa.int32())))
    keys, rates = np.arange(len(lines), dtype=np.uint64), np.full(len(lines), 0.025, np.float32)
    block = pa.table({"lines": lines, "key": keys, "rate": rates})
    for trainer in trainers:
        trainer.connect(ShardClient(model, Layout(1), runtime.caller([shard])))

    def run() -> tuple[float, int]:
        began = time.perf_counter()
        for ticket, trainer in enumerate(trainers):
            _, survey, _ = trainer.received[
                number := trainer.receive(Bits(6, 4), [slice(None)], block)
            ]
            trainer.train(number, ticket, 2048)
        shard.commit(shard.round, [0, 1], [PackedStiffness(triangle(np.eye(model.dim)))] * 2)
        return time.perf_counter() - began, sum(len(it.ids) for it in survey.touched)

    return run


def round_cost(given: argparse.Namespace) -> None:
    """The same round of two trainers and a shard, with 1 and with 10 million words."""
    for loss, tokens in (("ns", 2000), ("ns", 50_000), ("hs", 2000)):
        runs = [
            _round_of(words, tokens, loss) for words in sized((10**6, 10**7), (10**5, 2 * 10**5))
        ]
        small, large = zip(*([run() for run in runs] for _ in range(sized(22, 3))), strict=True)
        seconds = [statistics.median(it[0] for it in its[2:]) for its in (small, large)]
        rows = [small[0][1], large[0][1]]
        show(
            loss=loss,
            rows=rows,
            seconds=np.round(seconds, 4).tolist(),
            ratio=seconds[1] / seconds[0],
        )


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--link", nargs="+", type=int, default=[0], help="Mbit/s; 0 is no limit")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--stored-costs", action="store_true", help="project from those of `plan`")
    run_parts(parser, two_nodes, projection, round_cost)


if __name__ == "__main__":
    main()
