"""CSV and TSV. Arrow parses a chunk whose rows are regular, and Python's reader any other."""

from __future__ import annotations

import csv
import functools
import io
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rayvec.input.bytes import FileRange, OpenFile
from rayvec.input.bytes.decoding import BETWEEN_ROWS, MAX_ROW_BYTES, Text, as_string
from rayvec.input.findings import Findings
from rayvec.input.tables import Format, TableConsumer, TableRows
from rayvec.input.tables.cells import MARKERS, column_type
from rayvec.input.tables.dialect import (
    STAND_IN,
    Dialect,
    Sample,
    has_swallowed_rows,
    separators_to_try,
)
from rayvec.options.sections import InputOptions
from rayvec_workers.errors import RayvecError, shown

_SAMPLE_LINES, _SAMPLE_BYTES, _LEAST_LINES = 200, 2**21, 10
_BATCH_ROWS, _BATCH_CHARACTERS = 2**16, 2**23

_TOTAL = re.compile(rb'\n"?(Grand )?(Total|TOTAL|Sum)s?"?[,;\t][-\d.,;\t" ]*\s*$')

Cells = tuple[list[pa.Array], Callable[[int], str]]  # some columns, and what to call a row of them


def read_delimited(kind: str, file: OpenFile, consumer: TableConsumer) -> Iterator[TableRows]:
    """Finds a table's dialect from its first lines, and then yields its rows as text."""
    csv.field_size_limit(MAX_ROW_BYTES)
    options, label = file.options, file.label
    texts = first = _whole_lines(file.chunks(BETWEEN_ROWS), options, consumer.skips_comments)
    if beginning := file.beginning(BETWEEN_ROWS):
        first = _whole_lines(beginning, options, consumer.skips_comments)
    head, lines, is_whole_file = _sampled(first)
    if not any(map(str.strip, lines)):
        if head.strip() or any(data.strip() for data in texts):
            raise RayvecError(f"{label} starts with {_SAMPLE_LINES} empty lines. Remove them.")
        return
    separators = separators_to_try(
        kind, lines, options.separator, consumer.tries_any_separator, consumer.needs_columns
    )
    candidates = [Dialect(separator, kind != "tsv-unquoted") for separator in separators]
    sample = Sample(lines, is_whole_file, consumer.named)
    dialect = sample.best_of(candidates, has_header=not options.no_header)
    if consumer.has_header(dialect, label) != dialect.has_header:
        dialect = sample.best_of(candidates, has_header=False)
    if not (isinstance(file, FileRange) and file.span.start):
        *above, data = (head if first is texts else next(texts)).split(b"\n", dialect.lines)
        if len(above) < dialect.lines:
            raise RayvecError(f"The header of {label} does not end within its first part.")
        texts = itertools.chain([data], texts)
    parser = _CellParser(texts, dialect, label, consumer.findings, dialect.lines)
    if not dialect.rows and not consumer.named:  # there is no row, or the first is broken
        for _ in parser.cells():
            raise RayvecError(f"Cannot tell the columns of {label} apart. Name one with --column.")
        return
    if dialect.title:
        consumer.findings.warn(f"{label}: skipped {shown(dialect.title[0])}, above the header.")

    columns = itertools.zip_longest(*dialect.rows, [""] * len(dialect.names), fillvalue="")
    schema = pa.schema(zip(dialect.names, map(column_type, columns), strict=False))
    parser.numbers = consumer.choose(schema, label)
    if units := _units_row(dialect):
        consumer.findings.warn(
            f"{label} has {shown(units)} between its header and its numbers, and that was read as "
            "a "
            "row. If it gives units, remove it."
        )
    chosen = pa.schema(map(schema.field, parser.numbers))
    for cells, row_name in parser.cells():
        if dialect.separator == STAND_IN:
            cells = [pc.replace_substring(column, STAND_IN, options.separator) for column in cells]
        yield TableRows(pa.record_batch(cells, chosen.names), label, row_name, chosen.types)


def _units_row(dialect: Dialect) -> str:
    """Returns the first row, if it has no digit, and yet some column has only numbers below it."""
    first, *rows = dialect.rows if dialect.has_header and dialect.rows[3:] else [[]]
    has_text_over_numbers = any(
        (column_type([cell]), column_type(below)) == (pa.string(), pa.int64())
        and cell not in MARKERS
        for cell, *below in zip(first[:20], *rows, strict=False)
    )
    text = " ".join(first[:20])
    return text if has_text_over_numbers and not re.search(r"\d", text) else ""


