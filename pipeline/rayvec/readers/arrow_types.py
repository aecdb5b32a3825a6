"""Families of Arrow types that the readers treat alike."""

import pyarrow as pa

_TEXT = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def is_text(kind: pa.DataType) -> bool:
    return kind in _TEXT


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
