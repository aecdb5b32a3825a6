"""A plan: the actors for one workload on one cluster, and the rounds that they will train."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from rayvec.cluster.needs import Workload
from rayvec.cluster.placement import (
    UnschedulableError,
    place_shards,
    place_trainers,
    shard_nodes,
)
from rayvec.cluster.schedule import Schedule
from rayvec.options import ClusterOptions
from rayvec.progress import Progress, counted, size
from rayvec.runtime import Node, Placement, Runtime
from rayvec_workers.records import Bits

Result = TypeVar("Result")

# These depend on the threads and not on free memory, so that a run's rounds can be repeated.
MEMORY_PER_THREAD = 768 * 2**20
_LEAST_MEMORY = 48 * 2**20
_PIECES_PER_THREAD = 12_000  # ten seconds of work or more, for each exchange
_LONE_PIECES_PER_THREAD = 1000  # a lone trainer exchanges nothing, and only reports
_MOST_PIECES = 200_000  # in one share: 1.6 GB of tokens before subsampling
_STREAM_PIECES = 8000
_GPU_THREADS = 16  # a GPU's rounds are as long as those of so many threads
_GRACE = 3.0  # seconds of silent waiting: Ray is slow to free the CPUs of a run that has ended
_PIECES_FOR_A_TRAINER = 32  # a smaller corpus gets fewer trainers
_EARLY = 1 / 32  # of a run
_RESHARD_AT = 1.25  # times the nodes that the shards are on: moving all the rows takes a while


@dataclass(frozen=True)
class Plan:
    workload: Workload
    trainers: list[Placement]
    shards: list[Placement]
    schedule: Schedule
    keeps_rows: bool  # a lone trainer holds the whole model between rounds
    borrows_rows: bool = False  # and those are the shard's own, in the same process

    @functools.cached_property
    def longest_share(self) -> int:
        weights, longest = self.schedule.weights, 0
        for pieces in self.schedule.rounds():
            longest = max(longest, len(pieces))
            if longest >= min(self.schedule.longest, self.schedule.pieces):
                break  # there may be millions more
        return max(self.schedule.opening, -(-longest * max(weights) // sum(weights)))

    def bits(self, cursor: int) -> Bits:
        """How rows travel, in the round that starts at `cursor`."""
        if len(self.trainers) == 1:  # no other trainer's rounding cancels its own
            return Bits(pull=8, push=8)
        # At first nearly all of a change lies along one direction, and its rounding would drown
        # the rest, which is still faint.
        return Bits(pull=6, push=6 if cursor < self.schedule.end * _EARLY else 4)

    @property
    def row_bytes(self) -> int:
        """The size of a trainer's local tables, at most."""
        model = self.workload.model
        touched = int(4 * model.dim * self.workload.rows_touched(self.longest_share))
        return model.table_bytes if self.keeps_rows else touched

    @property
    def trainer_memory(self) -> float:
        if self.borrows_rows:
            return self.workload.borrower_memory(self.longest_share)
        return self.workload.trainer_memory(self.longest_share, self.keeps_rows)

    @property
    def shard_memory(self) -> float:
        return self.workload.shard_memory(len(self.shards))

    @property
    def stream_pieces(self) -> int:
        """How far the stream runs ahead: a round, and enough to be worth an execution's start."""
        return max(_STREAM_PIECES, self.schedule.longest)

    def succeeding(self, shards: list[Placement], nodes: Sequence[Node]) -> Plan:
        """The plan for a run that has these shards. They stay, unless this plan spreads the rows
        over clearly more nodes, and those have room for both the old and the new."""
        if not shards:
            return self
        held, each = Counter(it.node for it in shards), self.workload.shard_memory(len(shards))
        left = [replace(node, memory=int(node.memory - each * held[node.id])) for node in nodes]
        is_wider = len({place.node for place in self.shards}) >= _RESHARD_AT * len(held)
        return self if is_wider and not self.overfull(left) else replace(self, shards=shards)

    def overfull(self, nodes: Sequence[Node]) -> tuple[Node, float] | None:
        """A node that lacks the memory for its actors, and what they need."""
        for node in nodes:
            need = self.trainer_memory * sum(place.node == node.id for place in self.trainers)
            need += self.shard_memory * sum(place.node == node.id for place in self.shards)
            if need > node.memory:
                return node, need
        return None

    def __str__(self) -> str:
        threads = sorted({place.threads for place in self.trainers})
        each = (
            counted(threads[0], "thread")
            if len(threads) == 1
            else f"{threads[0]} to {threads[-1]} threads"
        )
        nodes = len({place.node for place in self.trainers + self.shards})
        return (
            f"{counted(len(self.trainers), 'trainer')} of {each} and "
            f"{counted(len(self.shards), 'shard')} on {counted(nodes, 'node')}"
        )


