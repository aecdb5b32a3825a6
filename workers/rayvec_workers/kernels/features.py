"""Training with features, on any backend's kernel.

A batch is trained in short stretches. For each, the vectors of its distinct tokens are composed
once, the kernel trains those as it would any table, and their changes go back to their rows.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rayvec_workers.kernels import Kernel
from rayvec_workers.kernels.cpu.composing import Composer
from rayvec_workers.kernels.cpu.simd import VECTOR_FLOATS
from rayvec_workers.method.examples import Objective
from rayvec_workers.method.loads import Loads
from rayvec_workers.method.stiffness import Stiffness, drawn_by_load, stiffest
from rayvec_workers.records import (
    TABLES,
    Array,
    Batch,
    Features,
    LocalTable,
    Model,
    Tally,
    Touched,
    Vocabulary,
)
from rayvec_workers.rows import aligned_rows
from rayvec_workers.threads import Threads

_TOKENS_FOR_A_PIECE = 2**16  # a small corpus gets short stretches, so that an epoch has many
_SAMPLES, _PRIVATE_WORDS = 256, 2**12


class FeatureKernel:
    """A `Kernel` that has another train composed vectors, and passes their updates back."""

    def __init__(
        self,
        kernel: Kernel,
        model: Model,
        words: Vocabulary,
        objective: Objective,
        threads: Threads,
    ) -> None:
        self.kernel, self.model, self.threads = kernel, model, threads
        self.row_multiple, self.packer = kernel.row_multiple, kernel.packer
        self.make_composer, count = kernel.make_composer, len(words.counts)
        self.composers: dict[int, Composer] = {
            table: self.make_composer(features, count, model.rows(table), threads, words.attributes)
            for table, features in enumerate(words.features)
            if features is not None
        }
        self.loads = Loads(objective, model.vocabulary_size, threads, _PRIVATE_WORDS)
        few = int(words.counts.sum()) // _TOKENS_FOR_A_PIECE
        self.stretch = max(threads.count, min(kernel.stretch, few))
        self.attach([])

    def warm_up(self) -> None:
        self.kernel.warm_up()
        self.loads.warm_up()
        self.loads.of(Batch.empty())
        one, load = np.zeros(1, np.int32), np.ones(1, np.float32)
        composer = self.make_composer(Features(np.arange(2), one), 1, 1, self.threads)
        composer.rows_of(Touched(one, load))
        composer.compose(table := LocalTable(aligned_rows(1, VECTOR_FLOATS), one), one)
        composer.hand_back(table, load, Stiffness(load[None], load))

    def attach(self, tables: Sequence[LocalTable]) -> None:
        self.tables = tables
        self.kernel.attach([])
        for composer in self.composers.values():
            composer.release()

    def sync(self, tables: Sequence[int] = TABLES) -> None:
        self.kernel.sync([table for table in tables if table not in self.composers])
        for table in self.composers.keys() & tables:
            self.composers[table].sync()

    def read(self, table: int, ids: Array) -> Array:
        return self.kernel.read(table, ids)

    def train(self, batch: Batch) -> Tally:
        tally, stiffness = Tally(), dict[int, Stiffness]()
        for first in range(0, len(batch.keys), self.stretch):
            tally += self._train(batch.part(slice(first, first + self.stretch)), stiffness)
        return tally

    def _train(self, batch: Batch, stiffness: dict[int, Stiffness]) -> Tally:
        """Trains one stretch. `stiffness` is the last stretch's, by table, and is brought up to
        date."""
        touched, tables = self.loads.of(batch), list(self.tables)
        if not all(len(tokens.ids) for tokens in touched):  # no two tokens share a line
            return Tally(tokens=len(batch.tokens))
        for table, composer in self.composers.items():
            tables[table] = composer.compose(tables[table], touched[table].ids)
        self.kernel.attach(tables)
        tally = self.kernel.train(batch)
        for table, composer in self.composers.items() if batch.rates.any() else ():
            drawn = self.kernel.read(1 - table, drawn_by_load(touched[1 - table], _SAMPLES))
            stiffness[table] = stiffest(
                self.model, drawn[:, : self.model.dim], stiffness.get(table)
            )
            composer.hand_back(self.tables[table], touched[table].loads, stiffness[table])
        return tally
