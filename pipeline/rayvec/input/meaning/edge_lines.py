"""Plain text with an edge on each line: edge lists, NetworkX's with their data, and Matrix Market.

A file's first lines give its `LineLayout`, so that every part of it is read alike.
"""

from __future__ import annotations

import functools
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.bytes import OpenFile
from rayvec.input.bytes.compression import suffix_of
from rayvec.input.bytes.decoding import BETWEEN_ROWS, Text, lines_of
from rayvec.input.findings import TwoKinds
from rayvec.input.meaning.base import NUMBER, is_repeated_below
from rayvec.input.meaning.edge_ends import is_usual_header, other_forms, telling_pair
from rayvec.input.tables.labels import ColumnLabel, find_column
from rayvec.input.tables.nested import lengths_of
from rayvec.options.sections import InputOptions
from rayvec.store.account import Account
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array, list_offsets

_SAMPLE_LINES, _SAMPLE_CHARACTERS, _MOST_FIELDS = 200, 2**20, 2**16
_LIKE_AN_EDGE = r"^[#%][\pL\d_][^\s:]*\s+\S+(\s+[\d.]+)?$"
_COMMENT, _REMARK = r"^[#%].*", r"^(\S+\s+\S+.*?)\s+#.*"
_DATA = r"\s+\{(['\"}].*)"  # NetworkX ends a line with a dictionary
_BANNER = re.compile(r"%+ ?MatrixMarket\b(.*)", re.IGNORECASE)
_OTHER_FORMATS = {
    "XML, such as GraphML or GEXF": r"<(\?xml|graphml|gexf)\b",
    "GML": r'graph( ?\[|$)|Creator "',
    "DOT": r"(strict )?(di)?graph\b.*\{",
    "Pajek's format": r"(?i:\*(vertices|network)\b)",
    "the DIMACS format": r"p (edge|sp|col|max|min) \d+ \d+$",
}


class Line(NamedTuple):
    number: int
    text: str
    end: int  # an offset in the file that it ends before


def first_lines(file: OpenFile) -> tuple[list[Line], Iterator[Text]]:
    """Returns the file's first lines that are not blank, and then this task's chunks."""
    chunks = file.chunks(BETWEEN_ROWS)
    if (start := file.beginning(BETWEEN_ROWS)) is None:
        start, chunks = itertools.tee(chunks)
    lines, count, size = list[Line](), 0, 0
    for chunk in start:
        texts = io.StringIO(chunk.data.decode(), newline=None)
        for number, line in enumerate(texts, chunk.lines_before() + 1):
            if text := line.strip().lstrip("\ufeff").strip():
                lines.append(Line(number, text, chunk.offset + len(chunk.data)))
                count, size = count + (text[0] not in "#%"), size + len(text)
            if count == _SAMPLE_LINES or (size > _SAMPLE_CHARACTERS and count > 1):
                return _of_a_known_format(lines, file.label), chunks
    return _of_a_known_format(lines, file.label), chunks


def _of_a_known_format(lines: list[Line], label: str) -> list[Line]:
    if lines and re.match(r'\{\s*"|\["|\[\d+,', lines[0].text):
        raise RayvecError(
            f"{label} is JSON, and its name does not say so. Pass --input-format jsonl."
        )
    for title, pattern in _OTHER_FORMATS.items():
        if any(re.match(pattern, line.text) for line in lines):
            raise RayvecError(
                f"{label} is in {title}, which rayvec does not read. Save it as a list of edges, "
                "as `networkx.write_edgelist` does."
            )
    return lines


def is_matrix_market(head: bytes) -> bool:
    return bool(_BANNER.match(head.decode(errors="ignore").lstrip("\ufeff")))


