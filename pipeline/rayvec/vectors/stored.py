"""A model as it lies on storage: tokens in memory, and rows that are read when they are needed."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol

import numpy as np
import pyarrow as pa

from rayvec.options import InputOptions
from rayvec.store.ranking import Ranking
from rayvec.store.specs import RunSpec
from rayvec_workers.errors import DamagedFileError, RayvecError
from rayvec_workers.records import Array
from rayvec_workers.rows import blocks
from rayvec_workers.storage.location import Location

if TYPE_CHECKING:
    from rayvec.corpus.phrase_table import Phrase
    from rayvec.vectors.composed import AttributeRows, SubwordRows

_IN_MEMORY, _FEW_ROWS = 64 * 2**20, 2**12


class Rows(Protocol):
    """A table of float32 vectors that need not fit in memory."""

    @property
    def count(self) -> int: ...

    @property
    def dim(self) -> int: ...

    def blocks(self) -> Iterator[Array]:
        """All the rows, in order."""

    def take(self, ids: Array) -> Array: ...


@dataclass(frozen=True)
class Stored:
    path: Location | str  # for a model in memory, what to call it
    tokens: pa.Array  # strings or int64
    counts: Array | None
    tables: Sequence[Rows]  # the input vectors, and the output vectors if they belong to the words
    files: Sequence[Location] = ()  # those that hold the tables
    identity: str = ""
    spec: RunSpec | None = None  # a run's
    phrases: Callable[[], list[Phrase]] = list
    report: Callable[[], dict[str, Any] | None] = lambda: None
    tokenizer: Callable[[str], Iterable[str]] | None = None  # the user's own, which no run stores
    nodes: Callable[[], Rows | None] = lambda: None  # the output rows of hierarchical softmax
    ranking: Callable[[], Ranking | None] = lambda: None  # if one was fitted
    listed: int = 0  # the last so many tokens were never seen, and only --attributes knows them
    subwords: Callable[[], SubwordRows | None] = lambda: None
    attributes: Callable[[], AttributeRows | None] = lambda: None
    extra: Callable[[str], pa.Buffer | None] = lambda _: None  # reads one of `runs.EXTRAS`

    @property
    def words(self) -> int:
        """The number of tokens that were seen."""
        return len(self.tokens) - self.listed

    @property
    def dim(self) -> int:
        return self.tables[0].dim

    @property
    def predicting_rows(self) -> Rows | None:
        """The output table, whether its rows belong to words or to nodes."""
        return self.tables[1] if self.tables[1:] else self.nodes()

    @property
    def input_options(self) -> InputOptions:
        options = self.spec.input if self.spec else InputOptions()
        return options.restored(self.tokenizer) if self.tokenizer else options


class HeldRows:
    """Rows in memory."""

    def __init__(self, values: Array) -> None:
        self.values, (self.count, self.dim) = values, values.shape

    def blocks(self) -> Iterator[Array]:
        return (self.values[ids] for ids in blocks(self.count, self.dim))

    def take(self, ids: Array) -> Array:
        return self.values[ids]


@dataclass(frozen=True)
class ChosenRows:
    """Some rows of a table."""

    rows: Rows
    ids: Array

    @property
    def count(self) -> int:
        return len(self.ids)

    @property
    def dim(self) -> int:
        return self.rows.dim

    def blocks(self) -> Iterator[Array]:
        return (self.rows.take(self.ids[part]) for part in blocks(self.count, self.dim))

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
        if 4 * self.dim * self.count <= _IN_MEMORY:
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
    """A vector file's tokens: some, and none null."""
    if not len(tokens) or tokens.null_count:
        problem = "has a null token" if len(tokens) else "holds no vectors"
        raise RayvecError(f"{label} {problem}. Export it again.")
    return tokens
