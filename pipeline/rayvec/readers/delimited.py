"""CSV and TSV as spreadsheets save them: any separator, and perhaps a title above the header."""

from __future__ import annotations

import ast
import csv
import functools
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rayvec.options import InputOptions
from rayvec.readers.columns import choose_columns, read_rows
from rayvec.readers.decoding import MAX_LINE_BYTES, Text
from rayvec.readers.edges import is_an_edge, is_usual_header, warn_of_header
from rayvec.readers.memory import lists_to_arrow
from rayvec.readers.reading import InputBatch, Reading
from rayvec.store.account import Account
from rayvec_workers.errors import RayvecError, shown

_SAMPLE_LINES = 200
_BATCH_ROWS, _BATCH_CHARACTERS = 2**16, 2**23
_LIST = re.compile(r"""\[\s*((['"\d-]|null|None|.*,).*)?\]""", re.DOTALL)
_NULLS = ("", "NULL", "null", "\\N")  # as databases write them, among events and lists
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")


@dataclass(frozen=True)
class _Dialect:
    separator: str
    quoted: bool
    header: int  # the number of rows above it
    names: list[str]
    rows: list[list[str]]  # a sample of those below it
    title: list[str]

    @property
    def regularity(self) -> float:
        return sum(len(row) == len(self.names) for row in self.rows) / max(1, len(self.rows))


def read_delimited(
    kind: str, chunks: Iterable[Text], label: str, reading: Reading
) -> Iterator[InputBatch]:
    options, account = reading.options, reading.account
    csv.field_size_limit(MAX_LINE_BYTES)
    lines = _lines(chunks)
    if options.edges:
        lines = ("\n" if line.startswith(("#", "%")) else line for line in lines)
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    if not any(line.strip() for line in sample):
        return
    dialect = _find_dialect(sample, label, kind, options)
    reader = _reader(itertools.chain(sample, lines), dialect.separator, dialect.quoted)
    # With no rows to tell the columns apart, either the file has none or the first is broken.
    if not dialect.rows and not (options.column or options.edges):
        if next(_batches(reader, dialect, [0], label, account), None):
            raise RayvecError(
                f"Cannot tell the columns of {label} apart. Choose one with --column."
            )
        return
    if dialect.title:
        account.warn(f"{label}: skipped {shown(dialect.title[0])}, above the header.")
    kinds = [
        _kind([row[k] for row in dialect.rows if k < len(row)]) for k in range(len(dialect.names))
    ]
    names = choose_columns(pa.schema(zip(dialect.names, kinds, strict=True)), label, reading)
    places = [dialect.names.index(name) for name in names]

    if options.edges and not (names[0].isdecimal() or is_usual_header(names[:2])):
        warn_of_header(names[:2], [row[:3] for row in dialect.rows], label, account)

    for rows, numbers in _batches(reader, dialect, places, label, account):
        cells = [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]
        where = f"column {shown(names[0])} of {label}"
        if options.group_by or options.edges:
            cells = [_exact_integers(pc.utf8_trim_whitespace(column)) for column in cells]
        else:
            for at in (
                at for at, place in enumerate(places) if kinds[place] == pa.list_(pa.string())
            ):
                cells[at] = lists_to_arrow([_list_cell(row[at], where) for row in rows], where)
        line = functools.partial(_line, numbers)
        yield from read_rows(pa.record_batch(cells, names), label, reading, names[0], line)


def _line(numbers: Sequence[int], at: int) -> str:
    return f"line {numbers[at]:,}"


def _lines(chunks: Iterable[Text]) -> Iterator[str]:
    held = ""  # a chunk ends just before a line end
    for chunk in chunks:
        text = held + chunk.data.decode().removeprefix("\ufeff")
        lines = io.StringIO(text, newline="").readlines()
        held = lines.pop() if lines and not text.endswith(("\n", "\r")) else ""
        yield from lines


def _reader(lines: Iterable[str], separator: str, quoted: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True
    )


def _batches(
    reader: Any, dialect: _Dialect, places: Sequence[int], label: str, account: Account
) -> Iterator[tuple[list[list[str]], list[int]]]:
    """Some rows' cells at these places, and the rows' line numbers."""
    rows, numbers, size, width = [], [], 0, len(dialect.names)
    tabs, line, warned = dialect.separator == "\t", 0, False
    try:
        for row in itertools.islice(reader, dialect.header + 1, None):
            if len(row) != width:
                if _blank(row):
                    account.empty_lines += 1
                    continue
                if len(row) <= max(places) or not _blank(row[width:]):
                    raise csv.Error(f"it has {len(row)} fields, and the header has {width}")
                if len(row) < width and not warned:
                    warned = True
                    account.warn(
                        f"{label}: line {reader.line_num:,} has fewer fields than the header. "
                        "If a line break split a field there, quote that field."
                    )
            if tabs and reader.line_num > line + 1 and _has_swallowed_rows(row):
                raise csv.Error("a quote before it joins several rows into one")
            numbers.append(line := reader.line_num)
            rows.append([row[place] for place in places])
            size += len(row[places[0]])
            if len(rows) == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
                yield rows, numbers
                rows, numbers, size = [], [], 0
    except csv.Error as error:
        other = (
            "quotes mean nothing here, pass --input-format tsv-unquoted"
            if tabs
            else "this is plain text, pass --input-format text"
        )
        raise RayvecError(
            f"Cannot read line {reader.line_num:,} of {label} as fields separated by "
            f"{dialect.separator!r}: {error}. Quote the fields that hold separators or quotes; "
            f"or, if {other}."
        ) from error
    if rows:
        yield rows, numbers


