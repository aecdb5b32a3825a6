"""Keeping a model's rows in memory once they prove to be in demand, if there is room."""

from __future__ import annotations

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from rayvec.vectors.stored import Rows
from rayvec_workers.records import Array
from rayvec_workers.rows import blocks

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
        self._values: Array | None = None

    def _cached(self) -> Array | None:
        self._reads += 1
        size = 4 * self.count * self.dim
        in_demand = self._reads == _READS_BEFORE_CACHING
        if self._values is None and (size <= _ALWAYS_BYTES or (in_demand and size < _room() / 4)):
            self._values = gathered(self.rows)
        return self._values

    def blocks(self) -> Iterator[Array]:
        if (values := self._cached()) is None:
            return self.rows.blocks()
        return (values[ids] for ids in blocks(self.count, self.dim))

    def take(self, ids: Array) -> Array:
        return self.rows.take(ids) if (values := self._cached()) is None else values[ids]
