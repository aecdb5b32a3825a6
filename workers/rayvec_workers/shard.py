"""A shard: a parameter server, which holds some rows of both tables and merges changes to them.

It loads Numba only to pack and merge, which the shard of a lone trainer never does.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from rayvec_workers.layout import Ids, Layout
from rayvec_workers.method.generator import initial_rows
from rayvec_workers.method.stiffness import PackedStiffness, Stiffness
from rayvec_workers.records import TABLES, Array, Bits, Model, Packed, Wanted
from rayvec_workers.rows import aligned_rows, blocks
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.saved_rows import SavedRows, load_rows, save_rows
from rayvec_workers.threads import Threads

if TYPE_CHECKING:
    from rayvec_workers.method.packing import Coding

_PACKED_AT_ONCE = 2**15  # rows in a thread's job, at least. Other trainers' pulls run beside it.


class RowSource(Protocol):
    """Reads a model's rows by id, as a `ShardClient` does."""

    def read(self, table: int, ids: Array) -> Array: ...


class Shard:
    """Holds rows. It counts the rounds that they have had, and is never saved as another.

    The trainers' calls run side by side, and the driver's one after another.
    """

    def __init__(self, model: Model, layout: Layout, index: int, threads: int = 1) -> None:
        self.model, self.layout, self.index, self.threads = model, layout, index, Threads(threads)
        self.tables = [aligned_rows(layout.size(index, model.rows(t)), model.dim) for t in TABLES]
        self._lent: list[Array] = []
        self.places = np.zeros(len(self.tables[0]), np.int32)  # the merge's scratch space
        # By ticket, which names one trainer's try at one round.
        self.requests: dict[int, Sequence[Wanted]] = {}
        self.staged: dict[int, Packed] = {}
        self.round: int | None = None  # None until it has rows
        self.is_changing = False  # some rows have been overwritten, and others may follow
        self._copy: list[Array] = []  # of the tables, for a checkpoint
        self._copy_saved_in: Location | None = None

    def ping(self) -> None:
        """Returns once the calls before it have."""

    def prepare_to_exchange(self) -> None:
        """Compiles packing and merging, or loads them from the cache, by a try on a dummy row."""
        from rayvec_workers.method.merge import merge
        from rayvec_workers.method.packing import Coding

        row, ones, indexes = aligned_rows(1, 2), np.ones(2, np.float32), np.zeros(1, np.int32)
        group, coding = (
            Wanted(0, Bits(8, 8), 0, indexes, ones.view(np.uint16)[1:2]),
            Coding.of(2, 1, 0),
        )
        pushes = [(group, self._packed([row], [group], coding)[0])] * 2
        merge(row, indexes.copy(), pushes, coding, Stiffness(np.diag(ones), ones), self.threads)

    def initialise(self, scales: Array | None = None) -> None:
        """Gives the words their random start, each at scales[word] times the usual size."""
        inputs, outputs = self.tables

        def fill(block: slice) -> None:
            ids = self.layout.ids(self.index, np.arange(block.start, block.stop))
            words = ids[ids < self.model.vocabulary_size]  # features start at zero
            inputs[block] = outputs[block] = 0
            inputs[block][: len(words)] = initial_rows(self.model.seed, words, self.model.dim)
            if scales is not None:
                inputs[block][: len(words)] *= scales[words, None]

        self.threads.map(fill, blocks(len(inputs), self.model.dim, 2**19))
        self.round, self.is_changing = 0, False

    def lend(self, width: int) -> list[Array]:
        """Returns its own rows, padded to `width`, for a lone trainer in this process to change."""
        if not self._lent:
            for table in TABLES:
                self._lent.append(padded := aligned_rows(len(self.tables[table]), width))
                if self.round is not None:
                    padded[:, : self.model.dim] = self.tables[table]
                self.tables[table] = padded[:, : self.model.dim]
        return self._lent

    def _check_holds(self, round_number: int) -> None:
        if self.round != round_number or self.is_changing:
            held = "no rows" if self.round is None else f"the rows after round {self.round}"
            raise RuntimeError(
                f"shard {self.index} holds {held}{', half changed' if self.is_changing else ''}, "
                f"not those after round {round_number}"
            )

    def seal(self, before: int, after: int) -> None:
        """Ends an overwrite, which has taken the rows from round `before` to round `after`."""
        is_repeated, self.is_changing = self.round == after and not self.is_changing, False
        self._check_holds(after if is_repeated else before)
        self.round = after

    def _coding(self) -> Coding:
        from rayvec_workers.method.packing import Coding

        return Coding.of(self.model.dim, self.layout.shards, self.index)

    def pull(self, ticket: int, request: Sequence[Wanted]) -> Packed:
        """Packs the rows, and remembers which they are."""
        self.requests[ticket] = request
        return self._packed(self.tables, request, self._coding())

    def _packed(self, tables: Sequence[Array], request: Sequence[Wanted], coding: Coding) -> Packed:
        from rayvec_workers.compiled import readonly
        from rayvec_workers.method.packing import pack_rows

        packed = [coding.room_for(len(group.indexes), group.bits.pull) for group in request]
        jobs = [
            (group.key, group.bits, readonly(group.indexes[part]), tables[group.table], rows[part])
            for group, rows in zip(request, packed, strict=True)
            for part in self.threads.parts(len(rows), _PACKED_AT_ONCE)
        ]
        self.threads.map(lambda job: pack_rows(coding, *job), jobs)
        return packed

    def stage(self, ticket: int, push: Packed) -> None:
        """Takes hold of a trainer's push, and changes no row yet."""
        self.staged[ticket] = push

    def commit(
        self, round_number: int, tickets: Sequence[int], stiffness: Sequence[PackedStiffness]
    ) -> None:
        """Merges these pushes, in this order. Any others are of tries that failed."""
        from rayvec_workers.method.merge import merge

        if not set(tickets) <= self.staged.keys():
            raise RuntimeError(f"shard {self.index} has not staged round {round_number}")
        self._check_holds(round_number)
        pushes = [
            (group, changes)
            for ticket in tickets
            for group, changes in zip(self.requests[ticket], self.staged[ticket], strict=True)
            if group.loads is not None
        ]
        self.requests, self.staged, self.is_changing = {}, {}, True
        for table, table_stiffness in enumerate(
            self.threads.map(PackedStiffness.unpacked, stiffness)
        ):
            of_table = [push for push in pushes if push[0].table == table]
            merge(
                self.tables[table],
                self.places,
                of_table,
                self._coding(),
                table_stiffness,
                self.threads,
            )
        self.seal(round_number, round_number + 1)

    def take_over(self, old: RowSource, round_number: int) -> None:
        """Copies this shard's rows from the shards that held them, in whatever layout."""
        for table, rows in enumerate(self.tables):
            for block in blocks(*rows.shape):
                ids = self.layout.ids(self.index, np.arange(block.start, block.stop))
                rows[block] = old.read(table, ids)
        self.round, self.is_changing = round_number, False

    def stretch(self, direction: Array, factors: Sequence[float]) -> None:
        """Scales each table's rows along one unit direction."""
        self.is_changing = True
        for table, factor in zip(self.tables, factors, strict=True):
            for block in blocks(len(table), self.model.dim, 2**19):
                along = (table[block] * direction).sum(axis=1, keepdims=True)
                table[block] += along * np.float32(factor - 1) * direction

    def multiply(self, matrices: Sequence[Array]) -> None:
        """Multiplies each table's rows by a matrix."""
        self.is_changing = True
        jobs = [
            (table[block], matrix)
            for table, matrix in zip(self.tables, matrices, strict=True)
            for block in blocks(len(table), self.model.dim, 2**19)
        ]
        self.threads.map(lambda job: np.copyto(job[0], job[0] @ job[1]), jobs)

    def read(self, table: int, indexes: Ids) -> Array:
        return self.tables[table][indexes]

    def write(self, table: int, indexes: Ids, values: Array) -> None:
        self.is_changing = True
        self.tables[table][indexes] = values

    def save(self, folder: Location, round_number: int) -> list[SavedRows]:
        self._check_holds(round_number)
        return self._save(folder, self.tables)

    def _save(self, folder: Location, tables: Sequence[Array]) -> list[SavedRows]:
        return [save_rows(folder, t, self.layout, self.index, tables[t]) for t in TABLES]

    def copy_rows(self, round_number: int) -> None:
        """Sets the rows aside, so that they can be saved while training goes on."""
        self._check_holds(round_number)
        self._copy, self._copy_saved_in = self._copy or list(map(np.empty_like, self.tables)), None
        self._assign(self._copy, self.tables)

    def save_copy(self, folder: Location) -> tuple[list[SavedRows], float]:
        """Saves what `copy_rows` set aside. It may run beside any call but that one. Returns the
        files, and the CPU time that they took."""
        began, files = time.thread_time(), self._save(folder, self._copy)
        self._copy_saved_in = folder
        return files, time.thread_time() - began

    def drop_copy(self) -> None:
        self._copy, self._copy_saved_in = [], None

    def _assign(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        jobs = [
            (target[part], source[part])
            for target, source in zip(targets, sources, strict=True)
            for part in self.threads.parts(len(source))
        ]
        self.threads.map(lambda job: np.copyto(*job), jobs)

    def restore(self, folder: Location, saved: Sequence[SavedRows], round_number: int) -> None:
        """Loads this shard's rows from a checkpoint, whatever number of shards made it. A shard
        that still has the copy which it saved there reads no file."""
        self.round = None
        if folder == self._copy_saved_in:
            self._assign(self.tables, self._copy)
        else:
            for part in saved:
                load_rows(folder, part, self.layout, self.index, self.tables[part.table])
        self.round, self.is_changing = round_number, False
