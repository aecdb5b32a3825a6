"""Naming a table's columns and rows: finding a column, and telling users where a value is."""

from __future__ import annotations

import bisect
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import pyarrow as pa

from rayvec_workers.errors import shown

RowName: TypeAlias = Callable[[int], str]  # of a batch's row, as "line 7"
UNCONVERTIBLE = (pa.ArrowException, OverflowError, UnicodeError)
_TYPE = re.compile(r":(?:token|float)(_seq)?$")
_MOST_LISTED = 20


def find_column(names: Sequence[str], wanted: str) -> str | None:
    """Returns the column of that name, or else the only one whose name differs in case alone, or by
    a type such as RecBole's `:token`."""
    if wanted in names:
        return wanted
    alike = {name for name in names if _folded(name) == _folded(wanted)}
    return alike.pop() if len(alike) == 1 else None


def _folded(name: str) -> str:
    return _TYPE.sub("", unicodedata.normalize("NFC", name.strip().casefold()))


def index_columns(schema: pa.Schema) -> list[str]:
    """Returns the columns that were a frame's index."""
    names = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in names if isinstance(name, str)]


def is_sequence(name: str) -> bool:
    """Whether a column's name says, as in RecBole's files, that spaces part each cell's values."""
    return bool((found := _TYPE.search(name)) and found[1])


def listed(names: Iterable[str]) -> str:
    """Lists the first columns for a message."""
    first = list(itertools.islice(names, _MOST_LISTED + 1))
    return ", ".join(first[:_MOST_LISTED]) + " and more" * (len(first) > _MOST_LISTED)


def rows_after(count: int) -> RowName:
    return lambda at: f"row {count + at + 1:,}"


@dataclass(frozen=True)
class ColumnLabel:
    """What messages call a column, and each of its rows."""

    column: str | None
    source: str
    row: RowName = rows_after(0)  # noqa: RUF009 (a function)

    def __str__(self) -> str:
        return (
            self.source if self.column is None else f"column {shown(self.column)} of {self.source}"
        )

    def cell(self, at: int) -> str:
        """Names one cell, with a capital letter to start a sentence."""
        name = self.row(at)
        return f"{name[0].upper()}{name[1:]} of {self}"

    def by(self, row_of: Callable[[int], int]) -> ColumnLabel:
        """Returns the label for values taken from this column, where value i is from row_of(i)."""
        return ColumnLabel(self.column, self.source, lambda at: self.row(int(row_of(at))))


def first_failure(count: int, convert: Callable[[slice], object]) -> int:
    """Finds the index of the first value that `convert` rejects. It is called on prefixes."""

    def fails(last: int) -> bool:
        try:
            convert(slice(0, last + 1))
        except UNCONVERTIBLE:
            return True
        return False

    return bisect.bisect(range(count), False, key=fails)
