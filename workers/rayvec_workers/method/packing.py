"""In a round, rows and their changes travel in 4, 6 or 8 bits a value.

A packed row is its peak, max |x| as bfloat16 in two bytes, and then a code for each value:

    q = ⌊x / step + top + u⌋      x ≈ step · (q − top − u + ½)      top = (2^bits − 1) / 2

where step = peak / top, and the dither u is uniform in (0, 1). Both sides draw the same u from a
key and the row's id, so the error has no bias and is at most half a step. The shards keep float32
and only add changes, so the rounding of a pull never builds up.

In 4 bits, byte j holds the codes j and j + ⌈dim / 2⌉. In 6 bits, the first three quarters of the
codes have a byte each, whose top bits hold the last quarter: two bits in each third of the bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rayvec_workers.compiled import compiled, inlined, readonly
from rayvec_workers.method.examples import draw_one
from rayvec_workers.method.generator import DITHER, derive, draw
from rayvec_workers.records import Array, Bits, LocalTable, packed_bytes
from rayvec_workers.rows import aligned_rows

OFFSETS = 4096  # a row's dither is a stretch of one table, from a drawn offset


class Coding(NamedTuple):
    """How one shard's rows are packed. Row i there has the id i · shards + shard."""

    dim: int
    shards: int
    shard: int
    dither: Array

    @classmethod
    def of(cls, dim: int, shards: int, shard: int) -> Coding:
        return cls(dim, shards, shard, _dither(dim))

    def room_for(self, rows: int, bits: int) -> Array:
        return np.empty((rows, packed_bytes(self.dim, bits)), np.uint8)


@functools.cache
def _dither(dim: int) -> Array:
    steps = draw(derive(DITHER), np.arange(OFFSETS + dim)) >> np.uint64(54)
    return readonly(((steps + 0.5) / 2**10).astype(np.float32))


@inlined
def dither_of(coding: Coding, key: int, index: int, is_push: bool) -> Array:
    counter = 2 * (int(index) * coding.shards + coding.shard) + is_push
    return coding.dither[np.int64(draw_one(key, counter) % np.uint64(OFFSETS)) :]


@inlined
def to_bfloat16(value: Any) -> np.uint32:
    """Returns the high half of a float32 that is not negative, rounded up."""
    bits = min(np.float32(value).view(np.uint32), np.uint32(0x7FC00000))  # a NaN must not carry
    return np.uint32(bits + 0xFFFF) >> 16


@inlined
def from_bfloat16(half: Any) -> np.float32:
    return np.uint32(np.uint32(half) << 16).view(np.float32)


@inlined
def code_room(dim: int) -> Array:
    """Returns scratch space for one row's codes, a byte each."""
    return np.zeros(dim + 3, np.uint8)


@inlined
def _pack(values: Array, dither: Array, bits: int, codes: Array, packed: Array) -> None:
    largest = np.uint32(0)
    for j in range(len(values)):  # as integers, a NaN is the largest
        largest = max(largest, np.uint32(np.float32(values[j]).view(np.uint32) & 0x7FFFFFFF))
    peak = to_bfloat16(np.uint32(largest).view(np.float32))
    packed[0], packed[1] = peak & 0xFF, peak >> 8
    top, into = np.float32(((1 << bits) - 1) / 2), packed[2:]
    scale = top / max(from_bfloat16(peak), np.float32(1e-30))
    for j in range(len(values)):
        codes[j] = np.int32(values[j] * scale + (top + dither[j]))
    rest, third = codes[len(into) :], np.uint64(len(into) // 3)
    if bits == 8:
        for j in range(len(into)):
            into[j] = codes[j]
    elif bits == 4:
        for j in range(len(into)):
            into[j] = codes[j] | rest[j] << 4
    else:
        for at in range(third):
            first, second, last = (
                np.uint64(at),
                np.uint64(at) + third,
                np.uint64(at) + third + third,
            )
            into[first] = codes[first] | rest[first] << 6
            into[second] = codes[second] | (rest[first] & 0x0C) << 4
            into[last] = codes[last] | (rest[first] & 0x30) << 2


@inlined
def add_unpacked(
    packed: Array, dither: Array, bits: int, sign: float, codes: Array, row: Array
) -> None:
    """row += sign · the packed values."""
    given, top = packed[2:], np.float32(((1 << bits) - 1) / 2)
    rest, third = codes[len(given) :], np.uint64(len(given) // 3)
    for j in range(len(given)):
        codes[j] = given[j] & np.uint8((1 << bits) - 1)
    for j in range(len(given) if bits == 4 else 0):
        rest[j] = given[j] >> 4
    for j in range(len(given) // 3 if bits == 6 else 0):
        at = np.uint64(j)
        rest[j] = (
            given[at] >> 6 | given[at + third] >> 4 & 0x0C | given[at + third + third] >> 2 & 0x30
        )
    step = np.float32(sign) * from_bfloat16(packed[0] | packed[1] << 8) / top
    middle = top - np.float32(0.5)
    for j in range(len(row)):
        row[j] += step * (np.float32(codes[j]) - (middle + dither[j]))


@compiled
def pack_rows(
    coding: Coding, key: int, bits: Bits, indexes: Array, table: Array, packed: Array
) -> None:
    """packed = table[indexes]."""
    codes = code_room(coding.dim)
    for i in range(len(indexes)):
        dither = dither_of(coding, key, indexes[i], False)
        _pack(table[indexes[i]], dither, bits.pull, codes, packed[i])


@compiled
def unpack_rows(
    coding: Coding, key: int, bits: Bits, indexes: Array, packed: Array, rows: Array
) -> None:
    """rows = packed, where `rows` may be padded."""
    codes = code_room(coding.dim)
    for i in range(len(indexes)):
        row = rows[i, : coding.dim]
        for j in range(len(row)):
            row[j] = 0
        add_unpacked(packed[i], dither_of(coding, key, indexes[i], False), bits.pull, 1, codes, row)


@compiled
def pack_changes(
    coding: Coding, key: int, bits: Bits, indexes: Array, pulled: Array, rows: Array, packed: Array
) -> None:
    """packed = rows − pulled."""
    change = np.zeros(coding.dim, np.float32)
    old_codes, codes = code_room(coding.dim), code_room(coding.dim)
    for i in range(len(indexes)):
        row, dither = rows[i], dither_of(coding, key, indexes[i], False)
        for j in range(len(change)):
            change[j] = row[j]
        add_unpacked(pulled[i], dither, bits.pull, -1, old_codes, change)
        _pack(change, dither_of(coding, key, indexes[i], True), bits.push, codes, packed[i])


class HostPacker:
    """A `Packer` for rows in the host's memory, which it reuses: fresh pages are slow to touch."""

    unpack, pack = staticmethod(unpack_rows), staticmethod(pack_changes)

    def __init__(self) -> None:
        self.free_memory()

    def free_memory(self) -> None:
        self._memory = np.empty((0, 0), np.float32)

    def tables(
        self,
        sizes: Sequence[int],
        width: int,
        slots: Sequence[Array],
        frozen: Sequence[Array | None],
    ) -> list[LocalTable]:
        if len(self._memory) <= sum(sizes):
            self.free_memory()
            # Rounds grow, and pages cost nothing until they are touched.
            self._memory = aligned_rows(2 * sum(sizes), width)
        rows = np.split(self._memory[: sum(sizes)], [sizes[0]])
        return list(map(LocalTable, rows, slots, frozen))
