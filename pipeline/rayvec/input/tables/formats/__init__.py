"""The formats of tables. Every module here is found by itself, and lists its `FORMATS`."""

from __future__ import annotations

import functools
import importlib
import itertools
import pkgutil

from rayvec.input.bytes.compression import suffix_of
from rayvec.input.tables import Format


@functools.cache
def table_formats() -> dict[str, Format]:
    modules = pkgutil.iter_modules(__path__, f"{__name__}.")
    listed = (importlib.import_module(module.name).FORMATS for module in modules)
    return {format.name: format for format in itertools.chain(*listed)}


def format_of(name: str, head: bytes = b"") -> Format | None:
    """Returns the format that a file's first bytes show, or else its name; None if neither does."""
    formats, suffix = table_formats().values(), suffix_of(name)
    by_content = (format for format in formats if format.magic and head.startswith(format.magic))
    by_name = (format for format in formats if suffix in format.suffixes)
    return next(itertools.chain(by_content, by_name), None)
