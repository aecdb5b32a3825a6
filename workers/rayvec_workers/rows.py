"""Memory for rows of floats."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rayvec_workers.records import Array

CACHE_LINE = 64
BLOCK_BYTES = 16 * 2**20  # how much of a table is handled at once, where it is handled in turn


def aligned_rows(count: int, width: int) -> Array:
    """Returns zeroed float32 rows that start on a cache line. NumPy asks for huge pages for big
    ones."""
    memory = np.zeros(count * width + CACHE_LINE // 4, np.float32)
    skip = -memory.ctypes.data % CACHE_LINE // 4
    return memory[skip : skip + count * width].reshape(count, width)


def blocks(count: int, dim: int, size: int = BLOCK_BYTES) -> Iterator[slice]:
    """Cuts `count` rows into ranges of about `size` bytes."""
    step = max(1, size // (4 * dim))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def running_total(values: Array) -> Array:
    """Returns, at index i, the sum of the values before i. There is one more entry, for the end."""
    totals = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, out=totals[1:])
    return totals
