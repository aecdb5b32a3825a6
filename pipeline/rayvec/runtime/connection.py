"""Opening a runtime: a Ray cluster, a private Ray, or this process."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from rayvec.progress import Progress
from rayvec.runtime import Runtime, WorkerLostError
from rayvec.runtime.in_process import InProcess
from rayvec.runtime.machine import answers, is_connected, reservation, running_cluster
from rayvec.runtime.private import private_ray
from rayvec.runtime.quietly import (
    environment,
    init_ray,
    shut_ray_down,
    without_chatter,
    without_raw_errors,
)
from rayvec.signals import RAY_IS_STUCK
from rayvec_workers.errors import RayvecError

if TYPE_CHECKING:
    from rayvec.runtime.on_ray import OnRay

PROCESS, PRIVATE = "none", "local"  # the two addresses that name no cluster
ANY = "auto"  # inside a task, this one asks for more than what is reserved

_QUIET = {"RAY_DISABLE_IMPORT_WARNING": "1", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_SUBMIT = (
    "a run's driver must be on the cluster. "
    "Use `rayvec submit --address http://HEAD:8265 -- train ...`."
)


class _Connection:
    """A process has one connection to Ray. Calls in several threads share it; the last ends it."""

    def __init__(self) -> None:
        self.lock, self.users, self.stack = threading.Lock(), 0, contextlib.ExitStack()
        self.address: str | None = None  # None if the program made the connection itself
        self.has_failed = False

    def open(self, address: str | None) -> None:
        import ray.util.client

        if ray.util.client.ray.is_connected():
            raise RayvecError(f"This program is connected through ray://, and {_SUBMIT}")
        with contextlib.ExitStack() as stack:
            self.address, self.has_failed = None, False
            if not ray.is_initialized():
                stack.enter_context(environment(_QUIET))
                stack.enter_context(without_raw_errors())
                self.address = named_or_found(address) or PRIVATE
                stack.enter_context(
                    private_ray(lambda: self.has_failed)
                    if self.address == PRIVATE
                    else _joined(self.address, lambda: self.has_failed)
                )
            stack.enter_context(without_chatter())
            self.stack = stack.pop_all()

    @contextlib.contextmanager
    def used(self, address: str | None) -> Iterator[None]:
        with self.lock:
            if not self.users:
                self.open(address)
            elif self.address and address not in (None, "auto", self.address):
                raise RayvecError(
                    f"Another call in this process is using Ray at {self.address}, so this one "
                    f"cannot use {address}. Wait for it, or use a process of its own."
                )
            self.users += 1
        try:
            yield
        except BaseException:
            self.has_failed = True
            raise
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self.stack.close()


_connection = _Connection()


def named_or_found(address: str | None) -> str | None:
    """Returns `address`, or else RAY_ADDRESS, or else the cluster running on this machine."""
    return address or os.environ.get("RAY_ADDRESS") or running_cluster()


def open_runtime(address: str | None, progress: Progress) -> AbstractContextManager[Runtime]:
    """Says where the work will run, and opens that. None stands for the program's own Ray."""
    if address == PROCESS:
        progress.note("starting in this process, without Ray")
        return contextlib.closing(InProcess())
    if is_connected():
        within = ", within what is reserved for this task" * bool(address != ANY and reservation())
        progress.note(f"starting on this program's Ray{within}")
    else:
        progress.note(
            f"starting {'a private Ray' if address == PRIVATE else f'on Ray at {address}'}"
        )
    return connect(address)


@contextlib.contextmanager
def connect(address: str | None = None) -> Iterator[OnRay]:
    """Uses the program's own connection if it has one. Otherwise `address`, RAY_ADDRESS, a cluster
    running on this machine, or else a private one; "local" asks for the last."""
    from rayvec.runtime.on_ray import OnRay

    with (
        _connection.used(address),
        contextlib.closing(
            OnRay(_connection.address == PRIVATE, None if address == ANY else reservation())
        ) as runtime,
    ):
        try:
            yield runtime
        except WorkerLostError as error:  # outside the round loop, which recovers by itself
            raise RayvecError(f"A node was lost: {error} Run the same command again.") from error


@contextlib.contextmanager
def _joined(address: str, has_failed: Callable[[], bool]) -> Iterator[None]:
    import ray

    from rayvec.runtime.errors import REFUSALS

    if "://" in address:
        raise RayvecError(f"{address} is a URL, and {_SUBMIT}")
    if address != "auto" and not answers(address):
        raise RayvecError(
            f"No Ray cluster answers at {address}. Give its head's HOST:PORT, "
            "or pass --address local to train on this machine."
        )
    failures: tuple[type[Exception], ...] = (ConnectionError, *REFUSALS)
    try:
        init_ray(address=address)
    except failures as error:
        raise RayvecError(f"Cannot connect to Ray at {address}: {error}") from error
    head = ray.get_runtime_context().gcs_address
    try:
        yield
    finally:
        if has_failed() and not answers(head, seconds=3):
            RAY_IS_STUCK.set()  # its shutdown would wait a minute for the head
        else:
            shut_ray_down()
