"""Columns of structs and lists: reaching a field by a dotted path, and making a row of each
item."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.tables.arrow_types import is_list, is_text, unwrapped
from rayvec.input.tables.labels import find_column
from rayvec_workers.errors import shown
from rayvec_workers.records import Array
from rayvec_workers.rows import running_total

STEP = "\x1f"  # between the names on the way to a field, where a dot may be part of one


def lengths_of(lists: pa.Array) -> Array:
    return lists.value_lengths().fill_null(0).to_numpy()


def owners_of(lists: pa.Array) -> Array:
    """Returns the row of each item of the lists."""
    return np.repeat(np.arange(len(lists)), lengths_of(lists))


def fields_in(kind: pa.DataType) -> list[pa.Field]:
    """Returns the fields of a struct, or of the structs in a list. Other types have none."""
    return (
        fields_in(kind.value_type) if is_list(kind) else [*kind] if pa.types.is_struct(kind) else []
    )


def reach(values: pa.Array, steps: Sequence[str]) -> pa.Array:
    """Follows the names of fields. Through lists, it gives one list a row.

    Raises KeyError if there is no such field.
    """
    values = unwrapped(values)
    if pa.types.is_map(values.type) and steps and is_text(values.type.key_type):
        key = pa.scalar(steps[0], values.type.key_type)
        return reach(pc.map_lookup(values, key, "first"), steps[1:])
    if is_list(values.type):
        items, offsets = reach(values.flatten(), steps), running_total(lengths_of(values))
        if is_list(items.type):
            items, offsets = items.flatten(), running_total(lengths_of(items))[offsets]
        return pa.LargeListArray.from_arrays(offsets, items, mask=values.is_null())
    if not steps or pa.types.is_null(values.type):
        return values
    names = [field.name for field in fields_in(values.type)]
    if (name := find_column(names, steps[0])) is None:
        raise KeyError(steps[0])
    return reach(pc.struct_field(values, [names.index(name)]), steps[1:])


class FieldPath(NamedTuple):
    """Where a name such as `events.aid` leads."""

    column: str
    steps: list[str]
    type: pa.DataType


def starts_of(names: Sequence[str], wanted: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each column that a dotted name may begin with, and the rest of the name."""
    parts = wanted.split(".")
    for at in range(len(parts) - 1, 0, -1):
        if (column := find_column(names, ".".join(parts[:at]))) is not None:
            yield column, parts[at:]


def find_path(schema: pa.Schema, wanted: str) -> FieldPath | None:
    for column, steps in starts_of(schema.names, wanted):
        with contextlib.suppress(KeyError):
            empty = pa.nulls(0, schema.field(schema.names.index(column)).type)
            return FieldPath(column, steps, reach(empty, steps).type)
    return None


def with_types(fields: Iterable[pa.Field], above: str = "") -> Iterator[str]:
    """Yields each column's name and type for a message, with a struct's fields in its place."""
    for field in fields:
        if inner := fields_in(field.type):
            yield from with_types(inner, f"{above}{field.name}.")
        else:
            yield f"{shown(above + field.name)} ({field.type})"
