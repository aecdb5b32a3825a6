"""Cells that stand for a missing value."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from rayvec.readers.arrow_types import characters_of
from rayvec.readers.reading import Reading
from rayvec_workers.errors import shown

OF_DATABASES = ("NULL", "null", "\\N")  # no id is spelled so
MARKERS: tuple[str, ...] = (
    *OF_DATABASES,
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "<NA>",
    "nan",
    "NaN",
    "NaT",
    "None",
)
MARKERS += ("#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!")  # a spreadsheet's errors


def without_markers(values: pa.Array, column: str, reading: Reading, is_csv: bool) -> pa.Array:
    """Makes the markers null. A typed column has nulls of its own, so only --null-values counts."""
    given = reading.options.null_values
    markers = MARKERS * is_csv if given is None else tuple(filter(None, given.split(",")))
    if is_csv:
        if not characters_of(values).translate(None, b"0123456789") and given is None:
            is_empty = pc.equal(pc.binary_length(values), 0)
            return pc.if_else(is_empty, None, values) if is_empty.true_count else values
        values, markers = pc.utf8_trim_whitespace(values), ("", *markers)
    if not markers:
        return values
    try:
        texts = values.cast(pa.string())
    except pa.ArrowException:  # such values have no spelling to match
        return values
    is_marker = pc.is_in(texts, pa.array(markers))
    if not is_marker.true_count:
        return values
    for marker in texts.filter(is_marker).unique().to_pylist() if given is None else ():
        if marker and marker not in OF_DATABASES:
            reading.account.warn(
                f"{shown(marker)} in column {shown(column)} was taken for a missing value. "
                "If it is a real one, list the true markers in --null-values, or give it ''."
            )
    return pc.if_else(is_marker, None, values)
