"""Which actors a cluster gets, and on which nodes."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from rayvec.options.sections import ClusterOptions
from rayvec.progress import counted
from rayvec.runtime import Node, Placement, Runtime
from rayvec_workers.errors import RayvecError, warn

Result = TypeVar("Result")

_ROOMIER = 1.1  # times a shard's share of its node's memory, for a move to be worth it
_GRACE = 3.0  # seconds of silent waiting: Ray is slow to free the CPUs of a run that has ended


class UnschedulableError(RayvecError):
    """The cluster, as it is now, lacks something. `bundles` would show an autoscaler what."""

    def __init__(
        self,
        message: str,
        bundles: Sequence[Mapping[str, float]] = (),  # pickle passes the message alone
        labels: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.bundles, self.labels = bundles, labels or {}


def trainer_bundles(options: ClusterOptions, nodes: Sequence[Node]) -> list[dict[str, float]]:
    """Returns the trainers, as an autoscaler takes them: each a GPU, its --threads, or else a whole
    node.

    Nodes that are still to come are taken to be like the largest that is there.
    """
    count = options.trainers or 1
    if options.uses_gpus:
        return [{"GPU": 1.0}] * count
    sizes = sorted((node.all_cpus for node in nodes if node.all_cpus), reverse=True)
    if options.threads:
        return [{"CPU": float(min([options.threads, *sizes[:1]]))}] * count
    return [{"CPU": size} for size in (sizes + count * (sizes[:1] or [1.0]))[:count]]


def describe(nodes: Sequence[Node]) -> str:
    cpus, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
    return f"{counted(len(nodes), 'node')} with {cpus:g} CPUs and {gpus:g} GPUs free"


def _deal(count: int, nodes: Sequence[Node], capacity: Callable[[Node], float]) -> list[Node]:
    """Deals out `count` actors, each to the node that would give it the largest share."""
    taken: Counter[str] = Counter()
    dealt = []
    for _ in range(count):
        node = max(nodes, key=lambda node: capacity(node) / (taken[node.id] + 1))
        taken[node.id] += 1
        dealt.append(node)
    return dealt


def _rounded_down(claim: float) -> float:
    """Rounds a claim to what Ray takes: a whole number, or a fraction below one."""
    return math.floor(claim) if claim >= 1 else math.floor(claim * 1000) / 1000


def place_trainers(nodes: Sequence[Node], options: ClusterOptions, most: int) -> list[Placement]:
    """Places the trainers: by default one a node or one a GPU, and at most `most`."""

    def capacity(node: Node) -> float:
        return math.floor(node.gpus) or node.gpus if options.uses_gpus else node.cpus

    usable = sorted((node for node in nodes if capacity(node) > 0), key=capacity, reverse=True)
    if not usable:
        no_gpu, no_cpu = ("a GPU", "pass --device cpu"), ("a free CPU", "end other work")
        need, cure = no_gpu if options.uses_gpus else no_cpu
        raise UnschedulableError(
            f"Training needs {need}, and the cluster has {describe(nodes)}. Add a node, or {cure}.",
            trainer_bundles(options, nodes),
        )
    if options.uses_gpus:
        count = options.trainers or min(most, sum(math.ceil(capacity(node)) for node in usable))
        homes = _deal(count, usable, capacity)
    else:
        homes = _deal(options.trainers, usable, capacity) if options.trainers else usable[:most]
    sharing = Counter(node.id for node in homes)
    places = []
    for node in homes:
        cores = node.cpus / sharing[node.id]
        threads = options.threads or max(1, int(cores))
        # A fraction must come from one GPU, so the busiest GPU decides.
        on_a_gpu = math.ceil(sharing[node.id] / math.ceil(capacity(node)))
        gpus = _rounded_down(min(1, node.gpus) / on_a_gpu) if options.uses_gpus else 0
        on_a_core = math.ceil(sharing[node.id] / max(1, int(node.cpus)))
        cpus = min(threads, cores) if cores >= 1 else min(1, node.cpus) / on_a_core
        places.append(Placement(node.id, threads, _rounded_down(cpus), gpus))
    return places


def shard_nodes(nodes: Sequence[Node], labels: Mapping[str, str]) -> list[Node]:
    """Returns the nodes that may hold shards: those with the labels, or else all with a CPU or
    GPU."""
    if not labels:
        return [node for node in nodes if node.can_work] or list(nodes)
    matching = [node for node in nodes if labels.items() <= node.labels.items()]
    if not matching:
        wanted = ",".join(f"{key}={value}" for key, value in labels.items())
        there = sorted(
            {f"{k}={node.labels[k]}" for node in nodes for k in labels if k in node.labels}
        )
        raise UnschedulableError(
            f"Shards need a node labelled {wanted}, "
            f"and the cluster's {counted(len(nodes), 'node')} "
            f"have {', '.join(there) or 'no such label'}. Label a node, or change --shard-labels.",
            [{"CPU": 1.0}],
            labels,
        )
    return matching


def place_shards(nodes: Sequence[Node], count: int) -> list[Placement]:
    """Spreads shards by memory. They claim no CPU, as they work while the trainers wait."""
    homes = _deal(count, nodes, lambda node: node.memory)
    sharing = Counter(node.id for node in homes)
    return [_shard_on(node, sharing[node.id]) for node in homes]


def rehome_shards(shards: Sequence[Placement], nodes: Sequence[Node]) -> list[Placement]:
    """Places as many shards again, and moves as few as it can: those whose nodes are not among
    these, and those that share a node while another has clearly more room."""
    by_id = {node.id: node for node in nodes}
    homes = [by_id.get(shard.node) for shard in shards]
    held = Counter(home.id for home in homes if home)
    for index, home in sorted(enumerate(homes), key=lambda pair: pair[1] is not None):
        best = max(nodes, key=lambda node: node.memory / (held[node.id] + 1))
        if home is None or (
            held[home.id] > held[best.id] + 1
            and best.memory / (held[best.id] + 1) > _ROOMIER * home.memory / held[home.id]
        ):
            held.subtract([home.id] if home else [])
            held[best.id] += 1
            homes[index] = best
    return [
        shard if home.id == shard.node else _shard_on(home, held[home.id])
        for shard, home in zip(shards, filter(None, homes), strict=True)
    ]


def _shard_on(node: Node, sharing: int) -> Placement:
    return Placement(node.id, max(1, int(node.cpus / sharing)))


def ask_for_trainers(options: ClusterOptions, nodes: Sequence[Node], runtime: Runtime) -> None:
    """Asks for the nodes of --trainers, in place of any earlier request."""
    runtime.request(trainer_bundles(options, nodes) if options.trainers else [], {})


def when_schedulable(attempt: Callable[[], Result], runtime: Runtime, seconds: float) -> Result:
    """Repeats `attempt` while the cluster lacks something, for at most `seconds`."""
    began, told = time.monotonic(), False
    deadline, silent_until = began + seconds, began + (_GRACE if seconds > 2 * _GRACE else 0)
    while True:
        try:
            return attempt()
        except UnschedulableError as error:
            if time.monotonic() >= deadline or runtime.is_local:
                raise
            if time.monotonic() >= silent_until:
                if not told:
                    warn(f"{error} Waiting up to {seconds:g} s (--wait-seconds).")
                runtime.request(error.bundles, error.labels)
                told = True
            time.sleep(0.5)
