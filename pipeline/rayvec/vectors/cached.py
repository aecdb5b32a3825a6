"""Keeping a model's rows in memory once they prove to be in demand, if there is room."""

from __future__ import annotations

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from rayvec.vectors.stored import HeldRows, Rows
from rayvec_workers.records import Array

_ALWAYS_BYTES = 64 * 2**20
_READS_BEFORE_CACHING = 4  # one command's query makes two


def _room() -> int:
    """The memory that this process may still use, under any limit put on it."""
    limits = [psutil.virtual_memory().available]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(limit for limit in limits if limit > 0)


def gathered(rows: Rows) -> Array:
    values, start = np.empty((rows.count, rows.dim), np.float32), 0
    for block in rows.blocks():
        values[start : start + len(block)] = block
        start += len(block)
    return values


class CachedRows:
    def __init__(self, rows: Rows) -> None:
        self.rows, self.count, self.dim = rows, rows.count, rows.dim
        self._reads = 0

    def _best(self) -> Rows:
        self._reads += 1
        size = 4 * self.count * self.dim
        in_demand = self._reads == _READS_BEFORE_CACHING
        if not isinstance(self.rows, HeldRows) and (
            size <= _ALWAYS_BYTES or (in_demand and size < _room() / 4)
        ):
            self.rows = HeldRows(gathered(self.rows))
        return self.rows

    def blocks(self) -> Iterator[Array]:
        return self._best().blocks()

    def take(self, ids: Array) -> Array:
        return self._best().take(ids)
