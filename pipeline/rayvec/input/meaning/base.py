"""What sentences, events, edges and attributes share as they are taken from tables."""

from __future__ import annotations

import abc
import functools
import itertools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.bytes import OpenFile
from rayvec.input.bytes.decoding import encoding_of
from rayvec.input.findings import Findings
from rayvec.input.meaning.ids import endings_in, ids_from_text
from rayvec.input.meaning.tokens import Words
from rayvec.input.tables import Format, TableRows
from rayvec.input.tables.arrow_types import characters_of, is_list, unwrapped
from rayvec.input.tables.cells import LISTS, MARKERS, OF_DATABASES, parse_lists
from rayvec.input.tables.dialect import Dialect
from rayvec.input.tables.formats import format_of, table_formats
from rayvec.input.tables.labels import ColumnLabel, find_column, is_sequence
from rayvec.input.tables.nested import FieldPath, find_path, lengths_of, owners_of, reach
from rayvec.options.sections import InputOptions
from rayvec.store.account import Account
from rayvec_workers.errors import RayvecError, shown

# Words; or events, with the columns `item`, `session` and perhaps `order`; or rows of attributes.
InputBatch: TypeAlias = Words | pa.RecordBatch

NUMBER = re.compile(r"[-+]?[\d.,]*\d\.?([eE][-+]?\d+)?")
INDEX = re.compile(r"|Unnamed: 0|__index_level_0__")  # as pandas and R save their row numbers
_GROUPED = r"^[1-9]\d{0,2}([,.\x{a0}]\d{3})+$"
_SLICE_BYTES = 8 * 2**20


class Column(NamedTuple):
    values: pa.Array
    label: ColumnLabel
    looks_like: pa.DataType | None = None  # only a CSV's column has this; its values are text

    def parsed(self) -> Column:
        """Returns the column with lists in place of any that are written as text."""
        if self.looks_like == LISTS:
            return Column(parse_lists(self.values, self.label), self.label)
        if is_sequence(self.label.column or "") and self.values.type == pa.string():
            return Column(pc.utf8_split_whitespace(self.values), self.label)
        return self