def _sampled(texts: Iterator[bytes]) -> tuple[bytes, list[str], bool]:
    """Returns the text that it took, the first lines of that, and whether those are all."""
    taken, lines, size = list[bytes](), list[str](), 0
    for data in texts:
        taken.append(data)
        for line in io.BytesIO(data):
            if len(lines) == _SAMPLE_LINES or (size > _SAMPLE_BYTES and lines[_LEAST_LINES:]):
                return b"".join(taken), lines, False
            lines.append(line.decode())
            size += len(line)
    return b"".join(taken), lines, True


def _whole_lines(
    chunks: Iterable[Text], options: InputOptions, skips_comments: bool
) -> Iterator[bytes]:
    """Yields the chunks with LF after every line, a one-byte separator, and quotes doubled."""
    has_backslashes = False
    for chunk in chunks:
        data = chunk.data if chunk.data.isascii() else chunk.data.replace("\ufeff".encode(), b"")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if chunk.offset:  # a chunk is cut just before a line end
            data = data.removeprefix(b"\n")
        data += b"" if chunk.is_last else b"\n"
        if options.separator and options.separator.encode()[1:]:
            data = data.replace(options.separator.encode(), STAND_IN.encode())
        if skips_comments and (b"#" in data or b"%" in data):
            data = _without_comments(chunk, data, options.separator)
        if b'\\"' in data and options.input_format != "tsv-unquoted":  # as Spark escapes a quote
            doubled = re.sub(rb'(\\+)"', _doubled, data)
            has_backslashes = has_backslashes or (_is_sound(doubled) and not _is_sound(data))
            data = doubled if has_backslashes else data
        yield data


def _without_comments(chunk: Text, data: bytes, separator: str | None) -> bytes:
    """Empties the lines that are comments. A cell may begin with # or % too, so a line is a comment
    only if it cannot be a row; or if it stands above all rows, and has a space after its sign."""
    if separator == " ":
        return re.sub(rb"(?m)^[#%]+(?: .*|\S*)$", b"", data)
    marks = re.escape(f",;|\t{STAND_IN}{(separator or '')[:1]}").encode()
    data = re.sub(rb"(?m)^[#%%][^%b\n]*$" % marks, b"", data)
    if not chunk.offset and (top := re.match(rb"(?:(?:[#%]+ .*)?\n)+", data)):
        rest, cells = data[top.end() :], re.compile(rb"[^%b\n]+" % marks)
        values = set(cells.findall(rest[: 2**20]))
        lines = (
            line if values & set(cells.findall(line)[:2]) else b"" for line in top[0].split(b"\n")
        )
        data = b"\n".join(lines) + rest
    if doubtful := re.search(rb"(?m)^[#%]+ .*[,;] .*", data):
        raise RayvecError(
            f"In {chunk.label}, {shown(doubtful[0].decode())} may be a comment or a row. Move a "
            "comment to the top of the file, and put a row's first cell in double quotes."
        )
    return data


