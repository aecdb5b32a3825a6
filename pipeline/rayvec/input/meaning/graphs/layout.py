"""Plain text with an edge on each line: edge lists, NetworkX's with their data, and Matrix Market.

A file's first lines give its `LineLayout`, so that every part of it is read alike.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.bytes import OpenFile
from rayvec.input.bytes.compression import suffix_of
from rayvec.input.bytes.decoding import Text
from rayvec.input.meaning.base import NUMBER, has_numbers, is_repeated_below
from rayvec.input.meaning.graphs.ends import other_forms
from rayvec.input.meaning.graphs.lines import REMARK, SPACED_REMARK, SampleLine, filled_lines
from rayvec.input.meaning.graphs.names import is_usual_header, telling_pair
from rayvec.input.tables.cells import column_type
from rayvec.input.tables.dialect import has_row_names
from rayvec.input.tables.labels import ColumnLabel, find_column
from rayvec.input.tables.nested import lengths_of
from rayvec.options.sections import InputOptions
from rayvec.store.account import Account
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array, list_offsets

_MOST_FIELDS = 2**16
_DATA = r"\s+\{(['\"}].*)"  # NetworkX ends a line with a dictionary
_BANNER = re.compile(r"%+ ?MatrixMarket\b(.*)", re.IGNORECASE)


def is_matrix_market(head: bytes) -> bool:
    return bool(_BANNER.match(head.decode(errors="ignore").lstrip("\ufeff")))


@dataclass(frozen=True)
class LineLayout:
    """How a file's lines are written."""

    label: str
    rows: Sequence[list[str]]  # the first edges' fields, without NetworkX's data
    names: Sequence[str]
    above: SampleLine | None = None  # the last line above the edges: a header, or a matrix's sizes
    has_tabs: bool = False  # between its fields, so that names may hold spaces
    data: str = ""  # NetworkX's dictionaries of the first edges
    entries: int | None = None  # if the file declares how many it has
    sizes: tuple[int, int] | None = None  # if it is a matrix
    is_symmetric: bool = False  # whether only one half of that is written

    @classmethod
    def of(cls, lines: Sequence[SampleLine], file: OpenFile) -> LineLayout:
        """Works it out from the first lines, of which one at least is no comment."""
        data, label = [line for line in lines if not line.is_comment], file.label
        if (banner := _BANNER.match(lines[0].text)) or suffix_of(label) == ".mtx":
            return cls._of_matrix(banner[1].lower().split() if banner else [], data, label)
        if (
            data[0].text.isdecimal() and data[1:] and len(data[1].text.split()) == 3
        ):  # OpenKE's count
            return replace(cls.of(data[1:], file), above=data[0], entries=int(data[0].text))
        found = [re.split(_DATA, line.text, maxsplit=1) for line in data]
        rows, has_tabs = _split([parts[0] for parts in found])
        dictionaries = "".join(parts[1] for parts in found if parts[1:])
        layout = cls(label, rows, _positions(len(rows[0])), None, has_tabs, dictionaries)
        if data[0].text[0] == '"' and rows[0][-1].count('"') != 1 and not has_tabs:
            raise RayvecError(f"{label} has its names in quotes. Pass --separator ' '.")
        header = [""] * has_row_names(rows) + rows[0]
        if file.options.no_header or not _is_header(header, rows[1:], file.options):
            return layout
        return replace(layout, names=header, rows=rows[1:], above=data[0])

    @classmethod
    def _of_matrix(cls, banner: list[str], data: Sequence[SampleLine], label: str) -> LineLayout:
        sizes, *rows = (line.text.split(None, _MOST_FIELDS) for line in data)
        if "array" in banner or len(sizes) != 3 or not all(map(str.isdecimal, sizes)):
            raise RayvecError(
                f"{label} is no sparse matrix in Matrix Market's format: line {data[0].number:,} "
                "should hold its numbers of rows, columns and entries. Save it as one, as "
                "`scipy.io.mmwrite` does with a `coo_array`; or give a list of edges another name."
            )
        return cls(
            label,
            rows,
            _positions(len(rows[0]) if rows else 2),
            above=data[0],
            entries=int(sizes[2]),
            sizes=(int(sizes[0]), int(sizes[1])),
            is_symmetric=bool({"symmetric", "hermitian"} & {*banner}),
        )

    @property
    def schema(self) -> pa.Schema:
        """The columns, with the types that their first fields look like."""
        columns = itertools.zip_longest(*self.rows, [""] * len(self.names), fillvalue="")
        return pa.schema(zip(self.names, map(column_type, columns), strict=False))

    def check_rows(self, lines: Sequence[SampleLine]) -> None:
        """Refuses first lines that differ in their fields. They are the last of `lines`."""
        data = [line for line in lines if not line.is_comment][-len(self.rows) :]
        has_commas = all(row[0][-1] in ",;" for row in self.rows)
        for line, row in zip(data, self.rows, strict=False):
            if len(row) != len(self.names) or len(row) < 2 or has_commas:
                raise self.no_edge(f"line {line.number:,}", row)

    def no_edge(self, place: str, fields: list[str]) -> RayvecError:
        cure = (
            "Every line needs the same number of fields, with tabs between them if names hold "
            "spaces."
        )
        if any(re.search("[,;|]|::", field) for field in fields[:1]):
            cure = "If commas separate its nodes, pass --input-format csv; or name the --separator."
        elif self.sizes is None and len(set(map(len, self.rows))) > 1:
            cure += other_forms(self.rows)
        line = shown(" ".join(fields[:20]))
        return RayvecError(f"In {self.label}, {place} is not an edge: {line}. {cure}")

    def fields_of(self, chunk: Text, account: Account, weight: Sequence[int]) -> Fields:
        """Splits a chunk's lines, without comments and whatever stands above the edges.

        A line may lack a last field whose number is in `weight`, for which there is a better
        message.
        """
        remark = SPACED_REMARK if self.has_tabs else REMARK
        lines, label = filled_lines(chunk, account, self.above, remark, self.sizes is None)
        dictionaries = lines
        if b"{" in chunk.data:
            lines = pc.replace_substring_regex(lines, _DATA, "")
        if self.has_tabs and b" " in chunk.data:  # a line without tabs is parted by its spaces
            tabbed = pc.replace_substring_regex(lines, r"\s+", "\t")
            lines = pc.if_else(pc.match_substring(lines, "\t"), lines, tabbed)
            lines = pc.replace_substring_regex(lines, r" *\t *", "\t")
        at_spaces = pc.ascii_split_whitespace if chunk.data.isascii() else pc.utf8_split_whitespace
        lists = pc.split_pattern(lines, "\t") if self.has_tabs else at_spaces(lines)
        lacking = len(self.names) - lengths_of(lists)
        is_wrong = (lacking < 0) | (lacking > (len(self.names) - 1 in weight))
        for at in np.flatnonzero(is_wrong)[:1].tolist():
            raise self.no_edge(label.row(at), lists[at].values[:20].to_pylist())
        return Fields(lists.flatten(), list_offsets(lists), dictionaries, label)


