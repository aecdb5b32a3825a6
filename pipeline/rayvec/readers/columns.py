"""From a table's rows to words or events, whichever file or dataset they came from."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from rayvec.options import InputOptions
from rayvec.readers.arrow_types import is_list, is_text, unwrapped
from rayvec.readers.edges import edge_columns, edges_of, note_unused
from rayvec.readers.ids import as_session_keys, as_text, as_tokens, ids_from_text
from rayvec.readers.missing import without_markers
from rayvec.readers.mistaken import check_plain
from rayvec.readers.places import Place, RowName, find_column
from rayvec.readers.reading import InputBatch, Reading
from rayvec.readers.times import as_order
from rayvec.readers.tokens import is_present, list_items, split_text
from rayvec_workers.errors import RayvecError, shown

_SLICE_BYTES, _SLICE_EDGES = 8 * 2**20, 2**18
BASKETS = "If each line of a file is a basket, pass --input-format text --token-separator ','."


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


def _may_be_ids(kind: pa.DataType, options: InputOptions) -> bool:
    """Such a column is more often a price or the like, so it is taken only if no other fits."""
    kind = _plain(kind)
    if not options.group_by:
        kind = _plain(kind.value_type) if is_list(kind) else pa.null()
    return pa.types.is_floating(kind) or pa.types.is_decimal(kind) or kind == pa.binary(16)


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
    found = {}
    for flag, name in named.items():
        if name is None:
            continue
        found[flag] = find_column(schema.names, name) or ""
        if schema.names.count(found[flag]) != 1 or find_column(schema.names, name) is None:
            is_there = name.casefold() in map(str.casefold, schema.names)
            raise RayvecError(
                f"{where} has {'several columns named' if is_there else 'no column'} "
                f"{shown(name)}. Give {flag} one of: {listing}."
                + " If a table has no header, pass --no-header."
                * (name.isdecimal() and not options.no_header)
                + " If something else parts its columns, name the --separator." * (len(schema) == 1)
            )
    if len(set(found.values())) < len(found):
        raise RayvecError("--column, --group-by and --order-by must name different columns.")
    keys = [name for flag, name in found.items() if flag != "--column"]
    if options.column is not None:
        return list(found.values())
    others = [field for field in schema if field.name not in keys]
    fitting = [it.name for it in others if _fits(it.type, options)]
    fitting = fitting or [it.name for it in others if _may_be_ids(it.type, options)]
    if len(fitting) == 1:
        return [*fitting, *keys]
    if fitting:
        raise RayvecError(
            f"{where} has several columns that could hold the tokens. "
            f"Choose one with --column: {', '.join(map(shown, fitting))}."
            + f" {BASKETS}"
            * (not keys and len(fitting) == len(schema))
        )
    raise RayvecError(
        f"{where} has no column of text or of token lists: it has {listing}. "
        f"If each row is one event, pass --column with --group-by and --order-by. {BASKETS}"
    )


def choose_columns(schema: pa.Schema, where: str, reading: Reading) -> list[str]:
    """`wanted_columns` for a file, noting the choice so that files can be checked to agree.

    Some may be columns that only the folders' names hold, which `read_rows` adds.
    """
    if reading.takes_whole_tables:
        return list(schema.names)
    choices, whole = reading.columns, schema
    for name in _partition_columns(schema.names, reading):
        whole = whole.append(pa.field(name, pa.string()))
    names = wanted_columns(whole, reading.options, where)
    choices.chosen[names[0]] = where
    used = names[:1] if reading.options.edges else names
    choices.passed_over.update((name, where) for name in schema.names[:1000] if name not in used)
    if reading.options.edges:
        note_unused(schema.names, names, reading)
    return names


def _partition_columns(names: Sequence[str], reading: Reading) -> list[str]:
    """Those that the user named, and that the file itself lacks."""
    wanted = reading.partition if reading.takes_whole_tables else reading.options.columns
    lacking = (name for name in wanted if find_column(names, name) is None)
    return [key for name in lacking if (key := find_column(list(reading.partition), name))]


def read_rows(
    rows: pa.RecordBatch, where: str, reading: Reading, column: str | None, row: RowName
) -> Iterator[InputBatch]:
    """Turns rows into words, events or edges. `row` names one of them, for messages.

    If the reader has chosen the columns, `rows` has just those, and `column` is the first.
    """
    if not len(rows):
        return
    for name in _partition_columns(rows.schema.names, reading):
        value = without_markers(pa.array([reading.partition[name]]), name, reading, is_csv=True)
        value = ids_from_text(value, Place(name, where), as_integers=True)
        rows = rows.append_column(name, pa.repeat(value[0], len(rows)))
    if reading.takes_whole_tables:
        yield rows
        return
    if reading.options.edges:
        names = rows.schema.names if column else choose_columns(rows.schema, where, reading)
        for start in range(0, len(rows), _SLICE_EDGES):
            part = [unwrapped(rows[name].slice(start, _SLICE_EDGES)) for name in names]
            part[:2] = (without_markers(it, "", reading, is_csv=False) for it in part[:2])
            yield from edges_of(part, where, functools.partial(_later, row, start), reading)
        return
    options = dataclasses.replace(reading.options, column=column or reading.options.column)
    names = wanted_columns(rows.schema, options, where)
    columns = [unwrapped(rows[name]) for name in names]
    step = max(1, len(rows) * _SLICE_BYTES // max(1, sum(column.nbytes for column in columns)))
    for start in range(0, len(rows), step):
        part = [column.slice(start, step) for column in columns]
        places = [Place(name, where, functools.partial(_later, row, start)) for name in names]
        if options.group_by:
            yield from _events(part, places, reading)
        else:
            yield from _words(part[0], places[0], reading)


def _later(row: RowName, start: int, at: int) -> str:
    return row(start + at)


def _words(column: pa.Array, place: Place, reading: Reading) -> Iterator[InputBatch]:
    reading.account.null_rows += column.null_count
    if column.null_count == len(column):
        return
    place = place.by(lambda at: pc.indices_nonzero(column.is_valid())[at].as_py())
    if is_list(column.type):
        yield list_items(column.drop_null(), place, reading.account)
    elif is_text(column.type):
        lines, where = as_text(column.drop_null(), place), str(place)
        check_plain(lines, where, reading, is_file=False)
        yield split_text(lines, reading.options, where, reading.account)
    else:
        raise RayvecError(
            f"The {place} has type {column.type}, not text or lists of tokens. Choose another with "
            "--column; or, if each row is one event, pass --group-by and --order-by."
        )


def _events(columns: list[pa.Array], places: list[Place], reading: Reading) -> Iterator[InputBatch]:
    if is_list(columns[0].type):
        raise RayvecError(
            f"The {places[0]} already holds lists, so its rows are not events. Drop --group-by."
        )
    item, session, *order = (
        without_markers(column, place.column or "", reading, is_csv=False)
        for column, place in zip(columns, places, strict=True)
    )
    events = {"item": as_tokens(item, places[0]), "session": as_session_keys(session, places[1])}
    for column in order:
        events["order"] = as_order(column, places[2], reading.options.time_format)
    complete = functools.reduce(pc.and_, map(is_present, events.values()))
    reading.account.null_rows += len(complete) - complete.true_count
    if complete.true_count:
        batch = pa.record_batch(events)
        yield batch.filter(complete) if complete.false_count else batch
