"""Ending the process: Ctrl-C and SIGTERM.

Python lets only the main thread set handlers; elsewhere these do nothing.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# Set when Ray has lost its head and cannot be shut down. Python would then crash as it exits.
RAY_IS_STUCK = threading.Event()


@contextlib.contextmanager
def handlers_kept() -> Iterator[None]:
    """Puts the handlers back afterwards: `ray.init` replaces that of SIGTERM."""
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                if handler is not None:
                    signal.signal(number, handler)


@contextlib.contextmanager
def handled_by(handler: Callable[[], None]) -> Iterator[None]:
    with handlers_kept():
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                signal.signal(number, lambda *_: handler())
        yield


@contextlib.contextmanager
def interrupt_kept() -> Iterator[None]:
    """Raises again what Ctrl-C raised meanwhile. Parts of `ray.init` catch everything and go on,
    although the signal has also ended some of Ray's processes."""
    before: Any = signal.getsignal(signal.SIGINT)
    raised = list[BaseException]()

    def handler(*arguments: Any) -> None:
        try:
            before(*arguments)
        except BaseException as error:
            raised.append(error)
            raise

    with handlers_kept():
        if callable(before) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)
        yield
    if raised:
        raise raised[0]


@contextlib.contextmanager
def sigterm_blocked() -> Iterator[None]:
    """Blocks SIGTERM, also in the processes that start meanwhile. So when `timeout` or a scheduler
    signals the whole group, the actors live on until the driver has its checkpoint."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def interrupt() -> None:
    raise KeyboardInterrupt


class StopRequest:
    """A handler for work that can stop in good order: only a second signal interrupts it."""

    def __init__(self) -> None:
        self.asked = False

    def __call__(self) -> None:
        if self.asked:
            interrupt()
        self.asked = True
