"""Parquet. A task reads the row groups that start within its bytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rayvec.input.bytes import OpenFile
from rayvec.input.bytes.decoding import MAX_ROW_BYTES
from rayvec.input.tables import Format, TableConsumer, TableRows
from rayvec.input.tables.arrow_types import is_list
from rayvec.input.tables.labels import rows_after
from rayvec_workers.errors import RayvecError

_BATCH_BYTES, _BATCH_ROWS = 2**22, 2**18
_MOST_GROWTH = 1000  # in unpacking, once that has given more than one row may hold


def read_parquet_rows(file: OpenFile, consumer: TableConsumer) -> Iterator[TableRows]:
    try:
        with file.seekable() as (opened, span):
            yield from _read(opened, span, file, consumer)
    except (pa.ArrowException, OSError) as error:
        raise RayvecError(
            f"{file.label} is a truncated or damaged Parquet file ({error}). Copy it again."
        ) from error


def _read(opened: Any, span: range, file: OpenFile, consumer: TableConsumer) -> Iterator[TableRows]:
    parquet = pq.ParquetFile(opened, buffer_size=2**22, pre_buffer=False)
    names, leaves, before, unpacked = parquet.schema_arrow.names, parquet.schema, 0, 0
    names = [names[number] for number in consumer.choose(parquet.schema_arrow, file.label)]
    wanted = {*names, *(name.partition(".")[0] for name in names)}
    columns = [k for k in range(len(leaves)) if leaves.column(k).path.partition(".")[0] in wanted]
    texts = [k for k in columns if leaves.column(k).physical_type == "BYTE_ARRAY"]
    packed = pq.ParquetFile(opened, metadata=parquet.metadata, read_dictionary=texts)
    limit = max(MAX_ROW_BYTES, _MOST_GROWTH * opened.seek(0, 2))
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        passed, before = before, before + group.num_rows
        if not (group.num_rows and group.column(0).data_page_offset in span):
            continue
        chunks = [group.column(k) for k in columns]
        size = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
        _check_size(file.label, size, min(limit, MAX_ROW_BYTES * group.num_rows))
        size += sum(_most_repeated(packed, number, group.column(k)) for k in texts)
        _check_size(file.label, size // group.num_rows, 8 * MAX_ROW_BYTES)
        count = min(_BATCH_ROWS, max(1, group.num_rows * _BATCH_BYTES // max(1, size)))
        for rows in parquet.iter_batches(count, [number], names, use_threads=False):
            _check_size(file.label, unpacked := unpacked + rows.nbytes, limit)
            row_name, passed = rows_after(passed), passed + len(rows)
            file.share_read = passed / parquet.metadata.num_rows
            yield TableRows(rows.select(names), file.label, row_name)


def _most_repeated(packed: pq.ParquetFile, group: int, chunk: Any) -> int:
    """Returns the most bytes that a column can unpack to, by repeating its dictionary's entries."""
    if not chunk.has_dictionary_page:
        return 0
    first = next(packed.iter_batches(1, [group], [chunk.path_in_schema], use_threads=False))
    values = first.column(0)
    while is_list(values.type) or pa.types.is_struct(values.type):
        values = values.values if is_list(values.type) else values.field(0)
    if not pa.types.is_dictionary(values.type):
        return 0
    return int(chunk.num_values * (pc.max(pc.binary_length(values.dictionary)).as_py() or 0))


def _check_size(label: str, size: int, limit: int) -> None:
    if size > limit:
        raise RayvecError(
            f"{label} unpacks to over {limit:,} bytes. The limits are {_MOST_GROWTH:,} times a "
            f"file's size, and {MAX_ROW_BYTES:,} bytes a row. If it is meant so, split its rows, "
            "or write it without compression and dictionaries."
        )


FORMATS = [Format("parquet", "Parquet", read_parquet_rows, (".parquet", ".pq"), b"PAR1\x15")]
