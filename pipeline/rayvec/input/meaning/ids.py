"""One id is one id, whether it is stored as an integer, a float, a decimal or text."""

from __future__ import annotations

import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.bytes.decoding import MAX_TOKEN_BYTES
from rayvec.input.tables.arrow_types import characters_of, is_text, unwrapped
from rayvec.input.tables.labels import ColumnLabel, first_failure
from rayvec_workers.errors import RayvecError, shown

# As pandas, R and Spark print a whole float. A hexadecimal id may look like 12e5, and is left.
_WHOLE = r"^-?(0|[1-9]\d*)\.0*$"
_SCIENTIFIC = r"^-?\d(\.\d+)?[eE]\+\d+$|^-?\d\.\d+[eE]\d+$"
_UUID = pa.binary(16)


def as_tokens(values: pa.Array, label: ColumnLabel) -> pa.Array:
    """Casts values to strings or int64, and refuses those that would not stay exact."""
    values = unwrapped(values)
    kind = values.type
    if pa.types.is_floating(kind):
        values = _checked_floats(values, label)
        for at in _where(pc.not_equal(values, pc.floor(values))):
            raise RayvecError(
                f"{label.cell(at)} holds {values[at].as_py()}, and tokens must be strings or "
                "integers. Choose another column, or cast this one."
            )
        return values.cast(pa.int64())
    if pa.types.is_integer(kind) or pa.types.is_decimal(kind):
        fits = kind != pa.uint64() or (pc.max(values).as_py() or 0) < 2**63
        if pa.types.is_integer(kind) and fits:
            return values.cast(pa.int64())
        return integers_if_exact(_without_point(values.cast(pa.string())))
    if kind == _UUID:
        return pa.array(
            [raw and str(uuid.UUID(bytes=raw)) for raw in values.to_pylist()], pa.string()
        )
    if not (is_text(kind) or pa.types.is_null(kind)):
        raise RayvecError(
            f"There are tokens of type {kind} in {label}. Tokens must be strings or integers: "
            "cast them."
        )
    check_length(strings := as_text(values, label), label)
    return strings


def as_text(values: pa.Array, label: ColumnLabel) -> pa.Array:
    def cast(part: slice) -> pa.Array:
        strings = values[part].cast(pa.large_string())
        strings.validate(full=True)
        return strings

    try:
        return cast(slice(None)).cast(pa.string())
    except pa.ArrowInvalid as error:
        at = first_failure(len(values), cast)
        raw = values[at : at + 1].cast(pa.large_binary())[0].as_py()
        raise RayvecError(
            f"{label.cell(at)} holds {shown(raw)}, which is not UTF-8. Decode the column first."
        ) from error


def as_session_keys(values: pa.Array, label: ColumnLabel) -> pa.Array:
    """Makes them text, so that files of different types agree."""
    kind = values.type
    if pa.types.is_floating(kind):
        values = _checked_floats(values, label)
        whole = pc.floor(values).cast(pa.int64()).cast(pa.string())
        return pc.if_else(pc.equal(values, pc.floor(values)), whole, values.cast(pa.string()))
    if kind == _UUID or pa.types.is_decimal(kind):
        return as_tokens(values, label).cast(pa.string())
    if isinstance(kind, pa.FixedSizeBinaryType) or pa.types.is_binary(kind):
        return pa.array([value and value.hex() for value in values.to_pylist()], pa.string())
    if is_text(kind):
        return as_text(values, label)
    try:
        return values.cast(pa.string())
    except pa.ArrowException as error:
        raise RayvecError(
            f"Cannot group by the {label}, of type {kind}. Give --group-by a column of ids."
        ) from error


def endings_in(cells: pa.Array) -> set[str]:
    """Returns how the cells' whole numbers end: ".0" and the like, and "" if some cell is no
    float."""
    if b"." not in (characters := characters_of(cells)) and b"+" not in characters:
        return {""} if characters else set()
    cells = cells.drop_null()
    whole = cells.filter(pc.match_substring_regex(cells, _WHOLE))
    endings = set(pc.replace_substring_regex(whole, r"^-?\d+", "").unique().to_pylist())
    is_float = pc.match_substring_regex(cells, rf"^-?\d+\.\d*$|{_SCIENTIFIC}")
    return endings | ({""} if is_float.false_count else set())


