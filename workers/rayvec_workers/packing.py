"""In a round, rows and their changes travel in 8 or 4 bits a value.

A packed row is its peak, max |x| as bfloat16 in two bytes, and then a code for each value:

    q = ⌊x / step + top + u⌋      x ≈ step · (q − top − u + ½)      top = (2^bits − 1) / 2

where step = peak / top, and the dither u is uniform in (0, 1). Both sides draw the same u from a
key and the row's id, so the error has no bias and is at most half a step. In 4 bits, byte j holds
the values j and j + ⌈dim / 2⌉. The shards keep float32 and only add changes, so the rounding of a
pull never builds up.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from rayvec_workers.compiled import compiled, inlined, readonly
from rayvec_workers.method.examples import draw_one
from rayvec_workers.method.generator import DITHER, derive, draw
from rayvec_workers.records import Array, packed_bytes

_OFFSETS = 4096  # a row's dither is a stretch of one table, from a drawn offset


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
    steps = draw(derive(DITHER), np.arange(_OFFSETS + dim + 1)) >> np.uint64(54)
    return readonly(((steps + 0.5) / 2**10).astype(np.float32))


@inlined
def dither_of(coding: Coding, key: int, index: int, is_push: bool) -> Array:
    counter = 2 * (int(index) * coding.shards + coding.shard) + is_push
    return coding.dither[np.int64(draw_one(key, counter) % np.uint64(_OFFSETS)) :]


@inlined
def _pack(values: Array, dither: Array, bits: int, packed: Array) -> None:
    """`values` has an even length, or `bits` is 8."""
    largest = np.uint32(0)
    for j in range(len(values)):  # as integers, a NaN is the largest
        largest = max(largest, np.uint32(np.float32(values[j]).view(np.uint32) & 0x7FFFFFFF))
    high = np.uint32(min(largest, np.uint32(0x7FC00000)) + 0xFFFF) >> 16  # rounded up
    packed[0], packed[1] = high & 0xFF, high >> 8
    top, codes = np.float32((2**bits - 1) / 2), packed[2:]
    scale = top / max(np.uint32(high << 16).view(np.float32), np.float32(1e-30))
    if bits == 8:
        for j in range(len(codes)):
            codes[j] = np.int32(values[j] * scale + (top + dither[j]))
        return
    later, later_dither = values[len(codes) :], dither[len(codes) :]
    for j in range(len(codes)):
        low = np.int32(values[j] * scale + (top + dither[j]))
        codes[j] = low | np.int32(later[j] * scale + (top + later_dither[j])) << 4


@inlined
def add_unpacked(packed: Array, dither: Array, bits: int, sign: float, row: Array) -> None:
    """row += sign · the packed values."""
    peak = np.uint32(np.uint32(packed[0]) << 16 | np.uint32(packed[1]) << 24).view(np.float32)
    top, codes = np.float32((2**bits - 1) / 2), packed[2:]
    step, middle = np.float32(sign) * peak / top, top - np.float32(0.5)
    if bits == 8:
        for j in range(len(codes)):
            row[j] += step * (np.float32(codes[j]) - (middle + dither[j]))
        return
    for j in range(len(codes)):
        row[j] += step * (np.float32(np.uint8(codes[j] & 15)) - (middle + dither[j]))
    later, later_dither = row[len(codes) :], dither[len(codes) :]
    for j in range(len(later)):
        later[j] += step * (np.float32(np.uint8(codes[j] >> 4)) - (middle + later_dither[j]))


@compiled
def pack_rows(
    coding: Coding, key: int, bits: int, indexes: Array, table: Array, packed: Array
) -> None:
    """packed = table[indexes]."""
    values = np.zeros(coding.dim + coding.dim % 2, np.float32)
    for i in range(len(indexes)):
        row = table[indexes[i]]
        for j in range(coding.dim):
            values[j] = row[j]
        _pack(values, dither_of(coding, key, indexes[i], False), bits, packed[i])


@compiled
def unpack_rows(
    coding: Coding, key: int, bits: int, indexes: Array, packed: Array, rows: Array
) -> None:
    """rows = packed, where `rows` may be padded."""
    for i in range(len(indexes)):
        row = rows[i, : coding.dim]
        for j in range(len(row)):
            row[j] = 0
        add_unpacked(packed[i], dither_of(coding, key, indexes[i], False), bits, 1, row)


@compiled
def pack_changes(
    coding: Coding, key: int, bits: int, indexes: Array, pulled: Array, rows: Array, packed: Array
) -> None:
    """packed = rows − pulled."""
    values = np.zeros(coding.dim + coding.dim % 2, np.float32)
    change = values[: coding.dim]
    for i in range(len(indexes)):
        row = rows[i]
        for j in range(len(change)):
            change[j] = row[j]
        add_unpacked(pulled[i], dither_of(coding, key, indexes[i], False), bits, -1, change)
        _pack(values, dither_of(coding, key, indexes[i], True), bits, packed[i])
