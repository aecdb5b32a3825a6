"""A run's actors: starting them, replacing the dead, and taking on nodes that join."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rayvec.cluster.needs import Workload
from rayvec.cluster.placement import UnschedulableError, Wishes
from rayvec.cluster.plan import Plan, make_plan, when_schedulable
from rayvec.progress import Progress
from rayvec.runtime import Actor, Node, Runtime, Seat, WorkerLostError
from rayvec_workers.errors import RayvecError
from rayvec_workers.kernels import Backend
from rayvec_workers.records import Group, Model, Words
from rayvec_workers.shard import Shard

_SECONDS_BETWEEN_LOOKS = 2.0
_START_SECONDS = 60.0  # the least that a process is given to start
_STALL_SECONDS_WHEN_STOPPING = 10.0  # a scheduler gives a stopped job half a minute or so


@dataclass(frozen=True)
class Member:
    seat: Seat
    actor: Actor


def _new_trainer(*arguments: Any) -> Any:
    from rayvec_workers.trainer import Trainer  # Numba loads in the trainer's process alone

    return Trainer(*arguments)


def start_early(runtime: Runtime, backend: str, loss: Literal["ns", "hs"]) -> None:
    """Lets a trainer and a shard load their code, or compile it, while the corpus is counted."""
    model = Model(2, loss=loss)
    if backend == "numba":  # the others may need a GPU, which only a plan can give
        runtime.rehearse(_new_trainer, model, Words(np.ones(2, np.int64)), 1, Backend())
    runtime.rehearse(Shard, model, 0, 1)


class Crew:
    plan: Plan

    def __init__(
        self,
        workload: Workload,
        words: Words,
        wishes: Wishes,
        backend: Backend,
        runtime: Runtime,
        progress: Progress,
        new_shard: Callable[..., Shard] = Shard,
        inspect: Callable[[Node], None] = lambda node: None,
    ) -> None:
        self.workload, self.wishes, self.backend = workload, wishes, backend
        self.runtime, self.progress, self.new_shard = runtime, progress, new_shard
        self.inspect = inspect  # raises if a node that joins cannot take part
        self.words = runtime.share(words)
        self.trainers: list[Member] = []
        self.shards: list[Member] = []
        self._known: dict[str, Node] = {}  # each as it was before this run claimed anything there
        self._planned_on: set[str] = set()
        self._unfit: set[str] = set()
        self._looked = time.monotonic()

    def watch(self, is_stopping: Callable[[], bool]) -> None:
        """From now on, an actor that freezes is ended, and so counts as lost."""
        usual = self.wishes.stall_seconds
        hurried = min(usual, _STALL_SECONDS_WHEN_STOPPING)
        self.runtime.watch(lambda: hurried if is_stopping() else usual, self.progress.warn)

    def _nodes(self) -> list[Node]:
        nodes = self.runtime.nodes()
        if not self._known and any(node.busy for node in nodes):
            time.sleep(2)  # Ray frees the resources of tasks and actors a moment after they end
            nodes = self.runtime.nodes()
        joined = [node for node in nodes if self._known and node.id not in self._known]
        for node in joined:
            try:
                self.inspect(node)
            except (RayvecError, WorkerLostError) as error:
                self._unfit.add(node.id)
                self.progress.warn(f"A new node is left unused. {error}")
        for node in nodes:
            known = self._known.get(node.id)
            if known is None or (node.cpus, node.gpus) > (known.cpus, known.gpus):
                self._known[node.id] = node
        self._planned_on = {node.id for node in nodes}
        return [self._known[node.id] for node in nodes if node.id not in self._unfit]

    def _plan(self) -> Plan:
        return make_plan(self.workload, self._nodes(), self.wishes)

    def make_plan(self) -> None:
        """Plans for the cluster as it is now.

        Living shards stay where they are, with their rows.
        """
        plan = when_schedulable(self._plan, self.runtime, self.wishes.wait_seconds, self.progress)
        self.runtime.request(self.wishes.bundles() if self.wishes.trainers else [], {})
        if self.shards:
            plan = dataclasses.replace(plan, shards=[member.seat for member in self.shards])
        self.plan = plan

    def assemble(self) -> None:
        """Brings up the actors that the plan has and the crew lacks."""
        plan, model, count = self.plan, self.workload.model, len(self.plan.shards)

        backend = dataclasses.replace(
            self.backend,
            row_bytes=plan.row_bytes,
            gpu_share=min(seat.gpus for seat in plan.trainers) or 1.0,
        )
        staying = _matched(plan.trainers, self.trainers)
        self._stop([member for member in self.trainers if member not in staying])
        self.trainers = [
            member
            or self._start(
                f"Trainer {index}", _new_trainer, seat, model, self.words, seat.threads, backend
            )
            for index, (seat, member) in enumerate(zip(plan.trainers, staying, strict=True))
        ]
        self.shards = self.shards or [
            self._start(f"Shard {index}", self.new_shard, seat, model, index, count, seat.threads)
            for index, seat in enumerate(plan.shards)
        ]
        actors = [member.actor for member in self.trainers + self.shards]
        self.runtime.wait_until_started(actors, max(self.wishes.wait_seconds, _START_SECONDS))
        if not plan.keeps_rows:
            self._on(self.trainers + self.shards, "prepare_to_exchange", ())
        self.on_trainers("connect", self.shard_group)

    @property
    def shard_group(self) -> Group:
        return self.runtime.group([member.actor for member in self.shards])

    def _start(self, name: str, make: Callable[..., Any], seat: Seat, *arguments: Any) -> Member:
        name = f"{name} on {self._known[seat.node].name}"
        return Member(seat, self.runtime.start(make, seat, *arguments, name=name))

    def bury_the_dead(self) -> bool:
        """Forgets the actors that no longer answer. Returns whether the shards all live."""
        self.trainers = self._living(self.trainers)
        living = self._living(self.shards)
        if not living or len(living) < len(self.shards):
            self._stop(living)
            self.shards = []
        return bool(self.shards)

    def _living(self, members: Sequence[Member]) -> list[Member]:
        living = []
        for member, ping in [(m, self.runtime.call(m.actor, "ping")) for m in members]:
            try:
                self.runtime.get([ping])
                living.append(member)
            except WorkerLostError:
                self.runtime.stop(member.actor)
        return living

    def could_grow(self) -> bool:
        """Whether nodes have joined that would change the trainers."""
        if time.monotonic() - self._looked < _SECONDS_BETWEEN_LOOKS:
            return False
        self._looked = time.monotonic()
        if {node.id for node in self.runtime.nodes()} <= self._planned_on:
            return False
        try:
            return self._plan().trainers != self.plan.trainers
        except UnschedulableError:
            return False

    def on_trainers(self, method: str, *arguments: Any) -> list[Any]:
        return self._on(self.trainers, method, arguments)

    def on_shards(self, method: str, *arguments: Any) -> list[Any]:
        return self._on(self.shards, method, arguments)

    def _on(self, members: Sequence[Member], method: str, arguments: Sequence[Any]) -> list[Any]:
        return self.runtime.get([self.runtime.call(m.actor, method, *arguments) for m in members])

    def run(self, job: Callable[..., Any], items: Sequence[Any]) -> list[Any]:
        """job(shards, item) for each item, spread over the trainers, a few at a time."""
        results, count = [], len(self.trainers)
        for start in range(0, len(items), count):
            pairs = zip(self.trainers, items[start : start + count], strict=False)
            results += self.runtime.get(
                [self.runtime.call(m.actor, "run", job, it) for m, it in pairs]
            )
        return results

    def _stop(self, members: Sequence[Member]) -> None:
        for member in members:
            self.runtime.stop(member.actor)

    def dismiss(self) -> None:
        self._stop(self.trainers + self.shards)
        self.trainers, self.shards = [], []


def _matched(seats: Sequence[Seat], members: Sequence[Member]) -> list[Member | None]:
    """For each seat, a member that already has such a seat, if there is one."""
    free = list(members)
    matched: list[Member | None] = []
    for seat in seats:
        at = next((at for at, member in enumerate(free) if member.seat == seat), None)
        matched.append(None if at is None else free.pop(at))
    return matched
