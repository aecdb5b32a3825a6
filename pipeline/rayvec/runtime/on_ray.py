"""The runtime on Ray: actors and tasks here, and Ray Data in `ray_data`."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayvec.runtime import Future, Handle, Node, Placement, Result, WorkerLostError
from rayvec.runtime.reservation import Reservation
from rayvec.runtime.watchdog import Watchdog
from rayvec_workers.errors import RayvecError
from rayvec_workers.shard_client import Caller

_LOSSES = (
    WorkerLostError,
    exceptions.RayActorError,
    exceptions.ActorUnschedulableError,
    exceptions.TaskUnschedulableError,
    exceptions.ObjectLostError,
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
    exceptions.LocalRayletDiedError,
    exceptions.OutOfMemoryError,
)
_SELECTORS = "bundle_label_selectors"
_FULL = (exceptions.ObjectStoreFullError, exceptions.OutOfDiskError)


def errors_named(module: Any, name: str) -> tuple[type[Exception], ...]:
    """For `except`: this error of Ray's, or none if this version is too old to have it."""
    return (getattr(module, name),) if hasattr(module, name) else ()


REFUSALS = errors_named(exceptions, "AuthenticationError")


@contextlib.contextmanager
def ray_errors() -> Iterator[None]:
    """Takes our own errors out of Ray's wrapping, and gives all kinds of loss one name."""
    try:
        yield
    except exceptions.RayError as error:
        cause: BaseException = error
        while isinstance(cause, exceptions.RayTaskError):
            cause = cause.cause
        if isinstance(cause, RayvecError):
            raise cause from None
        if isinstance(cause, _LOSSES):
            raise WorkerLostError(" ".join(str(cause).split())[:300]) from error
        if isinstance(cause, _FULL):
            raise RayvecError(
                "Ray's object store and the disk that it spills to are full. "
                "Make room, or lower --trainer-memory."
            ) from error
        raise


# It claims no CPU, because trainers may hold them all.
@ray.remote(num_cpus=0, max_retries=5)
def _task(item: Any, common: tuple[Callable[..., Any], Sequence[Any]]) -> Any:
    try:
        return common[0](item, *common[1])
    except RayvecError as error:  # as a result, or Ray would print those that nobody fetches
        return error


def _run_tasks(
    items: Iterator[Any], common: Future, limit: Callable[[], int], homes: Iterator[Any]
) -> Iterator[Any]:
    """Keeps `limit()` tasks running, and yields their results in the items' order."""
    coming: deque[Future] = deque()
    running: list[Future] = []
    try:
        while True:
            for item in itertools.islice(items, max(0, limit() - len(running))):
                coming.append(_task.options(scheduling_strategy=next(homes)).remote(item, common))
                running.append(coming[-1])
            while coming and coming[0] not in running:
                if isinstance(result := ray.get(coming.popleft()), RayvecError):
                    raise result
                yield result
            if not running:
                return
            running = ray.wait(running, fetch_local=False)[1]
    finally:
        for future in running:
            ray.cancel(future)


class Host:
    """The one Ray actor class. It holds a trainer or a shard, and passes calls on."""

    @ray.method(concurrency_group="pulse")
    def pid(self) -> int:
        """Gives a sign of life. It has a thread of its own, to answer during another call."""
        return os.getpid()

    def create(self, make: Callable[..., Any], *arguments: Any) -> None:
        self.held = make(*arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self.held, method)(*arguments)


@dataclass(frozen=True)
class RayHandle:
    handle: Any
    scheduled: Future
    created: Future


@dataclass(frozen=True)
class _RayCaller:
    handles: Sequence[Any]

    def call(self, number: int, method: str, *arguments: Any) -> Future:
        return self.handles[number].call.remote(method, *arguments)

    def as_they_come(self, calls: Sequence[Future]) -> Iterator[tuple[int, Any]]:
        waiting = {call: number for number, call in enumerate(calls)}
        while waiting:
            with ray_errors():
                (call,), _ = ray.wait(list(waiting))  # which fetches all of them meanwhile
                value = ray.get(call)
            yield waiting.pop(call), value


def _pinned(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)  # fails, not waits, if the node dies


