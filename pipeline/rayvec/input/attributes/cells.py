"""Reading a table as a list of its filled cells, so that a wide, sparse one costs what it holds."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.bytes.decoding import UndecodableError
from rayvec.input.later import is_surely_utf8, start_of
from rayvec.input.meaning.base import (
    INDEX,
    NUMBER,
    Column,
    InputBatch,
    Meaning,
    has_numbers,
    is_numbered,
    is_repeated_below,
    start_as_text,
)
from rayvec.input.meaning.ids import as_tokens
from rayvec.input.meaning.tokens import is_present
from rayvec.input.reader import Reader
from rayvec.input.sources import Files, source_of
from rayvec.input.tables import Format, TableRows
from rayvec.input.tables.arrow_types import is_list, unwrapped
from rayvec.input.tables.cells import LISTS
from rayvec.input.tables.dialect import Dialect
from rayvec.input.tables.formats import table_formats
from rayvec.input.tables.labels import ColumnLabel, find_column, index_columns
from rayvec.input.tables.nested import STEP, owners_of
from rayvec.options.sections import InputOptions
from rayvec.store.token_columns import TEXT
from rayvec_workers.errors import RayvecError
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location

KEY = re.compile(r"(id|key|item|product|sku|code)s?(:token)?$", re.IGNORECASE)  # as keys are named


@dataclass(frozen=True)
class TableCells:
    """Cell i holds texts[i], in row rows[i] and column columns[i]. A list is several cells, and a
    struct's field is a column."""

    path: str
    texts: pa.Array
    rows: Array
    columns: Array
    labels: list[str]  # of the columns, as the table spells them
    names: list[str]  # the same, as attributes begin
    first: int  # the first column, but for row numbers
    files: list[tuple[str, range]]  # with their rows
    faults: dict[int, str]  # why a column cannot hold tokens

    @property
    def count(self) -> int:
        """The number of rows."""
        return self.files[-1][1].stop


@dataclass
class _WholeRows(Meaning):
    """Gathers every cell of a table, and its key=value folders."""

    found: _Gathered = field(default_factory=lambda: _Gathered())

    tries_any_separator = takes_all_cells = True

    def takes_for_a_table(self, start: str) -> bool:
        return True

    def format_of(self, name: str, head: bytes = b"") -> Format | None:
        is_json = re.match(rb"(\xef\xbb\xbf)?\s*\{\s*['\"]", head)
        return table_formats()["jsonl"] if is_json else super().format_of(name, head)

    def pick_columns(self, schema: pa.Schema, where: str) -> list[str]:
        return schema.names

    def choose(self, schema: pa.Schema, where: str) -> list[int]:
        return list(range(len(schema)))

    def has_header(self, dialect: Dialect, label: str) -> bool:
        """Treats the first row as data if it begins as the others do, or has a cell of theirs."""
        first, rows = dialect.names, dialect.rows
        if not dialect.has_header or is_numbered(first):
            return dialect.has_header
        shape, *below = (re.sub(r"\d+", "0", row[0]) for row in (first, *rows))
        is_an_id = NUMBER.fullmatch(first[0]) or ("0" in shape and shape in below)
        has_ids_below = has_numbers([row[:1] for row in rows])
        return not (is_an_id or (is_repeated_below(first, rows) and not has_ids_below))

    def read_table(self, rows: TableRows) -> Iterator[InputBatch]:
        found, names = self.found, rows.batch.schema.names
        columns = [*self.columns_of(rows)]
        columns += [
            self.folder_column(name, rows)
            for name in self.partition
            if not find_column(names, name)
        ]
        for name in names if names != [STEP] and rows.looks_like else ():
            found.number_of(name)  # in the table's order
        if found.first is None and len(rows.batch) and names != [STEP]:
            found.first = _first_column(rows.batch)
        self._add_text([column for column in columns if column.looks_like not in (None, LISTS)])
        for column in columns:
            if column.looks_like in (None, LISTS):
                values, label, _ = column.parsed() if column.looks_like else column
                found.add(str(label.column), values, np.arange(len(values)), label)
        found.end_rows(rows.source, len(rows.batch))
        return iter(())

    def _add_text(self, columns: list[Column]) -> None:
        """Adds a CSV's columns. They are taken together, as there may be thousands."""
        if not columns:
            return
        found, count = self.found, len(columns[0].values)
        texts = pc.utf8_trim_whitespace(pa.concat_arrays([column.values for column in columns]))
        is_missing = pc.is_in(texts, pa.array(["", *self.markers(is_csv=True)]))
        is_marker = pc.and_(is_missing, is_present(texts)).to_numpy(zero_copy_only=False)
        for column in itertools.compress(columns, is_marker.reshape(len(columns), -1).any(axis=1)):
            self.null_for_markers(column)  # for its warnings
        for values, label, _ in columns:
            if label.column == found.first or KEY.search(label.column or ""):
                self.warn_of_grouped_ids(values, label)
        numbers = np.array([found.number_of(str(c.label.column)) for c in columns], np.int32)
        texts = pc.if_else(is_missing, None, texts).cast(TEXT)
        found.add_texts(texts, np.tile(np.arange(count), len(columns)), numbers.repeat(count))


