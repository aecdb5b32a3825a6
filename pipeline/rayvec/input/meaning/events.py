"""Events: each row is one item of a session, perhaps with its time. The spool groups them later."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.meaning.base import Column, InputBatch, exploded
from rayvec.input.meaning.ids import as_session_keys, as_text, as_tokens
from rayvec.input.meaning.numbers import plain_numbers
from rayvec.input.meaning.text import Sentences
from rayvec.input.meaning.tokens import is_present
from rayvec.input.meaning.words import composed
from rayvec.input.tables.arrow_types import characters_of, is_list, is_text
from rayvec.input.tables.labels import ColumnLabel, first_failure
from rayvec.options.durations import seconds_in
from rayvec_workers.errors import RayvecError, shown

_TIME = pa.timestamp("ns")
_USUAL_YEARS = (6.3e17, 4.1e18)  # 1990 to 2100, in nanoseconds since 1970
_DATE_IN_DIGITS = r"^(199|20\d)\d(0[1-9]|1[0-2])[0-3]\d([0-2]\d([0-5]\d){0,2})?$"
_NUMBERS = (pa.int64(), pa.float64())


class Events(Sentences):
    """Reads rows as events. Their columns and header are found as those of sentences are."""

    def read_lists(self, rows: Iterator[Any]) -> Iterator[InputBatch]:
        raise RayvecError("The input is lists of tokens, and has no columns. Drop --group-by.")

    def read_columns(self, columns: list[Column]) -> Iterator[InputBatch]:
        options, columns = self.options, [column.parsed() for column in columns]
        for column in () if is_list(columns[0].values.type) else columns:
            if is_list(column.values.type):
                raise RayvecError(
                    f"The {column.label} holds lists, and a row has only one item. Choose another."
                )
        item, *keys = exploded(columns, self.findings.account)
        events = {"item": as_tokens(self.ids_in(item), item.label)}
        events["session"] = _joined(list(map(self.keys_in, keys, options.session_key)))
        for column in keys[len(options.session_key) :]:
            times = self.null_for_markers(column)
            if (
                times.type == pa.string()
                and b"," in characters_of(times)
                and not options.time_format
            ):
                times = plain_numbers(times, column.label, self.findings)
            order = _as_order(times, column.label, options.time_format)
            gap = options.session_gap
            events["order"] = _in_unit_of(gap, order, column.label) if gap else order
        complete = functools.reduce(pc.and_, map(is_present, events.values()))
        self.findings.account.null_rows += len(complete) - complete.true_count
        if complete.true_count:
            batch = pa.record_batch(events)
            yield batch.filter(complete) if complete.false_count else batch

    def keys_in(self, column: Column, name: str) -> pa.Array:
        """Returns, as text, the values of the column that --group-by gives this name."""
        return composed(as_session_keys(self.ids_in(column, as_integers=False), column.label))


def _joined(keys: list[pa.Array]) -> pa.Array:
    """Makes one key of several. It is null where a part is missing."""
    if len(keys) == 1:
        return keys[0]
    return pc.binary_join_element_wise(
        *(pc.if_else(is_present(key), key, None) for key in keys), "\0"
    )


def gap_length(gap: str) -> float:
    """Returns --session-gap in the unit of the events' `order`, which for times is the
    nanosecond."""
    return float(gap) if (seconds := seconds_in(gap)) is None else round(seconds * 1e9)


def _in_unit_of(gap: str, order: pa.Array, label: ColumnLabel) -> pa.Array:
    """Makes times of numbers that count from 1970, if the gap is a length of time."""
    has_unit, are_times = seconds_in(gap) is not None, order.type == _TIME
    if order.null_count == len(order) or has_unit == are_times:
        return order
    if are_times:
        raise RayvecError(f"The {label} holds times, so give --session-gap a unit, as in 30m.")
    some = order.drop_null()[:1000].cast(pa.string())
    if pc.all(pc.match_substring_regex(some, _DATE_IN_DIGITS)).as_py():
        raise RayvecError(
            f"The {label} holds dates such as {some[0].as_py()}. Say how they are written, as in "
            f"--time-format {'%Y%m%d%H%M%S'[: len(some[0].as_py()) - 2]}."
        )
    usual = pc.quantile(order, interpolation="lower")[0].as_py()
    for nanoseconds in (10**9, 10**6, 10**3, 1):
        if _USUAL_YEARS[0] <= usual * nanoseconds <= _USUAL_YEARS[1]:
            with contextlib.suppress(pa.ArrowInvalid):  # some other value is out of range
                return (
                    pc.round(pc.multiply_checked(order, nanoseconds)).cast(pa.int64()).cast(_TIME)
                )
    raise RayvecError(
        f"The {label} holds numbers such as {usual}, which are not all times since 1970, so their "
        "unit is unknown. Give --session-gap as a plain number in that unit: for seconds, "
        f"--session-gap {seconds_in(gap):.0f}."
    )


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
    if column.type == pa.string() and b"/" in characters_of(column[:1000]):
        values = pc.replace_substring_regex(values, r"^(\d{4})/(\d\d)/(\d\d)", r"\1-\2-\3")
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
