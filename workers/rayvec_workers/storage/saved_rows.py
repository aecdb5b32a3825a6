"""A checkpoint's files: one shard's rows of one table, as raw little-endian float32."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from rayvec_workers.errors import DamagedCheckpointError, DivergedError, OutageError
from rayvec_workers.layout import Layout
from rayvec_workers.records import TABLE_NAMES, Array
from rayvec_workers.rows import blocks
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import retry


@dataclass(frozen=True)
class SavedRows:
    """The file of one shard, in a layout of so many shards."""

    table: int
    shard: int
    shards: int
    rows: int
    crc32: int

    @property
    def name(self) -> str:
        return f"{TABLE_NAMES[self.table]}-{self.shard:05}.f32"


def save_rows(folder: Location, table: int, layout: Layout, shard: int, values: Array) -> SavedRows:
    def fill(file: BinaryIO) -> int:
        checksum = 0
        for block in blocks(*values.shape):
            if not np.isfinite(values[block]).all():
                raise DivergedError
            data = np.ascontiguousarray(values[block], "<f4").data.cast("B")
            checksum = zlib.crc32(data, checksum)
            file.write(data)
        return checksum

    checksum = (folder / SavedRows(table, shard, layout.shards, 0, 0).name).write_with(fill)
    return SavedRows(table, shard, layout.shards, len(values), checksum)


def load_rows(folder: Location, saved: SavedRows, layout: Layout, shard: int, into: Array) -> None:
    """Copies those of the file's rows that belong to this shard."""
    saved_layout = Layout(saved.shards)
    if not layout.overlaps(shard, saved_layout, saved.shard):
        return
    path, dim = folder / saved.name, into.shape[1]
    entry = path.entry()
    if entry is None or entry.size != 4 * dim * saved.rows:
        raise DamagedCheckpointError.at(path, "it has the wrong size" if entry else "it is missing")

    def copy() -> int:
        checksum = 0
        with path.open() as file:
            for block in blocks(saved.rows, dim):
                data = file.read_buffer(4 * dim * (block.stop - block.start))
                checksum = zlib.crc32(data, checksum)
                ids = saved_layout.ids(saved.shard, np.arange(block.start, block.stop))
                positions, indexes = layout.find(shard, ids)
                into[indexes] = np.frombuffer(data, "<f4").reshape(-1, dim)[positions]
        return checksum

    if retry(OutageError, copy) != saved.crc32:
        raise DamagedCheckpointError.at(path, "its checksum is wrong")
