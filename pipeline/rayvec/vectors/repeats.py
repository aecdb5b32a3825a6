"""A vector file that has a token twice, as GloVe's have. The first stands."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from rayvec.vectors.stored import Rows, Stored
from rayvec_workers.errors import printable, shown
from rayvec_workers.records import Array


@dataclass(frozen=True)
class _KeptRows:
    rows: Rows
    kept: Array  # rising
    count: int
    dim: int

    def blocks(self) -> Iterator[Array]:
        start = 0
        for block in self.rows.blocks():
            first, stop = self.kept.searchsorted([start, start + len(block)])
            if first < stop:
                yield block[self.kept[first:stop] - start]
            start += len(block)

    def take(self, ids: Array) -> Array:
        return self.rows.take(self.kept[ids])


def without_repeats(model: Stored) -> Stored:
    firsts = np.from_dlpack(pc.index_in(model.tokens, value_set=model.tokens))
    is_first = firsts == np.arange(len(firsts))
    if is_first.all():
        return model
    kept, again = np.flatnonzero(is_first), int(is_first.argmin())
    logging.getLogger("rayvec").warning(
        "warning: %s repeats tokens (%d), such as %s in vectors %d and %d; "
        "the first of each is kept.",
        printable(str(model.path)),
        len(firsts) - len(kept),
        shown(model.tokens[again].as_py()),
        firsts[again] + 1,
        again + 1,
    )
    return replace(
        model,
        tokens=model.tokens.take(kept),
        counts=None if model.counts is None else model.counts[kept],
        tables=[_KeptRows(rows, kept, len(kept), rows.dim) for rows in model.tables],
    )
