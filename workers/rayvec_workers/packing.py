"""Changes travel as bfloat16: the high half of a float32, rounded to the nearest."""

import numpy as np

from rayvec_workers.compiled import compiled
from rayvec_workers.records import Array


@compiled
def pack_changes(after: Array, before: Array) -> Array:
    """after − before. The rows of `after` may be padded."""
    count, dim = before.shape
    packed = np.empty((count, dim), np.uint16)
    for row in range(count):
        for column in range(dim):
            bits = np.float32(after[row, column] - before[row, column]).view(np.uint32)
            # The cap keeps a NaN's rounding from carrying over into a zero.
            magnitude = min(np.uint32(bits & 0x7FFFFFFF), np.uint32(0x7FC00000))
            rounded = np.uint32(magnitude + 0x7FFF + ((magnitude >> 16) & 1))
            packed[row, column] = np.uint32(rounded | (bits & 0x80000000)) >> 16
    return packed


@compiled
def add_packed(sums: Array, slots: Array, packed: Array) -> None:
    """sums[slots] += the changes."""
    for row in range(len(slots)):
        slot = slots[row]
        for column in range(packed.shape[1]):
            sums[slot, column] += np.uint32(np.uint32(packed[row, column]) << 16).view(np.float32)


@compiled
def add_rows(table: Array, rows: Array, changes: Array) -> None:
    """table[rows] += changes."""
    for i in range(len(rows)):
        row = rows[i]
        for column in range(changes.shape[1]):
            table[row, column] += changes[i, column]