@dataclass(frozen=True)
class LineLayout:
    """How a file's lines are written."""

    label: str
    rows: Sequence[list[str]]  # the first edges' fields, without NetworkX's data
    names: Sequence[str]
    above: Line | None = None  # the last line above the edges: a header, or a matrix's sizes
    has_tabs: bool = False  # between its fields, so that names may hold spaces
    has_spaced_names: bool = False
    data: str = ""  # NetworkX's dictionaries of the first edges
    has_ends_first: bool = False  # as its format says
    two_kinds: TwoKinds | None = None
    entries: int | None = None  # of a matrix
    is_symmetric: bool = False  # whether it is a matrix of which only one half is written

    @classmethod
    def of(cls, lines: Sequence[Line], file: OpenFile) -> LineLayout:
        """Works it out from the first lines, of which one at least is no comment."""
        data = [line for line in lines if line.text[0] not in "#%"]
        if (banner := _BANNER.match(lines[0].text)) or suffix_of(file.label) == ".mtx":
            return cls._of_matrix(banner[1].lower().split() if banner else [], data, file.label)
        found = [re.split(_DATA, line.text, maxsplit=1) for line in data]
        texts, dictionaries = [parts[0] for parts in found], "".join(p[1] for p in found if p[1:])
        rows = [re.sub(_REMARK, r"\1", text).split(None, _MOST_FIELDS) for text in texts]
        cells = [[cell.strip() for cell in text.split("\t", _MOST_FIELDS)] for text in texts]
        is_tabbed = all(row[1:] and row[1] for row in cells) and len(set(map(len, cells))) == 1
        # In `a b<tab>0.5`, the tab only sets the numbers apart.
        ends_in_numbers = len(set(map(len, rows))) == 1 and all(
            NUMBER.fullmatch(field) for row in rows[1:] or rows for field in row[2:]
        )
        has_spaced_names = is_tabbed and cells != rows and not ends_in_numbers
        has_tabs, rows = has_spaced_names or cells == rows, cells if has_spaced_names else rows
        layout = cls(
            file.label, rows, (), None, has_tabs and is_tabbed, has_spaced_names, dictionaries
        )
        return layout._headed(lines[: lines.index(data[0])], data[0], file.options)

    def _headed(self, comments: Sequence[Line], first: Line, options: InputOptions) -> LineLayout:
        """Fills in the columns' names, and what KONECT's first line declares."""
        rows, names = self.rows, [str(number + 1) for number in range(len(self.rows[0]))]
        if first.text[0] == '"' and rows[0][-1].count('"') != 1 and not self.has_tabs:
            raise RayvecError(f"{self.label} has its names in quotes. Pass --separator ' '.")
        if not options.no_header and _is_header(rows[0], rows[1:], options):
            return replace(self, names=rows[0], rows=rows[1:], above=first)
        remarked = [line.text.lstrip("#%").split() for line in comments]
        if remarked and len(remarked[-1]) == len(names) and is_usual_header(remarked[-1][:2]):
            names = remarked[-1]
        declared = comments[0].text[0] == "%" and remarked[0][:1] if comments else None
        two_kinds = TwoKinds(f"{self.label} says that its graph is bipartite", True)
        return replace(
            self,
            names=names,
            has_ends_first=declared in (["sym"], ["asym"], ["bip"]),
            two_kinds=two_kinds if declared == ["bip"] else None,
        )

    @classmethod
    def _of_matrix(cls, banner: list[str], data: Sequence[Line], label: str) -> LineLayout:
        sizes, *rows = (line.text.split(None, _MOST_FIELDS) for line in data)
        if "array" in banner or len(sizes) != 3 or not all(map(str.isdecimal, sizes)):
            raise RayvecError(
                f"{label} is no sparse matrix in Matrix Market's format: line {data[0].number:,} "
                "should hold its numbers of rows, columns and entries. Save it as one, as "
                "`scipy.io.mmwrite` does with a `coo_array`; or give a list of edges another name."
            )
        shape = f"{label} is a matrix of {int(sizes[0]):,} by {int(sizes[1]):,}"
        return cls(
            label,
            rows,
            [str(number + 1) for number in range(len(rows[0]) if rows else 2)],
            above=data[0],
            has_ends_first=True,
            two_kinds=TwoKinds(shape, True) if sizes[0] != sizes[1] else None,
            entries=int(sizes[2]),
            is_symmetric=bool({"symmetric", "hermitian"} & {*banner}),
        )

    def check_rows(self, lines: Sequence[Line]) -> None:
        """Refuses first lines that differ in their fields. They are the last of `lines`."""
        data = [line for line in lines if line.text[0] not in "#%"][-len(self.rows) :]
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
        elif self.entries is None and len(set(map(len, self.rows))) > 1:
            cure += other_forms(self.rows)
        line = shown(" ".join(fields[:20]))
        return RayvecError(f"In {self.label}, {place} is not an edge: {line}. {cure}")

    def fields_of(self, chunk: Text, account: Account, weight: Sequence[str]) -> Fields:
        """Splits a chunk's lines, without comments and whatever stands above the edges.

        A line may lack a last field that is the `weight`, for which there is a better message.
        """
        lines, label = filled_lines(
            chunk, account, self.above, not self.has_spaced_names, self.entries is None
        )
        dictionaries = lines
        if b"{" in chunk.data:
            lines = pc.replace_substring_regex(lines, _DATA, "")
        if self.has_tabs and b" " in chunk.data:  # a line without tabs is parted by its spaces
            tabbed = pc.replace_substring_regex(lines, r"\s+", "\t")
            lines = pc.if_else(pc.match_substring(lines, "\t"), lines, tabbed)
            lines = pc.replace_substring_regex(lines, r" *\t *", "\t")
        lists = pc.split_pattern(lines, "\t") if self.has_tabs else pc.utf8_split_whitespace(lines)
        lacking = len(self.names) - lengths_of(lists)
        for at in np.flatnonzero((lacking < 0) | (lacking > (self.names[-1] in weight)))[
            :1
        ].tolist():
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

    def data(self, key: str) -> pa.Array:
        """Returns a value from each line's dictionary, or null where that has none."""
        pattern = (
            rf"""[{{,]\s*['"]{re.escape(key)}['"]:\s*(?:np\.\w+\()?['"]?(?P<value>[^,)}}'"]*)"""
        )
        return pc.struct_field(pc.extract_regex(self.lines, pattern), [0])


