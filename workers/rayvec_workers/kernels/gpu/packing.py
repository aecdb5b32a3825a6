"""Unpacking pulled rows and packing their changes on a torch device, as `method.packing` does on
the host. Only packed bytes then cross the bus, and the host holds no copy of the rows."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rayvec_workers.kernels.gpu.draws import draw
from rayvec_workers.kernels.gpu.tables import TableOnDevice, memory_explained
from rayvec_workers.method.packing import OFFSETS, Coding
from rayvec_workers.records import Array, Bits, LocalTable, packed_bytes
from rayvec_workers.rows import blocks

_BLOCK_BYTES = 2**25  # of rows at once. The steps between hold about five times as much.


class DevicePacker:
    """A `Packer`. Threads copy side by side, and take turns at the arithmetic."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._turn = device, threading.Lock()

    def free_memory(self) -> None:
        """It keeps none between rounds."""

    @memory_explained()
    def tables(
        self,
        sizes: Sequence[int],
        width: int,
        slots: Sequence[Array],
        frozen: Sequence[Array | None],
    ) -> list[LocalTable]:
        rows = (torch.zeros((size, width), device=self.device) for size in sizes)
        return list(map(TableOnDevice, rows, slots, frozen))

    @memory_explained()
    def unpack(
        self, coding: Coding, key: int, bits: Bits, indexes: Array, pulled: Array, rows: Any
    ) -> None:
        for block in blocks(len(indexes), coding.dim, _BLOCK_BYTES):
            at, packed = self._upload(indexes[block]), self._upload(pulled[block])
            with self._turn:
                dither = self._dither(coding, key, at, is_push=False)
                rows[block, : coding.dim] = _unpacked(packed, dither, bits.pull)
                del dither

    @memory_explained()
    def pack(
        self,
        coding: Coding,
        key: int,
        bits: Bits,
        indexes: Array,
        pulled: Array,
        rows: Any,
        push: Array,
    ) -> None:
        for block in blocks(len(indexes), coding.dim, _BLOCK_BYTES):
            at, packed = self._upload(indexes[block]), self._upload(pulled[block])
            with self._turn:
                change = _unpacked(packed, self._dither(coding, key, at, is_push=False), bits.pull)
                change.neg_().add_(rows[block, : coding.dim])
                packed = _packed(change, self._dither(coding, key, at, is_push=True), bits.push)
                del change
            torch.from_numpy(push[block]).copy_(packed)

    def _upload(self, array: Array) -> Tensor:
        return torch.tensor(array, device=self.device)

    def _dither(self, coding: Coding, key: int, indexes: Tensor, is_push: bool) -> Tensor:
        counters = 2 * (indexes.long() * coding.shards + coding.shard) + is_push
        offsets = draw(counters.new_tensor(key), counters) & (OFFSETS - 1)
        return self._upload(coding.dither).unfold(0, coding.dim, 1)[offsets]


def _top(bits: int) -> float:
    return (2**bits - 1) / 2


def _unpacked(packed: Tensor, dither: Tensor, bits: int) -> Tensor:
    """Returns the rows. It uses `dither` up."""
    given = packed[:, 2:]
    codes = [given & (2**bits - 1)]
    if bits == 4:
        codes.append(given >> 4)
    elif bits == 6:
        first, second, last = given.tensor_split(3, dim=1)
        codes.append(first >> 6 | second >> 4 & 0x0C | last >> 2 & 0x30)
    peaks = (packed[:, :1].int() << 16 | packed[:, 1:2].int() << 24).view(torch.float32)
    values = torch.cat(codes, dim=1)[:, : dither.shape[1]] - dither.add_(_top(bits) - 0.5)
    return values.mul_(peaks / _top(bits))


def _packed(rows: Tensor, dither: Tensor, bits: int) -> Tensor:
    """Returns the packed rows. It uses `rows` and `dither` up."""
    largest = rows.abs().amax(dim=1, keepdim=True).view(torch.int32) & 0x7FFFFFFF
    peaks = (largest.clamp(max=0x7FC00000) + 0xFFFF) >> 16  # bfloat16, rounded up
    scales = _top(bits) / (peaks << 16).view(torch.float32).clamp(min=1e-30)
    size = packed_bytes(dim := rows.shape[1], bits) - 2
    codes = rows.new_zeros((len(rows), size * 8 // bits), dtype=torch.uint8)
    codes[:, :dim] = rows.mul_(scales).add_(dither.add_(_top(bits)))
    into, rest = codes[:, :size], codes[:, size:]
    if bits == 4:
        into = into | rest << 4
    elif bits == 6:
        into = into | torch.cat([rest << 6, (rest & 0x0C) << 4, (rest & 0x30) << 2], dim=1)
    return torch.cat([(peaks & 0xFF).byte(), (peaks >> 8).byte(), into], dim=1)
