"""Numba's `njit`, with a disk cache that notices a change in any of this package's files."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy"}


@functools.cache
def _fingerprint() -> str:
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def compiled(function: Function) -> Function:
    """Compiles on first use, releases the GIL, and caches the result for the next process."""
    # Numba names a cache entry after the function, and watches only the function's own file.
    function.__qualname__ += "_" + _fingerprint()
    dispatcher = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # no folder to write to: compile each time
        dispatcher.enable_caching()
    return dispatcher


def inlined(function: Function) -> Function:
    """A helper that exists only inside compiled functions."""
    return numba.njit(inline="always", **_OPTIONS)(function)


def readonly(array: Any) -> Any:
    """Numba compiles anew for read-only arrays, such as Arrow's; so inputs are always passed so."""
    view = array.view()
    view.flags.writeable = False
    return view