def _is_header(first: list[str], rows: Sequence[list[str]], options: InputOptions) -> bool:
    """Whether the first line has names: those of the options, usual ones, or any over numbers."""
    if not rows or len(first) != len(rows[0]) or any(map(NUMBER.fullmatch, first)):
        return False
    if is_repeated_below(first, rows):
        return False
    asked = [*(options.edge_columns or "").split(","), options.weight or ""]
    columns = zip(*rows, strict=False)
    if any(find_column(first, name) for name in asked) or any(
        all(map(NUMBER.fullmatch, c)) for c in columns
    ):
        return True
    # Nodes may be called node1 and node2 as well, but then others are called alike.
    stems = {name.rstrip("0123456789") for name in first[:2]}
    is_usual = is_usual_header(first[:2]) or (telling_pair(first) and min(map(len, stems)) > 2)
    return bool(is_usual) and not any(
        cell.startswith((*stems,)) for row in rows for cell in row[:2]
    )


def filled_lines(
    chunk: Text,
    account: Account,
    above: Line | None = None,
    has_remarks: bool = True,
    may_have_signs: bool = True,
) -> tuple[pa.Array, ColumnLabel]:
    """Returns the chunk's lines that are neither blank nor comments, and come after `above`.

    With `has_remarks` a comment may end a line, and with `may_have_signs` a node may begin as one.
    """
    lines = pc.utf8_trim_whitespace(lines_of(chunk))
    if not chunk.data.isascii():
        lines = pc.utf8_ltrim_whitespace(pc.utf8_ltrim(lines, "\ufeff"))
    if b"#" in chunk.data or b"%" in chunk.data:
        if may_have_signs:
            _check_comments(lines, chunk.label)
        lines = pc.replace_substring_regex(
            lines, f"{_COMMENT}|{_REMARK if has_remarks else '^()$'}", r"\1"
        )
    is_filled = pc.binary_length(lines).to_numpy() > 0
    account.empty_lines += len(lines) - 1 - int(is_filled.sum())  # the last line is open
    if above and chunk.offset < above.end:
        is_filled[: max(0, above.number - chunk.lines_before())] = False
    row_name = functools.partial(_line_name, chunk, np.flatnonzero(is_filled) + 1)
    return lines.filter(is_filled), ColumnLabel(None, chunk.label, row_name)


def _line_name(chunk: Text, numbers: Array, at: int) -> str:
    return f"line {chunk.lines_before() + numbers[at]:,}"


def _check_comments(lines: pa.Array, label: str) -> None:
    for line in lines.filter(pc.match_substring_regex(lines, _LIKE_AN_EDGE)).to_pylist():
        names = line[1:].split()[:2]
        if all(map(str.isdecimal, names)) or is_usual_header(names):  # these were put aside
            continue
        separator = "tab" if "\t" in line else "' '"
        raise RayvecError(
            f"In {label}, {shown(line)} may be a comment or an edge. If it is a comment, put "
            f"a space after its {line[0]}. If nodes begin with that sign, pass --separator "
            f"{separator}, and --no-header if there is none."
        )