@dataclass
class _Gathered:
    """The parts of `TableCells`, while they are read."""

    parts: list[tuple[pa.Array, Array, Array]] = field(default_factory=list)  # texts, rows, columns
    numbers: dict[str, int] = field(default_factory=dict)  # of the columns, by name
    labels: list[str] = field(default_factory=list)
    first: str | None = None
    files: dict[str, range] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)
    count: int = 0

    def number_of(self, path: str) -> int:
        top, *steps = path.split(STEP)
        name = unicodedata.normalize("NFC", ".".join([top.casefold(), *steps]))
        if name not in self.numbers:
            self.numbers[name] = len(self.labels)
            self.labels.append(path.replace(STEP, "."))
        return self.numbers[name]

    def add(self, path: str, values: pa.Array, rows: Array, label: ColumnLabel) -> None:
        """Takes a column apart. Value i is of the batch's row rows[i]."""
        values = unwrapped(values)
        if pa.types.is_map(kind := values.type):
            entries = values.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
            keys, items = entries.flatten().flatten()
            keys, above = keys.dictionary_encode(), "" if path == STEP else path + STEP
            numbers = [self.number_of(f"{above}{key}") for key in keys.dictionary.to_pylist()]
            columns = np.array(numbers, np.int32)[keys.indices.to_numpy()]
            rows = rows[owners_of(entries)]
            if not pa.types.is_nested(items.type):
                return self.add_texts(_as_texts(items, label), rows, columns)
            order = np.argsort(columns, kind="stable")
            for some in np.split(order, np.flatnonzero(np.diff(columns[order])) + 1)[: len(order)]:
                self.add(f"{above}{keys[some[0]].as_py()}", items.take(some), rows[some], label)
        elif is_list(kind):
            self.add(path, values.flatten(), rows[owners_of(values)], label)
        elif pa.types.is_struct(kind):
            for inner, children in zip(kind, values.flatten(), strict=True):
                self.add(f"{path}{STEP}{inner.name}", children, rows, label)
        else:
            number = self.number_of(path)
            try:
                as_tokens(values, label.by(rows.__getitem__)) if pa.types.is_floating(
                    kind
                ) else None
            except RayvecError as error:
                self.faults.setdefault(number, str(error))
            self.add_texts(_as_texts(values, label), rows, np.full(len(rows), number, np.int32))

    def add_texts(self, texts: pa.Array, rows: Array, columns: Array) -> None:
        if texts.null_count:
            is_filled = texts.is_valid().to_numpy(zero_copy_only=False)
            texts, rows, columns = texts.drop_null(), rows[is_filled], columns[is_filled]
        self.parts.append((texts, rows + self.count, columns))

    def end_rows(self, file: str, count: int) -> None:
        start, self.count = self.files.get(file, range(self.count, 0)).start, self.count + count
        self.files[file] = range(start, self.count)


def _as_texts(values: pa.Array, label: ColumnLabel) -> pa.Array:
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    try:
        return (as_tokens(values, label) if values.type == pa.binary(16) else values).cast(TEXT)
    except pa.ArrowException as error:
        raise RayvecError(
            f"The {label} has values of type {values.type}, which make no "
            "attributes. Store them as text or numbers, or remove the column."
        ) from error


def _first_column(rows: pa.RecordBatch) -> str:
    """Returns the first column's name; unless it holds row numbers, or pandas kept an index
    last."""
    name, first = rows.schema.names[0], list(map(str, unwrapped(rows[0])[:100].to_pylist()))
    if (
        INDEX.fullmatch(name)
        and rows.num_columns > 2
        and first in ([*map(str, range(start, len(first) + start))] for start in (0, 1))
    ):
        return rows.schema.names[1]
    index = index_columns(rows.schema)
    return index[0] if len(index) == 1 and not INDEX.fullmatch(index[0]) else name


def read_cells(path: str, input: InputOptions, ours: Sequence[Location]) -> TableCells:
    """Reads the table. Files in `ours` are left out."""
    if not isinstance(files := source_of(path, ours), Files):
        raise RayvecError(f"--attributes takes a table in files, and {path} is none.")
    rows = _WholeRows(InputOptions())
    for entry in files.entries:
        rows = replace(rows, options=_options_for(entry.path, input))
        try:
            list(Reader(rows, root=Location.of(path).uri).read_files([entry]))
        except UndecodableError as error:
            raise RayvecError(
                f"{error} That applies to the input too; if it has accents in UTF-8, save the "
                "table as UTF-8 instead."
            ) from error
    found = rows.found
    if sum(not INDEX.fullmatch(label) for label in found.labels) < 2:
        raise RayvecError(
            f"{path} holds no attributes. One column must hold the tokens, and the others their "
            "attributes. Separate the columns by commas or tabs, or name the --separator."
        )
    rows.findings.has_tokens.clear()
    rows.findings.tell(rows.options, files.from_folders)
    texts, at, columns = zip(*found.parts, strict=True)
    cells = pa.concat_arrays(texts), np.concatenate(at), np.concatenate(columns)
    first = 0 if found.first is None else found.number_of(found.first)
    return TableCells(
        path, *cells, found.labels, [*found.numbers], first, [*found.files.items()], found.faults
    )


def _options_for(file: Location, input: InputOptions) -> InputOptions:
    """A table takes the input's encoding and separator only if its own start allows them."""
    _, head = start_of(file)
    options = InputOptions(encoding_errors=input.encoding_errors, null_values=input.null_values)
    if not is_surely_utf8(head, input.encoding):
        options = replace(options, encoding=input.encoding)
    lines = start_as_text(head, options).strip().splitlines()[:10]
    found = (
        mark
        for mark in (input.separator, "::")
        if mark and sum(mark in line for line in lines) > len(lines) / 2
    )
    has_spaces_alone = (
        not re.search(r"[,;|\t]", "".join(lines[:1]))
        and len({len(line.split()) for line in lines}) == 1
    )
    return replace(
        options, separator=next(found, " " if has_spaces_alone and " " in lines[0] else None)
    )


def distinct_pairs(pairs: Array) -> Array:
    """Returns the distinct values in order. On millions, that is far faster than `np.unique`."""
    ordered = np.sort(pairs)
    return ordered[np.diff(ordered, prepend=-1) != 0]