@dataclass
class Meaning(abc.ABC):
    """Reads one file's lines or rows as one kind of thing, as a reader's `TableConsumer`."""

    options: InputOptions
    findings: Findings = field(default_factory=Findings)
    partition: Mapping[str, str] = field(default_factory=dict)  # the file's key=value folders

    skips_comments = tries_any_separator = takes_all_cells = False
    # For the error where files pick different columns: what the first holds, and the cure.
    disagreement = ("the tokens", "Choose one with --column")

    @abc.abstractmethod
    def pick_columns(self, schema: pa.Schema, where: str) -> list[str]:
        """Returns the names of the columns to read. The first holds tokens."""

    @abc.abstractmethod
    def has_header(self, dialect: Dialect, label: str) -> bool: ...

    def read_file(self, file: OpenFile, format: Format | None) -> Iterator[InputBatch]:
        if format is None:
            return self.read_text(file)
        return itertools.chain.from_iterable(map(self.read_table, format.read(file, self)))

    def read_columns(self, columns: list[Column]) -> Iterator[InputBatch]:
        """Reads some rows of the columns that were picked."""
        raise NotImplementedError

    def read_text(self, file: OpenFile) -> Iterator[InputBatch]:
        """Reads a file that is no table."""
        raise NotImplementedError

    def read_lists(self, rows: Iterator[Any]) -> Iterator[InputBatch]:
        """Reads Python's lists or tuples. It walks them once, so a generator will do."""
        raise NotImplementedError

    def takes_for_a_table(self, start: str) -> bool:
        """Whether a file whose name says nothing is a table, by its first lines.

        If those lack the --separator, that was given for another file.
        """
        separator = self.options.separator
        return bool(separator and (separator in start or self.named or not start.strip()))

    def format_of(self, name: str, head: bytes = b"") -> Format | None:
        """Returns the format to read a file in, or None for plain text."""
        if self.options.input_format != "auto":
            return table_formats().get(self.options.input_format)
        start = start_as_text(head, self.options)
        is_table = self.takes_for_a_table(re.sub(r"(?m)^[#%].*\n?", "", start))
        return format_of(name, head) or (table_formats()["csv"] if is_table else None)

    @property
    def named(self) -> list[str]:
        return [name for name in self.options.columns if not find_column([*self.partition], name)]

    @property
    def reads_only_named(self) -> bool:
        return self.options.column is not None

    @property
    def needs_columns(self) -> bool:
        return len(self.named) > 1

    @property
    def asked_for(self) -> list[str]:
        """All the names that the options give, of columns or of fields within them."""
        return self.options.columns

    def fields_of(self, value: Any, where: str) -> dict[str, Any]:
        return {self.options.column or "tokens": value}

    def choose(self, schema: pa.Schema, where: str) -> list[int]:
        names, offered, self._paths = schema.names, schema, dict[str, FieldPath]()
        for name in self.asked_for:
            if find_column(names, name) is not None:
                continue
            if path := find_path(schema, name):
                offered, self._paths[name] = offered.append(pa.field(name, path.type)), path
            elif key := find_column([*self.partition], name):
                offered = offered.append(pa.field(key, pa.string()))
        self._picked = first, *_ = self.pick_columns(offered, where)
        self.findings.token_columns[first] = where
        self.findings.other_columns.update((name, where) for name in names[:1000] if name != first)
        read = (self._paths[name].column if name in self._paths else name for name in self._picked)
        return [names.index(name) for name in dict.fromkeys(read) if name in names]

    def check_parts_agree(self) -> None:
        """Refuses an input whose parts picked different ones of the same columns, or write their
        numbers in two ways."""
        for file, marks in self.findings.decimal_marks.items():
            if len(marks) > 1:
                raise RayvecError(
                    f"{file} has numbers with a decimal comma, and others with a point. Write them "
                    "in one way, without thousands separators."
                )
        picked, others = self.findings.token_columns, self.findings.other_columns
        if self.findings.lacking and not picked:
            raise RayvecError(self.findings.lacking)
        what, cure = self.disagreement
        for name in sorted(picked.keys() & others.keys()):
            raise RayvecError(
                f"Column {shown(name)} holds {what} in {picked[name]}, but another does "
                f"in {others[name]}. {cure}."
            )

    def read_table(self, rows: TableRows) -> Iterator[InputBatch]:
        """Reads rows of the table whose columns were chosen last, a few megabytes at a time."""
        by_name = {column.label.column: column for column in self.columns_of(rows)}
        for name, path in self._paths.items():
            values, label, _ = by_name[path.column]
            by_name[name] = Column(reach(values, path.steps), replace(label, column=name))
        columns = [by_name.get(name) or self.folder_column(name, rows) for name in self._picked]
        count, size = len(rows.batch), sum(column.values.nbytes for column in columns)
        for start in range(0, count, step := max(1, count * _SLICE_BYTES // max(1, size))):
            later = functools.partial(operator.add, start)
            yield from self.read_columns(
                [
                    Column(values[start : start + step], label.by(later), kind)
                    for values, label, kind in columns
                ]
            )

    def columns_of(self, rows: TableRows) -> Iterator[Column]:
        for at, name in enumerate(rows.batch.schema.names):
            label = ColumnLabel(name, rows.source, rows.row_name)
            yield Column(unwrapped(rows.batch[at]), label, rows.looks_like and rows.looks_like[at])

    def folder_column(self, name: str, rows: TableRows) -> Column:
        """Makes a column of a value that only a folder's name holds, as in `session=7/`."""
        label = ColumnLabel(name, rows.source, rows.row_name)
        value = self.null_for_markers(Column(pa.array([self.partition[name]]), label, pa.string()))
        (value,) = ids_from_text(value, label, as_integers=True)
        return Column(pa.repeat(value, len(rows.batch)), label)

    def markers(self, is_csv: bool) -> tuple[str, ...]:
        given = self.options.null_values
        return MARKERS * is_csv if given is None else tuple(filter(None, given.split(",")))

    def null_for_markers(self, column: Column) -> pa.Array:
        """Makes null the cells that mean missing, such as NA.

        A column with a type has nulls of its own, so there only --null-values counts.
        """
        values, given = column.values, self.options.null_values
        markers = self.markers(is_csv := column.looks_like is not None)
        if is_csv:
            if not characters_of(values).translate(None, b"0123456789") and given is None:
                is_empty = pc.equal(pc.binary_length(values), 0)
                return pc.if_else(is_empty, None, values) if is_empty.true_count else values
            values, markers = pc.utf8_trim_whitespace(values), ("", *markers)
        if not markers:
            return values
        try:
            texts = values.cast(pa.string())
        except pa.ArrowException:  # such values have no spelling to match
            return values
        is_marker = pc.is_in(texts, pa.array(markers))
        if not is_marker.true_count:
            return values
        for marker in texts.filter(is_marker).unique().to_pylist() if given is None else ():
            if marker and marker not in OF_DATABASES:
                self.findings.warn(
                    f"{shown(marker)} in column {shown(column.label.column)} was taken for a "
                    "missing value. If it is a real one, list the true markers in --null-values, "
                    "or give it ''."
                )
        return pc.if_else(is_marker, None, values)

    def ids_in(self, column: Column, as_integers: bool = True) -> pa.Array:
        """Returns a column's ids, with null for those that are missing."""
        cells, label = self.null_for_markers(column), column.label
        if column.looks_like is None:
            return cells
        self.warn_of_grouped_ids(cells, label)
        ids = self.ids_from_text(cells, label, label.column, as_integers)
        return self.null_for_markers(Column(ids, label))  # 0 in --null-values stands for 0.0 too

    def warn_of_grouped_ids(self, cells: pa.Array, label: ColumnLabel) -> None:
        text = characters_of(cells)
        if not (b"," in text or "\xa0".encode() in text or b"." in text[:1000]):
            return
        marked = cells.filter(pc.match_substring_regex(cells, r"^\d+[,.\x{a0}][\d,.\x{a0}]+$"))
        if len(marked) and pc.all(pc.match_substring_regex(marked, _GROUPED)).as_py():
            self.findings.warn(
                f"The {label} has ids with thousands separators, such as "
                f"{shown(marked[0].as_py())}. "
                "They are other tokens than the plain numbers: export the column without "
                "formatting."
            )

    def ids_from_text(
        self, cells: pa.Array, label: ColumnLabel, column: object, as_integers: bool
    ) -> pa.Array:
        """Reads ids that are written as text, and notes how this column spells whole numbers."""
        self.findings.endings.setdefault((label.source, column), set()).update(endings_in(cells))
        return ids_from_text(cells, label, as_integers, self.options.keeps_decimals)


def exploded(columns: Sequence[Column], account: Account) -> Sequence[Column]:
    """Makes a row of each item, where some columns hold lists. The other cells are repeated."""
    if not (lists := [column for column in columns if is_list(column.values.type)]):
        return columns
    lengths, owners = lengths_of(lists[0].values), owners_of(lists[0].values)
    for other in lists[1:]:
        for at in np.flatnonzero(lengths_of(other.values) != lengths)[:1].tolist():
            raise RayvecError(
                f"{other.label.cell(at)} holds a list of another length than that in "
                f"{shown(lists[0].label.column)}, so their items do not pair up. Choose other "
                "columns."
            )
    account.null_rows += int(np.count_nonzero(lengths == 0))
    return [
        Column(
            unwrapped(values.flatten()) if is_list(values.type) else values.take(owners),
            label.by(owners.__getitem__),
            looks_like,
        )
        for values, label, looks_like in columns
    ]


def start_as_text(head: bytes, options: InputOptions) -> str:
    return head.decode(encoding_of(head, options), "replace").lstrip("\ufeff")


def is_numbered(names: Sequence[str]) -> bool:
    """Whether a header is 0, 1, 2 and so on, as pandas names columns that have no names."""
    return len(names) > 1 and list(names) == [str(number) for number in range(len(names))]


def has_numbers(rows: Sequence[Sequence[str]]) -> bool:
    """Whether one of the first columns holds only numbers. Text above those is then a header."""
    columns = zip(*(row[:20] for row in rows), strict=False)
    return any(all(map(NUMBER.fullmatch, column)) for column in columns)


def is_repeated_below(first: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether a first row's cell is found again below it, as a column's name would not be. The
    first two columns count as one."""
    ends = {cell for row in rows for cell in row[:2] if cell}
    pairs = itertools.chain.from_iterable(zip(first, row, strict=False) for row in rows)
    if not ends.isdisjoint(first[:2]):
        return True
    return not has_numbers(rows) and any(name and name == cell for name, cell in pairs)
