"""Encoded files: Arrow IPC, a row a piece, with columns `piece` (its number) and `lines`."""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayvec_workers.errors import RayvecError
from rayvec_workers.records import Array, list_offsets
from rayvec_workers.storage.location import Location

PIECE_TOKENS = 2000  # also the longest stretch of a line that stays in one piece


def file_tokens(total: int) -> int:
    """Returns the size of a file. Files are the stream's tasks: small ones let a small corpus start
    early, and large ones keep up with a large cluster."""
    return min(max(total // 128, 2**20), 2**23)


@dataclass(frozen=True)
class EncodedFile:
    """What a corpus's manifest says of one of its files."""

    name: str
    pieces: int
    tokens: int
    size: int
    crc32: int
    content: int  # a CRC-32 of the ids and lines alone, which no version of Arrow changes


@dataclass(frozen=True)
class Pieces:
    """Pieces of encoded text. Piece p is lines piece_lines[p] to piece_lines[p + 1]."""

    numbers: Array
    piece_lines: Array
    line_starts: Array
    tokens: Array

    def nested(self) -> pa.Array:
        lines = pa.ListArray.from_arrays(self.line_starts.astype(np.int32), self.tokens)
        return pa.ListArray.from_arrays(self.piece_lines.astype(np.int32), lines)

    def keeping(self, keep: Array) -> Pieces:
        """Returns the same pieces without the tokens where `keep` is false."""
        kept = np.flatnonzero(keep)
        if len(self.line_starts) * 16 < len(keep):
            starts = kept.searchsorted(self.line_starts)
        else:
            starts = np.append(0, np.cumsum(keep, dtype=np.int32))[self.line_starts]
        return Pieces(self.numbers, self.piece_lines, starts, self.tokens.take(kept))

    def taking(self, order: Array) -> Pieces:
        """Returns these pieces, in this order. Each is copied whole, which Arrow's `take` would not
        do."""
        firsts, stops = self.piece_lines[order], self.piece_lines[order + 1]

        def joined(values: Array, starts: Array, ends: Array) -> Array:
            spans = zip(starts.tolist(), ends.tolist(), strict=True)
            return np.concatenate([values[:0], *(values[a:b] for a, b in spans)])

        return Pieces(
            self.numbers[order],
            np.append(0, np.cumsum(stops - firsts)),
            np.append(0, np.cumsum(joined(np.diff(self.line_starts), firsts, stops))),
            joined(self.tokens, self.line_starts[firsts], self.line_starts[stops]),
        )

    def write(self, path: Location, durable: bool = True) -> EncodedFile:
        rows = pa.record_batch({"piece": self.numbers, "lines": self.nested()})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, rows.schema) as writer:
            writer.write_batch(rows)
        data = sink.getvalue()
        path.write(data, durable)
        content = zlib.crc32(self.tokens.data, zlib.crc32(self.line_starts.astype("<i8").data))
        return EncodedFile(
            path.name, len(rows), len(self.tokens), len(data), zlib.crc32(data), content
        )

    @classmethod
    def read(cls, folder: Location, file: EncodedFile) -> Pieces:
        data = (folder / file.name).read()
        if zlib.crc32(data) != file.crc32:
            raise RayvecError(
                f"The encoded file {folder / file.name} is damaged (its checksum is wrong). "
                f"Remove {folder.parent} and run the command that made it again."
            )
        rows = pa.ipc.open_file(data).get_batch(0)
        numbers, lines = rows["piece"].to_numpy(), rows["lines"].flatten()
        offsets = list_offsets(rows["lines"]), list_offsets(lines)
        return cls(numbers, *offsets, lines.flatten().to_numpy())


@dataclass(frozen=True)
class Draft:
    """Encoded files before the vocabulary is settled. Their ids are rows of `counts`."""

    folder: Location
    files: list[EncodedFile]
    counts: pa.Table  # columns `token` and `count`
    user_items: Array | None = None  # of a two-sided graph, as `UserItems` has them