@dataclass(frozen=True)
class Fields:
    """The fields of some lines, one line after another."""

    values: pa.Array
    starts: Array  # of each line's
    lines: pa.Array
    label: ColumnLabel

    def column(self, at: int) -> pa.Array:
        return self.values.take(pa.array(self.starts[:-1] + at, mask=np.diff(self.starts) <= at))


def _positions(count: int) -> list[str]:
    return [str(number + 1) for number in range(count)]


def _split(lines: Sequence[str]) -> tuple[list[list[str]], bool]:
    """Returns the lines' fields, and whether only tabs part those."""
    words = [re.sub(REMARK, r"\1", line).split(None, _MOST_FIELDS) for line in lines]
    lines = [re.sub(SPACED_REMARK, r"\1", line) for line in lines]
    cells = [[cell.strip() for cell in line.split("\t", _MOST_FIELDS)] for line in lines]
    if not all(row[1:] and row[1] for row in cells):
        return words, False
    # In `a b<tab>0.5`, the tab only sets the numbers apart. The nodes then show as such.
    rows = words[1:] or words
    if (
        cells != words
        and len(set(map(len, words))) == 1
        and len(words[0]) > 1
        and all(NUMBER.fullmatch(field) for row in rows for field in row[2:])
    ):
        firsts, seconds = ({row[end] for row in rows} for end in (0, 1))
        has_fractions = any(re.fullmatch(r"\d*[.,]\d+", row[1]) for row in cells)
        if firsts & seconds or has_fractions or all(map(str.isdecimal, firsts | seconds)):
            return words, False
    return cells, True


def _is_header(first: list[str], rows: Sequence[list[str]], options: InputOptions) -> bool:
    """Whether the first line has names: those of the options, usual ones, or any over numbers."""
    if not rows or len(first) != len(rows[0]) or any(map(NUMBER.fullmatch, first)):
        return False
    if is_repeated_below(first, rows):
        return False
    asked = filter(None, [*(options.edge_columns or "").split(","), options.weight])
    if any(find_column(first, name) for name in asked) or has_numbers(rows):
        return True
    # Nodes may be called node1 and node2 as well, but then others are called alike.
    shapes = {re.sub(r"\d+", "0", cell) for row in rows for cell in row[:2]}
    are_words = min(map(len, first[:2])) > 2
    is_usual = is_usual_header(first[:2]) or (are_words and telling_pair(first))
    return bool(is_usual) and not any(re.sub(r"\d+", "0", name) in shapes for name in first[:2])
