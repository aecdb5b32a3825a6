"""What spot machines cost: a notice, a new node, a power cut, large checkpoints, ten preemptions.

It runs on separate test hosts: see docs/development.md.
"""

from __future__ import annotations

import argparse
import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from common import arguments, corpus_of, flags, fresh, run_parts, scores, show, sized, standard
from hosts import NO_HOSTS, Cluster, Command, unused_hosts


def start(cluster: Cluster, corpus: Path, run: Path, **options: Any) -> Command:
    return cluster.rayvec("train", corpus, *flags(output=fresh(run), **options))


def finish(command: Command, run: Path) -> dict[str, Any]:
    if command.status(3000):
        sys.exit(command.output)
    return json.loads((run / "report.json").read_text())


def round_ends(command: Command) -> list[tuple[float, float]]:
    """Returns when each round ended, and at what fraction of the run."""
    return [(at, float(line.split()[-1])) for at, line in command.lines if "round ends" in line]


def rounds_repeated(command: Command) -> int:
    fractions = [fraction for _, fraction in round_ends(command)]
    best = itertools.accumulate(fractions, max, initial=0.0)
    return sum(fraction <= before for fraction, before in zip(fractions, best, strict=False))


def pauses(command: Command) -> list[float]:
    """Returns, for each move, the time from the last round's end to the next one's. That includes
    the next round itself."""
    ends, moves = [at for at, _ in round_ends(command)], command.times("^training with")[1:]
    gaps = itertools.pairwise(ends)
    return [round(b - a, 1) for a, b in gaps if any(a < move < b for move in moves)]


def vectors_of(run: Path) -> list[bytes]:
    return [path.read_bytes() for path in sorted(run.glob("*vectors/*.parquet"))]


def notice(given: argparse.Namespace) -> None:
    options = standard("skipgram-ns", trainers=2, threads=1, epochs=sized(5, 300))
    calm, hit = given.work / "calm", given.work / "notice"
    with Cluster(workers=2) as cluster:
        finish(start(cluster, corpus_of(given), calm, **options), calm)
        (command := start(cluster, corpus_of(given), hit, **options)).says(r"ends at 0\.[3-9]")
        cluster.give_notice(cluster.workers[1])
        report = finish(command, hit)
    show(
        event="30 s of notice",
        preemptions=report["preemptions"],
        failures=report["failures"],
        rounds_repeated=rounds_repeated(command),
        pause_with_next_round=pauses(command),
        same_bytes=vectors_of(hit) == vectors_of(calm),
    )


def joining(given: argparse.Namespace) -> None:
    """A third worker joins. The two others share one core, and it has the other."""
    options, corpus = standard("skipgram-ns", epochs=9999), given.work / "joining.txt"
    corpus.write_bytes(corpus_of(given).read_bytes() * sized(1, 50))  # enough for three trainers
    for is_cold in (False, True):
        with Cluster(workers=0) as cluster:
            cluster.add(core=0), cluster.add(core=0)
            command = start(cluster, corpus, given.work / "joining", **options)
            command.says("round ends")
            cluster.add(core=1, is_cold=is_cold)
            joined = time.monotonic()
            moved = command.says("training with 3 trainers")
            resumed = command.says("round begins", since=moved)
        paused = max(at for at, _ in round_ends(command) if at < moved)
        show(
            event="a node joins",
            has_compiled=not is_cold,
            seconds_until_it_trains=resumed - joined,
            seconds_of_pause=resumed - paused,
        )


def large_corpus(given: argparse.Namespace) -> Path:
    """Returns the corpus, with so many words more that 100 dimensions make tables of 1 GB."""
    path, words = given.work / "large.txt", np.arange(sized(1_200_000, 1000)).reshape(-1, 20)
    with path.open("w") as file:
        file.write(corpus_of(given).read_text())
        for _ in range(5):  # the least count
            file.writelines("w" + " w".join(map(str, line)) + "\n" for line in words.tolist())
    return path


