"""Merging the trainers' changes to a table: the curvature-aware rule.

Within a round a row converges along a few stiff directions, where every trainer makes the same
correction and a sum would overshoot. It barely moves along the many soft ones, where a mean would
throw the learning away. So the sum is scaled, direction by direction:

    m_k = trainer k's load on the row       M = Σ m_k       c = M² / Σ m_k²
    x_i = M · (λ_i + κ · s),  with H = Q diag(λ) Qᵀ the table's stiffness (see `stiffness`)
    row += Q diag( (1 − e^(−x_i)) / (c · (1 − e^(−x_i / c))) ) Qᵀ · Σ change_k

That is how far one trainer would have come on all the data, over how far c trainers came on a
c-th each: 1 for a row that is far from converged or that one trainer touched, 1/c for a converged.

s is the row's share of the whole table's load. A row with a large share moves the rows that it
multiplies, and they move it back, in directions where H shows no stiffness. Every trainer makes
that same correction too, so the term κ · s keeps the sum of their corrections from overshooting.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rayvec_workers.compiled import array_at, compiled, inlined, readonly
from rayvec_workers.method.packing import Coding, add_unpacked, code_room, dither_of, from_bfloat16
from rayvec_workers.method.stiffness import Stiffness
from rayvec_workers.records import Array, Wanted, packed_bytes
from rayvec_workers.threads import Threads

_BLOCK_CHANGES = 2048  # merged at once, times √pushes: their sums should stay in the cache
_STEP = 32  # blocks are cut by a sample of every so many rows
_ALONE = 1.001  # c, up to which a row counts as one trainer's


@dataclass(frozen=True)
class Sums:
    """The three sums over the trainers, for some rows. Those that are shared should come first."""

    changes: Array
    loads: Array
    squared_loads: Array


def curvature_aware(sums: Sums, stiffness: Stiffness) -> Array:
    """Returns what to add to the rows."""
    trainers = sums.loads**2 / sums.squared_loads
    shared = slice(np.flatnonzero(trainers > _ALONE).max(initial=-1) + 1)
    rotated = sums.changes[shared] @ stiffness.directions
    values = readonly(stiffness.values)
    _damp(rotated, sums.loads[shared], trainers[shared], values, stiffness.feedback)
    np.matmul(rotated, stiffness.directions.T, out=sums.changes[shared])
    return sums.changes


@inlined
def _expm1(x: np.float32) -> np.float32:
    """e^x − 1 as a Taylor sum, which vectorises. It gives 1 − e^−x to 4e-4 of its value."""
    capped = min(x, np.float32(30))
    series = np.float32(1 / 40320)
    for factorial in (5040, 720, 120, 24, 6, 2, 1):
        series = series * capped + np.float32(1 / factorial)
    return series * capped


@compiled
def _damp(rotated: Array, loads: Array, trainers: Array, values: Array, feedback: float) -> None:
    one = np.float32(1)
    for row in range(len(rotated)):
        load, share = np.float32(loads[row]), np.float32(1 / trainers[row])
        added = np.float32(feedback * load)
        for i in range(len(values)):
            x = max(load * (values[i] + added), np.float32(1e-20))
            whole, each = _expm1(x), _expm1(x * share)  # 1 − e^−x = whole / (1 + whole)
            rotated[row, i] *= share * whole * (one + each) / (each * (one + whole))


def merge(
    table: Array,
    places: Array,
    pushes: Sequence[tuple[Wanted, Array]],
    coding: Coding,
    stiffness: Stiffness,
    threads: Threads,
) -> None:
    """Adds the merged changes to a shard's table. Sums run in the order of `pushes`.

    `places` is scratch space: an int32 for each row, of any value.
    """
    if not pushes:
        return
    sample = np.sort(np.concatenate([group.indexes[::_STEP] for group, _ in pushes]))
    step = int(_BLOCK_CHANGES * len(pushes) ** 0.5) // _STEP
    edges = np.append(np.unique(sample[::step]), np.int32(len(table)))
    bounds = np.stack([group.indexes.searchsorted(edges) for group, _ in pushes], axis=1)
    sources = np.array([_source(*push, coding.dim) for push in pushes], np.int64)

    def merge_block(block: int) -> None:
        rows, *sums = _sum(sources, bounds[block], bounds[block + 1], coding, places)
        _add_rows(table, rows, curvature_aware(Sums(*sums), stiffness))

    threads.map(merge_block, range(len(edges) - 1))


def _source(group: Wanted, packed: Array, dim: int) -> list[int]:
    """Returns a push's addresses and form, as compiled code takes no list of arrays cheaply."""
    width = packed_bytes(dim, group.bits.push)
    if group.loads is None or packed.shape != (len(group.indexes), width):
        raise RuntimeError("a push does not match its request")
    addresses = [array.ctypes.data for array in (group.indexes, group.loads, packed)]
    return [*addresses, group.key, group.bits.push, width]


@compiled
def _sum(
    sources: Array, starts: Array, stops: Array, coding: Coding, places: Array
) -> tuple[Array, Array, Array, Array]:
    """Sums a stretch of each push. Returns the rows, the shared ones first, and their `Sums`."""
    most, count = (stops - starts).sum(), 0
    met, met_loads = np.empty(most, np.int32), np.zeros((most, 2))
    for k in range(len(sources)):
        indexes = array_at(sources[k, 0], stops[k], np.int32)
        loads = array_at(sources[k, 1], stops[k], np.uint16)
        for i in range(starts[k], stops[k]):
            row, place = indexes[i], np.uint32(places[indexes[i]])
            if place >= count or met[place] != row:  # left over from another round
                place, places[row], met[count] = np.uint32(count), count, row
                count += 1
            load = np.float64(from_bfloat16(loads[i]))
            met_loads[place, 0] += load
            met_loads[place, 1] += load * load

    rows, sums = np.empty(count, np.int32), np.empty((2, count))
    front, back = 0, count - 1
    for at in range(count):
        is_shared = met_loads[at, 0] ** 2 > _ALONE * met_loads[at, 1]
        slot = front if is_shared else back
        front, back = front + is_shared, back - (not is_shared)
        places[met[at]], rows[slot] = slot, met[at]
        sums[0, slot], sums[1, slot] = met_loads[at, 0], met_loads[at, 1]

    changes, codes = np.zeros((count, coding.dim), np.float32), code_room(coding.dim)
    for k in range(len(sources)):
        indexes = array_at(sources[k, 0], stops[k], np.int32)
        key, bits, width = sources[k, 3], sources[k, 4], sources[k, 5]
        packed = array_at(sources[k, 2], (stops[k], width), np.uint8)
        for i in range(starts[k], stops[k]):
            dither = dither_of(coding, key, indexes[i], True)
            add_unpacked(packed[i], dither, bits, 1, codes, changes[places[indexes[i]]])
    return rows, changes, sums[0], sums[1]


@compiled
def _add_rows(table: Array, rows: Array, changes: Array) -> None:
    """table[rows] += changes."""
    for i in range(len(rows)):
        row = rows[i]
        for column in range(changes.shape[1]):
            table[row, column] += changes[i, column]
