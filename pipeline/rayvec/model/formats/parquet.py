"""Vectors in Parquet: columns `token`, `count` and `vector`."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rayvec.input.tables.arrow_types import is_list
from rayvec.model.formats.tensors import narrowed
from rayvec.model.rows import check_finite, check_tokens
from rayvec.model.trained import TrainedModel
from rayvec.store.token_columns import memory_type, stored_table
from rayvec_workers.errors import DamagedFileError, RayvecError
from rayvec_workers.records import Array
from rayvec_workers.rows import blocks
from rayvec_workers.storage.location import Entry, Location

GROUP_BYTES = 4 * 2**20  # looking one vector up reads its row group


def write_parquet(
    file: BinaryIO,
    words: pa.Table | None,
    dim: int,
    values: Iterable[Array],
    precision: str = "float32",
) -> None:
    """Writes blocks of vectors, after the columns of `words`."""
    vector = pa.field("vector", pa.list_(pa.from_numpy_dtype(np.dtype(precision)), dim))
    schema = pa.schema([*([] if words is None else stored_table(words[:0]).schema), vector])
    # Floats neither compress nor repeat, and their statistics say nothing.
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(file, schema, write_page_checksum=True, **options) as writer:
        start = 0
        for block in values:
            for part in blocks(len(block), dim, GROUP_BYTES):
                vectors = pa.FixedSizeListArray.from_arrays(
                    narrowed(block[part], precision).reshape(-1), dim
                )
                others = (
                    [] if words is None else stored_table(words.slice(start, len(vectors))).columns
                )
                writer.write_table(pa.table([*others, vectors], schema=schema))
                start += len(vectors)


@contextlib.contextmanager
def _opened(entry: Entry) -> Iterator[pq.ParquetFile]:
    if entry.path.entry() != entry:
        raise RayvecError(f"{entry.path} has changed since it was loaded. Load it again.")
    with entry.path.open() as file:
        try:
            yield pq.ParquetFile(
                file, page_checksum_verification=True, buffer_size=2**20, pre_buffer=False
            )
        except (pa.ArrowException, OSError, UnicodeError, KeyError) as error:
            raise DamagedFileError.at(entry.path, " ".join(str(error).split())) from error


@dataclass(frozen=True)
class _RowGroup:
    entry: Entry
    number: int
    start: int
    stop: int


class ParquetRows:
    """The `Rows` of some Parquet files, read a row group at a time."""

    def __init__(self, paths: Sequence[Location], dim: int | None = None) -> None:
        self._groups: list[_RowGroup] = []
        self.entries: list[Entry] = []
        self.count = 0
        for path in paths:
            if (entry := path.entry()) is None:
                raise DamagedFileError.at(path, "it is missing")
            self.entries.append(entry)
            with _opened(entry) as file:
                dim = dim or _dimension(file, path)
                for number in range(file.num_row_groups):
                    rows = file.metadata.row_group(number).num_rows
                    self._groups.append(_RowGroup(entry, number, self.count, self.count + rows))
                    self.count += rows
        self.dim = dim or 1

    def _read(self, groups: Iterable[_RowGroup]) -> Iterator[tuple[int, Array]]:
        """Yields each block of these row groups, with its first row's number."""
        for entry, of_file in itertools.groupby(groups, lambda group: group.entry):
            with _opened(entry) as file:
                for group in of_file:
                    start, size = group.start, max(1, GROUP_BYTES // (4 * self.dim))
                    for batch in file.iter_batches(
                        size, [group.number], ["vector"], use_threads=False
                    ):
                        yield start, self._values(batch["vector"], start, entry.path)
                        start += len(batch)
                    if start != group.stop:
                        raise DamagedFileError.at(entry.path, "a row group is incomplete")

    def _values(self, lists: pa.Array, start: int, path: Location) -> Array:
        # Arrow's `to_numpy`, and a Python number as an argument, would load 40 MB of pandas.
        if lists.null_count or (np.from_dlpack(pc.list_value_length(lists)) != self.dim).any():
            raise RayvecError(
                f"{path} has vectors that are null or not of length {self.dim}. Export it again."
            )
        cells = lists.flatten().cast(pa.float32())
        values = np.from_dlpack(cells.fill_null(np.nan) if cells.null_count else cells)
        return check_finite(values.reshape(-1, self.dim), start, path)

    def blocks(self) -> Iterator[Array]:
        return (values for _, values in self._read(self._groups))

    def take(self, ids: Array) -> Array:
        stops = np.array([group.stop for group in self._groups])
        taken = np.empty((len(ids), self.dim), np.float32)
        needed = np.unique(stops.searchsorted(ids, "right")).tolist()
        for start, values in self._read(self._groups[at] for at in needed):
            inside = np.flatnonzero((ids >= start) & (ids < start + len(values)))
            taken[inside] = values[ids[inside] - start]
        return taken


def _dimension(file: pq.ParquetFile, path: Location) -> int | None:
    schema = file.schema_arrow
    kind = schema.field("vector").type if schema.names.count("vector") == 1 else pa.null()
    if not (is_list(kind) and pa.types.is_floating(kind.value_type) and "token" in schema.names):
        raise RayvecError(
            f"{path} is not a vector file: it needs a column `token`, and a column `vector` of "
            f"lists of floats. It has {', '.join(map(repr, schema.names[:20]))}."
        )
    first = next(file.iter_batches(1, columns=["vector"]), None)
    return None if first is None else len(first["vector"][0].as_py() or ()) or 1


def read_parquet(path: Location, parts: Sequence[Location], dim: int | None = None) -> TrainedModel:
    rows, tables = ParquetRows(parts, dim), []
    for entry in rows.entries:
        with _opened(entry) as file:
            table = file.read(
                [name for name in ("token", "count") if name in file.schema_arrow.names]
            )
            types = {"token": memory_type(table["token"].type), "count": pa.int64()}
            tables.append(table.cast(pa.schema((name, types[name]) for name in table.column_names)))
            tables[-1].validate(full=True)
    if len({table.schema for table in tables}) > 1 or sum(map(len, tables)) != rows.count:
        raise DamagedFileError.at(path, "its columns do not agree")
    words = pa.concat_tables(tables)
    counts = words["count"].fill_null(0).to_numpy() if "count" in words.column_names else None
    tokens = words["token"].combine_chunks()
    return TrainedModel(path, tokens if dim else check_tokens(tokens, path), counts, [rows], parts)
