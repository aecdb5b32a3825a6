"""Parquet."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from rayvec.readers.columns import choose_columns, read_rows
from rayvec.readers.places import rows_after
from rayvec.readers.reading import InputBatch, Reading
from rayvec_workers.errors import RayvecError


def read_parquet(
    file: pa.NativeFile, label: str, span: range, reading: Reading
) -> Iterator[InputBatch]:
    """Reads the row groups that start within the span."""
    try:
        parquet = pq.ParquetFile(file, buffer_size=2**22, pre_buffer=False)
        chosen = choose_columns(parquet.schema_arrow, label, reading)
        names = [name for name in chosen if name in parquet.schema_arrow.names]
        done = before = 0
        if isinstance(file, pa.NativeFile):
            reading.bytes_done = lambda: file.size() * done // parquet.metadata.num_rows
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            passed, before = before, before + group.num_rows
            if group.num_rows and group.column(0).data_page_offset in span:
                values = max(group.column(k).num_values for k in range(group.num_columns))
                size = max(group.total_byte_size, 8 * values)
                count = min(2**18, max(1, group.num_rows * 2**22 // size))
                for rows in parquet.iter_batches(count, [number], names, use_threads=False):
                    done += len(rows)
                    row, passed = rows_after(passed), passed + len(rows)
                    yield from read_rows(rows.select(names), label, reading, chosen[0], row)
    except (pa.ArrowException, OSError) as error:
        raise RayvecError(
            f"{label} is a truncated or damaged Parquet file ({error}). Copy it again."
        ) from error
