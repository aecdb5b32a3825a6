"""Events: each row is one item of a session, perhaps with its time. The spool groups them later."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.meaning.base import Column, InputBatch
from rayvec.input.meaning.ids import as_session_keys, as_text, as_tokens
from rayvec.input.meaning.text import Sentences
from rayvec.input.meaning.tokens import is_present
from rayvec.input.tables.arrow_types import characters_of, is_list, is_text
from rayvec.input.tables.labels import ColumnLabel, first_failure
from rayvec_workers.errors import RayvecError, shown

_TIME = pa.timestamp("ns")
_NUMBERS = (pa.int64(), pa.float64())


class Events(Sentences):
    """Reads rows as events. Their columns and header are found as those of sentences are."""

    def read_lists(self, rows: Iterator[Any]) -> Iterator[InputBatch]:
        raise RayvecError("The input is lists of tokens, and has no columns. Drop --group-by.")

    def read_columns(self, columns: list[Column]) -> Iterator[InputBatch]:
        item, session, *order = columns
        if is_list(item.values.type):
            raise RayvecError(
                f"The {item.label} already holds lists, so its rows are not events. "
                "Drop --group-by."
            )
        events = {
            "item": as_tokens(self.ids_in(item), item.label),
            "session": as_session_keys(self.ids_in(session, as_integers=False), session.label),
        }
        for column in order:
            times = self.null_for_markers(column)
            events["order"] = _as_order(times, column.label, self.options.time_format)
        complete = functools.reduce(pc.and_, map(is_present, events.values()))
        self.findings.account.null_rows += len(complete) - complete.true_count
        if complete.true_count:
            batch = pa.record_batch(events)
            yield batch.filter(complete) if complete.false_count else batch


def _as_order(column: pa.Array, label: ColumnLabel, time_format: str | None) -> pa.Array:
    """Reads the column of --order-by as numbers or as times. As text, "10" would sort before
    "9"."""
    kinds: tuple[pa.DataType, ...] = _NUMBERS
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _cast(column, column, (_TIME,), label)
    if is_text(column.type) or time_format:
        column = as_text(column, label) if is_text(column.type) else column.cast(pa.string())
        if characters_of(column).translate(None, b"0123456789") or time_format:
            column = pc.utf8_trim_whitespace(column)
        column = pc.if_else(pc.equal(pc.binary_length(column), 0), None, column)
        if time_format:
            return _parse_with_format(column, label, time_format)
        kinds = (*kinds, _TIME, pa.timestamp("ns", "UTC"))
    values = column
    if column.type == pa.string() and _has_non_iso_zone(column):  # as BigQuery and Rails write it
        values = pc.replace_substring_regex(column, r" ?(UTC|GMT)$", "Z")
        values = pc.replace_substring_regex(values, r" ([-+]\d\d(:?\d\d)?)$", r"\1")
    return _cast(values, column, kinds, label)


def _has_non_iso_zone(column: pa.Array) -> bool:
    characters = characters_of(column)
    return any(zone in characters for zone in (b"UTC", b"GMT", b" +", b" -"))


def _cast(
    values: pa.Array, written: pa.Array, kinds: tuple[pa.DataType, ...], label: ColumnLabel
) -> pa.Array:
    """Casts to the first type that holds all values. A failing cast is slow, so 16 are tried
    first."""
    some = values.drop_null()[:16]
    for kind in kinds:
        try:
            some.cast(kind)
            ordered = values.cast(kind)
        except pa.ArrowException:
            continue
        if pa.types.is_timestamp(kind):
            return ordered.cast(_TIME)
        return pc.if_else(pc.is_nan(ordered), None, ordered) if kind == pa.float64() else ordered
    at = max(first_failure(len(values), lambda part: values[part].cast(kind)) for kind in kinds)  # noqa: B023
    raise RayvecError(
        f"Cannot order by the {label}: {label.row(at)} holds {shown(str(written[at]))}. It must "
        "hold plain numbers, or times such as 2024-01-31 09:30:00, all written alike. Name another "
        "way of writing times with --time-format, or a missing value with --null-values."
    )


def _parse_with_format(column: pa.Array, label: ColumnLabel, time_format: str) -> pa.Array:
    import pandas as pd  # Arrow's strptime lacks %f, and takes 30 February for a day in March

    try:
        times = pd.to_datetime(column.to_pandas(), format=time_format, errors="coerce", utc=True)
    except ValueError as error:
        raise RayvecError(f"--time-format {shown(time_format)} is not valid: {error}.") from error
    parsed = pa.array(times)
    for at in pc.indices_nonzero(pc.and_(parsed.is_null(), column.is_valid()))[:1].to_pylist():
        raise RayvecError(
            f"{label.cell(at)} holds {shown(column[at].as_py())}, which is no time of the form "
            f"{shown(time_format)}. Mend --time-format, or list the value in --null-values."
        )
    return _cast(parsed, column, (_TIME,), label)
