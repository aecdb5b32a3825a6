"""Data tasks on Ray. They claim no CPU, as trainers may hold them all; so they are placed here."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayvec.runtime.nodes import Roster
from rayvec_workers.errors import RayvecError
from rayvec_workers.shard_client import Future

_RETRIES = 5
_LOST_WITH_A_NODE = (
    exceptions.TaskUnschedulableError,
    exceptions.ObjectLostError,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
)


def pinned(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)  # fails, not waits, if the node dies


@ray.remote(num_cpus=0, max_retries=_RETRIES)
def _task(item: Any, common: tuple[Callable[..., Any], Sequence[Any]]) -> Any:
    try:
        return common[0](item, *common[1])
    except RayvecError as error:  # as a result, or Ray would print those that nobody fetches
        return error


@dataclass
class _Try:
    item: Any
    future: Future
    number: int


def run_tasks(items: Iterator[Any], common: Future, roster: Roster) -> Iterator[Any]:
    """Keeps each node's slots filled with tasks, and yields the results in the items' order.

    Ray runs a task again if its process dies. If its node does, it goes to another here.
    """
    coming: deque[_Try] = deque()
    running: dict[Future, str] = {}

    def start(item: Any, room: Mapping[str, int], number: int = 0) -> _Try:
        busy = Counter(running.values())
        node = min(room, key=lambda name: (busy[name] + 1) / room[name])
        future = _task.options(scheduling_strategy=pinned(node)).remote(item, common)
        running[future] = node
        return _Try(item, future, number)

    try:
        while True:
            room = roster.slots()
            for item in itertools.islice(items, max(0, sum(room.values()) - len(running))):
                coming.append(start(item, room))
            while coming and coming[0].future not in running:
                try:
                    result = ray.get(coming[0].future)
                except _LOST_WITH_A_NODE:
                    if coming[0].number == _RETRIES:
                        raise
                    roster.forget()
                    coming[0] = start(coming[0].item, roster.slots(), coming[0].number + 1)
                    break
                if isinstance(result, RayvecError):
                    raise result
                coming.popleft()
                yield result
            if not running:
                return
            del running[ray.wait(list(running), fetch_local=False)[0][0]]
    finally:
        for future in running:
            ray.cancel(future)
