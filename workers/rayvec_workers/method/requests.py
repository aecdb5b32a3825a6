"""Sorting the rows that a batch touches into what a trainer asks of each shard."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from rayvec_workers.compiled import compiled, inlined, readonly
from rayvec_workers.records import COARSE_BITS, FINE_BITS, Array, Touched, Wanted
from rayvec_workers.threads import Threads

_COARSE, _FINE, _FROZEN = range(_KINDS := 3)


class Sorting(NamedTuple):
    """What decides a row's group."""

    shards: int
    fine_load: float  # past this, a row is fine
    frozen: Array  # empty if no row is

    @classmethod
    def of(cls, shards: int, fine_load: float, frozen: Array | None) -> Sorting:
        return cls(shards, fine_load, readonly(np.empty(0, bool) if frozen is None else frozen))


def wanted_by_shard(
    table: int, touched: Touched, sorting: Sorting, key: int, threads: Threads
) -> list[list[Wanted]]:
    """For each shard, its rows of this table in up to three groups: coarse, fine and frozen."""
    (ids, loads), parts = touched, threads.parts(len(touched.ids))
    counts = np.array(threads.map(lambda at: _count(ids[at], loads[at], sorting), parts))
    # A counting sort: group after group, and within each the threads' parts in order.
    starts = (np.cumsum(counts.T).reshape(-1, len(parts)).T - counts).copy()
    edges = [*starts[0].tolist(), len(ids)]
    indexes, sorted_loads = np.empty_like(ids), np.empty_like(loads)

    def scatter(number: int) -> None:
        at = parts[number]
        _scatter(ids[at], loads[at], sorting, starts[number], indexes, sorted_loads)

    threads.map(scatter, range(len(parts)))
    wanted: list[list[Wanted]] = [[] for _ in range(sorting.shards)]
    for group, (start, stop) in enumerate(itertools.pairwise(edges)):
        shard, kind = divmod(group, _KINDS)
        if start < stop:
            bits = COARSE_BITS if kind == _COARSE else FINE_BITS
            its_loads = None if kind == _FROZEN else sorted_loads[start:stop]
            wanted[shard].append(Wanted(table, bits, key, indexes[start:stop], its_loads))
    return wanted


@inlined
def _group(word: int, load: float, sorting: Sorting) -> np.uint64:
    is_frozen = len(sorting.frozen) > 0 and sorting.frozen[word]
    kind = _FROZEN if is_frozen else np.int64(load > sorting.fine_load)
    return np.uint64(np.int64(np.uint32(word) % np.uint32(sorting.shards)) * _KINDS + kind)


@compiled
def _count(ids: Array, loads: Array, sorting: Sorting) -> Array:
    counts = np.zeros(sorting.shards * _KINDS, np.int64)
    for i in range(len(ids)):
        counts[_group(ids[i], loads[i], sorting)] += 1
    return counts


@compiled
def _scatter(
    ids: Array, loads: Array, sorting: Sorting, starts: Array, indexes: Array, sorted_loads: Array
) -> None:
    places = starts.copy()  # in a cache line of this thread's own
    for i in range(len(ids)):
        group = _group(ids[i], loads[i], sorting)
        at = np.uint64(places[group])
        indexes[at], sorted_loads[at] = np.uint32(ids[i]) // np.uint32(sorting.shards), loads[i]
        places[group] += 1


@compiled
def set_slots(slots: Array, indexes: Array, shards: int, shard: int, first: int, step: int) -> None:
    """Gives these rows of a shard the slots first, first + step, and so on."""
    for i in range(len(indexes)):
        slots[np.uint64(indexes[i] * shards + shard)] = first + i * step
