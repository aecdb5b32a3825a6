"""Waiting, for a limited time, until storage is back or has room."""

from __future__ import annotations

import contextlib
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextvars import ContextVar
from typing import TypeVar

from rayvec_workers.errors import (
    RayvecError,
    StorageTimeoutError,
    shown,
    warn,
    warning_with,
)

Result = TypeVar("Result")

VARIABLE, DEFAULT_SECONDS = "RAYVEC_STORAGE_SECONDS", 600
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 15.0

_waits = ContextVar("waits", default=True)
_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


def limit_seconds() -> float:
    """Returns how long to wait for storage. Every process needs it, so it is in the environment."""
    text = os.environ.get(VARIABLE) or str(DEFAULT_SECONDS)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise RayvecError(f"{VARIABLE} must be a number of seconds, not {shown(text)}.")


def retry(kind: type[RayvecError], operation: Callable[[], Result]) -> Result:
    """Repeats `operation` while it raises `kind`, with growing pauses, up to the time limit.

    The last error is of another kind, so that an enclosing `retry` does not wait again.
    """
    limit, deadline, pause = limit_seconds(), None, _FIRST_PAUSE
    cancelled = _cancelled.get()
    while True:
        raise_if_cancelled()
        try:
            return operation()
        except kind as error:
            if not _waits.get():
                raise
            if deadline is None:
                deadline = time.monotonic() + limit
                warn(f"{error} Trying again for up to {limit:g} s.")
            if (left := deadline - time.monotonic()) <= 0:
                raise StorageTimeoutError(
                    f"{error} Gave up after {limit:g} s ({VARIABLE}). "
                    "When that is mended, run the same command again."
                ) from error
        sleep = cancelled.wait if cancelled else time.sleep
        sleep(min(left, pause * random.uniform(0.5, 1)))  # so that workers do not act as one
        pause = min(2 * pause, _LONGEST_PAUSE)


@contextlib.contextmanager
def best_effort() -> Iterator[None]:
    """Runs a clean-up that does not wait for storage, and ends in silence on an error."""
    token = _waits.set(False)
    try:
        with contextlib.suppress(RayvecError):
            yield
    finally:
        _waits.reset(token)


@contextlib.contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    """Makes a task's next use of storage raise once the event is set, as a thread cannot be killed.

    Like a task on Ray, it waits for storage in silence.
    """
    token = _cancelled.set(event)
    try:
        with warning_with(show=lambda _: None):
            yield
    finally:
        _cancelled.reset(token)


def raise_if_cancelled() -> None:
    """Ends a cancelled task that may go long without using storage. A clean-up is never ended."""
    if (event := _cancelled.get()) and event.is_set() and _waits.get():
        raise CancelledError
