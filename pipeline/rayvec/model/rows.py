"""Tables of vectors behind one interface, `Rows`, wherever they lie and however large they are."""

from __future__ import annotations

import mmap
import os
import resource
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

import numpy as np
import pyarrow as pa

from rayvec.runtime.machine import available_memory, memory_limit
from rayvec_workers.errors import DamagedFileError, RayvecError
from rayvec_workers.records import Array
from rayvec_workers.rows import blocks

SCRATCH_MEMORY_BYTES, _FEW_ROWS = 64 * 2**20, 2**12
ALWAYS_CACHED_BYTES = 64 * 2**20
_READS_BEFORE_CACHING = 4  # one command's query makes two


class Rows(Protocol):
    """A table of float32 vectors that need not fit in memory."""

    @property
    def count(self) -> int: ...

    @property
    def dim(self) -> int: ...

    def take(self, ids: Array) -> Array: ...

    def blocks(self) -> Iterator[Array]:
        """Yields all the rows, in order."""
        return (self.take(np.arange(ids.start, ids.stop)) for ids in blocks(self.count, self.dim))


class HeldRows:
    """Rows in memory."""

    def __init__(self, values: Array) -> None:
        self.values, (self.count, self.dim) = values, values.shape

    def blocks(self) -> Iterator[Array]:
        return (self.values[ids] for ids in blocks(self.count, self.dim))

    def take(self, ids: Array) -> Array:
        return self.values[ids]


@dataclass(frozen=True)
class ChosenRows(Rows):
    """Some rows of a table."""

    rows: Rows
    ids: Array

    @property
    def count(self) -> int:
        return len(self.ids)

    @property
    def dim(self) -> int:
        return self.rows.dim

    def take(self, ids: Array) -> Array:
        return self.rows.take(self.ids[ids])


class ScratchRows:
    """Rows parsed from a file that has no index: in memory if few, else in a temporary file.

    That is read without moving its offset, which threads and forked processes share.
    """

    def __init__(self, dim: int) -> None:
        self.dim, self.count, self._held = dim, 0, bytearray()
        self._file: BinaryIO | None = None

    @classmethod
    def of(cls, rows: Rows) -> ScratchRows:
        copy = cls(rows.dim)
        for block in rows.blocks():
            copy.append(block)
        return copy

    def append(self, values: Array) -> None:
        self._held += values.astype(np.float32, copy=False).tobytes()
        self.count += len(values)
        if 4 * self.dim * self.count <= SCRATCH_MEMORY_BYTES:
            return
        try:
            if not self._file:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 (lives with the rows)
                weakref.finalize(self, self._file.close)
            self._file.write(self._held)
            self._file.flush()
        except OSError as error:
            raise RayvecError(
                f"Cannot unpack the vectors into {tempfile.gettempdir()}: {error}. "
                "Make room there, or set TMPDIR."
            ) from error
        self._held = bytearray()

    def _shaped(self, data: Any) -> Array:
        return np.frombuffer(data, np.float32).reshape(-1, self.dim)

    def _read(self, ids: slice) -> Array:
        if not self._file:
            return self._shaped(self._held)[ids].copy()
        start, stop = 4 * self.dim * ids.start, 4 * self.dim * ids.stop
        return self._shaped(os.pread(self._file.fileno(), stop - start, start))

    def blocks(self) -> Iterator[Array]:
        return map(self._read, blocks(self.count, self.dim))

    def take(self, ids: Array) -> Array:
        if not (self._file and len(ids)):
            return self._shaped(self._held)[ids]
        if len(ids) > _FEW_ROWS:
            return self._shaped(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))[ids]
        return np.concatenate([self._read(slice(at, at + 1)) for at in ids.tolist()])


def check_finite(values: Array, first_row: int, label: object) -> Array:
    if not np.isfinite(values).all():
        row = first_row + int(np.argmin(np.isfinite(values).all(axis=1))) + 1
        raise DamagedFileError(
            f"Vector {row:,} of {label} holds a NaN or an infinity: the file is damaged, "
            "or the training that made it diverged. Copy or train it again."
        )
    return values


def check_tokens(tokens: pa.Array, label: object) -> pa.Array:
    """Returns a vector file's tokens, after refusing a file that has none, or a null one."""
    if not len(tokens) or tokens.null_count:
        problem = "has a null token" if len(tokens) else "holds no vectors"
        raise RayvecError(f"{label} {problem}. Export it again.")
    return tokens


def room_for_rows() -> int:
    """Returns the memory that this process may still use, under any limit put on it."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min([available_memory(), memory_limit(), *(limit for limit in limits if limit > 0)])


def gathered(rows: Rows) -> Array:
    """Returns all the rows as one array."""
    values, start = np.empty((rows.count, rows.dim), np.float32), 0
    for block in rows.blocks():
        values[start : start + len(block)] = block
        start += len(block)
    return values


class CachedRows:
    """Rows that move into memory if they are few, or once they prove to be in demand and fit."""

    def __init__(self, rows: Rows) -> None:
        self.rows, self.count, self.dim = rows, rows.count, rows.dim
        self._reads = 0

    def _best(self) -> Rows:
        self._reads += 1
        size = 4 * self.count * self.dim
        in_demand = self._reads == _READS_BEFORE_CACHING
        if not isinstance(self.rows, HeldRows) and (
            size <= ALWAYS_CACHED_BYTES or (in_demand and size < room_for_rows() / 4)
        ):
            self.rows = HeldRows(gathered(self.rows))
        return self.rows

    def blocks(self) -> Iterator[Array]:
        return self._best().blocks()

    def take(self, ids: Array) -> Array:
        return self._best().take(ids)