class OnRay:
    """The runtime on a Ray to which `connection.connect` has connected."""

    name = "ray"

    def __init__(self, is_local: bool = False, reserved: Reservation | None = None) -> None:
        self.is_local, self.is_reserved, self._reserved = is_local, reserved is not None, reserved
        self._submitted: list[Future] = []
        # Ray must never repeat a stateful call by itself: the round loop decides what to redo.
        options: Any = {"max_restarts": 0, "max_task_retries": 0}
        options["concurrency_groups"] = {"pulse": 1}
        self._host: Any = ray.remote(**options)(Host)
        self._watchdog = Watchdog()
        self._requested = False
        self._executions: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    def close(self) -> None:
        """Ends the executions that an error left half read, and withdraws any request."""
        self._watchdog.clear()
        for future in self._submitted:
            ray.cancel(future)
        for execution in list(self._executions):
            execution.close()
        self.request([], {})

    def _execution(self, results: Iterator[Result]) -> Generator[Result, None, None]:
        def run() -> Generator[Result, None, None]:
            with ray_errors():
                yield from results

        self._executions.add(execution := run())
        return execution

    def nodes(self) -> list[Node]:
        from ray._private.state import available_resources_per_node

        free, nodes = available_resources_per_node(), []
        for node in ray.nodes():
            if node["Alive"]:
                total = node["Resources"]
                own = free.get(node["NodeID"], total)
                nodes.append(
                    Node(
                        id=node["NodeID"],
                        cpus=own.get("CPU", 0),
                        memory=int(own.get("memory", 0)),
                        gpus=own.get("GPU", 0),
                        labels=node.get("Labels", {}),
                        name=f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})",
                        busy=any(own.get(key, 0) < total.get(key, 0) for key in ("CPU", "GPU")),
                    )
                )
        if self._reserved:
            cpus = self._reserved.cpus
            nodes = [
                replace(it, cpus=cpus[it.id], gpus=0, busy=False) for it in nodes if it.id in cpus
            ]
        return sorted(nodes, key=lambda node: node.id)

    def request(self, bundles: Sequence[Mapping[str, float]], labels: Mapping[str, str]) -> None:
        if not (self.is_local or self.is_reserved) and (bundles or self._requested):
            from ray.autoscaler.sdk import request_resources

            # Older versions take only whole amounts, and no labels.
            whole = [{key: math.ceil(value) for key, value in it.items()} for it in bundles]
            options: dict[str, Any] = {"bundles": whole}
            if labels and bundles and _SELECTORS in inspect.signature(request_resources).parameters:
                options[_SELECTORS] = [dict(labels)] * len(bundles)
            request_resources(**options)
            self._requested = bool(bundles)

    def _cpus(self) -> int:
        if self._reserved:
            return max(1, int(sum(self._reserved.cpus.values())))
        return max(1, int(ray.cluster_resources().get("CPU", 1)))

    def _homes(self) -> Iterator[Any]:
        """Where each next task is to run."""
        if not self._reserved:
            return itertools.repeat("SPREAD")
        cpus = self._reserved.cpus
        return itertools.cycle([_pinned(it) for it in cpus for _ in range(math.ceil(cpus[it]))])

    def map(
        self, task: Callable[..., Result], items: Iterable[Any], *shared: Any
    ) -> Iterator[Result]:
        common = ray.put((task, shared))
        return self._execution(_run_tasks(iter(items), common, self._cpus, self._homes()))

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
    ) -> list[Result]:
        remote: Any = ray.remote(num_cpus=0)(task)
        return self.get(
            [remote.options(scheduling_strategy=_pinned(node)).remote(*arguments) for node in nodes]
        )

    def blocks_of(self, dataset: Any) -> Iterator[Future]:
        from rayvec.runtime import ray_data

        return self._execution(ray_data.arrow_blocks(dataset))

    def stream(
        self, task: Callable[..., pa.Table], items: Sequence[Any], *shared: Any, ahead: int
    ) -> Generator[Future, None, None]:
        from rayvec.runtime import ray_data

        # A core streams ten times what it trains, and each further task is a further process.
        tasks, common = -(-self._cpus() // 4), ray.put((task, shared))
        home = next(iter(self._reserved.cpus)) if self._reserved else None
        return self._execution(ray_data.stream(items, common, tasks, ahead, self._watchdog, home))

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
        handle = self._host.options(scheduling_strategy=_pinned(place.node), **options).remote()
        actor = RayHandle(handle, handle.pid.remote(), handle.create.remote(make, *arguments))
        self._watchdog.add(handle, name, _pinned(place.node))
        return actor

    def watch(self, limit: Callable[[], float], warn: Callable[[str], None]) -> None:
        self._watchdog.limit, self._watchdog.warn = limit, warn

    def wait_until_started(self, actors: Sequence[Handle], seconds: float) -> None:
        waiting = [actor.scheduled for actor in actors]
        while waiting:  # the clock starts again whenever one comes up
            ready, waiting = ray.wait(waiting, timeout=seconds)
            if not ready:
                raise RayvecError(
                    f"{len(waiting)} of this run's actors got no place on the cluster in "
                    f"{seconds:.0f} s: other work has taken its resources. "
                    "Run again when they are free, or raise --wait-seconds."
                )
        self.get([actor.created for actor in actors])

    def call(self, actor: Handle, method: str, *arguments: Any) -> Future:
        return actor.handle.call.remote(method, *arguments)

    def get(self, futures: Sequence[Future]) -> list[Any]:
        with ray_errors():
            return ray.get(list(futures))

    def caller(self, actors: Sequence[Handle]) -> Caller:
        return _RayCaller([actor.handle for actor in actors])

    def stop(self, actor: Handle) -> None:
        self._watchdog.remove(actor.handle)
        ray.kill(actor.handle)
