"""Connecting to a Ray cluster, or starting a private one that leaves nothing behind."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import psutil

from rayvec.runtime import WorkerLostError
from rayvec.runtime.lean import fewer_processes, no_data_actors, replaced
from rayvec.signals import handlers_kept, sigterm_blocked
from rayvec_workers.errors import RayvecError

if TYPE_CHECKING:
    from rayvec.runtime.on_ray import OnRay

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this makes the address loopback
    "OPENBLAS_NUM_THREADS": "1",
}
_QUIET = {"RAY_DISABLE_IMPORT_WARNING": "1", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}


class _Connection:
    """A process has one connection to Ray. Calls in several threads share it; the last ends it."""

    def __init__(self) -> None:
        self.lock, self.users, self.stack = threading.Lock(), 0, contextlib.ExitStack()
        self.address: str | None = None  # None if the program made the connection itself

    def open(self, address: str | None) -> None:
        import ray

        with contextlib.ExitStack() as stack:
            self.address = None
            if not ray.is_initialized():
                stack.enter_context(_environment(_QUIET))
                address = address or os.environ.get("RAY_ADDRESS") or _running_cluster()
                self.address = address or "local"
                stack.enter_context(_private() if self.address == "local" else _joined(address))
            stack.enter_context(_without_chatter())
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
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self.stack.close()


_connection = _Connection()


@contextlib.contextmanager
def connect(address: str | None = None) -> Iterator[OnRay]:
    """Uses the program's own connection if it has one. Otherwise `address`, RAY_ADDRESS, a cluster
    running on this machine, or else a private one; "local" asks for the last."""
    from rayvec.runtime.on_ray import OnRay

    with (
        _connection.used(address),
        contextlib.closing(OnRay(is_local=_connection.address == "local")) as runtime,
    ):
        try:
            yield runtime
        except WorkerLostError as error:  # outside the round loop, which recovers by itself
            raise RayvecError(f"A node was lost: {error} Run the same command again.") from error


def _running_cluster() -> str | None:
    """The cluster of `ray start`, unless only its stale address file is left."""
    from ray._private.services import get_ray_address_from_environment

    address = get_ray_address_from_environment(None, None)  # type: ignore[arg-type]
    return address if address and _answers(address) else None


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


@contextlib.contextmanager
def _joined(address: Any) -> Iterator[None]:
    import ray

    if "://" in address:
        raise RayvecError(
            f"{address} is a URL, and a run's driver must be on the cluster. "
            "Use `rayvec submit --address http://HEAD:8265 -- train ...`."
        )
    if address != "auto" and not _answers(address):
        raise RayvecError(
            f"No Ray cluster answers at {address}. Give its head's HOST:PORT, "
            "or pass --address local to train on this machine."
        )
    try:
        _init(address=address)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise RayvecError(f"Cannot connect to Ray at {address}: {error}") from error
    try:
        yield
    finally:
        _shutdown()


@contextlib.contextmanager
def _private() -> Iterator[None]:
    from ray._private import node, ray_constants

    me = psutil.Process()
    others, started = set(me.children(recursive=True)), False
    with contextlib.ExitStack() as stack:
        stack.enter_context(_environment(_PRIVATE))
        stack.enter_context(replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
        try:
            if threading.current_thread() is threading.main_thread():
                _start_private()
            else:  # Linux ends Ray's processes with the thread that started them
                stack.enter_context(ThreadPoolExecutor(1)).submit(_start_private).result()
            started = True
            with no_data_actors():
                yield
        finally:
            if not started:
                time.sleep(0.5)  # a process that was only just forked does not yet look like Ray's
            # Ray's own shutdown waits on each process in turn, and misses those of a broken start.
            mine = [p for p in me.children(recursive=True) if p not in others and _is_rays(p)]
            try:
                with replaced(node.Node, "kill_all_processes", lambda *_, **__: _end(mine)):
                    _shutdown()
            finally:
                _end(mine)


def _start_private() -> None:
    with fewer_processes(), sigterm_blocked():
        _init(address="local", include_dashboard=False, num_cpus=_usable_cpus())


def _is_rays(process: psutil.Process) -> bool:
    """Whether Ray started it, and not another thread of the user's program."""
    import ray

    with contextlib.suppress(psutil.Error):
        command = process.cmdline()
        folder = os.path.dirname(ray.__file__)
        return any(part.startswith(("ray::", folder)) for part in command[:3])
    return False


def _end(roots: list[psutil.Process]) -> None:
    """Kills these and their descendants, halting each first so that it starts no more."""
    processes, coming = set(), list(roots)
    while coming:
        if (process := coming.pop()) not in processes:
            processes.add(process)
            with contextlib.suppress(psutil.Error):
                process.suspend()
                coming += process.children()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.ppid() == os.getpid():
                process.wait(5)


def _usable_cpus() -> int | None:
    """The CPUs that this process may use. Ray heeds a container's limit, but not taskset's."""
    from ray._private.utils import get_num_cpus

    if not hasattr(os, "sched_getaffinity"):
        return None
    return max(1, min(len(os.sched_getaffinity(0)), int(get_num_cpus())))


def _init(**options: Any) -> None:
    import ray

    with handlers_kept(), warnings.catch_warnings(), _stderr_held():
        warnings.simplefilter("ignore")
        ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)


def _shutdown() -> None:
    import ray

    with _stderr_held():
        ray.shutdown()


@contextlib.contextmanager
def _without_chatter() -> Iterator[None]:
    """Keeps Ray Data's messages off the terminal. They still go to Ray's log folder."""
    import ray.data  # noqa: F401 (the import sets up the handlers)

    loggers = [logging.getLogger(name) for name in ("ray", "ray.data", "ray.data.exceptions")]
    consoles = {
        h for logger in loggers for h in logger.handlers if isinstance(h, logging.StreamHandler)
    }
    with contextlib.ExitStack() as stack:
        for handler in consoles:
            stack.enter_context(replaced(handler, "level", logging.CRITICAL))
        yield


@contextlib.contextmanager
def _stderr_held() -> Iterator[None]:
    """Holds back what Ray's C++ code writes to standard error, unless the step fails.

    Processes that start meanwhile inherit the held file, and so stay off the terminal too.
    """
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception as error:
            held.seek(0)
            error.add_note(held.read().decode(errors="replace"))
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    original = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in original.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
