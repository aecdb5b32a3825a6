"""Choosing a table's column of tokens, and finding those of --group-by and --order-by."""

from __future__ import annotations

import pyarrow as pa

from rayvec.input.tables.arrow_types import is_list, is_text
from rayvec.input.tables.labels import find_column, index_columns, listed
from rayvec.input.tables.nested import fields_in, with_types
from rayvec.options.sections import InputOptions
from rayvec_workers.errors import RayvecError, shown

BASKETS = "If each line of a file is a basket, pass --input-format text --token-separator ','."


def _plain(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):  # Ray Data keeps equally long lists as tensors
        return kind.storage_type
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def may_hold_tokens(kind: pa.DataType, options: InputOptions) -> bool:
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


def no_such_column(
    schema: pa.Schema, flag: str, name: str, where: str, hint: str = ""
) -> RayvecError:
    is_there = name.casefold() in map(str.casefold, schema.names)
    return RayvecError(
        f"{where} has {'several columns named' if is_there else 'no column'} {shown(name)}. "
        f"Give {flag} one of: {listed(with_types(schema))}.{hint}"
        + " If something else separates its columns, name the --separator."
        * (len(schema) == 1 and not fields_in(schema[0].type))
    )


def named_column(schema: pa.Schema, flag: str, name: str, where: str, hint: str = "") -> str:
    """Returns the one column of that name, which must not hold whole records."""
    found = find_column(schema.names, name)
    if found is None or schema.names.count(found) > 1:
        raise no_such_column(schema, flag, name, where, hint)
    if fields_in((field := schema.field(found)).type):
        raise RayvecError(
            f"Column {shown(found)} of {where} holds records. Give {flag} one of their fields: "
            f"{listed(with_types([field]))}."
        )
    return found


def column_at(schema: pa.Schema, flag: str, name: str, where: str) -> str:
    """Does the same for a name, or else a position from 1."""
    names = schema.names
    if name not in names and name.isdecimal() and 1 <= int(name) <= len(names):
        name = names[int(name) - 1]
    return named_column(schema, flag, name, where)


def wanted_columns(schema: pa.Schema, options: InputOptions, where: str) -> list[str]:
    """Returns the column of tokens, and then those of --group-by and --order-by."""
    named = [
        ("--column", options.column),
        *(("--group-by", name) for name in options.session_key),
        ("--order-by", options.order_by),
    ]
    keys = [
        named_column(schema, flag, name, where, _hint(flag, name, options))
        for flag, name in named
        if name is not None
    ]
    if len(set(keys)) < len(keys):
        raise RayvecError("--column, --group-by and --order-by must name different columns.")
    if options.column is not None:
        return keys
    others = [field for field in schema if field.name not in keys]
    index = index_columns(schema)  # it holds the tokens only if nothing else does
    others = [
        f for f in others if f.name not in index and may_hold_tokens(f.type, options)
    ] or others
    fitting = [field.name for field in others if may_hold_tokens(field.type, options)]
    fitting = fitting or [field.name for field in others if _may_be_ids(field.type, options)]
    if len(fitting) == 1:
        return [*fitting, *keys]
    if fitting:
        raise RayvecError(
            f"{where} has several columns that could hold the tokens. "
            f"Choose one with --column: {listed(map(shown, fitting))}."
            + f" {BASKETS}"
            * (not keys and len(fitting) == len(schema))
        )
    cure = f"If each row is one event, pass --column with --group-by and --order-by. {BASKETS}"
    if any(fields_in(field.type) for field in others):
        cure = "Choose one of those with --column."
    raise RayvecError(
        f"{where} has no column of text or of token lists: it has {listed(with_types(schema))}. "
        f"{cure}"
    )


def _hint(flag: str, name: str, options: InputOptions) -> str:
    if flag == "--group-by" and "," in name:
        return " For a key of several columns, give it once for each."
    return " If a table has no header, pass --no-header." * (
        name.isdecimal() and not options.no_header
    )
