"""Families of Arrow types that the readers treat alike."""

import pyarrow as pa

_TEXT = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def is_text(kind: pa.DataType) -> bool:
    return kind in _TEXT


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def without_views(kind: pa.DataType) -> pa.DataType:
    """The type with plain strings for string views, which Polars has and Arrow cannot filter."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, without_views(kind.value_type))
    if is_list(kind) and (item := without_views(kind.value_type)) != kind.value_type:
        return pa.large_list(item)
    return pa.large_string() if kind == pa.string_view() else kind
