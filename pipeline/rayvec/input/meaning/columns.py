"""Choosing a table's column of tokens, and finding those of --group-by and --order-by."""

from __future__ import annotations

import pyarrow as pa

from rayvec.input.tables.arrow_types import is_list, is_text
from rayvec.input.tables.labels import find_column
from rayvec.options.sections import InputOptions
from rayvec_workers.errors import RayvecError, shown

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
    """Whether a column of floats or the like could hold ids. It is more often a price, so it is
    taken only if no other fits."""
    kind = _plain(kind)
    if not options.group_by:
        kind = _plain(kind.value_type) if is_list(kind) else pa.null()
    return pa.types.is_floating(kind) or pa.types.is_decimal(kind) or kind == pa.binary(16)


def wanted_columns(schema: pa.Schema, options: InputOptions, where: str) -> list[str]:
    """Returns the column of tokens, and then those of --group-by and --order-by."""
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
                + " If something else separates its columns, name the --separator."
                * (len(schema) == 1)
            )
    if len(set(found.values())) < len(found):
        raise RayvecError("--column, --group-by and --order-by must name different columns.")
    keys = [name for flag, name in found.items() if flag != "--column"]
    if options.column is not None:
        return list(found.values())
    others = [field for field in schema if field.name not in keys]
    fitting = [field.name for field in others if _fits(field.type, options)]
    fitting = fitting or [field.name for field in others if _may_be_ids(field.type, options)]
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
