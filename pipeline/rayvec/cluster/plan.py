"""A plan: the actors for one workload on one cluster, and the rounds that they will train."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rayvec.cluster.needs import Workload
from rayvec.cluster.placement import (
    UnschedulableError,
    place_shards,
    place_trainers,
    rehome_shards,
    shard_nodes,
)
from rayvec.cluster.schedule import Schedule
from rayvec.corpus.stream import Flow
from rayvec.options.sections import ClusterOptions
from rayvec.progress import counted, size
from rayvec.runtime import Node, Placement
from rayvec_workers.records import Bits
from rayvec_workers.rows import BLOCK_BYTES

# These depend on the threads and not on free memory, so that a run's rounds can be repeated.
MEMORY_PER_THREAD = 768 * 2**20
_LEAST_MEMORY = 48 * 2**20
_PIECES_PER_THREAD = 12_000  # ten seconds of work or more, for each exchange
_LONE_PIECES_PER_THREAD = 1000  # a lone trainer exchanges nothing, and only reports
_MOST_PIECES = 200_000  # in one share: 1.6 GB of tokens before subsampling
# So much is made in advance, to be worth the start of one of Ray Data's executions.
_STREAM_PIECES, _FILES_FOR_A_TASK = 8000, 4
# A core streams ten times what it trains. Beside a GPU, most cores have nothing else to do.
_STREAMING_CORES, _STREAMING_CORES_OF_A_GPU = 1 / 4, 3 / 4
_SPILLS_AT = 0.8  # of an object store
_GPU_THREADS = 16  # a GPU's rounds are as long as those of so many threads
PIECES_FOR_A_TRAINER = 32  # a smaller corpus gets fewer trainers
_EARLY = 1 / 32  # of a run
_RESHARD_AT = 1.25  # times the shards that there are: moving all the rows takes a while
_SHARDS_FOR_A_TRAINER = 2  # the most that a shrinking run keeps, as each costs messages


@dataclass(frozen=True)
class Plan:
    """Where a run's trainers and shards are, and how long its rounds are."""

    workload: Workload
    trainers: list[Placement]
    shards: list[Placement]
    schedule: Schedule
    flows: list[Flow]  # of each trainer's stream
    keeps_rows: bool  # a lone trainer holds the whole model between rounds
    borrows_rows: bool = False  # and those are the shard's own, in the same process
    copies_rows: bool = False  # shards keep a copy, from which a checkpoint is written

    @functools.cached_property
    def longest_round(self) -> int:
        longest = 0
        for pieces in self.schedule.rounds():
            longest = max(longest, len(pieces))
            if longest >= min(self.schedule.longest, self.schedule.pieces):
                break  # there may be millions more
        return longest

    @property
    def longest_share(self) -> int:
        weights = self.schedule.parts
        return max(self.schedule.opening, -(-self.longest_round * max(weights) // sum(weights)))

    def bits(self, cursor: int) -> Bits:
        """Returns how rows travel, in the round that starts at `cursor`."""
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

    @functools.cached_property
    def trainer_memory(self) -> float:
        if self.borrows_rows:
            return self.workload.borrower_memory(self.longest_share)
        return self.workload.trainer_memory(self.longest_share, self.keeps_rows)

    @functools.cached_property
    def shard_memory(self) -> float:
        """With its part of a round's messages: the pulls at first, and then the pushes."""
        traffic, shards = self.workload.traffic(self.longest_share, self.bits(0)), len(self.shards)
        messages = 0.0 if self.keeps_rows else len(self.trainers) * traffic.sent / shards
        return self.workload.shard_memory(shards, self.copies_rows) + messages

    @functools.cached_property
    def stores(self) -> dict[str, float]:
        """The most that each node holds in Ray's object store."""
        load, held = self.workload, defaultdict[str, float](float)
        for place, flow in zip(self.trainers, self.flows, strict=True):
            held[place.node] += self._leg_bytes(flow) if flow.tasks else 0
        for place in self.shards:  # the driver reads and writes rows a block at a time
            held[place.node] += min(BLOCK_BYTES, load.model.table_bytes) / len(self.shards)
        trains = {place.node for place in self.trainers}
        return {node: size + load.shared_bytes * (node in trains) for node, size in held.items()}

    def with_weights(self, weights: tuple[int, ...], nodes: Sequence[Node]) -> Plan:
        """Returns this plan with other proportions between the shares. Its rounds are shorter if
        the largest share would otherwise outgrow its limit, or a node's memory."""
        schedule = self.schedule

        def within(share: int) -> Plan:
            longest = min(schedule.longest, max(len(weights), share * sum(weights) // max(weights)))
            return replace(self, schedule=replace(schedule, fitted=weights, longest=longest))

        if weights == schedule.weights:
            return self
        plan = within(-(-schedule.longest * max(schedule.weights) // sum(schedule.weights)))
        # A GPU's memory was checked for the planned share alone.
        if self.trainers[0].gpus or plan.overfull(nodes) or plan.spilling(nodes):
            return within(self.longest_share)
        return plan

    def _leg_bytes(self, flow: Flow) -> float:
        """Returns the size of the two legs that a stream holds. Each ends with the share that takes
        it past `ahead`."""
        pieces = min(self.schedule.end, 2 * (flow.ahead + self.longest_share))
        return self.workload.block_bytes(pieces)

    def succeeding(
        self,
        shards: list[Placement],
        held: Sequence[Placement],
        nodes: Sequence[Node],
        labels: Mapping[str, str],
    ) -> Plan:
        """Returns the plan for a run that has had these shards, of which some are still `held`.

        Their number stays, so that only the rows of a node that leaves have to move. It changes to
        this plan's if that is clearly better or the only way, and if the nodes have room for both
        the old shards and the new.
        """
        if not shards:
            return self
        each, holding = self.workload.shard_memory(len(shards)), Counter(it.node for it in held)
        left = [replace(node, memory=int(node.memory - each * holding[node.id])) for node in nodes]
        kept = replace(self, shards=rehome_shards(shards, shard_nodes(nodes, labels)))
        fits = not (kept := kept.shortened(nodes)).overfull(nodes)
        is_better = len(self.shards) >= _RESHARD_AT * len(shards) or (
            len(shards) > max(len(self.shards), _SHARDS_FOR_A_TRAINER * len(self.trainers))
        )
        if (is_better or not fits) and not self.overfull(left):
            return self
        if not fits:
            raise _too_large(kept, nodes, labels)
        return kept

    def with_copies(self, nodes: Sequence[Node]) -> Plan:
        """Returns this plan with `copies_rows`, if the shards are processes that have the room."""
        roomy = replace(self, copies_rows=True)
        return self if nodes[0].shares_memory or roomy.overfull(nodes) else roomy

    def shortened(self, nodes: Sequence[Node]) -> Plan:
        """Returns this plan, with a stream and rounds that are short enough for the object stores,
        if any are. The stream gives way first, as long as it is the longer of the two."""
        plan, least = self, len(self.trainers)
        while plan.spilling(nodes):
            ahead, longest = max(flow.ahead for flow in plan.flows), plan.longest_round
            if ahead > 1 and (ahead > plan.longest_share or longest <= least):
                plan = replace(plan, flows=[replace(it, ahead=it.ahead // 2) for it in plan.flows])
            elif longest > least:
                shorter = replace(plan.schedule, longest=max(least, longest * 3 // 4))
                plan = replace(plan, schedule=shorter)
            else:
                break
        return plan

    def overfull(self, nodes: Sequence[Node]) -> tuple[Node, float] | None:
        """Returns a node that lacks the memory for its actors, and what they need."""
        trainers, shards = (
            Counter(it.node for it in some) for some in (self.trainers, self.shards)
        )
        streams = defaultdict[str, float](float)
        for place, flow in zip(self.trainers, self.flows, strict=True):
            streams[place.node] += self.workload.stream_memory(flow.tasks)
            streams[place.node] += 0 if flow.tasks else self._leg_bytes(flow)
        for node in nodes:
            need = self.trainer_memory * trainers[node.id] + self.shard_memory * shards[node.id]
            if node.store is not None:
                need += streams[node.id]
            if need > node.memory:
                return node, need
        return None

    def spilling(self, nodes: Sequence[Node]) -> Node | None:
        """Returns a node whose object store would fill so far that Ray moved objects to disk."""
        for node in nodes:
            if node.store is not None and self.stores.get(node.id, 0) > _SPILLS_AT * node.store:
                return node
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
    """Returns the first plan that fits: shards spread further, and rounds get shorter, as
    needed."""
    trainers = place_trainers(nodes, options, -(-workload.pieces // PIECES_FOR_A_TRAINER))
    homes = shard_nodes(nodes, options.shard_labels)
    roomy = sum(node.memory >= max(home.memory for home in homes) / 2 for node in homes)
    usual = min(roomy, len(trainers))
    counts = (
        [options.shards] if options.shards else [usual, len(homes), 2 * len(homes), 4 * len(homes)]
    )
    speeds = [_GPU_THREADS if options.uses_gpus else place.threads for place in trainers]
    memory = options.trainer_memory or MEMORY_PER_THREAD * min(speeds)
    may_borrow = len(trainers) == 1 and nodes[0].shares_memory and not options.uses_gpus
    flows = [_flow(workload, place, options.uses_gpus) for place in trainers]
    while True:
        plans = []
        for count in counts:
            shards, borrows = place_shards(homes, count), may_borrow and count == 1
            plan = _with(workload, trainers, speeds, shards, memory, flows, borrows)
            plans.append(plan := plan.shortened(nodes))
            if not (plan.overfull(nodes) or plan.spilling(nodes)):
                return plan
        if all(plan.spilling(nodes) for plan in plans):
            raise _store_too_small(plans[0], nodes)
        if options.trainer_memory or memory <= _LEAST_MEMORY:
            raise _too_large(
                next(candidate for candidate in plans if candidate.overfull(nodes)),
                nodes,
                options.shard_labels,
            )
        memory //= 2


def _flow(workload: Workload, trainer: Placement, uses_gpus: bool) -> Flow:
    """Returns how a trainer's stream is made, which is on its own node. Trainers that share a core
    make their own: a process for each would cost much memory, and gain nothing."""
    part = _STREAMING_CORES_OF_A_GPU if uses_gpus else _STREAMING_CORES
    tasks = math.ceil(part * trainer.cpus) if trainer.cpus >= 1 else 0
    ahead = max(_FILES_FOR_A_TASK * tasks * workload.file_pieces, _STREAM_PIECES)
    return Flow(ahead if tasks else workload.file_pieces, tasks)


def _with(
    workload: Workload,
    trainers: list[Placement],
    speeds: list[int],
    shards: list[Placement],
    memory: int,
    flows: list[Flow],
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
    return Plan(workload, trainers, shards, schedule, flows, keeps_rows, borrows)


def _too_large(plan: Plan, nodes: Sequence[Node], labels: Mapping[str, str]) -> UnschedulableError:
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
        labels,
    )


def _store_too_small(plan: Plan, nodes: Sequence[Node]) -> UnschedulableError:
    node = plan.spilling(nodes) or nodes[0]
    return UnschedulableError(
        f"The run does not fit: even with the shortest rounds, {plan} need an object store of "
        f"{size(plan.stores[node.id] / _SPILLS_AT)} on a node whose store has "
        f"{size(node.store or 0)}. Raise Ray's --object-store-memory, or lower --trainers or "
        "--max-vocab."
    )
