"""The runtime on Ray: actors and tasks here, and Ray Data in `ray_data`."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent import futures as concurrent
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray

from rayvec.runtime import (
    Handle,
    Loader,
    Loading,
    Node,
    Notices,
    Placement,
    Result,
    WorkerLostError,
)
from rayvec.runtime.autoscaler import StandingRequest
from rayvec.runtime.errors import ray_errors
from rayvec.runtime.hosting import DirectCaller, Host, RayCaller
from rayvec.runtime.in_process import load_in_threads
from rayvec.runtime.lookout import Lookout
from rayvec.runtime.machine import Reservation
from rayvec.runtime.nodes import Roster
from rayvec.runtime.tasks import pinned, run_tasks
from rayvec.runtime.watchdog import Watchdog
from rayvec_workers.errors import RayvecError
from rayvec_workers.shard_client import Caller, Future
from rayvec_workers.threads import in_thread


@dataclass(frozen=True)
class RayHandle:
    handle: Any
    scheduled: Future
    created: Future


@dataclass(frozen=True)
class _RayLoader:
    common: Future  # the task, and its shared arguments
    stall_seconds: float

    def __call__(self, items: Sequence[Any], tasks: int) -> Loading:
        if not tasks:
            task, shared = ray.get(self.common)
            return load_in_threads(task, shared, items, 1)
        from rayvec.runtime import ray_data

        return ray_data.Execution(items, self.common, tasks, self.stall_seconds)


class OnRay:
    """The runtime on a Ray to which `connection.connect` has connected."""

    name = "ray"

    def __init__(self, is_local: bool = False, reserved: Reservation | None = None) -> None:
        self.is_local, self.is_reserved, self._reserved = is_local, reserved is not None, reserved
        self._submitted: list[Future] = []
        # Ray must never repeat a stateful call by itself: the round loop decides what to redo.
        options: Any = {"max_restarts": 0, "max_task_retries": 0}
        options["concurrency_groups"] = {"pulse": 1, "beside": 1}
        self._host: Any = ray.remote(**options)(Host)
        self._lookout = Lookout(is_local)
        self._watchdog = Watchdog(self._lookout)
        self._roster = Roster(self._lookout, reserved, None if is_local else self.on_nodes)
        self._request: StandingRequest | None = None
        self._executions: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    def close(self) -> None:
        """Ends the executions that an error left half read, and withdraws any request."""
        self._watchdog.clear()
        for future in self._submitted:
            ray.cancel(future)
        for execution in list(self._executions):
            execution.close()
        with contextlib.suppress(RayvecError):  # a lost head has dropped the request
            self.request([], {})
        self._lookout.close()

    def _execution(self, results: Iterator[Result]) -> Generator[Result, None, None]:
        def run() -> Generator[Result, None, None]:
            with ray_errors():
                yield from results

        self._executions.add(execution := run())
        return execution

    def nodes(self) -> list[Node]:
        return self._roster.nodes()

    def notices(self) -> Notices:
        return self._lookout.notices()

    def admit(self, is_fit: Callable[[Node], bool], wait: Callable[[], None]) -> None:
        self._roster.is_fit, self._roster.wait = is_fit, wait

    def request(self, bundles: Sequence[Mapping[str, float]], labels: Mapping[str, str]) -> None:
        old = self._request
        if self.is_local or self.is_reserved or (old and old.wanted == (bundles, labels)):
            return
        if old:
            self._lookout.asking_head(old.withdraw)
        self._request = StandingRequest(bundles, labels) if bundles else None

    def map(
        self, task: Callable[..., Result], items: Iterable[Any], *shared: Any
    ) -> Iterator[Result]:
        common = ray.put((task, shared))
        return self._execution(run_tasks(iter(items), common, self._roster))

    def submit(self, task: Callable[[Any], Any], item: Any, claim: Mapping[str, float]) -> Future:
        claims = {"num_cpus": claim.get("CPU", 0), "num_gpus": claim.get("GPU", 0)}
        remote: Any = ray.remote(task)
        self._submitted.append(remote.options(max_retries=0, **claims).remote(item))
        return self._submitted[-1]

    def first_done(self, futures: Sequence[Future]) -> int:
        (done,), _ = ray.wait(list(futures))
        self._submitted.remove(done)
        return futures.index(done)

    def on_nodes(
        self, task: Callable[..., Result], nodes: Sequence[str], *arguments: Any
    ) -> dict[str, Result]:
        remote: Any = ray.remote(num_cpus=0)(task)
        calls = {
            node: remote.options(scheduling_strategy=pinned(node)).remote(*arguments)
            for node in nodes
        }

        def give_up_if_lost(node: str) -> None:
            if self._lookout.is_lost(node):
                raise WorkerLostError

        results = {}
        for node, call in calls.items():
            try:
                [results[node]] = self.get([call], functools.partial(give_up_if_lost, node))
            except WorkerLostError:
                if node in self._lookout.usable():
                    time.sleep(1)  # the head may not know yet what has become of the node
                    if node in self._lookout.usable():
                        raise
        return results

    def blocks_of(self, dataset: Any) -> Iterator[Future]:
        from rayvec.runtime import ray_data

        return self._execution(ray_data.arrow_blocks(dataset))

    def ready_to_load(self, nodes: Sequence[str], warm_up: Callable[[], None]) -> None:
        from rayvec.runtime import ray_data

        helpers = in_thread(ray_data.start_helpers)
        try:
            self.on_nodes(ray_data.start_worker, nodes, warm_up)
        finally:  # a thread that outlived Ray would start another
            with ray_errors():
                self._lookout.asking_head(helpers.result)

    def loader(self, task: Callable[..., pa.Table], *shared: Any) -> Loader:
        return _RayLoader(ray.put((task, shared)), self._lookout.stall_seconds())

    def share(self, value: Any) -> Future:
        return ray.put(value)

    def start(
        self, make: Callable[..., Any], place: Placement, *arguments: Any, name: str = "An actor"
    ) -> RayHandle:
        # Runs in two threads share a private Ray's cores, as two commands would.
        # Reserved CPUs are claimed already.
        options = {
            "num_cpus": 0 if self.is_local or self.is_reserved else place.cpus,
            "num_gpus": place.gpus,
        }
        handle = self._host.options(scheduling_strategy=pinned(place.node), **options).remote()
        actor = RayHandle(handle, handle.pid.remote(), handle.create.remote(make, *arguments))
        self._watchdog.add(handle, name, place.node)
        return actor

    def watch(self, limit: Callable[[], float], warn: Callable[[str], None]) -> None:
        self._lookout.watch(limit, warn)

    def wait_until_started(self, actors: Sequence[Handle], seconds: float) -> None:
        waiting, since = {actor.scheduled for actor in actors}, time.monotonic()
        while waiting:
            if ready := self._lookout.finished(list(waiting), 1):
                self.get(ready)  # raises if its node has refused it
                waiting, since = waiting.difference(ready), time.monotonic()
            elif time.monotonic() - since > seconds:
                raise RayvecError(
                    f"{len(waiting)} of this run's actors got no place on the cluster in "
                    f"{seconds:.0f} s: other work has taken its resources. "
                    "Run again when they are free, or raise --wait-seconds."
                )
        self.get([actor.created for actor in actors])

    def call(self, actor: Handle, method: str, *arguments: Any) -> Future:
        return actor.handle.call.remote(method, *arguments)

    def call_beside(self, actor: Handle, method: str, *arguments: Any) -> Future:
        return actor.handle.call_beside.remote(method, *arguments)

    def get(
        self, futures: Sequence[Future], meanwhile: Callable[[], None] = lambda: None
    ) -> list[Any]:
        with ray_errors():
            return self._lookout.get(futures, meanwhile)

    def have_ended(self, futures: Sequence[Future]) -> bool:
        return not futures or not ray.wait(list(futures), num_returns=len(futures), timeout=0)[1]

    def in_background(self, work: Callable[[], Result]) -> concurrent.Future[Result]:
        return in_thread(work)

    def caller(self, actors: Sequence[Handle]) -> Caller:
        return RayCaller([actor.handle for actor in actors])

    def direct_caller(self, actors: Sequence[Handle]) -> Caller:
        if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):  # our lines have no TLS
            return self.caller(actors)
        handles = [actor.handle for actor in actors]
        return DirectCaller(handles, self.get([handle.listen.remote() for handle in handles]))

    def stop(self, actor: Handle) -> None:
        self._watchdog.remove(actor.handle)
        ray.kill(actor.handle)
