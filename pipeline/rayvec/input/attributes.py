"""Reading the table of --attributes. Its first column holds tokens, and each other cell or list
item is an attribute of its row's token."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.meaning.base import (
    INDEX,
    NUMBER,
    InputBatch,
    Meaning,
    is_numbered,
    is_repeated_below,
)
from rayvec.input.meaning.ids import as_tokens, without_zero_decimals
from rayvec.input.meaning.tokens import is_present
from rayvec.input.meaning.words import lower_case
from rayvec.input.reader import Reader
from rayvec.input.sources import Files, source_of
from rayvec.input.tables import TableRows
from rayvec.input.tables.arrow_types import is_list, unwrapped
from rayvec.input.tables.cells import LISTS, parse_lists
from rayvec.input.tables.dialect import Dialect
from rayvec.input.tables.labels import ColumnLabel, find_column, rows_after
from rayvec.options.sections import InputOptions
from rayvec.store.token_columns import TEXT, joined_text
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Features
from rayvec_workers.rows import running_total
from rayvec_workers.storage.location import Location


@dataclass(frozen=True)
class Attributes:
    """The table's content. Tokens and names are sorted, so its form and order make no
    difference."""

    path: str
    column: str  # of the tokens
    tokens: pa.Array
    names: pa.Array  # as "column=value"
    of_tokens: Features  # indexes into `names`

    @property
    def digest(self) -> str:
        parts = [
            *map(joined_text, (self.tokens, self.names)),
            *(part.data for part in self.of_tokens),
        ]
        return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


class _WholeRows(Meaning):
    """Takes every column of a table, and of its key=value folders."""

    tries_any_separator = takes_any_file_for_a_table = True

    def pick_columns(self, schema: pa.Schema, where: str) -> list[str]:
        return schema.names

    def choose(self, schema: pa.Schema, where: str) -> list[int]:
        return list(range(len(schema)))

    def has_header(self, dialect: Dialect, label: str) -> bool:
        first = dialect.names
        if not dialect.has_header or is_numbered(first):
            return dialect.has_header
        return not (is_repeated_below(dialect, len(first)) or NUMBER.fullmatch(first[0]))

    def read_table(self, rows: TableRows) -> Iterator[InputBatch]:
        batch = rows.batch
        for at, column in enumerate(self.columns_of(rows) if rows.looks_like else ()):
            if column.looks_like == LISTS:
                values = parse_lists(column.values, column.label)
            else:
                values = self.null_for_markers(column) if at else self.ids_in(column)
            batch = batch.set_column(at, column.label.column, values)
        for name in self.partition:
            if find_column(batch.schema.names, name) is None:
                batch = batch.append_column(name, self.folder_column(name, rows).values)
        yield batch


def read_attributes(path: str, input: InputOptions, ours: Sequence[Location] = ()) -> Attributes:
    """Reads the table, with the input's encoding and separators. Files in `ours` are left out."""
    if not isinstance(files := source_of(path, ours), Files):
        raise RayvecError(f"--attributes takes a table in files, and {path} is none.")
    lent = ("encoding", "encoding_errors", "separator", "null_values")
    options = InputOptions(**{name: getattr(input, name) for name in lent}, keeps_decimals=True)
    reader, column = Reader(_WholeRows(options), root=Location.of(path).uri), None
    tokens, owners, names = [pa.array([], TEXT)], [np.empty(0, np.int64)], [pa.array([], TEXT)]
    passed = nameless = 0
    for rows in reader.read_files(files.entries):
        assert isinstance(rows, pa.RecordBatch)
        column = _token_column(rows) if column is None else column
        if rows.schema.names.count(key := find_column(rows.schema.names, column)) != 1:
            raise RayvecError(
                f"Every part of {path} needs one column {shown(column)}, for the tokens."
            )
        keys = as_tokens(rows[key], ColumnLabel(column, path, rows_after(passed + nameless))).cast(
            pa.string()
        )
        nameless += len(keys) - is_present(keys).true_count
        rows, keys = rows.filter(is_present(keys)), keys.filter(is_present(keys))
        tokens.append(
            (lower_case(keys, input.tokenizer_version) if input.lowercase else keys).cast(TEXT)
        )
        for name, values in zip(rows.schema.names, rows.columns, strict=True):
            if name != key and not INDEX.fullmatch(name):
                for at, found in _cells(name.casefold(), values, path, input.token_separator):
                    owners.append(at + passed)
                    names.append(found)
        passed += len(rows)
    if not sum(map(len, names)):
        raise RayvecError(
            f"{path} holds no attributes. Its first column must hold the tokens, and the others "
            "their attributes. Separate the columns by commas or tabs, or name the --separator."
        )
    if nameless:
        reader.findings.warn(f"{path} has rows without a token ({nameless:,}). They were skipped.")
    reader.findings.tell(options, files.from_folders)
    (listed, token_ids), (named, name_ids) = map(_numbered, (tokens, names))
    pairs = np.unique(token_ids[np.concatenate(owners)] << 32 | name_ids)
    starts = running_total(np.bincount(pairs >> 32, minlength=len(listed)))
    features = Features(starts, (pairs & 0xFFFFFFFF).astype(np.int32))
    return Attributes(path, column or "", listed, named, features)


