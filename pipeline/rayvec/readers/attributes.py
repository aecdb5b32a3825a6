"""--attributes: a table whose first column is the token. Each other cell or list item is one."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.options import InputOptions
from rayvec.readers.arrow_types import is_list, unwrapped
from rayvec.readers.edges import INDEX
from rayvec.readers.files import PART_BYTES, plan_parts, read_parts
from rayvec.readers.ids import as_tokens, without_zero_decimals
from rayvec.readers.places import Place, find_column, rows_after
from rayvec.readers.reading import Reading
from rayvec.readers.sources import Files, resolve
from rayvec.readers.tokens import is_present, running_total
from rayvec.readers.words import lower_case
from rayvec.store.token_columns import TEXT
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Features
from rayvec_workers.storage.location import Location


@dataclass(frozen=True)
class Attributes:
    """Both columns are sorted, so that a table's form and order make no difference."""

    path: str
    column: str  # of the tokens
    tokens: pa.Array
    names: pa.Array  # as "column=value"
    of_tokens: Features  # indexes into `names`
    warnings: list[str]

    @property
    def digest(self) -> str:
        texts = (
            pa.LargeListArray.from_arrays([0, len(it)], it) for it in (self.tokens, self.names)
        )
        parts = [pc.binary_join(it, pa.scalar("\0", TEXT))[0].as_buffer() for it in texts]
        digests = (
            hashlib.sha256(part).digest() for part in (*parts, *(it.data for it in self.of_tokens))
        )
        return hashlib.sha256(b"".join(digests)).hexdigest()


def read_attributes(path: str, input: InputOptions, ours: Sequence[Location] = ()) -> Attributes:
    if not isinstance(files := resolve(path, ours), Files):
        raise RayvecError(f"--attributes takes a table in files, and {path} is none.")
    lent = ("encoding", "encoding_errors", "separator", "null_values")
    options = InputOptions(**{name: getattr(input, name) for name in lent}, keeps_decimals=True)
    reading, column = Reading(options, takes_whole_tables=True, root=Location.of(path).uri), None
    tokens, owners, names = [pa.array([], TEXT)], [np.empty(0, np.int64)], [pa.array([], TEXT)]
    passed = nameless = 0
    for rows in read_parts(
        itertools.chain(*plan_parts(files.entries, PART_BYTES)), reading, PART_BYTES
    ):
        assert isinstance(rows, pa.RecordBatch)
        column = _token_column(rows) if column is None else column
        if rows.schema.names.count(own_name := find_column(rows.schema.names, column)) != 1:
            raise RayvecError(
                f"Every part of {path} needs one column {shown(column)}, for the tokens."
            )
        own = as_tokens(rows[own_name], Place(column, path, rows_after(passed + nameless))).cast(
            pa.string()
        )
        nameless += len(own) - is_present(own).true_count
        rows, own = rows.filter(is_present(own)), own.filter(is_present(own))
        tokens.append(
            (lower_case(own, input.tokenizer_version) if input.lowercase else own).cast(TEXT)
        )
        for name, values in zip(rows.schema.names, rows.columns, strict=True):
            if name != own_name and not INDEX.fullmatch(name):
                for at, found in _cells(name.casefold(), values, path, input.token_separator):
                    owners.append(at + passed)
                    names.append(found)
        passed += len(rows)
    reading.findings.warn(reading.account, files.from_folders)
    if not sum(map(len, names)):
        raise RayvecError(
            f"{path} holds no attributes. Its first column must hold the tokens, and the others "
            "their attributes. Part the columns by commas or tabs, or name the --separator."
        )
    if nameless:
        reading.account.warn(f"{path} has rows without a token ({nameless:,}). They were skipped.")
    (listed, token_ids), (named, name_ids) = map(_numbered, (tokens, names))
    pairs = np.unique(token_ids[np.concatenate(owners)] << 32 | name_ids)
    starts = running_total(np.bincount(pairs >> 32, minlength=len(listed)))
    features = Features(starts, (pairs & 0xFFFFFFFF).astype(np.int32))
    return Attributes(path, column or "", listed, named, features, reading.account.warnings)


def _token_column(rows: pa.RecordBatch) -> str:
    """The first; unless that is the row numbers of pandas or R, or pandas kept an index last."""
    name, first = rows.schema.names[0], unwrapped(rows[0])[:100].to_pylist()
    if (
        INDEX.fullmatch(name)
        and rows.num_columns > 2
        and first in ([*range(it, len(first) + it)] for it in (0, 1))
    ):
        return rows.schema.names[1]
    index = (rows.schema.pandas_metadata or {}).get("index_columns", [])
    is_named = len(index) == 1 and isinstance(index[0], str) and not INDEX.fullmatch(index[0])
    return index[0] if is_named else name


def _cells(
    name: str, values: pa.Array, path: str, separator: str | None
) -> Iterator[tuple[np.ndarray, pa.Array]]:
    """A column's attributes, and each one's row. Lists and records are taken apart."""
    values = unwrapped(values)
    if is_list(values.type):
        parents = np.repeat(np.arange(len(values)), values.value_lengths().fill_null(0))
        for rows, found in _cells(name, values.flatten(), path, separator):
            yield parents[rows], found
    elif pa.types.is_struct(values.type):
        for field, its in zip(values.type, values.flatten(), strict=True):
            yield from _cells(f"{name}.{field.name}", its, path, separator)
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
    """The distinct values in order, and each value's place among them."""
    values = without_zero_decimals(pa.concat_arrays(parts))
    distinct = values.unique().sort()
    return distinct, pc.index_in(values, value_set=distinct).to_numpy().astype(np.int64)
