"""Sorting the rows that a batch touches into what a trainer asks of each shard."""

from __future__ import annotations

import itertools

import numpy as np

from rayvec_workers.compiled import compiled, inlined, readonly
from rayvec_workers.method.packing import to_bfloat16
from rayvec_workers.records import Array, Touched
from rayvec_workers.threads import Threads


def by_shard(
    touched: Touched, frozen: Array | None, shards: int, threads: Threads
) -> list[tuple[int, Array, Array | None]]:
    """Groups of a shard, indexes there, and loads as bfloat16. Frozen rows go apart, with none."""
    (ids, loads), parts = touched, threads.parts(len(touched.ids))
    is_frozen = readonly(np.empty(0, bool) if frozen is None else frozen)
    counts = np.array(threads.map(lambda at: _count(ids[at], is_frozen, shards), parts))
    # A counting sort: group after group, and within each the threads' parts in order.
    starts = (np.cumsum(counts.T).reshape(-1, len(parts)).T - counts).copy()
    edges = itertools.pairwise([*starts[0].tolist(), len(ids)])
    indexes, sorted_loads = np.empty_like(ids), np.empty(len(ids), np.uint16)

    def scatter(number: int) -> None:
        at = parts[number]
        _scatter(ids[at], loads[at], is_frozen, shards, starts[number], indexes, sorted_loads)

    threads.map(scatter, range(len(parts)))
    return [
        (group // 2, indexes[start:stop], None if group % 2 else sorted_loads[start:stop])
        for group, (start, stop) in enumerate(edges)
        if start < stop
    ]


@inlined
def _group(word: int, frozen: Array, shards: int) -> np.uint64:
    is_frozen = len(frozen) > 0 and frozen[word]
    return np.uint64(2 * np.int64(np.uint32(word) % np.uint32(shards)) + is_frozen)


@compiled
def _count(ids: Array, frozen: Array, shards: int) -> Array:
    counts = np.zeros(2 * shards, np.int64)
    for word in ids:
        counts[_group(word, frozen, shards)] += 1
    return counts


@compiled
def _scatter(
    ids: Array,
    loads: Array,
    frozen: Array,
    shards: int,
    starts: Array,
    indexes: Array,
    sorted_loads: Array,
) -> None:
    places = starts.copy()  # in a cache line of this thread's own
    for i in range(len(ids)):
        group = _group(ids[i], frozen, shards)
        at = np.uint64(places[group])
        indexes[at], sorted_loads[at] = (
            np.uint32(ids[i]) // np.uint32(shards),
            to_bfloat16(loads[i]),
        )
        places[group] += 1


@compiled
def set_slots(slots: Array, indexes: Array, shards: int, shard: int, first: int, step: int) -> None:
    """Gives these rows of a shard the slots first, first + step, and so on."""
    for i in range(len(indexes)):
        slots[np.uint64(indexes[i] * shards + shard)] = first + i * step