def _blank(row: Sequence[str]) -> bool:
    return not any(cell.strip() for cell in row)


def _find_dialect(sample: list[str], label: str, kind: str, options: InputOptions) -> _Dialect:
    usual = "," if kind == "csv" else "\t"
    declared = re.fullmatch(r'"?sep=(.)"?\s*', sample[0])  # Excel's first line
    separators = [declared[1]] if declared else list(dict.fromkeys(usual + ",;\t|"))
    named = set(options.columns)
    dialects = [
        _dialect(sample, separator, options, bool(declared), kind != "tsv-unquoted")
        for separator in separators
    ]
    dialect = max(
        dialects,
        key=lambda it: (named <= set(it.names), len(it.names) > 1 and it.regularity > 0.9),
    )
    if options.edges and not options.no_header and is_an_edge(dialect.names, dialect.rows, label):
        headless = replace(options, no_header=True)
        return _dialect(sample, dialect.separator, headless, bool(declared), dialect.quoted)
    if options.edges or options.no_header:
        return dialect
    prose = [name for name in dialect.names if len(name.split()) > 3 or _NUMBER.fullmatch(name)]
    if len(dialect.names) == 1 and len(dialect.names[0].split()) > 1:
        prose = dialect.names
    if prose and not named:
        raise RayvecError(
            f"{label} seems to have no header: {shown(prose[0])} stands where a column's name "
            "should. Name the column with --column, or pass --no-header or --input-format text."
        )
    return dialect


def _has_swallowed_rows(row: Sequence[str]) -> bool:
    """Whether a stray quote in a TSV has made the rows after it part of one cell."""
    return any("\t" in cell and ("\n" in cell or "\r" in cell) for cell in row)


def _dialect(
    sample: list[str], separator: str, options: InputOptions, declared: bool, quoted: bool
) -> _Dialect:
    named = set(options.columns)
    rows: list[list[str]] = []
    reader = _reader([*sample, ""], separator, quoted)
    try:
        rows.extend(reader)
        stray_quotes = any(map(_has_swallowed_rows, rows))
    except csv.Error:  # unless the sample merely ends inside a quoted field
        stray_quotes = len(sample) < _SAMPLE_LINES or reader.line_num <= len(sample)
    if separator == "\t" and stray_quotes:
        quoted, rows = False, list(_reader(sample, separator, False))
    filled = [
        (number, [cell.strip() for cell in row])
        for number, row in enumerate(rows)
        if not _blank(row) and not (declared and number == 0)
    ]
    if not filled:
        return _Dialect(separator, quoted, 0, [], [], [])
    if options.no_header:
        names = [str(number + 1) for number in range(len(filled[0][1]))]
        return _Dialect(separator, quoted, filled[0][0] - 1, names, [it for _, it in filled], [])
    usual_cells = Counter(sum(map(bool, row)) for _, row in reversed(filled)).most_common(1)[0][0]
    by_name = (at for at, (_, row) in enumerate(filled) if named and named <= set(row))
    # A title fills fewer cells than a row of data does; pandas leaves the first name empty.
    by_shape = (
        at
        for at, (_, row) in enumerate(filled)
        if sum(map(bool, row)) + (not row[0]) >= usual_cells
    )
    at = next(itertools.chain(by_name, by_shape))
    title = [next(filter(None, row)) for _, row in filled[:at]]
    return _Dialect(separator, quoted, *filled[at], [row for _, row in filled[at + 1 :]], title)


def _kind(cells: Sequence[str]) -> pa.DataType:
    cells = [cell for cell in cells if cell not in _NULLS]
    if not cells:
        return pa.null()
    if all(_NUMBER.fullmatch(cell) for cell in cells):
        return pa.int64()
    lists = sum(bool(_LIST.fullmatch(cell)) for cell in cells)
    return pa.list_(pa.string()) if lists >= len(cells) / 2 else pa.string()


def _parse_list(cell: str) -> list[Any] | None:
    """A list as JSON or Python writes it."""
    if cell.startswith("[") and cell.endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            try:
                value = parse(cell)
            except (ValueError, SyntaxError, RecursionError, MemoryError):
                continue
            # Python would glue the items of NumPy's ['a' 'b'] into one.
            if isinstance(value, list) and (parse is json.loads or repr(value) == cell):
                return value
    return None


def _list_cell(cell: str, where: str) -> list[Any] | None:
    cell = cell.strip()
    items = _parse_list(cell)
    if items is None and cell not in _NULLS:
        raise RayvecError(
            f'The {where} holds lists, but {shown(cell)} is not one. Write it as JSON: ["a", "b"].'
        )
    return items


def _exact_integers(cells: pa.Array) -> pa.Array:
    """Makes the cells int64, if that loses nothing: 007 stays text."""
    cells = pc.if_else(pc.is_in(cells, pa.array(_NULLS)), None, cells)
    try:
        numbers = cells.cast(pa.int64())
    except pa.ArrowInvalid:
        return cells
    return numbers if numbers.cast(pa.string()).equals(cells) else cells
