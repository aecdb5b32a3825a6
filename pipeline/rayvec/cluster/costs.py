"""A model of a plan's time: what each step costs, and how a round's steps add up.

A round is taken as its steps one after another, each on the node that needs longest. Nothing is
taken to overlap. docs/performance.md has the model's error.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

from rayvec.cluster.needs import Traffic
from rayvec.cluster.plan import Plan
from rayvec.corpus.stream import BLOCK_PIECES
from rayvec.store.pieces import PIECE_TOKENS
from rayvec_workers.records import Model

LINK = 10e9 / 8  # bytes a second, each way


class Cost(NamedTuple):
    """CPU time in nanoseconds: what one thread must do, and what all can share."""

    serial: float
    threaded: float

    def seconds(self, count: float, threads: float) -> float:
        return count * (self.serial + self.threaded / threads) / 1e9


@dataclass(frozen=True)
class Costs:
    """For skip-gram with negative sampling, and the default options."""

    streamed_token: Cost  # before subsampling
    trained_token: Cost
    surveyed_token: Cost  # finding the rows
    drawn_token: Cost  # and its negatives, unless the share takes all output rows
    trainer_row: Cost  # sorting, unpacking and packing it
    trainer_peer: Cost  # for each shard
    shard_row: Cost  # packing it for a trainer, and adding that one's change up
    merged_row: Cost  # once, for all trainers
    shard_peer: Cost  # for each trainer
    commit: Cost
    call: Cost  # Ray's, at one end
    message: Cost  # a call between a trainer and a shard, at one end
    moved_byte: Cost  # the same for a byte of it
    block: Cost  # Ray Data's, on a trainer's node
    leg: Cost  # the same for the start of an execution
    spread: float  # the standard deviation of the cores' speeds, over their mean
    background: float  # the cores that Ray's own processes use on a node


# From `benchmarks/scaling.py --parts projection`. docs/performance.md has the method.
MEASURED = Costs(
    streamed_token=Cost(0, 9.2),
    trained_token=Cost(0, 441),
    surveyed_token=Cost(0.29, 0.26),
    drawn_token=Cost(0, 24),
    trainer_row=Cost(13, 430),
    trainer_peer=Cost(1.0e6, 0.14e6),
    shard_row=Cost(3.5, 250),
    merged_row=Cost(57, 690),
    shard_peer=Cost(0.42e6, 0.85e6),
    commit=Cost(3.8e6, 0),
    call=Cost(0.514e6, 0),
    message=Cost(0.095e6, 0),
    moved_byte=Cost(0, 0.14),
    block=Cost(0, 20.4e6),
    leg=Cost(0, 28.7e6),
    spread=0.031,
    background=0.061,
)

_COMPOSING = 3.9  # what subwords add to a token of 100 dimensions
# From `benchmarks/overheads.py --parts kernels`.
_MODES = {("skipgram", "ns"): 1, ("skipgram", "hs"): 3.5, ("cbow", "ns"): 0.8, ("cbow", "hs"): 1.5}


@dataclass(frozen=True)
class Projection:
    """What the model of time expects of a plan."""

    compute_seconds: float  # if all trainers trained all the time
    seconds: float
    traffic: float  # bytes between trainers and shards
    busiest_node: float  # those that cross its network link, in and out

    @property
    def exchange_share(self) -> float:
        return 1 - self.compute_seconds / self.seconds


def relative_compute(model: Model) -> float:
    """Returns a token's cost, over the default model's. It is rough: half is taken to be memory's
    delay."""
    side = model.window if model.fixed_window else (model.window + 1) / 2
    context = side * (2 if model.context == "both" else 1)
    outputs = (model.negative + 1) / 6 if model.loss == "ns" else 1
    inputs = min(context, 100) / 6 if model.architecture == "skipgram" else 1
    arithmetic = model.dim / 100 * inputs
    composing = _COMPOSING * model.dim / 100 * any(model.feature_rows)
    return _MODES[model.architecture, model.loss] * outputs * (1 + arithmetic) / 2 + composing


def project(plan: Plan, costs: Costs = MEASURED, link: float = LINK) -> Projection:
    """Predicts a plan's time and traffic, by adding up the steps of its rounds."""
    load, schedule, model = plan.workload, plan.schedule, plan.workload.model
    trained = load.kept_per_piece * relative_compute(model)

    def compute(pieces: int, trainer: int, is_cut: bool = False) -> float:
        """A share that `is_cut` out of the stream has a file more read for it, on average."""
        cores, read = (
            schedule.weights[trainer] - costs.background,
            pieces + is_cut * load.file_pieces,
        )
        return (
            costs.streamed_token.seconds(read * PIECE_TOKENS, cores)
            + costs.block.seconds(read / BLOCK_PIECES, cores)
            + costs.leg.seconds(min(1, read / plan.flows[trainer].ahead), cores)
            + costs.trained_token.seconds(pieces * trained, cores)
        )

    longest = plan.longest_share
    ideal = schedule.end / sum(longest / compute(longest, at) for at in range(len(plan.trainers)))
    if plan.keeps_rows:
        is_near = [place.node == plan.trainers[0].node for place in plan.shards]
        far = 2 * model.table_bytes * is_near.count(False) / len(is_near)
        traffic = 0.0 if plan.borrows_rows else 2 * model.table_bytes
        return Projection(ideal, ideal + far / link, traffic, far)

    traffic_of = functools.cache(load.traffic)
    seconds, traffic, by_node = 0.0, 0.0, Counter[str]()
    kinds = Counter(  # a long run has many rounds, and most are alike
        (tuple(map(len, schedule.shares(pieces.start))), plan.bits(pieces.start))
        for pieces in schedule.rounds()
    )
    for (lengths, bits), times in kinds.items():
        shares = {at: traffic_of(length, bits) for at, length in enumerate(lengths) if length}
        # A trainer's threads take pieces from one queue, so it has the mean speed of its cores.
        slowest = 1 + costs.spread / min(schedule.weights) ** 0.5 * NormalDist().inv_cdf(
            (len(shares) - 0.375) / (len(shares) + 0.25)  # Blom's estimate of a sample's largest
        )
        training = max(compute(lengths[at], at, is_cut=True) for at in shares) * slowest
        links = _links(plan, shares)
        exchange = _exchange_seconds(plan, costs, lengths, shares) + links.seconds(link)
        seconds += times * (training + exchange)
        traffic += times * sum(share.received + share.sent for share in shares.values())
        by_node.update({node: times * size for node, size in links.by_node().items()})
    return Projection(ideal, seconds, traffic, max(by_node.values(), default=0))


