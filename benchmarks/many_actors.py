"""What a round costs the driver and a trainer, with 8 and with 32 real trainers and shards.

All run on a private Ray on this machine, which needs about 16 GB of memory for it.
"""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from dataclasses import replace
from typing import Any
from unittest import mock

import psutil

import rayvec
from common import ON_RAY, arguments, corpus_of, fresh, show, sized, standard
from rayvec.cluster.actors import Actors
from rayvec.cluster.costs import MEASURED, Cost, project
from rayvec.cluster.plan import Plan
from rayvec.cluster.schedule import Schedule
from rayvec.runtime.machine import usable_cpus
from rayvec.training.exchange import ShardedExchange
from rayvec_workers.shard import Shard
from rayvec_workers.shard_client import ShardClient

SHARES, ROUNDS = sized((15, 120), (1, 2)), sized(9, 2)  # pieces for a trainer; rounds of each


def message_seconds(shards: ShardClient, times: int) -> float:
    """A trainer's CPU time, in all its threads, for a round's calls when they carry no rows."""
    began, nothing = time.process_time(), [(-1, [])] * shards.layout.shards
    for _ in range(times):
        shards.each(Shard.pull, nothing)
        shards.each(Shard.stage, nothing)
    return (time.process_time() - began) / times


class EnoughError(Exception):
    pass


class OneRound(Schedule):
    opening = 0

    def stop(self, cursor: int) -> int:
        return self.end


def predicted_seconds(plan: Plan, share: int) -> float:
    """The model's time for a round, if all the actors take turns on this machine's cores."""
    pieces = share * (count := len(plan.trainers))
    plan = replace(plan, schedule=OneRound(pieces, 1, (1,) * count, pieces))
    actor = project(plan, replace(MEASURED, call=Cost(0, 0), spread=0, background=0), math.inf)
    return (count * actor.seconds + MEASURED.call.seconds(3 * count, 1)) / usable_cpus()


def report(actors: Actors, marks: list[tuple[float, float, int]]) -> None:
    """Each mark is the end of a round: the driver's CPU time, the clock, and the round's tokens."""
    began = time.process_time()
    time.sleep(pause := sized(5, 0.1))
    idle = (time.process_time() - began) / pause  # its watch over the actors and the nodes
    for share, part in zip(SHARES, (marks[:ROUNDS], marks[ROUNDS:]), strict=True):
        cpu, wall = ((part[-1][n] - part[0][n]) / (len(part) - 1) for n in (0, 1))
        show(
            actors=len(actors.trainers),
            tokens_trained_in_a_round=round(statistics.mean(mark[2] for mark in part[1:])),
            round_seconds=wall,
            predicted_seconds=predicted_seconds(actors.plan, share),
            driver_ms=1e3 * cpu,
            driver_ms_less_its_idling=1e3 * (cpu - idle * wall),
        )
    (seconds,) = actors.run(message_seconds, [sized(50, 1)])
    processes = psutil.Process().children(recursive=True)
    show(
        actors=len(actors.trainers),
        idle_driver_cores=idle,
        trainer_message_ms=1e3 * seconds,
        processes=len(processes),
        machine_gb=psutil.virtual_memory().used / 1e9,
    )


def measure(count: int, given: Any) -> None:
    marks, end_round = [], ShardedExchange.end_round

    def stop(schedule: Schedule, cursor: int) -> int:
        """Some short rounds, and then long ones."""
        length = count * SHARES[cursor >= ROUNDS * count * SHARES[0]]
        left = schedule.pieces - cursor % schedule.pieces
        return cursor + (length if left >= 1.5 * length else left)

    def marking(exchange: ShardedExchange) -> Any:
        tallies = end_round(exchange)
        tokens = sum(tally.tokens for tally in tallies.values())
        marks.append((time.process_time(), time.monotonic(), tokens))
        if len(marks) == 2 * ROUNDS:
            report(exchange.actors, marks)
            raise EnoughError
        return tallies

    class Fixed(Schedule):
        opening = 0

    Fixed.stop = stop
    options = standard("skipgram-ns", trainers=count, shards=count, epochs=20, lr=0.005)
    with (
        mock.patch("rayvec.cluster.plan.Schedule", Fixed),
        mock.patch.object(ShardedExchange, "end_round", marking),
        contextlib.suppress(EnoughError),
    ):
        run = fresh(given.work / "many")
        rayvec.train(corpus_of(given), run, **options, address=ON_RAY, quiet=True)


if __name__ == "__main__":
    given = arguments(__doc__).parse_args()
    for count in sized((8, 32), (2,)):
        measure(count, given)
