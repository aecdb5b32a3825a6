"""Numba's `njit`, with a disk cache that notices a change in any file that it compiles from."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core import cgutils
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy"}
# Compiled code may use functions and constants from these files alone.
_SOURCES = ("compiled.py", "records.py", "rows.py", "method/*.py", "kernels/cpu/*.py")


def sources() -> list[Path]:
    return sorted(file for pattern in _SOURCES for file in Path(__file__).parent.glob(pattern))


@functools.cache
def fingerprint() -> str:
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sources()))
    return digest.hexdigest()[:12]


def compiled(function: Function) -> Function:
    """Compiles on first use, releases the GIL, and caches the result for the next process."""
    # Numba names a cache entry after the function, and watches only the function's own file.
    function.__qualname__ += "_" + fingerprint()
    dispatcher = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # no folder to write to: compile each time
        dispatcher.enable_caching()
    return dispatcher


def inlined(function: Function) -> Function:
    """Marks a helper that exists only inside compiled functions."""
    return numba.njit(inline="always", **_OPTIONS)(function)


def readonly(array: Any) -> Any:
    """Returns a read-only view. Inputs all pass as such, or Numba would compile again for
    Arrow's."""
    view = array.view()
    view.flags.writeable = False
    return view


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.inttoptr(given[0], cgutils.voidptr_t)

    return numba.types.voidptr(address), lower


@inlined
def array_at(address: int, shape: Any, dtype: Any) -> Any:
    """Returns the contiguous array at an address. Its owner must outlive it."""
    return numba.carray(_pointer(address), shape, dtype)
