"""Skip-gram and CBOW on the CPU, in lock-free threads that share the tables.

A step reads every row before it changes any, so a row that is named twice gets its exact gradient.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rayvec_workers.compiled import readonly
from rayvec_workers.kernels.cpu.blocks import BlockScratch, train_blocks
from rayvec_workers.kernels.cpu.composing import Composer
from rayvec_workers.kernels.cpu.positions import PositionScratch, train_positions
from rayvec_workers.kernels.cpu.simd import VECTOR_FLOATS
from rayvec_workers.kernels.cpu.tables import ThreadTables
from rayvec_workers.method.examples import Objective
from rayvec_workers.method.packing import HostPacker
from rayvec_workers.records import TABLES, Array, Batch, LocalTable, Tally
from rayvec_workers.rows import aligned_rows
from rayvec_workers.threads import Threads

_PIECES_FOR_A_THREAD = 16


class CpuKernel:
    """The `Kernel` for CPUs: threads train a batch's pieces on the same rows, without locks."""

    row_multiple = VECTOR_FLOATS

    def __init__(self, objective: Objective, threads: Threads) -> None:
        self.objective, self.threads = objective, threads
        self.tables: Sequence[LocalTable] = ()
        self.packer, self.make_composer = HostPacker(), Composer
        self.stretch = _PIECES_FOR_A_THREAD * threads.count

    def warm_up(self) -> None:
        self.attach([LocalTable(aligned_rows(1, VECTOR_FLOATS), np.zeros(1, np.int32))] * 2)
        self.train(Batch.empty())

    def attach(self, tables: Sequence[LocalTable]) -> None:
        self.tables = tables

    def sync(self, tables: Sequence[int] = TABLES) -> None:
        """The attached arrays are the ones that train."""

    def read(self, table: int, ids: Array) -> Array:
        return self.tables[table].take(ids)

    def train(self, batch: Batch) -> Tally:
        batch, objective, (inputs, outputs) = (
            Batch(*map(readonly, batch)),
            self.objective,
            self.tables,
        )
        tickets, threads = np.zeros(1, np.int64), min(self.threads.count, len(batch.keys))

        def work(_: int) -> tuple[float, float]:
            tables = ThreadTables.of(inputs, outputs, objective.hot_outputs, threads)
            job = batch, tickets, objective, tables
            if objective.in_blocks:
                return train_blocks(*job, BlockScratch.room_for(batch, objective, tables))
            return train_positions(*job, PositionScratch.room_for(batch, objective, tables))

        loss, pairs = map(sum, zip(*self.threads.on_each(work), strict=True))
        return Tally(tokens=len(batch.tokens), pairs=round(pairs), loss=loss)
