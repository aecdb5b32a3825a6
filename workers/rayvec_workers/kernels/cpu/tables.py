"""How compiled code finds rows: by their addresses, as Numba would count references to arrays."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rayvec_workers.compiled import compiled, inlined, readonly
from rayvec_workers.kernels.cpu.tiles import add_differences, copy_twice
from rayvec_workers.records import OUTPUT, Array, LocalTable
from rayvec_workers.rows import aligned_rows


class TableMap(NamedTuple):
    """A local table: the model's row r lies at address origin + slots[r] · stride."""

    origin: int
    stride: int
    slots: Array
    frozen: Array  # empty if no row is


def mapped(table: LocalTable) -> TableMap:
    frozen = readonly(np.empty(0, bool) if table.frozen is None else table.frozen)
    return TableMap(table.rows.ctypes.data, table.rows.strides[0], table.slots, frozen)


def addresses(rows: Array, indexes: Array) -> Array:
    return rows.ctypes.data + rows.strides[0] * indexes.astype(np.int64)


@inlined
def address(array: Array, index: int) -> int:
    return int(np.int64(array.ctypes.data)) + index * array.itemsize


class RowList(NamedTuple):
    """A list of rows of one table: their ids, where each is read, and where its changes go."""

    ids: Array
    rows: Array
    homes: Array  # the same addresses, but the sink's for a frozen row

    @classmethod
    def room_for(cls, count: int, table: TableMap) -> RowList:
        rows = np.zeros(count, np.int64)
        return cls(np.zeros(count, np.uint32), rows, rows.copy() if len(table.frozen) else rows)


class ThreadTables(NamedTuple):
    """Both tables, as one thread sees them.

    Threads would fight over the cache lines of the hottest output rows. So each trains a piece on
    its own copy of those. They see so much data that they converge within a piece, so the threads'
    changes are averaged, as the merge rule would have it.
    """

    inputs: TableMap
    outputs: TableMap
    hot: Array  # the addresses of the first output rows, which are the hottest
    share: float  # of its changes to those, that a thread hands back
    spare: Array  # the sink, this thread's hot rows, and their values when the piece began
    spare_rows: Array

    @classmethod
    def of(
        cls, inputs: LocalTable, outputs: LocalTable, hot_outputs: int, threads: int
    ) -> ThreadTables:
        hot = outputs.slots[: hot_outputs if threads > 1 and len(outputs.rows) else 0]
        spare = aligned_rows(1 + 2 * len(hot), inputs.rows.shape[1])
        maps, spare_rows = (
            (mapped(inputs), mapped(outputs)),
            addresses(spare, np.arange(len(spare))),
        )
        return cls(*maps, addresses(outputs.rows, hot), 1 / max(1, threads), spare, spare_rows)


@compiled
def locate(rows: RowList, count: int, tables: ThreadTables, table: int) -> None:
    """Fills in the addresses of the first rows of a list."""
    (ids, found, homes), sink = rows, tables.spare_rows[0]
    origin, stride, slots, frozen = tables.outputs if table == OUTPUT else tables.inputs
    hot = len(tables.hot) if table == OUTPUT else 0
    for i in range(count):
        row, shared = np.int64(ids[i]), origin + slots[ids[i]] * stride
        found[i] = sink + (1 + row) * stride if row < hot else shared
    for i in range(count if len(frozen) else 0):
        homes[i] = sink if frozen[ids[i]] else found[i]


@compiled
def copy_hot_rows(tables: ThreadTables) -> None:
    count, own = len(tables.hot), address(tables.spare_rows, 1)
    if count:
        copy_twice(address(tables.hot, 0), count, own, own + 8 * count, tables.inputs.stride)


@compiled
def hand_back_hot_rows(tables: ThreadTables) -> None:
    count, own, stride = len(tables.hot), address(tables.spare_rows, 1), tables.inputs.stride
    if count:
        add_differences(address(tables.hot, 0), count, own, own + 8 * count, tables.share, stride)
