"""Data tasks on Ray. They claim no CPU, as trainers may hold them all; so they are placed here."""

from __future__ import annotations

import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayvec.runtime import WorkerLostError
from rayvec.runtime.nodes import Roster
from rayvec_workers.errors import RayvecError
from rayvec_workers.shard_client import Future

RETRIES = 5
_LOST_WITH_A_NODE = (
    WorkerLostError,
    exceptions.TaskUnschedulableError,
    exceptions.ObjectLostError,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
)


def pinned(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)  # fails, not waits, if the node dies


@ray.remote(num_cpus=0, max_retries=RETRIES, num_returns=2)
def _task(item: Any, common: tuple[Callable[..., Any], Sequence[Any]]) -> tuple[None, Any]:
    """Returns a receipt and the result. The receipt shows a failure, with no need to fetch."""
    try:
        return None, common[0](item, *common[1])
    except RayvecError as error:  # as a result, or Ray would print those that nobody fetches
        return None, error


@dataclass
class _PlacedTask:
    item: Any
    node: str = ""
    receipt: Future = None
    result: Future = None
    losses: int = 0


class _TaskPool:
    """Keeps each node's slots filled. Ray runs a task again if its process dies. If its node
    dies, drains or falls silent, it goes to another node here."""

    def __init__(self, common: Future, roster: Roster) -> None:
        self.common, self.roster, self.lookout = common, roster, roster.lookout
        self.running: dict[Future, _PlacedTask] = {}  # by receipt

    def free_slots(self) -> int:
        slots = self.roster.slots()
        return max(0, sum(slots.values()) - sum(it.node in slots for it in self.running.values()))

    def start(self, task: _PlacedTask) -> _PlacedTask:
        slots, busy = self.roster.slots(), Counter(it.node for it in self.running.values())
        task.node = min(slots, key=lambda node: (busy[node] + 1) / slots[node])
        remote: Any = _task.options(scheduling_strategy=pinned(task.node))
        task.receipt, task.result = remote.remote(task.item, self.common)
        self.running[task.receipt] = task
        return task

    def wait(self) -> None:
        """Waits a moment for a task to end."""
        for receipt in self.lookout.finished(list(self.running), 1):
            self.fetch(self.running.pop(receipt), receipt)
        for task in [it for it in self.running.values() if self.lookout.is_lost(it.node)]:
            ray.cancel(self.running.pop(task.receipt).receipt)
            self._start_again(task, WorkerLostError("A task's node does not answer."))

    def fetch(self, task: _PlacedTask, value: Future) -> list[Any]:
        """Returns the value in a list; or an empty list, if the task has to run again."""
        try:
            return self.lookout.get([value], lambda: None)
        except _LOST_WITH_A_NODE as error:
            self._start_again(task, error)
            return []

    def _start_again(self, task: _PlacedTask, error: Exception) -> None:
        self.roster.forget()
        is_listed = task.node in self.roster.slots()
        never_ran = isinstance(error, exceptions.TaskUnschedulableError) and not is_listed
        if not (never_ran or task.node in self.lookout.had_notice):  # else it is not to blame
            task.losses += 1
            if task.losses > RETRIES:
                raise error
            if is_listed:  # the head may not know yet what has become of the node
                time.sleep(2**task.losses / 8)
                self.roster.forget()
        self.start(task)


def run_tasks(items: Iterator[Any], common: Future, roster: Roster) -> Iterator[Any]:
    """Runs a task for each item, and yields the results in the items' order."""
    tasks, coming = _TaskPool(common, roster), deque[_PlacedTask]()
    try:
        while True:
            coming += (
                tasks.start(_PlacedTask(it)) for it in itertools.islice(items, tasks.free_slots())
            )
            if not coming:
                return
            if coming[0].receipt in tasks.running:
                tasks.wait()
                continue
            for result in tasks.fetch(coming[0], coming[0].result):
                if isinstance(result, RayvecError):
                    raise result
                coming.popleft()
                yield result
    finally:
        for receipt in tasks.running:
            ray.cancel(receipt)
