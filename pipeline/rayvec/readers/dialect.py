"""How a CSV or TSV is written, from its first lines: its separator, its quoting and its header."""

from __future__ import annotations

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rayvec.readers.columns import BASKETS
from rayvec.readers.edges import NUMBER, is_data
from rayvec.readers.places import find_column
from rayvec.readers.reading import Reading
from rayvec_workers.errors import RayvecError, shown

STAND_IN = "\x1f"  # for a separator of several bytes, which neither parser takes


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool
    lines: int = 0  # above the first row of data
    names: Sequence[str] = ()
    rows: Sequence[list[str]] = ()  # a sample of the data
    title: Sequence[str] = ()
    has_header: bool = False

    @property
    def regularity(self) -> float:
        width = len(self.names)
        return sum(len(it) >= width and not any(it[width:]) for it in self.rows) / max(
            1, len(self.rows)
        )

    def reader(self, lines: Iterable[str]) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=self.separator, quoting=quoting, strict=True, skipinitialspace=True
        )


def find_dialect(sample: str, is_all: bool, label: str, kind: str, reading: Reading) -> Dialect:
    options, lines = reading.options, io.StringIO(sample).readlines()
    separators = dict.fromkeys(("," if kind == "csv" else "\t") + ",;\t|")
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):  # Excel's first line
        separators, lines[0] = dict.fromkeys(declared[1]), "\n"
    if given := options.separator:
        own = given if len(given.encode()) == 1 else STAND_IN
        separators = dict.fromkeys([own, *(separators if reading.takes_whole_tables else ())])

    def best(has_header: bool) -> Dialect:
        tried = (Dialect(it, kind != "tsv-unquoted") for it in separators)
        return max(
            (_read(it, lines, is_all, options.columns, has_header) for it in tried),
            key=lambda it: (
                _has(it.names, options.columns),
                len(it.names) > 1 and it.regularity > 0.9,
            ),
        )

    dialect = best(not options.no_header)
    if options.edges or reading.takes_whole_tables:
        is_bare = not options.no_header and is_data(dialect.names, dialect.rows, label, options)
        return best(False) if is_bare else dialect
    if options.columns:
        return dialect
    if dialect.regularity < 0.6 and (dialect.rows or dialect.title):
        raise RayvecError(f"The rows of {label} have different numbers of fields. {BASKETS}")
    most = 3 if dialect.names[1:] else 1  # words in a name
    for name in () if options.no_header else dialect.names:
        if len(name.split()) > most or NUMBER.fullmatch(name):
            raise RayvecError(
                f"{label} seems to have no header: {shown(name)} stands where a column's name "
                f"should. Name the column with --column, or pass --no-header. {BASKETS}"
            )
    return dialect


def _has(names: Sequence[str], wanted: Sequence[str]) -> int:
    return sum(find_column(names, name) is not None for name in wanted)


def has_swallowed_rows(row: Sequence[str]) -> bool:
    """Whether a stray quote in a TSV has made the rows after it part of one cell."""
    return any("\t" in cell and "\n" in cell for cell in row)


def _read(
    dialect: Dialect, lines: list[str], is_all: bool, wanted: Sequence[str], has_header: bool
) -> Dialect:
    reader, rows, ended = dialect.reader([*lines, ""]), list[Any](), False
    with contextlib.suppress(csv.Error):
        rows.extend((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        ended = True
    is_sound = ended or (not is_all and reader.line_num > len(lines))  # it may end inside a cell
    is_sound = is_sound and not any(has_swallowed_rows(row) for _, row in rows)
    if dialect.separator == "\t" and dialect.quoted and not is_sound:
        return _read(replace(dialect, quoted=False), lines, is_all, wanted, has_header)
    ends, rows = [end for end, row in rows if any(row)], [row for _, row in rows if any(row)]
    if not rows or not has_header:
        names = [str(number + 1) for number in range(len(rows[0]) if rows else 0)]
        return replace(
            dialect, lines=ends[0] - 1 if rows and lines[0] == "\n" else 0, names=names, rows=rows
        )
    # A title fills fewer cells than a row of data does; pandas leaves the first name empty.
    usual = Counter(sum(map(bool, row)) for row in reversed(rows)).most_common(1)[0][0]
    named = [at for at, row in enumerate(rows) if wanted and _has(row, wanted) == len(wanted)]
    full = [at for at, row in enumerate(rows) if sum(map(bool, row)) + (not row[0]) >= usual]
    at = (named or full)[0]
    title = [next(filter(None, row)) for row in rows[:at]]
    dialect = replace(dialect, lines=ends[at], has_header=True)
    return replace(dialect, names=rows[at], rows=rows[at + 1 :], title=title)
