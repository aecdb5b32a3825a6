"""A shard: a parameter server, which holds some rows of both tables and merges changes to them.

It loads Numba only to pack and merge, which the shard of a lone trainer never does.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rayvec_workers.layout import Ids, Layout
from rayvec_workers.method.generator import initial_rows
from rayvec_workers.method.stiffness import Stiffness
from rayvec_workers.records import TABLES, Array, Changes, Model, Push
from rayvec_workers.rows import aligned_rows, blocks
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.saved_rows import SavedRows, load_rows, save_rows
from rayvec_workers.threads import Threads


class Shard:
    """Holds rows. It counts the rounds that they have had, and is never saved as another."""

    def __init__(self, model: Model, layout: Layout, index: int, threads: int = 1) -> None:
        self.model, self.layout, self.index, self.threads = model, layout, index, Threads(threads)
        self.tables = [aligned_rows(layout.size(index, model.rows(t)), model.dim) for t in TABLES]
        self.staged: tuple[int, Sequence[Push]] | None = None
        self.round: int | None = None  # None until it has rows
        self.is_changing = False  # some rows have been overwritten, and others may follow

    def ping(self) -> None:
        """Returns once the calls before it have."""

    def prepare_to_exchange(self) -> None:
        """Compiles packing and merging, or loads them from the cache, by a try on a dummy row."""
        from rayvec_workers.method.merge import merge

        row, ones = aligned_rows(1, 2), np.ones(2, np.float32)
        push = Changes(np.zeros(1, np.int32), np.zeros((1, 2), np.uint16), ones[:1])
        merge(row, [push, push], Stiffness(np.diag(ones), ones), self.threads)
        self._packed(row, push.rows)

    def initialise(self) -> None:
        inputs, outputs = self.tables

        def fill(block: slice) -> None:
            ids = self.layout.ids(self.index, np.arange(block.start, block.stop))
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
        """Ends an overwrite, which has taken the rows from round `before` to round `after`."""
        self.is_changing = False
        self._check_holds(before)
        self.round = after

    def pull(self, indexes: Sequence[Array]) -> list[Array]:
        """Packs the rows with these indexes, for each table."""
        return [self._packed(*pair) for pair in zip(self.tables, indexes, strict=True)]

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
        from rayvec_workers.method.merge import merge

        if self.staged is None or self.staged[0] != round_number:
            raise RuntimeError(f"shard {self.index} has not staged round {round_number}")
        self._check_holds(round_number)
        pushes, self.staged, self.is_changing = self.staged[1], None, True
        for table in TABLES:
            changes = [push[table] for push in pushes]
            merge(self.tables[table], changes, Stiffness.of(stiffness[table]), self.threads)
        self.seal(round_number, round_number + 1)

    def stretch(self, direction: Array, factors: Sequence[float]) -> None:
        """Scales each table's rows along one unit direction."""
        self.is_changing = True
        for table, factor in zip(self.tables, factors, strict=True):
            for block in blocks(len(table), self.model.dim, 2**19):
                along = (table[block] * direction).sum(axis=1, keepdims=True)
                table[block] += along * np.float32(factor - 1) * direction

    def read(self, table: int, indexes: Ids) -> Array:
        return self.tables[table][indexes]

    def write(self, table: int, indexes: Ids, values: Array) -> None:
        self.is_changing = True
        self.tables[table][indexes] = values

    def save(self, folder: Location, round_number: int) -> list[SavedRows]:
        self._check_holds(round_number)
        return [
            save_rows(folder, table, self.layout, self.index, self.tables[table])
            for table in TABLES
        ]

    def restore(self, folder: Location, saved: Sequence[SavedRows], round_number: int) -> None:
        """Loads this shard's rows from a checkpoint, whatever number of shards made it."""
        self.round = None
        for part in saved:
            load_rows(folder, part, self.layout, self.index, self.tables[part.table])
        self.staged, self.round, self.is_changing = None, round_number, False