@dataclass(frozen=True)
class _LinkLoads:
    """A round's bytes on the nodes' links, by node and whether they go in."""

    pulls: dict[tuple[str, bool], float]
    pushes: dict[tuple[str, bool], float]

    def seconds(self, link: float) -> float:
        return (max(self.pulls.values()) + max(self.pushes.values())) / link

    def by_node(self) -> dict[str, float]:
        return {
            node: sum(
                part[node, way] for part in (self.pulls, self.pushes) for way in (True, False)
            )
            for node, _ in self.pulls
        }


def _links(plan: Plan, shares: dict[int, Traffic]) -> _LinkLoads:
    held, links = Counter(place.node for place in plan.shards), _LinkLoads({}, {})
    received, sent = Counter[str](), Counter[str]()
    for at, share in shares.items():
        received[plan.trainers[at].node] += int(share.received)
        sent[plan.trainers[at].node] += int(share.sent)
    for sizes, part, inwards in ((received, links.pulls, True), (sent, links.pushes, False)):
        total = sizes.total()
        for node in held.keys() | sizes.keys():
            held_share = held[node] / len(plan.shards)
            part[node, inwards] = sizes[node] * (
                1 - held_share
            )  # its trainers', with the other shards
            part[node, not inwards] = (total - sizes[node]) * held_share
    return links


def _exchange_seconds(
    plan: Plan, costs: Costs, lengths: Sequence[int], shares: dict[int, Traffic]
) -> float:
    """Returns the CPU's part of a round's exchange: a trainer's, a shard's and the driver's.
    Each peer's bytes are moved by a thread of its own."""
    load, trainers, shards = plan.workload, len(shares), len(plan.shards)
    width = load.model.dim / 100

    def trainer(at: int) -> float:
        threads, share = plan.trainers[at].threads, shares[at]
        tokens = lengths[at] * load.kept_per_piece
        return (
            costs.surveyed_token.seconds(tokens, threads)
            + costs.drawn_token.seconds(tokens * (not load.takes_all_outputs(lengths[at])), threads)
            + costs.trainer_row.seconds(share.rows * width, threads)
            + costs.trainer_peer.seconds(shards, threads)
            + costs.message.seconds(2 * shards, threads)
            + costs.moved_byte.seconds(share.received + share.sent, min(threads, shards))
        )

    threads = min(place.threads for place in plan.shards)
    shard = (
        costs.shard_row.seconds(
            sum(share.rows for share in shares.values()) * width / shards, threads
        )
        + costs.merged_row.seconds(load.rows_touched(sum(lengths)) * width**2 / shards, threads)
        + costs.shard_peer.seconds(trainers, threads)
        + costs.commit.seconds(width**2, threads)
        + costs.message.seconds(2 * trainers, threads)
        + costs.moved_byte.seconds(
            sum(share.received + share.sent for share in shares.values()) / shards,
            min(threads, trainers),
        )
    )
    driver = costs.call.seconds(2 * trainers + shards, 1)
    return max(map(trainer, shares)) + shard + driver
