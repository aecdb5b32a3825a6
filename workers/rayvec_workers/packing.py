"""In a round, rows and their changes travel as bfloat16: the high half of a float32.

The shards keep float32 and only add changes, so the rounding of a pull never builds up.
"""

import numpy as np

from rayvec_workers.compiled import compiled, inlined
from rayvec_workers.records import Array


@inlined
def _packed(value: float) -> np.uint32:
    """A float as bfloat16, rounded to the nearest."""
    bits = np.float32(value).view(np.uint32)
    # The cap keeps a NaN's rounding from carrying over into a zero.
    magnitude = min(np.uint32(bits & 0x7FFFFFFF), np.uint32(0x7FC00000))
    rounded = np.uint32(magnitude + 0x7FFF + ((magnitude >> 16) & 1))
    return np.uint32(rounded | (bits & 0x80000000)) >> 16


@inlined
def _unpacked(half: int) -> np.float32:
    return np.uint32(np.uint32(half) << 16).view(np.float32)


@compiled
def pack_rows(table: Array, rows: Array, packed: Array) -> None:
    """packed = table[rows]."""
    for i in range(len(rows)):
        row = rows[i]
        for column in range(packed.shape[1]):
            packed[i, column] = _packed(table[row, column])


@compiled
def unpack_rows(packed: Array, rows: Array) -> None:
    """rows = packed, where `rows` may be padded."""
    for row in range(len(packed)):
        for column in range(packed.shape[1]):
            rows[row, column] = _unpacked(packed[row, column])


@compiled
def pack_changes(after: Array, before: Array, packed: Array) -> None:
    """packed = after − before. The rows of `after` may be padded, and `before` is packed."""
    for row in range(len(packed)):
        for column in range(packed.shape[1]):
            packed[row, column] = _packed(after[row, column] - _unpacked(before[row, column]))


@compiled
def add_packed(sums: Array, slots: Array, packed: Array) -> None:
    """sums[slots] += the changes."""
    for row in range(len(slots)):
        slot = slots[row]
        for column in range(packed.shape[1]):
            sums[slot, column] += _unpacked(packed[row, column])


@compiled
def add_rows(table: Array, rows: Array, changes: Array) -> None:
    """table[rows] += changes."""
    for i in range(len(rows)):
        row = rows[i]
        for column in range(changes.shape[1]):
            table[row, column] += changes[i, column]
