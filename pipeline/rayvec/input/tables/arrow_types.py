"""Families of Arrow types that the readers treat alike."""

import numpy as np
import pyarrow as pa

_TEXT = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def is_text(kind: pa.DataType) -> bool:
    return kind in _TEXT


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def without_views(kind: pa.DataType) -> pa.DataType:
    """Returns the type with plain strings for string views, which Polars has and Arrow cannot
    filter."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, without_views(kind.value_type))
    if is_list(kind) and (item := without_views(kind.value_type)) != kind.value_type:
        return pa.large_list(item)
    return pa.large_string() if kind == pa.string_view() else kind


def unwrapped(column: pa.Array) -> pa.Array:
    """Returns the values themselves, without an extension type, views or a dictionary."""
    if isinstance(column, pa.ExtensionArray):
        return column.storage
    if (kind := without_views(column.type)) != column.type:
        column = column.cast(kind)
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def characters_of(strings: pa.Array) -> bytes:
    """Returns all the text of a `string` array. One search of it can spare a pass over each
    value."""
    strings = strings.drop_null() if strings.null_count else strings  # a null may hide text
    _, offsets, data = strings.buffers()
    if not len(strings) or data is None:
        return b""
    first, stop = np.frombuffer(offsets, np.int32)[[strings.offset, strings.offset + len(strings)]]
    return data[first:stop].to_pybytes()
