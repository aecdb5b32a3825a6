"""Merging the trainers' changes to a table: the curvature-aware rule.

Within a round a row converges along a few stiff directions, where every trainer makes the same
correction and a sum would overshoot. It barely moves along the many soft ones, where a mean would
throw the learning away. So the sum is scaled, direction by direction:

    m_k = trainer k's load on the row       M = Σ m_k       c = M² / Σ m_k²
    x_i = M · λ_i,  with H = Q diag(λ) Qᵀ the table's stiffness (see `stiffness`)
    row += Q diag( (1 − e^(−x_i)) / (c · (1 − e^(−x_i / c))) ) Qᵀ · Σ change_k

That is how far one trainer would have come on all the data, over how far c trainers came on a
c-th each: 1 for a row that is far from converged or that one trainer touched, 1/c for a converged.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rayvec_workers.compiled import compiled, inlined, readonly
from rayvec_workers.method.stiffness import Stiffness
from rayvec_workers.packing import add_packed, add_rows
from rayvec_workers.records import Array, Changes
from rayvec_workers.rows import blocks
from rayvec_workers.threads import Threads

_BLOCK_BYTES = 2**20  # rows merged at once, so that their sums stay in the cache


@dataclass(frozen=True)
class Sums:
    """The three sums over the trainers, for some rows."""

    changes: Array
    loads: Array
    squared_loads: Array


def curvature_aware(sums: Sums, stiffness: Stiffness) -> Array:
    """What to add to the rows."""
    trainers = sums.loads**2 / sums.squared_loads
    shared = np.flatnonzero(trainers > 1.001)
    rotated = sums.changes[shared] @ stiffness.directions
    _damp(rotated, sums.loads[shared], trainers[shared], readonly(stiffness.values))
    sums.changes[shared] = rotated @ stiffness.directions.T
    return sums.changes


@inlined
def _saturation(x: np.float32) -> np.float32:
    """(1 − e^−x) / x, to 2e-4 of its value, in a form that vectorises: e^x as a Taylor sum."""
    one, capped = np.float32(1), min(x, np.float32(30))
    series = one  # becomes (e^x − 1) / x
    for n in (10, 9, 8, 7, 6, 5, 4, 3, 2):
        series = one + series * (capped * np.float32(1 / n))
    return series * capped / ((one + series * capped) * x)


@compiled
def _damp(rotated: Array, loads: Array, trainers: Array, values: Array) -> None:
    for row in range(len(rotated)):
        load, share = np.float32(loads[row]), np.float32(1 / trainers[row])
        for i in range(len(values)):
            x = max(load * values[i], np.float32(1e-20))
            rotated[row, i] *= _saturation(x) / _saturation(x * share)


def merge(table: Array, pushes: Sequence[Changes], stiffness: Stiffness, threads: Threads) -> None:
    """Adds the merged changes to a shard's table. Sums run in the order of `pushes`."""
    touched = np.zeros(len(table), bool)
    for push in pushes:
        touched[push.rows] = True
    rows = np.flatnonzero(touched)
    slot_of = np.empty(len(table), np.int64)
    slot_of[rows] = np.arange(len(rows))
    slots = [slot_of[push.rows] for push in pushes]
    loads, squared_loads = np.zeros((2, len(rows)))
    for push, its_slots in zip(pushes, slots, strict=True):
        load = push.loads.astype(np.float64)
        loads[its_slots] += load
        squared_loads[its_slots] += load**2

    def merge_block(block: slice) -> None:
        changes = np.zeros((block.stop - block.start, table.shape[1]), np.float32)
        for push, its_slots in zip(pushes, slots, strict=True):
            part = slice(*its_slots.searchsorted([block.start, block.stop]))
            add_packed(changes, its_slots[part] - block.start, readonly(push.values[part]))
        sums = Sums(changes, loads[block], squared_loads[block])
        add_rows(table, rows[block], curvature_aware(sums, stiffness))

    threads.map(merge_block, blocks(len(rows), table.shape[1], _BLOCK_BYTES))
