"""A parameter server. Shard k of n holds the ids that are k modulo n, which spreads hot rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from rayvec_workers.method.generator import initial_rows
from rayvec_workers.method.stiffness import Stiffness
from rayvec_workers.records import TABLES, Array, Changes, Group, Model
from rayvec_workers.rows import aligned_rows, blocks
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.saved_rows import SavedRows, load_rows, save_rows
from rayvec_workers.threads import Threads

if TYPE_CHECKING:
    from rayvec_workers.method.merge import Rule

Push = Sequence[Changes]  # by table


class Shard:
    """It knows which round its rows stand after, and is never saved or merged as another."""

    def __init__(
        self, model: Model, index: int, count: int, threads: int = 1, rule: Rule | None = None
    ) -> None:
        self.model, self.index, self.count, self.rule = model, index, count, rule
        self.threads = Threads(threads)
        self.tables = [
            aligned_rows(len(range(index, model.rows(table), count)), model.dim) for table in TABLES
        ]
        self.staged: tuple[int, Sequence[Push]] | None = None
        self.round: int | None = None  # None until it has rows
        self.is_changing = False  # some rows have been overwritten, and others may follow

    def ping(self) -> None:
        """Returns once the calls before it have."""

    def prepare_to_exchange(self) -> None:
        """Compiles, or loads, the merge: on a row of its own, which two trainers did not change."""
        from rayvec_workers.method.merge import curvature_aware, merge

        row, ones = aligned_rows(1, 2), np.ones(2, np.float32)
        push = Changes(np.zeros(1, np.int32), np.zeros((1, 2), np.uint16), ones[:1])
        merge(row, [push, push], Stiffness(np.diag(ones), ones), curvature_aware, self.threads)
        self._packed(row, push.rows)

    def initialise(self) -> None:
        inputs, outputs = self.tables

        def fill(block: slice) -> None:
            ids = np.arange(block.start, block.stop) * self.count + self.index
            inputs[block] = initial_rows(self.model.seed, ids, self.model.dim)
            outputs[block] = 0

        self.threads.map(fill, blocks(len(inputs), self.model.dim, 2**19))
        self.staged, self.round, self.is_changing = None, 0, False

    def _check_holds(self, round_number: int) -> None:
        if self.round != round_number or self.is_changing:
            held = "no rows" if self.round is None else f"the rows after round {self.round}"
            raise RuntimeError(
                f"shard {self.index} holds {held}{', half changed' if self.is_changing else ''}, "
                f"not those after round {round_number}"
            )

    def seal(self, before: int, after: int) -> None:
        """Ends the overwriting of rows. Those that were after round `before` are after `after`."""
        self.is_changing = False
        self._check_holds(before)
        self.round = after

    def pull(self, *rows: Array) -> list[Array]:
        """The rows with these indexes within the shard, packed, for each table."""
        return [self._packed(*pair) for pair in zip(self.tables, rows, strict=True)]

    def _packed(self, table: Array, rows: Array) -> Array:
        from rayvec_workers.compiled import readonly
        from rayvec_workers.packing import pack_rows

        packed = np.empty((len(rows), self.model.dim), np.uint16)
        self.threads.on_parts(
            lambda part: pack_rows(table, readonly(rows[part]), packed[part]), len(rows)
        )
        return packed

    def stage(self, round_number: int, *pushes: Push) -> None:
        """Takes hold of a round's pushes, in trainer order, and changes no row yet."""
        self.staged = (round_number, pushes)

    def commit(self, round_number: int, stiffness: Sequence[Array]) -> None:
        from rayvec_workers.method.merge import (  # a lone trainer's needs no Numba
            curvature_aware,
            merge,
        )

        if self.staged is None or self.staged[0] != round_number:
            raise RuntimeError(f"shard {self.index} has not staged round {round_number}")
        self._check_holds(round_number)
        pushes, self.staged, self.is_changing = self.staged[1], None, True
        for table in TABLES:
            changes = [push[table] for push in pushes]
            rule = self.rule or curvature_aware
            merge(self.tables[table], changes, Stiffness.of(stiffness[table]), rule, self.threads)
        self.seal(round_number, round_number + 1)

    def stretch(self, direction: Array, factors: Sequence[float]) -> None:
        """Scales each table's rows along one unit direction."""
        self.is_changing = True
        for table, factor in zip(self.tables, factors, strict=True):
            for block in blocks(len(table), self.model.dim, 2**19):
                along = (table[block] * direction).sum(axis=1, keepdims=True)
                table[block] += along * np.float32(factor - 1) * direction

    def _own(self, ids: slice) -> slice:
        return slice(*(len(range(self.index, end, self.count)) for end in (ids.start, ids.stop)))

    def read(self, table: int, ids: slice) -> Array:
        """This shard's rows among a range of the model's ids."""
        return self.tables[table][self._own(ids)]

    def write(self, table: int, ids: slice, values: Array) -> None:
        self.is_changing = True
        self.tables[table][self._own(ids)] = values

    def take(self, table: int, rows: Array) -> Array:
        return self.tables[table].take(rows, axis=0)

    def put(self, table: int, rows: Array, values: Array) -> None:
        self.is_changing = True
        self.tables[table][rows] = values

    def save(self, folder: Location, round_number: int) -> list[SavedRows]:
        self._check_holds(round_number)
        return [
            save_rows(folder, table, self.index, self.count, self.tables[table]) for table in TABLES
        ]

    def restore(self, folder: Location, saved: Sequence[SavedRows], round_number: int) -> None:
        """Loads this shard's rows from a checkpoint, whatever number of shards made it."""
        self.round = None
        for part in saved:
            load_rows(folder, part, self.index, self.count, self.tables[part.table])
        self.staged, self.round, self.is_changing = None, round_number, False


def _strides(shards: Group, ids: slice) -> list[slice]:
    return [slice((k - ids.start) % len(shards), None, len(shards)) for k in range(len(shards))]


def read_range(shards: Group, table: int, ids: slice, into: Array) -> None:
    """Gathers consecutive rows of the model from all the shards."""
    parts = shards.each("read", [(table, ids)] * len(shards))
    for stride, part in zip(_strides(shards, ids), parts, strict=True):
        into[stride] = part


def write_range(shards: Group, table: int, ids: slice, values: Array) -> None:
    """Overwrites consecutive rows of the model."""
    parts = [np.ascontiguousarray(values[stride]) for stride in _strides(shards, ids)]
    shards.each("write", [(table, ids, part) for part in parts])


def read_ids(shards: Group, table: int, ids: Array, dim: int) -> Array:
    """Gathers any rows of the model."""
    owners = [ids % len(shards) == k for k in range(len(shards))]
    values = np.empty((len(ids), dim), np.float32)
    parts = shards.each("take", [(table, ids[own] // len(shards)) for own in owners])
    for own, part in zip(owners, parts, strict=True):
        values[own] = part
    return values


def write_ids(shards: Group, table: int, ids: Array, values: Array) -> None:
    owners = [ids % len(shards) == k for k in range(len(shards))]
    shards.each("put", [(table, ids[own] // len(shards), values[own]) for own in owners])
