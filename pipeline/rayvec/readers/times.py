"""The column of --order-by, as numbers or as times. As text, "10" would sort before "9"."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from rayvec.readers.arrow_types import characters_of, is_text
from rayvec.readers.ids import as_text
from rayvec.readers.places import Place, first_failure
from rayvec_workers.errors import RayvecError, shown

_TIME = pa.timestamp("ns")
_NUMBERS = (pa.int64(), pa.float64())


def as_order(column: pa.Array, place: Place, time_format: str | None) -> pa.Array:
    kinds: tuple[pa.DataType, ...] = _NUMBERS
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _cast(column, column, (_TIME,), place)
    if is_text(column.type) or time_format:
        column = as_text(column, place) if is_text(column.type) else column.cast(pa.string())
        if characters_of(column).translate(None, b"0123456789") or time_format:
            column = pc.utf8_trim_whitespace(column)
        column = pc.if_else(pc.equal(pc.binary_length(column), 0), None, column)
        if time_format:
            return _formatted(column, place, time_format)
        kinds = (*kinds, _TIME, pa.timestamp("ns", "UTC"))
    values = column
    if column.type == pa.string() and _has_loose_zone(column):  # as BigQuery and Rails write it
        values = pc.replace_substring_regex(column, r" ?(UTC|GMT)$", "Z")
        values = pc.replace_substring_regex(values, r" ([-+]\d\d(:?\d\d)?)$", r"\1")
    return _cast(values, column, kinds, place)


def _has_loose_zone(column: pa.Array) -> bool:
    characters = characters_of(column)
    return any(zone in characters for zone in (b"UTC", b"GMT", b" +", b" -"))


def _cast(
    values: pa.Array, written: pa.Array, kinds: tuple[pa.DataType, ...], place: Place
) -> pa.Array:
    """To the first kind that holds them all. A failing cast is slow, so a few values go first."""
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
    at = max(first_failure(len(values), lambda part: values[part].cast(it)) for it in kinds)  # noqa: B023
    raise RayvecError(
        f"Cannot order by the {place}: {place.row(at)} holds {shown(str(written[at]))}. It must "
        "hold plain numbers, or times such as 2024-01-31 09:30:00, all written alike. Name another "
        "way of writing times with --time-format, or a missing value with --null-values."
    )


def _formatted(column: pa.Array, place: Place, time_format: str) -> pa.Array:
    import pandas as pd  # Arrow's strptime lacks %f, and takes 30 February for a day in March

    try:
        times = pd.to_datetime(column.to_pandas(), format=time_format, errors="coerce", utc=True)
    except ValueError as error:
        raise RayvecError(f"--time-format {shown(time_format)} is not valid: {error}.") from error
    parsed = pa.array(times)
    for at in pc.indices_nonzero(pc.and_(parsed.is_null(), column.is_valid()))[:1].to_pylist():
        raise RayvecError(
            f"{place.cell(at)} holds {shown(column[at].as_py())}, which is no time of the form "
            f"{shown(time_format)}. Mend --time-format, or list the value in --null-values."
        )
    return _cast(parsed, column, (_TIME,), place)