def power_off(given: argparse.Namespace) -> None:
    """At the worst time, which is just before the third checkpoint would be whole. Then the run is
    followed until it is back where it was."""
    for corpus in (corpus_of(given), large_corpus(given)):
        run, seen = given.work / "power-off", dict[Path, float]()

        def has_two_checkpoints(run: Path = run, seen: dict[Path, float] = seen) -> bool:
            for path in run.glob("work/checkpoint/*/checkpoint.json"):
                seen.setdefault(path, time.monotonic())
            return len(seen) == 2

        def is_writing_a_third(run: Path = run, seen: dict[Path, float] = seen) -> bool:
            newest = max(seen).parent
            return any(path > newest for path in run.glob("work/checkpoint/*"))

        with Cluster(workers=2) as cluster:
            command = start(
                cluster, corpus, run, **standard("skipgram-ns", trainers=2, epochs=9999)
            )
            command.until(has_two_checkpoints, 600)
            command.until(is_writing_a_third, 600)
            cluster.do("power-off", cluster.workers[1])
            cut = time.monotonic()
            noticed = command.says("A worker was lost")
            resumed = command.says("resuming after round", since=cut)
            command.says("round ends", since=resumed)
        before = [end for end in round_ends(command) if end[0] < cut]
        first_again = next(fraction for at, fraction in round_ends(command) if at > resumed)
        kept = max(at for at, fraction in before if fraction < first_again)
        show(
            event="power off",
            corpus=corpus.name,
            seconds_to_notice=noticed - cut,
            seconds_of_training_lost=cut - kept,
            seconds_to_restart=resumed - noticed,
        )


def checkpoints(given: argparse.Namespace) -> None:
    """Their cost is the time that training waits, and the CPU time of writing them, as both cores
    train. A run without them would differ by more than that from noise alone."""
    for corpus, epochs in ((corpus_of(given), 30), (large_corpus(given), 25)):
        run = given.work / "checkpoints"
        with Cluster(workers=2) as cluster:
            options = standard("skipgram-ns", trainers=2, epochs=sized(epochs, 3))
            report = finish(command := start(cluster, corpus, run, **options), run)
        # The last one is taken after the training, before the vectors are written.
        costs = [float(line.split()[-1]) for _, line in command.lines if "checkpoint cost" in line]
        show(
            corpus=corpus.name,
            table_mb=report["vocabulary_size"] * 800 / 1e6,
            train_seconds=report["train_seconds"],
            checkpoint_costs=costs[:-1],
            last_one_after_training=costs[-1],
            percent=100 * sum(costs[:-1]) / report["train_seconds"],
        )


def churn(given: argparse.Namespace) -> None:
    """The trainers follow the nodes. The oldest host gets notice, and a round later a new one
    comes."""
    options, times = standard("skipgram-ns", epochs=sized(45, 900)), sized(10, 1)
    calm, hit = given.work / "calm", given.work / "churn"
    with Cluster(workers=3) as cluster:
        undisturbed = finish(start(cluster, corpus_of(given), calm, **options), calm)
        (command := start(cluster, corpus_of(given), hit, **options)).says("round ends")
        workers = list(cluster.workers)
        for _ in range(times):
            now = time.monotonic()
            cluster.give_notice(workers.pop(0))
            for trainers in (2, 3):
                now = command.says(f"training with {trainers} trainers", since=now)
                now = command.says("round ends", since=now)
                workers += [cluster.add()] if trainers == 2 else []
        report = finish(command, hit)
    for name, run, found in (("undisturbed", calm, undisturbed), ("preempted", hit, report)):
        counts = {key: found[key] for key in ("preemptions", "failures", "total_seconds")}
        show(run=name, **counts, **scores(run, given.data))
    show(rounds_repeated=rounds_repeated(command), pauses_with_next_round=pauses(command))


def main() -> None:
    parser = arguments(__doc__)
    if not unused_hosts():
        parser.error(NO_HOSTS)
    run_parts(parser, notice, joining, power_off, checkpoints, churn)


if __name__ == "__main__":
    main()
