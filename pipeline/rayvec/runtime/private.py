"""A private Ray: it is one program's own, talks to no other host, and leaves nothing behind."""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from rayvec.runtime.machine import usable_cpus
from rayvec.runtime.quietly import environment, init_ray, replaced, shut_ray_down
from rayvec.signals import sigterm_blocked
from rayvec_workers.errors import RayvecError

_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this makes the address loopback
    "OPENBLAS_NUM_THREADS": "1",
}
# Ray has no option for these, so its own names are replaced: each with what Ray would do otherwise.
_REPLACEMENTS: dict[str, tuple[Any, str]] = {
    # It holds the variable above as it was when Ray was imported.
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER": (
        False,
        "listen on this machine's outward address",
    ),
    # Even with the dashboard and usage statistics off, this starts a process for the latter.
    "ray._private.node:Node.start_api_server": (
        lambda *_, **__: None,
        "ask cloud metadata addresses where it runs",
    ),
}


@contextlib.contextmanager
def private_ray(has_failed: Callable[[], bool]) -> Iterator[None]:
    """Runs a Ray meanwhile. Its folder of logs stays only if the work `has_failed`."""
    me = psutil.Process()
    others, folder = set(me.children(recursive=True)), None
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment(_VARIABLES))
        stack.enter_context(_kept_on_this_machine())
        try:
            if threading.current_thread() is threading.main_thread():
                folder = _start()
            else:  # Linux ends Ray's processes with the thread that started them
                folder = stack.enter_context(ThreadPoolExecutor(1)).submit(_start).result()
            yield
        finally:
            if not folder:
                time.sleep(0.5)  # a process that was only just forked does not yet look like Ray's
            # Ray's own shutdown misses the processes of a broken start.
            mine = [p for p in me.children(recursive=True) if p not in others and _is_rays(p)]
            try:
                # It also waits a second for each process, as they ignore SIGTERM. These can go now.
                _end([process for process in mine if _is_monitor(process)])
                shut_ray_down()
            finally:
                _end(mine)
    if not has_failed():
        _remove(folder)


@contextlib.contextmanager
def _kept_on_this_machine() -> Iterator[None]:
    import ray

    with contextlib.ExitStack() as stack:
        for target, (value, otherwise) in _REPLACEMENTS.items():
            module, _, path = target.partition(":")
            *owners, name = path.split(".")
            try:
                owner = importlib.import_module(module)
                for step in owners:
                    owner = getattr(owner, step)
                stack.enter_context(replaced(owner, name, value))
            except (ImportError, AttributeError) as error:
                raise RayvecError(
                    f"Ray {ray.__version__} has no {path}, so a private Ray might {otherwise}, "
                    "and none was started. To run without Ray, pass --address none; or start a "
                    "cluster yourself, and give its --address."
                ) from error
        yield


def _start() -> Path:
    with sigterm_blocked():
        context = init_ray(address="local", include_dashboard=False, num_cpus=usable_cpus())
    return Path(context.address_info["session_dir"])


def _remove(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if (latest := folder.with_name("session_latest")).readlink() == folder:
            latest.unlink()
    shutil.rmtree(folder, ignore_errors=True)


def _is_rays(process: psutil.Process) -> bool:
    """Whether Ray started it, and not another thread of the user's program."""
    import ray

    with contextlib.suppress(psutil.Error):
        command = process.cmdline()
        folder = os.path.dirname(ray.__file__)
        return any(part.startswith(("ray::", folder)) for part in command[:3])
    return False


def _is_monitor(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(part.endswith("monitor.py") for part in process.cmdline()[:3])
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