def make_plan(workload: Workload, nodes: Sequence[Node], options: ClusterOptions) -> Plan:
    """The first plan that fits: trainers get less memory, and shards spread further, as needed."""
    trainers = place_trainers(nodes, options, -(-workload.pieces // _PIECES_FOR_A_TRAINER))
    homes = shard_nodes(nodes, options.shard_labels)
    roomy = sum(node.memory >= max(home.memory for home in homes) / 2 for node in homes)
    usual = min(roomy, len(trainers))
    counts = (
        [options.shards] if options.shards else [usual, len(homes), 2 * len(homes), 4 * len(homes)]
    )
    speeds = [_GPU_THREADS if options.uses_gpus else place.threads for place in trainers]
    memory = options.trainer_memory or MEMORY_PER_THREAD * min(speeds)
    may_borrow = len(trainers) == 1 and nodes[0].shares_memory and not options.uses_gpus
    while True:
        plans = [
            _with(workload, trainers, speeds, place_shards(homes, n), memory, may_borrow and n == 1)
            for n in counts
        ]
        for plan in plans:
            if not plan.overfull(nodes):
                return plan
        if options.trainer_memory or memory <= _LEAST_MEMORY:
            raise _too_large(plans[0], nodes, options)
        memory //= 2


def _with(
    workload: Workload,
    trainers: list[Placement],
    speeds: list[int],
    shards: list[Placement],
    memory: int,
    borrows: bool,
) -> Plan:
    keeps_rows = borrows or (len(trainers) == 1 and workload.model.table_bytes <= memory)
    share = min(
        _MOST_PIECES, max(speeds) * (_LONE_PIECES_PER_THREAD if keeps_rows else _PIECES_PER_THREAD)
    )
    if not keeps_rows:
        share = workload.longest_share(memory, share)
    longest = max(len(speeds), share * sum(speeds) // max(speeds))
    schedule = Schedule(workload.pieces, workload.options.epochs, tuple(speeds), longest)
    return Plan(workload, trainers, shards, schedule, keeps_rows, borrows)


def _too_large(plan: Plan, nodes: Sequence[Node], options: ClusterOptions) -> UnschedulableError:
    node, need = plan.overfull(nodes) or (nodes[0], 0)
    model = plan.workload.model
    # Bundles as large as the largest node ask an autoscaler for more of its kind.
    largest = max(node.memory for node in nodes)
    count = max(len(nodes) + 1, -(-int(1.3 * model.table_bytes) // max(1, largest)))
    return UnschedulableError(
        f"The run does not fit: {plan} need {size(need)} on a node that has {size(node.memory)} "
        f"(the tables, {model.vocabulary_size:,} words of {model.dim} dimensions, take "
        f"{size(model.table_bytes)}; the cluster has {size(sum(n.memory for n in nodes))}). "
        "Add nodes, or lower --dim, --max-vocab, --trainers or --trainer-memory.",
        [{"memory": 0.9 * largest}] * min(count, 1000),
        options.shard_labels,
    )


def when_schedulable(
    attempt: Callable[[], Result], runtime: Runtime, seconds: float, progress: Progress
) -> Result:
    """Repeats `attempt` while the cluster lacks something, for at most `seconds`."""
    began, told = time.monotonic(), False
    deadline, silent_until = began + seconds, began + (_GRACE if seconds > 2 * _GRACE else 0)
    while True:
        try:
            return attempt()
        except UnschedulableError as error:
            if time.monotonic() >= deadline or runtime.is_local:
                raise
            if not told and time.monotonic() >= silent_until:
                progress.warn(f"{error} Waiting up to {seconds:g} s (--wait-seconds).")
                runtime.request(error.bundles, error.labels)
                told = True
            time.sleep(0.5)
