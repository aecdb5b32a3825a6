"""The settings that decide what a corpus's tokens and vocabulary are."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, TypeAlias

from rayvec_workers.errors import RayvecError

if TYPE_CHECKING:
    from rayvec.config import Config

Tokenizer: TypeAlias = str | Callable[[str], Iterable[str]]


@dataclass(frozen=True)
class CorpusOptions:
    input_format: str = "auto"
    column: str | None = None
    group_by: str | None = None
    order_by: str | None = None
    encoding: str = "utf-8"
    encoding_errors: str = "strict"
    tokenizer: Tokenizer = "whitespace"
    lowercase: bool = False
    min_count: int = 5
    max_vocab: int | None = None
    phrases: int = 0
    phrase_threshold: float = 100.0
    phrase_min_count: int = 5

    @classmethod
    def of(cls, config: Config) -> CorpusOptions:
        return cls(**{field.name: getattr(config, field.name) for field in fields(cls)})

    @classmethod
    def from_record(
        cls, settings: Mapping[str, Any], tokenizer: Tokenizer | None = None
    ) -> CorpusOptions:
        """`tokenizer` stands in for the user's own function, which a record only names."""
        values = {f.name: settings[f.name] for f in fields(cls) if f.name in settings}
        if values.get("tokenizer", "").startswith("python:"):
            if not callable(tokenizer):
                raise RayvecError(
                    f"The corpus was split by your own tokenizer ({values['tokenizer']}), "
                    "which rayvec does not store. Pass it again, from Python."
                )
            values["tokenizer"] = tokenizer
        return cls(**values)

    def recorded(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return values | {"tokenizer": tokenizer_name(self.tokenizer)}


def tokenizer_name(tokenizer: Tokenizer) -> str:
    """A function is recorded by its name and a digest; its code is never stored."""
    if isinstance(tokenizer, str):
        return tokenizer
    named = tokenizer if hasattr(tokenizer, "__qualname__") else type(tokenizer)
    return (
        f"python:{named.__qualname__}:{hashlib.sha256(_traits(tokenizer).encode()).hexdigest()[:8]}"
    )


def _traits(value: Any, depth: int = 3) -> str:
    """What tells one function from another: its source, and the constants that are bound to it."""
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
