"""Parquet. A task reads the row groups that start within its bytes."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from rayvec.input.bytes import OpenFile
from rayvec.input.tables import Format, TableConsumer, TableRows
from rayvec.input.tables.labels import rows_after
from rayvec_workers.errors import RayvecError


def read_parquet_rows(file: OpenFile, consumer: TableConsumer) -> Iterator[TableRows]:
    try:
        with file.seekable() as (opened, span):
            parquet = pq.ParquetFile(opened, buffer_size=2**22, pre_buffer=False)
            schema, before = parquet.schema_arrow, 0
            names = [schema.names[number] for number in consumer.choose(schema, file.label)]
            for number in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(number)
                passed, before = before, before + group.num_rows
                if group.num_rows and group.column(0).data_page_offset in span:
                    values = max(group.column(k).num_values for k in range(group.num_columns))
                    size = max(group.total_byte_size, 8 * values)
                    count = min(2**18, max(1, group.num_rows * 2**22 // size))
                    for rows in parquet.iter_batches(count, [number], names, use_threads=False):
                        row_name, passed = rows_after(passed), passed + len(rows)
                        file.share_read = passed / parquet.metadata.num_rows
                        yield TableRows(rows.select(names), file.label, row_name)
    except (pa.ArrowException, OSError) as error:
        raise RayvecError(
            f"{file.label} is a truncated or damaged Parquet file ({error}). Copy it again."
        ) from error


FORMATS = [Format("parquet", "Parquet", read_parquet_rows, (".parquet", ".pq"), b"PAR1\x15")]
