"""How a CSV or TSV is written, from its first lines: its separator, its quoting and its header."""

from __future__ import annotations

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rayvec.input.tables.labels import find_column

STAND_IN = "\x1f"  # for a separator of several bytes, which neither parser takes
_DECIMAL_CELL = re.compile(r"[;\t|] *-?\d+,\d+")


@dataclass(frozen=True)
class Dialect:
    """How a CSV or TSV is written, with its header and its first rows."""

    separator: str
    quoted: bool
    lines: int = 0  # above the first row of data
    names: Sequence[str] = ()
    rows: Sequence[list[str]] = ()  # a sample of the data
    title: Sequence[str] = ()
    has_header: bool = False

    @property
    def regularity(self) -> float:
        """The share of the sampled rows that have as many cells as the header."""
        width = len(self.names)
        regular = sum(len(row) >= width and not any(row[width:]) for row in self.rows)
        return regular / max(1, len(self.rows))

    def reader(self, lines: Iterable[str]) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=self.separator, quoting=quoting, strict=True, skipinitialspace=True
        )


def _count_among(names: Sequence[str], wanted: Sequence[str]) -> int:
    return sum(find_column(names, name) is not None for name in wanted)


def has_row_names(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the rows below the first are numbered in a column that it lacks, as R writes them."""
    numbered = enumerate(rows[1:], 1)
    return (
        len(rows) > 1
        and len(rows[0]) > 1
        and all(
            len(row) == len(rows[0]) + 1 and row[0] == str(number) and row[-1]
            for number, row in numbered
        )
    )


def has_swallowed_rows(row: Sequence[str]) -> bool:
    """Whether a stray quote in a TSV has made the rows after it part of one cell."""
    return any("\t" in cell and "\n" in cell for cell in row)


def separators_to_try(
    kind: str, lines: list[str], given: str | None, or_any: bool, needs_columns: bool
) -> list[str]:
    """Lists them, the likeliest first. Excel's line `sep=;` names one, and is blanked.

    A `given` one that the lines lack is another file's, if this one `needs_columns`.
    """
    separators = ("," if kind == "csv" else "\t") + ",;\t|"
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):
        separators, lines[0] = declared[1], "\n"
    if given:
        given = given if len(given.encode()) == 1 else STAND_IN
        or_any = or_any or (needs_columns and not any(given in line for line in lines))
        separators = given + separators * or_any
    used = (mark for mark in separators if any(mark in line for line in lines))
    return list(dict.fromkeys([separators[0], *used]))


@dataclass(frozen=True)
class Sample:
    """A table's first lines."""

    lines: list[str]
    is_whole_file: bool
    named: Sequence[str]  # columns that the header should have

    def best_of(self, dialects: Sequence[Dialect], has_header: bool) -> Dialect:
        """Returns the dialect that finds the named columns, or else the first with regular rows.

        Commas within cells can make regular rows too. They lose if they are all decimal commas, or
        if they leave the header over as a title.
        """
        are_decimal = not any("," in _DECIMAL_CELL.sub("", line) for line in self.lines)

        def merit(dialect: Dialect) -> tuple[int, bool, bool]:
            is_regular = len(dialect.names) > 1 and dialect.regularity > 0.9
            is_doubtful = dialect.title or (are_decimal and dialect.separator == ",")
            return (
                _count_among(dialect.names, self.named),
                is_regular,
                is_regular and not is_doubtful,
            )

        return max((self._read(dialect, has_header) for dialect in dialects), key=merit)

    def _read(self, dialect: Dialect, has_header: bool) -> Dialect:
        """Fills in the dialect's header and first rows."""
        lines, named = self.lines, self.named
        reader, rows, is_sound = dialect.reader([*lines, ""]), list[Any](), False
        with contextlib.suppress(csv.Error):
            rows.extend((reader.line_num, [cell.strip() for cell in row]) for row in reader)
            is_sound = True
        is_sound |= not self.is_whole_file and reader.line_num > len(lines)  # cut inside a cell
        is_sound &= not any(has_swallowed_rows(row) for _, row in rows)
        if dialect.separator == "\t" and dialect.quoted and not is_sound:
            return self._read(replace(dialect, quoted=False), has_header)
        ends, rows = [end for end, row in rows if any(row)], [row for _, row in rows if any(row)]
        if not rows or not has_header:
            names = [str(number + 1) for number in range(len(rows[0]) if rows else 0)]
            skipped = ends[0] - 1 if rows and lines[0] == "\n" else 0
            return replace(dialect, lines=skipped, names=names, rows=rows)
        rows[0] = [""] * has_row_names(rows) + rows[0]
        # A title fills fewer cells than a row of data does; pandas leaves the first name empty.
        usual = Counter(sum(map(bool, row)) for row in reversed(rows)).most_common(1)[0][0]
        fitting = [at for at, row in enumerate(rows) if 0 < _count_among(row, named) == len(named)]
        full = [at for at, row in enumerate(rows) if sum(map(bool, row)) + (not row[0]) >= usual]
        at = (fitting or full)[0]
        title = [next(filter(None, row)) for row in rows[:at]]
        dialect = replace(dialect, lines=ends[at], has_header=True)
        return replace(dialect, names=rows[at], rows=rows[at + 1 :], title=title)
