"""Tables of any format, as Arrow batches. This layer stands between `bytes` and `meaning`.

A format's reader gets an open file and a `TableConsumer`, and yields `TableRows`. It does not know
what the rows stand for. Each module in `formats/` lists the formats that it reads in `FORMATS`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from rayvec.input.bytes import OpenFile
from rayvec.input.findings import Findings
from rayvec.input.tables.dialect import Dialect
from rayvec.input.tables.labels import RowName


@dataclass(frozen=True)
class TableRows:
    """Consecutive rows of a table, with the columns that were wanted, in that order."""

    batch: pa.RecordBatch
    source: str  # what messages call the table
    row_name: RowName  # names a row of the batch in messages, as "line 7"
    # A CSV has no types, so all its cells are text. These are the types that they look like.
    looks_like: Sequence[pa.DataType] | None = None


class TableConsumer(Protocol):
    """Whoever wants a table's rows. A reader asks it which columns to read."""

    findings: Findings  # where the reader notes counts and warnings
    skips_comments: bool  # whether lines that start with # or % may be comments
    tries_any_separator: bool  # whether --separator is only the first to try
    # Whether it wants every cell as text. Sparse rows then come as one column of maps, from the
    # names on the way to a cell, joined by `nested.STEP`, to the cell.
    takes_all_cells: bool

    @property
    def named(self) -> list[str]:
        """The columns that the user named, and that the file must have."""

    @property
    def reads_only_named(self) -> bool:
        """Whether it has no use for other columns than those."""

    @property
    def needs_columns(self) -> bool:
        """Whether a table of one column cannot be meant."""

    def choose(self, schema: pa.Schema, where: str) -> list[int]:
        """Returns the numbers of the columns to read, or raises if the table has none that fit."""

    def has_header(self, dialect: Dialect, label: str) -> bool:
        """Confirms or rejects the header row that was found in a CSV."""

    def fields_of(self, value: Any, where: str) -> dict[str, Any]:
        """Names the fields of a row that has no names, such as a bare list in JSON Lines."""


@dataclass(frozen=True)
class Format:
    """A format of tables: how a file of it is known, and the function that reads it."""

    name: str  # as --input-format takes it
    title: str  # for messages
    read: Callable[[OpenFile, TableConsumer], Iterator[TableRows]]
    suffixes: tuple[str, ...] = ()
    magic: bytes | None = None  # the first bytes of a binary format
    rows_span_lines: bool = False  # whether a row may hold line breaks, as a quoted cell does