def _doubled(match: re.Match[bytes]) -> bytes:
    return b"\\" * (len(match[1]) // 2) + b'"' * (1 + len(match[1]) % 2)


def _is_sound(data: bytes) -> bool:
    """Whether every quote opens a cell, closes it, or is doubled. The last cell may be open."""
    quoted, ends = r'"(?:[^"]|"")*', rf",;|\t\n{STAND_IN}"
    return _matches(data, rf'(?:(?: *{quoted}"|[^"{ends}]*)[{ends}])*(?:{quoted})?')


def _matches(data: bytes, pattern: str) -> bool:
    return pc.match_substring_regex(as_string(data).view(pa.binary()), rf"^{pattern}$")[0].as_py()


@dataclass
class _CellParser:
    """Parses chunks of whole lines into some of their columns."""

    texts: Iterator[bytes]
    dialect: Dialect
    label: str
    findings: Findings
    line: int  # the last that was read
    numbers: Sequence[int] = (0,)  # of the columns to keep

    def cells(self) -> Iterator[Cells]:
        for data in filter(None, self.texts):
            if _TOTAL.search(data[-1000:]):
                self.findings.warn(
                    f"{self.label} seems to end with a row of totals, which was read like any "
                    "other. If it is one, remove it."
                )
            if (columns := self._regular(data)) is None:
                yield from self._row_by_row(data)
                continue
            count = data.count(b"\n")
            self.findings.account.empty_lines += count - len(columns[0])
            yield columns, functools.partial(_line_in, data, self.line)
            self.line += count

    def _regular(self, data: bytes) -> list[pa.Array] | None:
        """Parses a chunk with Arrow if each line is a whole row, and otherwise returns None."""
        dialect, end = self.dialect, rf"\x{ord(self.dialect.separator):02x}\n"
        has_quotes = dialect.quoted and b'"' in data
        cell = rf'"(?:[^"\n]|"")*"|[^" {end}][^{end}]*|'
        if (
            dialect.separator == " "
            or not dialect.separator.isascii()
            or (has_quotes and not _matches(data, f"(?:(?:{cell})[{end}])*"))
        ):
            return None
        names = list(map(str, range(len(dialect.names))))
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, column_names=names, block_size=len(data)
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.separator, quote_char=has_quotes and '"'
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    include_columns=[names[column] for column in self.numbers],
                ),
            )
        except pa.ArrowInvalid:
            return None
        columns = [column.combine_chunks() for column in table.columns]
        return (
            columns
            if has_quotes or b" " not in data
            else [pc.ascii_ltrim(column, " ") for column in columns]
        )

    def _row_by_row(self, data: bytes) -> Iterator[Cells]:
        """Reads the chunk, and any later ones into which its last row goes on."""
        pending = deque(io.BytesIO(data))

        def lines() -> Iterator[str]:
            while pending or (more := next(self.texts, b"")):
                pending.extend(() if pending else io.BytesIO(more))
                self.line += 1
                yield pending.popleft().decode()

        reader = self.dialect.reader(lines())
        while pending:
            rows, numbers, size = list[list[str]](), list[int](), 0
            while pending and len(rows) < _BATCH_ROWS and size < _BATCH_CHARACTERS:
                number = self.line + 1
                try:
                    if not self._is_whole(row := next(reader), number):
                        continue
                except csv.Error as error:
                    raise self._unreadable(number, str(error)) from error
                rows.append([row[column] for column in self.numbers])
                numbers.append(number)
                size += sum(map(len, rows[-1])) + len(self.numbers)
            if rows:
                columns = [pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)]
                yield columns, functools.partial(_line_among, numbers)

    def _is_whole(self, row: list[str], number: int) -> bool:
        width = len(self.dialect.names)
        if self.dialect.separator == "\t" and self.line > number and has_swallowed_rows(row):
            raise csv.Error("a quote in it joins several rows into one")
        if len(row) == width:
            return True
        if not "".join(row).strip():
            self.findings.account.empty_lines += 1
            return False

        if len(row) <= max(self.numbers) or "".join(row[width:]).strip():
            raise csv.Error(f"it has {len(row)} fields, and the table has {width}")
        if len(row) < width:
            self.findings.warn(
                f"{self.label} has rows with fewer fields than the header. "
                "If a line break split a field, quote that field."
            )
        return True

    def _unreadable(self, number: int, reason: str) -> RayvecError:
        separator = self.dialect.separator
        reason = {"unexpected end of data": "a quote in it is never closed"}.get(reason, reason)
        reason = "text follows a closing quote" if "expected after" in reason else reason
        if "field limit" in reason:
            reason = f"a quoted cell has over {MAX_ROW_BYTES:,} characters, the limit"
        other = (
            "quotes mean nothing here, pass --input-format tsv-unquoted"
            if separator == "\t"
            else "this is plain text, pass --input-format text, and for baskets --token-separator"
        )
        return RayvecError(
            f"Cannot read line {number:,} of {self.label} as fields separated by "
            f"{'--separator' if separator == STAND_IN else repr(separator)}: {reason}. Quote the "
            f"fields that hold separators or quotes, or name the --separator; or, if {other}."
        )


def _line_in(data: bytes, before: int, at: int) -> str:
    filled = (number for number, line in enumerate(io.BytesIO(data), before + 1) if line != b"\n")
    return f"line {next(itertools.islice(filled, at, None)):,}"


def _line_among(numbers: Sequence[int], at: int) -> str:
    return f"line {numbers[at]:,}"


# RecBole keeps events in .inter, and triples in .kg.
_SUFFIXES = {"csv": (".csv",), "tsv": (".tsv", ".inter", ".kg"), "tsv-unquoted": ()}
FORMATS = [
    Format(name, name[:3].upper(), functools.partial(read_delimited, name), suffixes, None, True)
    for name, suffixes in _SUFFIXES.items()
]
