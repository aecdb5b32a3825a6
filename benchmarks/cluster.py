"""Real actors: two nodes against one, quality on several trainers, and a model of 5 GB."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from common import (
    RAYVEC,
    arguments,
    corpus_of,
    flags,
    fresh,
    measure,
    scores,
    show,
    standard,
    train,
)


def two_nodes(given: argparse.Namespace) -> None:
    script = [sys.executable, Path(__file__).parent.parent / "deploy/local_cluster.py"]
    with subprocess.Popen(script, stdout=subprocess.PIPE, text=True) as cluster:
        try:
            assert cluster.stdout
            line = next(line for line in cluster.stdout if line.startswith("RAY_ADDRESS"))
            for trainers in (1, 2):
                options = {
                    "trainers": trainers,
                    "threads": 1,
                    "address": line.split()[0].split("=")[1],
                }
                _, report = train(
                    corpus_of(given), given.work / "nodes", **standard("skipgram-ns"), **options
                )
                figures = {
                    key: report[key]
                    for key in ("words_per_second", "rounds", "bytes_per_word", "train_seconds")
                }
                show(
                    trainers=trainers,
                    **figures,
                    **report["seconds"],
                    **scores(given.work / "nodes", given.data),
                )
        finally:
            cluster.terminate()


def projection(given: argparse.Namespace) -> None:
    """From the last run of `two_nodes`: 10B words, 2M of them distinct, on 16-core nodes.

    Compute scales with the cores. All the rest of that run's time is charged to the bytes that it
    exchanged, which also cross a 10 Gbit/s network. Packing and merging use a node's threads, and
    Ray's copies may not: so the two figures are for all of that work on 16 cores, and on one.
    """
    from rayvec.cluster.needs import Workload
    from rayvec.cluster.plan import make_plan
    from rayvec.options import ClusterOptions, ModelOptions
    from rayvec.runtime import Node

    report, tokens, epochs = json.loads((given.work / "nodes/report.json").read_text()), 10**10, 5
    seconds, trainers = report["seconds"], report["trainers"]
    per_word = seconds["compute"] * trainers / report["tokens_read"] / epochs
    exchange = report["train_seconds"] - seconds["compute"]
    per_byte = exchange * trainers / (report["pulled_bytes"] + report["pushed_bytes"])
    zipf = 1 / np.arange(1, 2_000_001)
    counts = (tokens * zipf / zipf.sum()).astype(np.int64)
    workload = Workload.of(ModelOptions(epochs=epochs), counts, tokens, tokens // 2000)
    per_word *= (
        workload.kept_per_piece
        / 2000
        / (report["epochs"][0]["tokens_trained"] / report["tokens_read"])
    )
    for count in (8, 32):
        plan = make_plan(
            workload, [Node(f"{n}", 16, 64 * 10**9) for n in range(count)], ClusterOptions()
        )
        compute, traffic = tokens * epochs * per_word / count / 16, plan.traffic()
        show(
            projected_nodes=count,
            rounds=sum(1 for _ in plan.schedule.rounds()),
            bytes_per_word=traffic / tokens / epochs,
            compute_minutes=compute / 60,
            exchange_minutes=[
                round(traffic / count * (per_byte / cores + 8 / 1e10) / 60, 1) for cores in (16, 1)
            ],
        )


def real_actors(given: argparse.Namespace) -> None:
    for trainers, shards in ((4, 2), (8, 2)):
        run = given.work / f"actors-{trainers}"
        _, report = train(
            corpus_of(given), run, **standard("skipgram-ns"), trainers=trainers, shards=shards
        )
        show(trainers=trainers, shards=shards, rounds=report["rounds"], **scores(run, given.data))


def large_model(given: argparse.Namespace) -> None:
    """Five million tokens that occur once, among as many from a Zipf distribution."""
    words, path, rng = 5_000_000, given.work / "large.txt", np.random.default_rng(0)
    tokens = rng.permutation(np.concatenate([np.arange(words), rng.zipf(1.3, words) % words]))
    with path.open("w") as file:
        file.writelines(
            "w" + " w".join(map(str, line.tolist())) + "\n" for line in tokens.reshape(-1, 50)
        )
    options = flags(dim=128, min_count=1, epochs=1, shards=4, trainers=2, address="local")
    prepared = fresh(given.work / "large-corpus")
    measure([*RAYVEC, "prepare", path, "--output", prepared, "--min-count=1", "--address=local"])
    plan = json.loads(measure([*RAYVEC, "plan", prepared, "--json", *options]).output)
    measured = measure([*RAYVEC, "train", path, "--output", fresh(given.work / "large"), *options])
    driver, *others = map(round, (measured.peaks or {}).values())
    show(
        table_mb=round(plan["table_bytes"] / 1e6),
        planned_mb={
            name: round(plan[f"{name}_memory_bytes"] / 1e6)
            for name in ("driver", "trainer", "shard")
        },
        driver_mb=driver,
        four_shards_then_two_trainers_mb=sorted(others, reverse=True)[:6],
        seconds=measured.seconds,
    )
    fresh(given.work / "large")


def main() -> None:
    parts = {part.__name__: part for part in (two_nodes, projection, real_actors, large_model)}
    parser = arguments(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    for name in given.parts:
        parts[name](given)


if __name__ == "__main__":
    main()
