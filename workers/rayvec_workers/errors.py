"""The errors that users can mend, and the one channel for warnings."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import itertools
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any


class RayvecError(Exception):
    """Something wrong with the input, the settings or the cluster; the message says the cure."""

    def __init__(self, message: str = "") -> None:
        super().__init__(printable(message))  # it may hold a file's name, or a token


class DivergedError(RayvecError):
    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "Training diverged: the vectors grew without bound, and were not saved. "
            "Train again with a smaller --lr."
        )


class UntrainedError(DivergedError):
    """Training had nothing to learn from. As after divergence, its rows are worth nothing."""


class UnfitDeviceError(RayvecError):
    """The device cannot be used, or has too little memory."""


class OutageError(RayvecError):
    """Storage failed in a way that may pass by itself."""


class StorageTimeoutError(RayvecError):
    """Storage did not come back, or get room, within the time limit."""


class MissingFileError(RayvecError):
    """A file that was to be read is not there."""


class UnwritableError(RayvecError):
    """Storage refused a write."""


class DiskFullError(UnwritableError):
    """The disk, or the user's quota on it, has no room."""


class DamagedFileError(RayvecError):
    @classmethod
    def at(cls, path: object, reason: object) -> DamagedFileError:
        return cls(f"{path} is damaged ({reason}). Restore it from a copy.")


class DamagedCheckpointError(RayvecError):
    @classmethod
    def at(cls, path: object, reason: str) -> DamagedCheckpointError:
        return cls(
            f"The checkpoint file {path} is damaged ({reason}), so it was not loaded. "
            "Restore it from a copy, or remove the run's work/checkpoint folder to train afresh."
        )


def printable(text: object) -> str:
    """Users' text for a terminal or a page: control characters are spelled out, not obeyed."""
    joiners = "\u200c\u200d"
    return "".join(
        c if c.isprintable() or c in joiners else c.encode("unicode_escape").decode()
        for c in str(text)
    )


def shown(text: object, limit: int = 60) -> str:
    """Users' text as it may stand in a message: quoted, cut short, control characters escaped."""
    if isinstance(text, str | bytes) and len(text) > limit:
        return f"{text[:limit]!r}..."
    return repr(text)


def _warn_in_python(text: str) -> None:
    """Raises a Python warning, at the line of the user's program that called rayvec."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    ours = itertools.takewhile(lambda name: name.startswith(("rayvec", "contextlib")), modules)
    warnings.warn(text, stacklevel=1 + sum(1 for _ in ours))


@dataclass(frozen=True)
class Warner:
    """Words a warning for whoever called, and shows it."""

    show: Callable[[str], None] = _warn_in_python
    reword: Callable[[str], str] = str

    def __call__(self, text: str) -> None:
        self.show(printable(self.reword(text)))


# A new thread starts with the default. One that warns is handed its starter's `WARNER.get()`.
WARNER = ContextVar("warner", default=Warner())  # noqa: B039 (it is frozen)


def warn(text: str) -> None:
    """Tells the user of something that may be wrong, and goes on."""
    WARNER.get()(text)


@contextlib.contextmanager
def warning_with(**changes: Any) -> Iterator[None]:
    """Changes fields of this thread's `Warner` for the length of a `with` block."""
    token = WARNER.set(replace(WARNER.get(), **changes))
    try:
        yield
    finally:
        WARNER.reset(token)


def needed(module: str, purpose: str = "This") -> Any:
    """Imports a module of an optional package, or tells the user to install that."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise RayvecError(
            f"{purpose} needs {package}. Install it with `pip install {package}`."
        ) from error
