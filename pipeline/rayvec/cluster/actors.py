"""A run's actors: starting them, replacing the dead, and taking on nodes that join."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from rayvec.cluster.needs import Workload
from rayvec.cluster.placement import UnschedulableError, ask_for_trainers, when_schedulable
from rayvec.cluster.plan import Plan, make_plan
from rayvec.model.features import FeatureTable
from rayvec.options.sections import ClusterOptions
from rayvec.progress import Progress
from rayvec.runtime import Actor, Held, Node, Placement, Result, Runtime, WorkerLostError
from rayvec_workers.errors import WARNER
from rayvec_workers.kernels import Backend
from rayvec_workers.layout import Layout
from rayvec_workers.records import Vocabulary
from rayvec_workers.shard import Shard
from rayvec_workers.shard_client import Arguments, ShardClient
from rayvec_workers.trainer import Item, Trainer

SECONDS_BETWEEN_LOOKS = 2.0
START_SECONDS = 60.0  # the least that a process is given to start
STALL_SECONDS_WHEN_STOPPING = 10.0  # a scheduler gives a stopped job half a minute or so


class Actors:
    """A run's trainers and shards, as its plan places them."""

    plan: Plan

    def __init__(
        self,
        workload: Workload,
        words: Vocabulary,
        options: ClusterOptions,
        runtime: Runtime,
        progress: Progress,
        features: FeatureTable | None = None,
    ) -> None:
        self.features = features or FeatureTable.none(len(words.counts))
        self.workload, self.model, self.options = workload, workload.model, options
        self.runtime, self.progress, self.words = runtime, progress, runtime.share(words)
        self.trainers: list[Actor[Trainer]] = []
        self.shards: list[Actor[Shard]] = []
        self._known: dict[str, Node] = {}  # each as it was before this run claimed anything there
        self._planned_on: set[str] = set()
        self._looked = time.monotonic()

    def watch(self, is_stopping: Callable[[], bool]) -> None:
        """From now on, an actor that freezes is ended, and so counts as lost."""
        usual = self.options.stall_seconds
        hurried = min(usual, STALL_SECONDS_WHEN_STOPPING)
        self.runtime.watch(lambda: hurried if is_stopping() else usual, WARNER.get())

    def _nodes(self) -> list[Node]:
        nodes = self.runtime.nodes()
        if not self._known and any(node.busy for node in nodes):
            time.sleep(2)  # Ray frees the resources of tasks and actors a moment after they end
            nodes = self.runtime.nodes()
        for node in nodes:
            known = self._known.get(node.id)
            if known is None or (node.cpus, node.gpus) > (known.cpus, known.gpus):
                self._known[node.id] = node
        self._planned_on = {node.id for node in nodes}
        return [self._known[node.id] for node in nodes]

    def _plan(self) -> Plan:
        plan = make_plan(self.workload, nodes := self._nodes(), self.options)
        return plan.succeeding([actor.place for actor in self.shards], nodes)

    def make_plan(self) -> None:
        """Plans for the cluster as it is now."""
        self.plan = when_schedulable(self._plan, self.runtime, self.options.wait_seconds)
        ask_for_trainers(self.options, self.runtime.nodes(), self.runtime)

    def start(self) -> None:
        """Starts the actors of the plan that are not running, and stops those that it lacks."""
        plan, options = self.plan, self.options
        gpu_share = min(place.gpus for place in plan.trainers) or 1.0
        backend = Backend(options.backend_name, options.device, plan.row_bytes, gpu_share)
        staying = _matched(plan.trainers, self.trainers)
        self._stop([actor for actor in self.trainers if actor not in staying])
        self.trainers = [
            actor or self._start(Trainer, index, place, self.words, place.threads, backend)
            for index, (place, actor) in enumerate(zip(plan.trainers, staying, strict=True))
        ]
        self.shards = self.shards or self._start_shards()
        self._wait_for([*self.trainers, *self.shards])

    def reshard(self, round_number: int | None) -> None:
        """Replaces the shards, if the plan has others. They take over the rows of that round.

        The old ones stay until then, so a death among the new loses nothing.
        """
        if [actor.place for actor in self.shards] == self.plan.shards:
            return
        spare = self._start_shards()
        try:
            self._wait_for(spare)
            if round_number is not None:
                old = self.client
                self.runtime.get([new.call(Shard.take_over, old, round_number) for new in spare])
            self.shards, spare = spare, self.shards
        finally:
            self._stop(spare)

    def _start_shards(self) -> list[Actor[Shard]]:
        layout = Layout(len(self.plan.shards))
        return [
            self._start(Shard, index, place, layout, index, place.threads)
            for index, place in enumerate(self.plan.shards)
        ]

    def _wait_for(self, actors: Sequence[Actor[Any]]) -> None:
        seconds = max(self.options.wait_seconds, START_SECONDS)
        self.runtime.wait_until_started([actor.handle for actor in actors], seconds)

    def _start(self, kind: type[Held], index: int, place: Placement, *rest: Any) -> Actor[Held]:
        name = f"{kind.__name__} {index} on {self._known[place.node].name}"
        handle = self.runtime.start(kind, place, self.model, *rest, name=name)
        return Actor(self.runtime, handle, place)

    @property
    def client(self) -> ShardClient:
        caller = self.runtime.caller([shard.handle for shard in self.shards])
        return ShardClient(self.model, Layout(len(self.shards)), caller)

    def remove_dead(self) -> bool:
        """Forgets the actors that no longer answer. Returns whether the shards all live."""
        self.trainers = self._living(self.trainers, Trainer.ping)
        living = self._living(self.shards, Shard.ping)
        if not living or len(living) < len(self.shards):
            self._stop(living)
            self.shards = []
        return bool(self.shards)

    def _living(self, actors: list[Actor[Held]], ping: Callable[[Held], None]) -> list[Actor[Held]]:
        living = []
        for actor, answer in [(actor, actor.call(ping)) for actor in actors]:
            try:
                self.runtime.get([answer])
                living.append(actor)
            except WorkerLostError:
                self._stop([actor])
        return living

    def could_grow(self) -> bool:
        """Whether nodes have joined that would change the trainers or the shards."""
        if time.monotonic() - self._looked < SECONDS_BETWEEN_LOOKS:
            return False
        self._looked = time.monotonic()
        if {node.id for node in self.runtime.nodes()} <= self._planned_on:
            return False
        try:
            plan = self._plan()
        except UnschedulableError:
            return False
        return (plan.trainers, plan.shards) != (self.plan.trainers, self.plan.shards)

    def on_trainers(
        self, method: Callable[[Trainer, *Arguments], Result], *arguments: *Arguments
    ) -> list[Result]:
        return self.runtime.get([actor.call(method, *arguments) for actor in self.trainers])

    def on_shards(
        self, method: Callable[[Shard, *Arguments], Result], *arguments: *Arguments
    ) -> list[Result]:
        return self.runtime.get([actor.call(method, *arguments) for actor in self.shards])

    def run(self, job: Callable[[ShardClient, Item], Result], items: list[Item]) -> list[Result]:
        """Runs the job on each item, in the trainers, one item a trainer at a time."""
        results = []
        for start in range(0, len(items), len(self.trainers)):
            pairs = zip(self.trainers, items[start:], strict=False)
            results += self.runtime.get(
                [actor.call(Trainer.run, job, wanted) for actor, wanted in pairs]
            )
        return results

    def _stop(self, actors: Sequence[Actor[Any]]) -> None:
        for actor in actors:
            self.runtime.stop(actor.handle)

    def close(self) -> None:
        self._stop(self.trainers + self.shards)
        self.trainers, self.shards = [], []


def _matched(
    places: Sequence[Placement], actors: Sequence[Actor[Held]]
) -> list[Actor[Held] | None]:
    """Returns, for each placement, a running actor that has such a one, or None."""
    free = list(actors)
    matched: list[Actor[Held] | None] = []
    for place in places:
        at = next((at for at, actor in enumerate(free) if actor.place == place), None)
        matched.append(None if at is None else free.pop(at))
    return matched
