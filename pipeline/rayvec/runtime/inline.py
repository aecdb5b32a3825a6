"""The simplest runtime: every task and call runs at once, in the calling thread."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures as concurrent
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rayvec.runtime import Handle, Loader, Node, Notices, Placement, Result
from rayvec_workers.shard_client import Caller, Future


class Inline:
    name, is_local, is_reserved = "process", True, False

    def __init__(self, cpus: int = 1, gpus: int = 0, memory: int = 2**50) -> None:
        self.node = Node("inline", cpus, memory, gpus)

    def nodes(self) -> list[Node]:
        return [self.node]

    def notices(self) -> Notices:
        return Notices()

    def admit(self, is_fit: Callable[[Node], bool], wait: Callable[[], None]) -> None:
        """No node joins one process."""

    def request(self, bundles: Sequence[Mapping[str, float]], labels: Mapping[str, str]) -> None:
        """One process has no autoscaler."""

    def map(
        self, task: Callable[..., Result], items: Iterable[Any], *shared: Any
    ) -> Iterator[Result]:
        return (task(item, *shared) for item in items)

    def submit(self, task: Callable[[Any], Any], item: Any, claim: Mapping[str, float]) -> Future:
        return task(item)

    def first_done(self, futures: Sequence[Future]) -> int:
        return 0

    def on_nodes(
        self, task: Callable[..., Result], nodes: Sequence[str], *arguments: Any
    ) -> dict[str, Result]:
        return {node: task(*arguments) for node in nodes}

    def blocks_of(self, dataset: Any) -> Iterator[Future]:
        return iter(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))

    def ready_to_load(self, nodes: Sequence[str], warm_up: Callable[[], None]) -> None:
        """No process has to start."""

    def loader(self, task: Callable[..., pa.Table], *shared: Any) -> Loader:
        return lambda items, tasks: _LoadingLater(task(item, *shared) for item in items)

    def share(self, value: Any) -> Future:
        return value

    def start(
        self, make: Callable[..., Any], place: Placement, *arguments: Any, name: str = ""
    ) -> Handle:
        return make(*arguments)

    def watch(self, limit: Callable[[], float], warn: Callable[[str], None]) -> None:
        """These actors freeze only with the driver."""

    def wait_until_started(self, actors: Sequence[Handle], seconds: float) -> None:
        """They started at once."""

    def call(self, actor: Handle, method: str, *arguments: Any) -> Future:
        return getattr(actor, method)(*arguments)

    def call_beside(self, actor: Handle, method: str, *arguments: Any) -> Future:
        return self.call(actor, method, *arguments)

    def get(
        self, futures: Sequence[Future], meanwhile: Callable[[], None] = lambda: None
    ) -> list[Any]:
        return list(futures)

    def have_ended(self, futures: Sequence[Future]) -> bool:
        return True

    def in_background(self, work: Callable[[], Result]) -> concurrent.Future[Result]:
        outcome = concurrent.Future[Result]()
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)
        return outcome

    def caller(self, actors: Sequence[Handle]) -> Caller:
        return _InlineCaller(self, actors)

    direct_caller = caller

    def stop(self, actor: Handle) -> None:
        """Dropping the last reference is enough."""


@dataclass(frozen=True)
class _LoadingLater:
    tables: Iterator[pa.Table]

    def result(self) -> list[pa.Table]:
        return list(self.tables)

    def cancel(self) -> None:
        """Nothing has begun."""


@dataclass(frozen=True)
class _InlineCaller:
    runtime: Inline
    actors: Sequence[Handle]

    def open(self) -> list[int]:
        return []

    def call(self, number: int, method: str, *arguments: Any) -> Future:
        return self.runtime.call(self.actors[number], method, *arguments)

    def as_they_come(self, calls: Sequence[Future]) -> Iterator[tuple[int, Any]]:
        return enumerate(self.runtime.get(calls))
