"""Tables in memory, from pandas, Polars, Arrow or Python's lists, as Arrow batches."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from rayvec.input.tables.labels import UNCONVERTIBLE, ColumnLabel, first_failure
from rayvec_workers.errors import RayvecError, shown


def from_pandas(frame: Any) -> pa.Table:
    """Converts a frame, with any named index last, as in its Parquet. A column of mixed values gets
    a type that cannot hold the tokens."""
    columns, index = (
        [],
        [name for name in frame.index.names if name is not None and name not in frame],
    )
    for column in [
        *(column for _, column in frame.items()),
        *map(frame.index.get_level_values, index),
    ]:
        try:
            columns.append(pa.array(column))
        except UNCONVERTIBLE:
            columns.append(pa.array([{}] * len(column), pa.struct([])))
    names = list(map(str, [*frame.columns, *index]))
    marks = {"pandas": json.dumps({"index_columns": names[len(frame.columns) :]})}
    return pa.table(columns, names, metadata=marks)


def lists_to_arrow(rows: Sequence[Any], label: ColumnLabel) -> pa.Array:
    for kind in (None, pa.uint64(), pa.list_(pa.uint64())):  # Arrow takes an integer for an int64
        try:
            return pa.array(rows, kind)
        except UNCONVERTIBLE as error:
            if kind is None and not isinstance(error, OverflowError):
                break
    at = min(first_failure(len(rows), lambda part: pa.array(rows[part])), len(rows) - 1)
    raise RayvecError(
        f"{label.cell(at)} holds {shown(str(rows[at]))}. Its values must be of one kind, "
        "and tokens all strings or all integers of 64 bits."
    )


def batches_of_column(values: pa.Array | pa.ChunkedArray, name: object) -> list[pa.RecordBatch]:
    return pa.table({str(name or "text"): values}).to_batches()


def batches_of_stream(given: Any) -> Iterable[pa.RecordBatch]:
    """Takes anything with Arrow's stream interface: a table, read as it comes, or a column."""
    try:
        return pa.RecordBatchReader.from_stream(given)
    except pa.ArrowInvalid:  # its rows are not records
        return batches_of_column(pa.chunked_array(given), getattr(given, "name", None))


def batches_of_series(series: Any) -> list[pa.RecordBatch]:
    """Takes a pandas Series of text."""
    try:
        return batches_of_column(pa.array(series), series.name)
    except UNCONVERTIBLE as error:
        at = first_failure(len(series), lambda part: pa.array(series.iloc[part]))
        raise RayvecError(
            f"Cannot read the Series: row {at + 1:,} holds {shown(series.iloc[at])}. "
            "Its values must be all text, or all lists of tokens."
        ) from error
