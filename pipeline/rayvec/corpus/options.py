"""The settings that decide what a corpus's tokens and vocabulary are."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from rayvec_workers.errors import RayvecError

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
    """A function is recorded by its name and a digest of its source; its code is never stored."""
    if isinstance(tokenizer, str):
        return tokenizer
    named = tokenizer if hasattr(tokenizer, "__qualname__") else type(tokenizer)
    try:
        digest = ":" + hashlib.sha256(inspect.getsource(named).encode()).hexdigest()[:8]
    except (OSError, TypeError):
        digest = ""
    return f"python:{named.__qualname__}{digest}"
