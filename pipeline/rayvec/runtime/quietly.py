"""Starting and ending Ray without a trace on the terminal or in the program's own settings."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from rayvec.signals import interrupt_kept


def init_ray(**options: Any) -> Any:
    import ray

    with interrupt_kept(), warnings.catch_warnings(), _stderr_held():
        warnings.simplefilter("ignore")
        return ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)


def shut_ray_down() -> None:
    import ray

    with _stderr_held():
        ray.shutdown()


@contextlib.contextmanager
def without_chatter() -> Iterator[None]:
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
def without_raw_errors() -> Iterator[None]:
    """Keeps what the head says of dead nodes and workers off standard output, where Ray prints it
    even without `log_to_driver`. A run says in its own words what it has lost."""
    from ray._private import worker

    with contextlib.ExitStack() as stack:
        if hasattr(worker, name := "_worker_logs_enabled"):
            stack.enter_context(replaced(worker, name, False))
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
def environment(values: Mapping[str, str]) -> Iterator[None]:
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


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
