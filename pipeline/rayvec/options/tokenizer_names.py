"""The name under which a run records a tokenizer. A user's own function is never stored."""

import contextlib
import functools
import hashlib
import inspect
import re
from typing import Any


def tokenizer_name(tokenizer: Any) -> Any:
    """Returns a built-in one's own name, or `python:NAME:DIGEST` for a function."""
    if isinstance(tokenizer, str):
        return tokenizer
    named = tokenizer if hasattr(tokenizer, "__qualname__") else type(tokenizer)
    return (
        f"python:{named.__qualname__}:{hashlib.sha256(_traits(tokenizer).encode()).hexdigest()[:8]}"
    )


def _traits(value: Any, depth: int = 3) -> str:
    """Returns what tells one function from another: its source, and the constants that are bound to
    it."""
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    if isinstance(value, str | bytes | int | float):
        return repr(value)
    if not depth:
        return ""
    parts: list[Any] = []
    if isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, tuple(value.keywords.items())]
    elif callable(value):
        with contextlib.suppress(OSError, TypeError):
            parts.append(inspect.getsource(value if inspect.isroutine(value) else type(value)))
        parts += [
            getattr(value, name, None) for name in ("__qualname__", "__self__", "__defaults__")
        ]
        if inspect.isfunction(value):
            with contextlib.suppress(ValueError):
                bound = inspect.getclosurevars(value)
                parts += [*bound.nonlocals.values(), *bound.globals.values()]
    return "".join(_traits(part, depth - 1) for part in parts)
