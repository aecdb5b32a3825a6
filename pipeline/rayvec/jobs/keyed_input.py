"""An input as batches of keys and tokens, for `recommend --histories` and `embed`.

It is read once into a scratch folder, as a session's events may lie anywhere in it. A task then
takes one `Portion` of that, so memory does not grow with the input.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.corpus.buckets import BUCKETS, Bucketed, Segment, partitions, save_sorted
from rayvec.corpus.spool import Spool, Spooled, sorted_sessions
from rayvec.input.findings import Findings
from rayvec.input.meaning.base import Meaning
from rayvec.input.meaning.keyed import NODE, KeyedEdges, KeyedEvents, KeyedRows
from rayvec.input.reader import PART_BYTES
from rayvec.input.sources import Source
from rayvec.runtime import Runtime
from rayvec_workers.errors import RayvecError

ROWS_AT_ONCE, LEAST_BYTES = 2**13, 2**20  # of a portion
_USUAL_WIDTH = 256
ROW, SESSION_NUMBER = "row", "session_number"


@dataclass(frozen=True)
class Portion:
    """One task's part of the input."""

    segments: Sequence[Segment]
    rows_before: int = 0


@dataclass(frozen=True)
class KeyedSpool(Spool):
    """A `Spool` that keeps the keys. Rows stay in their order, and events go by a hash."""

    keep: tuple[str, ...] = ()
    width: int = 1  # of an answer; wide ones make the portions smaller
    users: pa.Array | None = None  # of a two-sided graph

    @property
    def _is_grouped(self) -> bool:
        return bool(self.options.edges or self.options.group_by)

    @property
    def key_names(self) -> tuple[str, ...]:
        options = self.options
        if options.edges:
            return (NODE,)
        return (*options.session_key, *[SESSION_NUMBER] * bool(options.session_gap)) or (
            self.keep or (ROW,)
        )

    def _scaled(self, size: int) -> int:
        return max(1, size * _USUAL_WIDTH // max(self.width, _USUAL_WIDTH))

    def meaning(self) -> Meaning:
        if self.options.edges:
            return KeyedEdges(self.options, users=self.users)
        if self.options.group_by:
            return KeyedEvents(self.options)
        return KeyedRows(self.options, keep=self.keep)

    def save_rows(self, rows: pa.RecordBatch) -> Bucketed:
        if self._is_grouped:
            return super().save_rows(rows)
        # Here a bucket is so many rows in turn.
        step = max(self._scaled(ROWS_AT_ONCE), -(-len(rows) // BUCKETS))
        saved = save_sorted(self.folder, pa.table(rows), np.arange(len(rows)) // step)
        return _RowFile(saved.path, saved.schema, saved.offsets, len(rows), step)

    def group_events(self, spooled: Spooled, runtime: Runtime) -> None:
        """That is left to `batch`."""

    def portions(self, source: Source, runtime: Runtime) -> tuple[list[Portion], Findings]:
        """Reads the whole input, and cuts it up."""
        size = sum(entry.size for entry in source.entries) // BUCKETS
        part_bytes = min(max(LEAST_BYTES, size), PART_BYTES)
        spooled = replace(self, part_bytes=part_bytes).read(source, runtime)
        if self._is_grouped:
            found = map(
                Portion,
                partitions(spooled.events, self._scaled(LEAST_BYTES)) if spooled.events else [],
            )
            return list(found), spooled.findings
        return list(_row_portions(spooled.events)), spooled.findings

    def key_schema(self, findings: Findings) -> pa.Schema:
        """Returns the type of each key that holds its values in all parts of the input."""

        def common(kinds: set[pa.DataType]) -> pa.DataType:
            if len(kinds) == 1:
                return next(iter(kinds))
            return pa.int64() if all(map(pa.types.is_signed_integer, kinds)) else pa.string()

        types = {name: common(kinds) for name, kinds in findings.key_types.items()}
        return pa.schema({name: types.get(name, pa.int64()) for name in self.key_names})

    def batch(self, portion: Portion, keys: pa.Schema) -> tuple[pa.Table, pa.Array]:
        """Returns a portion's keys, and for each its text or its list of tokens."""
        tables = [segment.read() for segment in portion.segments]
        columns: Mapping[str, pa.Array]
        if not self._is_grouped:
            (rows,) = tables
            tokens, numbers = rows[0].combine_chunks(), np.arange(len(rows)) + portion.rows_before
            columns = dict(zip(self.keep, rows.columns[1:], strict=True)) or {ROW: numbers + 1}
        elif sessions := sorted_sessions(tables, self.options):
            edges = np.append(sessions.starts, len(sessions.items))
            tokens = pa.LargeListArray.from_arrays(edges, sessions.items)
            count = max(1, len(self.options.session_key))
            parts = pc.split_pattern(sessions.keys, "\0", max_splits=count - 1)
            values = [pc.list_element(parts, at) for at in range(count)]
            ids = sessions.keys.dictionary_encode().indices.to_numpy()
            values.append(np.arange(len(ids)) - ids.searchsorted(ids) + 1)
            columns = dict(zip(keys.names, values, strict=False))
        else:
            return keys.empty_table(), pa.array([], pa.large_list(pa.string()))
        try:
            return pa.table(columns).cast(keys), tokens
        except pa.ArrowException as error:
            raise RayvecError(
                f"A kept column has another type in each part of the input ({error}). Give it one."
            ) from error


@dataclass(frozen=True)
class _RowFile(Bucketed):
    rows: int
    step: int


def _row_portions(files: Sequence[Bucketed]) -> Iterator[Portion]:
    before = 0
    for file in files:
        assert isinstance(file, _RowFile)
        for bucket, first in zip(itertools.count(), range(0, file.rows, file.step)):
            yield Portion([file.segment(bucket, bucket + 1)], before + first)
        before += file.rows
