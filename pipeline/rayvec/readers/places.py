"""Places in a table: finding a column by its name, and the row of a value that Arrow refused."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import pyarrow as pa

from rayvec_workers.errors import shown

RowName: TypeAlias = Callable[[int], str]  # of a batch's row, as "line 7"
UNCONVERTIBLE = (pa.ArrowException, OverflowError, UnicodeError)


def find_column(names: Sequence[str], wanted: str) -> str | None:
    """The name as it is given; or else in another case, if only one fits."""
    alike = {name for name in names if name.strip().casefold() == wanted.strip().casefold()}
    return wanted if wanted in names else alike.pop() if len(alike) == 1 else None


def rows_after(count: int) -> RowName:
    return lambda at: f"row {count + at + 1:,}"


@dataclass(frozen=True)
class Place:
    """Where some values are from."""

    column: str | None
    source: str
    row: RowName = rows_after(0)  # noqa: RUF009 (a function)

    def __str__(self) -> str:
        return (
            self.source if self.column is None else f"column {shown(self.column)} of {self.source}"
        )

    def cell(self, at: int) -> str:
        """To start a sentence with."""
        name = self.row(at)
        return f"{name[0].upper()}{name[1:]} of {self}"

    def by(self, row_of: Callable[[int], int]) -> Place:
        """For other values, of which number i is from row_of(i) of these."""
        return Place(self.column, self.source, lambda at: self.row(int(row_of(at))))


def first_failure(count: int, convert: Callable[[slice], object]) -> int:
    """The first of so many values that `convert` fails on, when given those before it too."""

    def fails(last: int) -> bool:
        try:
            convert(slice(0, last + 1))
        except UNCONVERTIBLE:
            return True
        return False

    return bisect.bisect(range(count), False, key=fails)
