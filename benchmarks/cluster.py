"""Real actors: quality on several trainers, and a model of 5 GB."""

from __future__ import annotations

import argparse
import json

import numpy as np

from common import (
    ON_RAY,
    RAYVEC,
    arguments,
    corpus_of,
    flags,
    fresh,
    measure,
    run_parts,
    scores,
    show,
    sized,
    standard,
    train,
)


def real_actors(given: argparse.Namespace) -> None:
    for trainers, shards in ((4, 2), (8, 2)):
        run = given.work / f"actors-{trainers}"
        settings = standard("skipgram-ns", trainers=trainers, shards=shards, address=ON_RAY)
        _, report = train(corpus_of(given), run, **settings)
        show(trainers=trainers, shards=shards, rounds=report["rounds"], **scores(run, given.data))


def large_model(given: argparse.Namespace) -> None:
    """Five million tokens that occur once, among as many from a Zipf distribution."""
    words, path, rng = sized(5_000_000, 5000), given.work / "large.txt", np.random.default_rng(0)
    tokens = rng.permutation(np.concatenate([np.arange(words), rng.zipf(1.3, words) % words]))
    with path.open("w") as file:
        file.writelines(
            "w" + " w".join(map(str, line.tolist())) + "\n" for line in tokens.reshape(-1, 50)
        )
    options = flags(dim=128, min_count=1, epochs=1, shards=4, trainers=2, address=ON_RAY)
    prepared = fresh(given.work / "large-corpus")
    measure(
        [*RAYVEC, "prepare", path, "--output", prepared, "--min-count=1", f"--address={ON_RAY}"]
    )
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
    parser = arguments(__doc__)
    run_parts(parser, real_actors, large_model)


if __name__ == "__main__":
    main()
