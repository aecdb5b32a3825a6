"""More nodes against one: two real nodes, the model beside them, and its projection for 8 and 32.

`two_nodes` and `slow_node` run on separate test hosts: see docs/development.md.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from common import (
    RAYVEC,
    arguments,
    busy_seconds,
    corpus_of,
    flags,
    fresh,
    measure,
    run_parts,
    scores,
    show,
    sized,
    standard,
)
from hosts import NO_HOSTS, Cluster, Command, telling, unused_hosts
from messages import cluster_costs, local_cluster
from rayvec.cluster.costs import MEASURED, Cost, Costs, project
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
from steps import Repeating, drawn_files, faster, our_costs

SETTINGS = standard("skipgram-ns", epochs=sized(5, 40))  # a toy run must outlast a clock tick


class Timed(NamedTuple):
    report: dict[str, Any]
    cpu: float  # the whole machine's seconds, from the first round's start to the last one's end
    whole_cpu: float  # and for the whole command


def timed(start: Callable[..., Command], given: argparse.Namespace, **options: Any) -> Timed:
    """Trains on the prepared corpus, in a command that `start` starts."""
    began, run = busy_seconds(), given.work / "run"
    command = start(
        "train", given.work / "prepared", *flags(output=fresh(run), **SETTINGS | options)
    )
    command.says("round begins")
    cpu = -busy_seconds()
    command.says(r"round ends at 1\.0", seconds=600)
    cpu += busy_seconds()
    if command.status():
        sys.exit(command.output)
    return Timed(json.loads((run / "report.json").read_text()), cpu, busy_seconds() - began)


def prepared(given: argparse.Namespace) -> Corpus:
    if not unused_hosts():
        sys.exit(NO_HOSTS)
    folder = fresh(given.work / "prepared")
    measure([*RAYVEC, "prepare", corpus_of(given), "--output", folder, "--address=none"])
    return Corpus.open(Location.of(folder))


@contextlib.contextmanager
def two_pinned_nodes(megabits: int = 0) -> Iterator[Cluster]:
    """A head without CPUs, and two hosts that have a core each."""
    with Cluster(workers=0) as cluster:
        for core in sorted(os.sched_getaffinity(0))[:2]:
            cluster.workers.append(host := cluster.add(core=core))
            limit = f"tc qdisc add dev h{host} root tbf rate {megabits}mbit burst 1m latency 100ms"
            if megabits:
                subprocess.run(limit.split(), check=True)
        yield cluster


def side_by_side(given: argparse.Namespace) -> float:
    """Returns the mean time of two runs that share nothing but the machine."""
    runs, options = (
        [given.work / name for name in "ab"],
        SETTINGS | {"threads": 1, "address": "none"},
    )
    commands = [
        telling(
            unused_hosts()[-1],
            "train",
            given.work / "prepared",
            *flags(output=fresh(run), **options),
        )
        for run in runs
    ]
    if sum(abs(command.status()) for command in commands):
        sys.exit("\n".join(command.output for command in commands))
    return statistics.mean(
        json.loads((it / "report.json").read_text())["train_seconds"] for it in runs
    )


def two_nodes(given: argparse.Namespace) -> None:
    """One process, one node and two in turn. The model's costs are measured in the same run."""
    corpus = prepared(given)
    load = Workload.of_corpus(ModelOptions.of(SETTINGS), corpus)
    text = corpus.folder / ENCODED, corpus.files
    rounds = {2: sized([100, 500, 2000, 4000], [2, 5, 9, 14]) * 2}
    with Cluster(workers=2) as cluster:
        script = Path(__file__).with_name("messages.py"), f"--costs-of={cluster.address}"
        if (
            command := Command(cluster.head, sys.executable, *script, *sized([], ["--toy"]))
        ).status():
            sys.exit(command.output)
    found = json.loads(command.lines[-1][1])
    show(**found)
    theirs = {name: Cost(*it) if isinstance(it, list) else it for name, it in found.items()}
    for megabits in given.link * given.repeats:
        alone = timed(
            functools.partial(telling, unused_hosts()[-1]), given, threads=1, address="none"
        )
        show(run="one process", train_seconds=alone.report["train_seconds"], cpu=alone.cpu)
        show(run="two such processes at once", train_seconds=side_by_side(given))
        with two_pinned_nodes(megabits) as cluster:
            for count in (1, 2):
                # Anew for each run, as a shared machine's speed drifts.
                costs = Costs(**our_costs(load, corpus.counts, text, 1, rounds), **theirs)
                report, cpu, whole_cpu = timed(cluster.rayvec, given, trainers=count)
                nodes = [Node(f"{n}", 1, 2**40) for n in range(count)]
                plan = make_plan(load, nodes, ClusterOptions())
                show(
                    run=f"{count} nodes",
                    megabits=megabits,
                    **{key: report[key] for key in ("train_seconds", "rounds", "bytes_per_word")},
                    predicted_seconds=project(plan, costs, megabits * 1e6 / 8 or np.inf).seconds,
                    cpu_over_one_process=cpu / alone.cpu,
                    the_same_for_the_command=whole_cpu / alone.whole_cpu,
                    shares=report["shares"],
                    **report["seconds"],
                    **scores(given.work / "run", given.data),
                )


def slow_node(given: argparse.Namespace) -> None:
    """Two nodes, of which the second shares its core with a process that never rests."""
    prepared(given)
    core = sorted(os.sched_getaffinity(0))[1]
    with two_pinned_nodes() as cluster:
        rival = f"taskset -c {core} nice -n 15 sh -c"  # as nice as Ray makes its workers
        Command(cluster.workers[1], *rival.split(), "while :; do :; done")
        for epochs, shares in itertools.product(given.epochs * given.repeats, ("equal", "fitted")):
            report = timed(cluster.rayvec, given, epochs=epochs, shares=shares).report
            found = {key: report[key] for key in ("train_seconds", "rounds", "shares")}
            show(epochs=epochs, asked=shares, **found, **scores(given.work / "run", given.data))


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
            print(costs := Costs(**ours, **cluster_costs(runtime)))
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
        trainer.follow(Repeating, block)

    def run() -> tuple[float, int]:
        began = time.perf_counter()
        for ticket, trainer in enumerate(trainers):
            trainer.receive(ticket, Bits(6, 4), range(len(block)))
            survey = trainer.received[ticket].survey
            trainer.train(ticket, 2048)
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
    parser.add_argument("--epochs", nargs="+", type=int, default=[5], help="for slow_node")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--stored-costs", action="store_true", help="project from those of `plan`")
    run_parts(parser, two_nodes, slow_node, projection, round_cost)


if __name__ == "__main__":
    main()
