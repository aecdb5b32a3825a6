"""The small call interface under the whole pipeline. It is either Ray or this process."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures as concurrent
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import pyarrow as pa

from rayvec_workers.shard_client import Arguments, Caller
from rayvec_workers.shard_client import Future as Future

Handle: TypeAlias = Any  # of an actor
Result = TypeVar("Result")
Held = TypeVar("Held")


class WorkerLostError(Exception):
    """An actor died, or a value was lost with its node."""


@dataclass(frozen=True)
class Node:
    """A machine of the cluster. CPUs and GPUs are those that nothing has claimed."""

    id: str
    cpus: float
    memory: int  # for processes, without the object store
    gpus: float = 0.0
    labels: Mapping[str, str] = field(default_factory=dict)
    name: str = ""
    busy: bool = False  # some of its CPUs or GPUs are claimed
    shares_memory: bool = False  # its actors are objects of this process
    all_cpus: float = 0.0  # with those that are claimed
    store: int | None = None  # the size of Ray's object store

    @property
    def can_work(self) -> bool:
        """A head is kept free of work by giving it no CPUs."""
        return bool(self.cpus or self.gpus or self.busy)


@dataclass(frozen=True)
class Notices:
    """The nodes that are about to be taken away, as spot machines are. Ray says that they drain."""

    seconds_left: Mapping[str, float] = field(default_factory=dict)  # by node
    driver_node: str = ""


@dataclass(frozen=True)
class Placement:
    """Where an actor runs, and what it claims there."""

    node: str
    threads: int = 1
    cpus: float = 0.0
    gpus: float = 0.0


class Loading(Protocol):
    """Tables that are being made."""

    def result(self) -> list[pa.Table]:
        """Waits for them. They are in their items' order."""

    def cancel(self) -> None: ...


class Loader(Protocol):
    """Makes tables on the node where it is called. It may be handed to an actor."""

    def __call__(self, items: Sequence[Any], tasks: int) -> Loading:
        """Starts to make a table of each item, in so many tasks at once; or with none, in a
        thread of the caller's."""


class Runtime(Protocol):
    """Runs tasks and actors, on Ray or in this process."""

    name: str  # "ray" or "process"
    is_local: bool  # it is this machine alone, and this run's own: no node can join
    is_reserved: bool  # its nodes are what Ray has reserved for the task that this process runs

    def nodes(self) -> list[Node]:
        """Returns the nodes that may be given work: they are admitted, answer, and do not drain."""

    def notices(self) -> Notices:
        """Says which nodes drain. It is cheap enough to be asked at any time."""

    def admit(self, is_fit: Callable[[Node], bool], wait: Callable[[], None]) -> None:
        """From now on, a node that joins takes part only if it `is_fit`. When tasks have no node
        to run on, they `wait`, which returns once there is one."""

    def request(self, bundles: Sequence[Mapping[str, float]], labels: Mapping[str, str]) -> None:
        """Shows an autoscaler what is wanted, until another request or the runtime's end."""

    def map(
        self, task: Callable[..., Result], items: Iterable[Any], *shared: Any
    ) -> Iterator[Result]:
        """Runs task(item, *shared) for each item on nodes that can work. Results come in order."""

    def submit(self, task: Callable[[Any], Any], item: Any, claim: Mapping[str, float]) -> Future:
        """Starts task(item) with these CPUs or GPUs. If its worker is lost, it is not run again."""

    def first_done(self, futures: Sequence[Future]) -> int:
        """Waits until one of these has ended, and says which."""

    def on_nodes(
        self, task: Callable[..., Result], nodes: Sequence[str], *arguments: Any
    ) -> dict[str, Result]:
        """Runs task(*arguments) once on each of these nodes. One that is gone is left out."""

    def blocks_of(self, dataset: Any) -> Iterator[Future]:
        """Yields a Ray Dataset's blocks, in order, as items for `map`."""

    def ready_to_load(self, nodes: Sequence[str], warm_up: Callable[[], None]) -> None:
        """Starts all that a loader needs on these nodes. `warm_up` runs in the process that will
        take its first tasks."""

    def loader(self, task: Callable[..., pa.Table], *shared: Any) -> Loader:
        """Returns what makes task(item, *shared) in advance, with no work for the driver."""

    def share(self, value: Any) -> Future: ...

    def start(
        self, make: Callable[..., Any], place: Placement, *arguments: Any, name: str = "An actor"
    ) -> Handle: ...

    def watch(self, limit: Callable[[], float], warn: Callable[[str], None]) -> None:
        """From now on, ends any actor that gives no sign of life for `limit()` seconds. A node that
        does not answer is given up sooner."""

    def wait_until_started(self, actors: Sequence[Handle], seconds: float) -> None:
        """Raises if one has no process after `seconds`, or if its constructor failed."""

    def call(self, actor: Handle, method: str, *arguments: Any) -> Future:
        """Starts a call. An actor runs one caller's calls in the order of their starts."""

    def call_beside(self, actor: Handle, method: str, *arguments: Any) -> Future:
        """Starts a call that may run while the actor is busy with the calls before it."""

    def get(self, futures: Sequence[Future], meanwhile: Callable[[], None] = ...) -> list[Any]:
        """Waits for the values. Raises `WorkerLostError`, or what the call raised. `meanwhile` is
        called several times a second, and may end the wait by raising."""

    def have_ended(self, futures: Sequence[Future]) -> bool:
        """Says at once whether all these have a value or an error."""

    def in_background(self, work: Callable[[], Result]) -> concurrent.Future[Result]:
        """Starts work of the driver's own, which may use this runtime, beside the caller."""

    def caller(self, actors: Sequence[Handle]) -> Caller:
        """Returns a way to call these actors that may be handed to another actor."""

    def direct_caller(self, actors: Sequence[Handle]) -> Caller:
        """The same for large messages. Its calls may run beside the actors' others, and twice."""

    def stop(self, actor: Handle) -> None: ...


@dataclass(frozen=True)
class Actor(Generic[Held]):
    """A trainer or a shard, somewhere. Calls take its class's methods, so mypy checks them."""

    runtime: Runtime
    handle: Handle
    place: Placement

    def call(self, method: Callable[[Held, *Arguments], Any], *arguments: *Arguments) -> Future:
        return self.runtime.call(self.handle, method.__name__, *arguments)

    def call_beside(
        self, method: Callable[[Held, *Arguments], Any], *arguments: *Arguments
    ) -> Future:
        return self.runtime.call_beside(self.handle, method.__name__, *arguments)