def _token_column(rows: pa.RecordBatch) -> str:
    """Returns the first column's name; unless it holds row numbers, or pandas kept an index
    last."""
    name, first = rows.schema.names[0], unwrapped(rows[0])[:100].to_pylist()
    if (
        INDEX.fullmatch(name)
        and rows.num_columns > 2
        and first in ([*range(start, len(first) + start)] for start in (0, 1))
    ):
        return rows.schema.names[1]
    index = (rows.schema.pandas_metadata or {}).get("index_columns", [])
    is_named = len(index) == 1 and isinstance(index[0], str) and not INDEX.fullmatch(index[0])
    return index[0] if is_named else name


def _cells(
    name: str, values: pa.Array, path: str, separator: str | None
) -> Iterator[tuple[np.ndarray, pa.Array]]:
    """Yields a column's attributes, after each one's row. Lists and records are taken apart."""
    values = unwrapped(values)
    if is_list(values.type):
        parents = np.repeat(np.arange(len(values)), values.value_lengths().fill_null(0))
        for rows, found in _cells(name, values.flatten(), path, separator):
            yield parents[rows], found
    elif pa.types.is_struct(values.type):
        for field, children in zip(values.type, values.flatten(), strict=True):
            yield from _cells(f"{name}.{field.name}", children, path, separator)
    else:
        if pa.types.is_floating(values.type):
            values = pc.if_else(pc.is_nan(values), None, values)
        try:
            texts = values.cast(pa.string())
        except pa.ArrowException as error:
            raise RayvecError(
                f"Column {shown(name)} of {path} has values of type {values.type}, which make no "
                "attributes. Store them as text or numbers, or remove the column."
            ) from error
        parts = pc.split_pattern(pc.replace_substring(texts, separator or "|", "|"), "|")
        parents = np.repeat(np.arange(len(parts)), parts.value_lengths().fill_null(0))
        texts = pc.utf8_trim_whitespace(parts.flatten())
        rows = np.flatnonzero(is_present(texts).to_numpy(zero_copy_only=False))
        yield parents[rows], pc.binary_join_element_wise(name, texts.take(rows), "=").cast(TEXT)


def _numbered(parts: Sequence[pa.Array]) -> tuple[pa.Array, np.ndarray]:
    """Returns the distinct values in order, and each value's index among them."""
    values = without_zero_decimals(pa.concat_arrays(parts))
    distinct = values.unique().sort()
    return distinct, pc.index_in(values, value_set=distinct).to_numpy().astype(np.int64)
