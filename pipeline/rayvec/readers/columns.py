"""From a table's rows to words or events, whichever file or dataset they came from."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from rayvec.options import InputOptions
from rayvec.readers.arrow_types import is_list, is_text, without_views
from rayvec.readers.edges import edge_columns, edges_of, note_unused
from rayvec.readers.reading import InputBatch, Reading
from rayvec.readers.tokens import as_tokens, is_present, list_items, split_text
from rayvec_workers.errors import RayvecError, shown

_SLICE_BYTES, _SLICE_EDGES = 8 * 2**20, 2**18


def _plain(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):  # Ray Data keeps equally long lists as tensors
        return kind.storage_type
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _fits(kind: pa.DataType, options: InputOptions) -> bool:
    kind = _plain(kind)
    if options.group_by:
        return is_text(kind) or pa.types.is_integer(kind)
    if is_list(kind):
        item = _plain(kind.value_type)
        return is_text(item) or pa.types.is_integer(item) or pa.types.is_null(item)
    return is_text(kind)


def wanted_columns(schema: pa.Schema, options: InputOptions, where: str) -> list[str]:
    """The column of tokens, then those of --group-by and --order-by; or those of an edge."""
    if options.edges:
        return edge_columns(schema.names, options, where)
    listing = ", ".join(f"{shown(field.name)} ({field.type})" for field in list(schema)[:20])
    named = {
        "--column": options.column,
        "--group-by": options.group_by,
        "--order-by": options.order_by,
    }
    for flag, name in named.items():
        if name is not None and schema.names.count(name) != 1:
            problem = "several columns named" if name in schema.names else "no column"
            raise RayvecError(
                f"{where} has {problem} {shown(name)}. Give {flag} one of: {listing}."
            )
    keys = [name for name in (options.group_by, options.order_by) if name is not None]
    if options.column is not None:
        return [options.column, *keys]
    fitting = [f.name for f in schema if f.name not in keys and _fits(f.type, options)]
    if len(fitting) == 1:
        return [*fitting, *keys]
    if fitting:
        raise RayvecError(
            f"{where} has several columns that could hold the tokens. "
            f"Choose one with --column: {', '.join(map(shown, fitting))}."
        )
    raise RayvecError(
        f"{where} has no column of text or of token lists: it has {listing}. "
        "If each row is one event, pass --column with --group-by and --order-by."
    )


def choose_columns(schema: pa.Schema, where: str, reading: Reading) -> list[str]:
    """`wanted_columns` for a file, noting the choice so that files can be checked to agree."""
    if reading.takes_whole_tables:
        return list(schema.names)
    names, choices = wanted_columns(schema, reading.options, where), reading.columns
    choices.chosen[names[0]] = where
    used = names[:1] if reading.options.edges else names
    choices.passed_over.update((name, where) for name in schema.names[:1000] if name not in used)
    if reading.options.edges:
        note_unused(schema.names, names, reading)
    return names


def rows_after(count: int) -> Callable[[int], str]:
    return lambda at: f"row {count + at + 1:,}"


def read_rows(
    rows: pa.RecordBatch,
    where: str,
    reading: Reading,
    column: str | None,
    row: Callable[[int], str],
) -> Iterator[InputBatch]:
    """Turns rows into words, events or edges. `row` names one of them, for messages.

    If the reader has chosen the columns, `rows` has just those, and `column` is the first.
    """
    if not len(rows):
        return
    if reading.takes_whole_tables:
        yield rows
        return
    if reading.options.edges:
        names = rows.schema.names if column else choose_columns(rows.schema, where, reading)
        for start in range(0, len(rows), _SLICE_EDGES):
            part = [unwrapped(rows[name].slice(start, _SLICE_EDGES)) for name in names]
            yield from edges_of(part, where, functools.partial(_later, row, start), reading)
        return
    options = dataclasses.replace(reading.options, column=column or reading.options.column)
    names = wanted_columns(rows.schema, options, where)
    places = [f"column {shown(name)} of {where}" for name in names]
    columns = [unwrapped(rows[name]) for name in names]
    step = max(1, len(rows) * _SLICE_BYTES // max(1, sum(column.nbytes for column in columns)))
    for start in range(0, len(rows), step):
        part = [column.slice(start, step) for column in columns]
        if options.group_by:
            yield from _events(part, places, reading)
        else:
            yield from _words(part[0], places[0], reading)


def _later(row: Callable[[int], str], start: int, at: int) -> str:
    return row(start + at)


def unwrapped(column: pa.Array) -> pa.Array:
    if isinstance(column, pa.ExtensionArray):
        return column.storage
    if (kind := without_views(column.type)) != column.type:
        column = column.cast(kind)
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _words(column: pa.Array, where: str, reading: Reading) -> Iterator[InputBatch]:
    reading.account.null_rows += column.null_count
    if column.null_count == len(column):
        return
    if is_list(column.type):
        yield list_items(column.drop_null(), where, reading.account)
    elif is_text(column.type):
        try:
            lines = column.cast(pa.large_string()).drop_null()
            lines.validate(full=True)
        except pa.ArrowInvalid as error:
            raise RayvecError(f"The {where} is not UTF-8 ({error}). Decode it first.") from error
        yield split_text(lines.cast(pa.string()), reading.options, where, reading.account)
    else:
        raise RayvecError(
            f"The {where} has type {column.type}, not text or lists of tokens. Choose another with "
            "--column; or, if each row is one event, pass --group-by and --order-by."
        )


def _events(columns: list[pa.Array], places: list[str], reading: Reading) -> Iterator[InputBatch]:
    if is_list(columns[0].type):
        raise RayvecError(
            f"The {places[0]} already holds lists, so its rows are not events. Drop --group-by."
        )
    events = {"item": as_tokens(columns[0], places[0]), "session": _as_key(columns[1], places[1])}
    if len(columns) > 2:
        events["order"] = _as_order(columns[2], places[2])
    complete = is_present(events["item"])
    for column in events.values():
        complete = pc.and_(complete, is_present(column))
    reading.account.null_rows += len(complete) - complete.true_count
    if complete.true_count:
        yield pa.record_batch(events).filter(complete)


def _as_key(column: pa.Array, where: str) -> pa.Array:
    """Makes session keys text, so that files of different types agree."""
    try:
        if isinstance(column.type, pa.FixedSizeBinaryType) or pa.types.is_binary(column.type):
            return pa.array([value and value.hex() for value in column.to_pylist()], pa.string())
        return column.cast(pa.string())
    except pa.ArrowException as error:
        raise RayvecError(f"Cannot group by the {where}, of type {column.type}.") from error


def _as_order(column: pa.Array, where: str) -> pa.Array:
    """Makes a column numbers or times. As text, "10" would sort before "9"."""
    kind = column.type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        candidates = [pa.timestamp("ns")]
    elif is_text(kind):
        column = pc.utf8_trim_whitespace(column.cast(pa.string()))
        column = pc.if_else(is_present(column), column, None)
        candidates = [pa.int64(), pa.float64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")]
    else:
        candidates = [pa.int64(), pa.float64()]
    for candidate in candidates:
        try:
            ordered = column.cast(candidate)
        except pa.ArrowException as error:
            reason = error
            continue
        if pa.types.is_timestamp(candidate):
            return ordered.cast(pa.timestamp("ns"))
        return (
            pc.if_else(pc.is_nan(ordered), None, ordered) if candidate == pa.float64() else ordered
        )
    raise RayvecError(
        f"Cannot order by the {where} ({reason}). "
        "It must hold plain numbers, or times such as 2024-01-31 09:30:00, all written alike."
    )