def without_zero_decimals(texts: pa.Array) -> pa.Array:
    """Turns 38.0 into 38, also after an `=`, unless the texts spell that number in both ways."""
    short = pc.replace_substring_regex(texts, r"(^|=)(-?(?:0|[1-9]\d*))\.0*$", r"\1\2")
    if short.equals(texts):
        return texts
    spellings = pa.table({"short": short, "text": texts}).group_by("short")
    counted = spellings.aggregate([("text", "count_distinct")])
    told_apart = counted.filter(pc.greater(counted["text_count_distinct"], 1))["short"]
    return pc.if_else(pc.is_in(short, value_set=told_apart.combine_chunks()), texts, short)


def ids_from_text(
    cells: pa.Array, label: ColumnLabel, as_integers: bool, keeps_decimals: bool = False
) -> pa.Array:
    """Turns 501.0 into 501, unless it `keeps_decimals`. With `as_integers`, the cells then become
    int64 if that loses nothing: 007 stays text."""
    if b"." in (characters := characters_of(cells)) or b"+" in characters:
        is_scientific = pc.match_substring_regex(cells, _SCIENTIFIC)
        is_float = pc.or_(is_scientific, pc.match_substring_regex(cells, _WHOLE)).fill_null(False)
        numbers = pc.if_else(is_float, cells, None).cast(pa.float64())
        # A spreadsheet writes E+, and may show fewer digits than the number has.
        digits = pc.find_substring(pc.utf8_ltrim(pc.replace_substring(cells, ".", ""), "-"), "E+")
        is_short = pc.greater_equal(pc.abs(numbers), pc.power(10.0, digits))
        is_rounded = pc.and_(pc.greater(digits, 0), is_short)
        for at in _where(pc.or_kleene(is_rounded, pc.greater_equal(pc.abs(numbers), 2.0**53))):
            raise _inexact(cells[at].as_py(), label, at)
        is_whole = pc.equal(numbers, pc.floor(numbers)).fill_null(False)
        is_whole = pc.and_(is_whole, is_scientific.fill_null(False)) if keeps_decimals else is_whole
        cells = pc.if_else(is_whole, pc.floor(numbers).cast(pa.int64()).cast(pa.string()), cells)
    return integers_if_exact(cells) if as_integers else cells


def _without_point(decimals: pa.Array) -> pa.Array:
    plain = pc.replace_substring_regex(decimals, r"^0E-\d+$", "0")
    return pc.replace_substring_regex(plain, r"^(-?\d+)\.0*$", r"\1")


def integers_if_exact(cells: pa.Array) -> pa.Array:
    if characters_of(cells).translate(None, b"-0123456789"):  # a failing cast is slow
        return cells
    try:
        numbers = cells.cast(pa.int64())
    except pa.ArrowInvalid:
        return cells
    return numbers if numbers.cast(pa.string()).equals(cells) else cells


def _checked_floats(values: pa.Array, label: ColumnLabel) -> pa.Array:
    """Makes NaN null, and refuses floats of 2^53 or more (in float32, 2^24), which blur ids."""
    limit = 2.0 ** (np.finfo(f"float{values.type.bit_width}").nmant + 1)
    values = values.cast(pa.float64())
    values = pc.if_else(pc.is_nan(values), None, values)
    for at in _where(pc.greater_equal(pc.abs(values), limit)):
        raise _inexact(values[at].as_py(), label, at)
    return values


def _inexact(value: object, label: ColumnLabel, at: int) -> RayvecError:
    return RayvecError(
        f"{label.cell(at)} holds {shown(value)}, a float that is too large to be an exact id, so "
        "different ids may have become one. Export the column again, as integers or as text."
    )


def _where(flags: pa.Array) -> list[int]:
    """Returns a list of the first index that is true, or an empty one."""
    return pc.indices_nonzero(flags.fill_null(False))[:1].to_pylist()


def check_length(tokens: pa.Array, where: object) -> None:
    if (pc.max(lengths := pc.binary_length(tokens)).as_py() or 0) > MAX_TOKEN_BYTES:
        token = tokens.filter(pc.greater(lengths, MAX_TOKEN_BYTES))[0].as_py()
        raise RayvecError(
            f"There is a token of more than {MAX_TOKEN_BYTES:,} bytes, the limit, in {where}; it "
            f"starts with {shown(token, 30)}. Separate tokens by spaces, or leave this file out."
        )
