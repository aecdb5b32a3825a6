"""Mapping each chunk's dictionary, which lists its distinct tokens, to the vocabulary's ids.

Tokens are hashed into buckets. A reducer is a task that takes some buckets of every chunk, and
gives their tokens numbers. Other tasks then regroup those numbers by chunk. So encoding looks ids
up in a chunk's own array, and never sees a token or the vocabulary.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.corpus import buckets
from rayvec.corpus.buckets import Bucketed, Segment, bucket_of_tokens, new_path, save_buckets
from rayvec.corpus.spool import Chunk
from rayvec.runtime import Runtime
from rayvec.store.token_columns import TEXT, stored_blocks
from rayvec_workers.records import Array
from rayvec_workers.rows import running_total
from rayvec_workers.storage.location import Location

RARE = -1  # marks a token outside the vocabulary, so that its neighbours do not become adjacent


@dataclass(frozen=True)
class ChunkNumbers:
    """A file of int32 arrays, one for each chunk. Chunk c has offsets[c] to offsets[c + 1]."""

    path: Location
    offsets: Array

    @classmethod
    def save(cls, folder: Location, numbers: Sequence[Array]) -> ChunkNumbers:
        path, joined = new_path(folder), np.concatenate(numbers, dtype=np.int32)
        path.write(joined.data.cast("B") if len(joined) else b"", durable=False)
        return cls(path, running_total(np.array([len(some) for some in numbers])))

    def of_chunks(self, first: int, stop: int) -> ChunkNumbers:
        return ChunkNumbers(self.path, self.offsets[first : stop + 1])

    def read(self) -> Array:
        start, stop = int(self.offsets[0]), int(self.offsets[-1])
        return np.frombuffer(self.path.read_range(4 * start, 4 * stop), np.int32)

    def split(self, numbers: Array) -> list[Array]:
        return np.split(numbers, self.offsets[1:-1] - self.offsets[0])


def ids_in(order: Array, size: int) -> Array:
    """Inverts `order`: returns each of `size` rows' index in it, or RARE if it is absent."""
    ids = np.full(size, RARE, np.int32)
    ids[order] = np.arange(len(order), dtype=np.int32)
    return ids


def regroup_by_chunk(
    by_reducer: Sequence[ChunkNumbers],
    ids: Sequence[Array] | None,
    folder: Location,
    runtime: Runtime,
) -> list[ChunkNumbers]:
    """Returns, for each chunk, the ids of its dictionary's tokens.

    Reducer r's number n stands for ids[r][n]. One that is out of range, as −1 is, stands for the
    last of ids[r], which is RARE. Without `ids`, the numbers are the ids already.
    """
    starts = np.sum([numbers.offsets[:-1] for numbers in by_reducer], axis=0)
    firsts = np.flatnonzero(np.diff(4 * starts // buckets.REDUCER_BYTES, prepend=-1)).tolist()
    groups = (
        [numbers.of_chunks(first, stop) for numbers in by_reducer]
        for first, stop in itertools.pairwise([*firsts, len(starts)])
    )
    files = runtime.map(_regroup, groups, ids, folder)
    return [file.of_chunks(c, c + 1) for file in files for c in range(len(file.offsets) - 1)]


def _regroup(
    by_reducer: Sequence[ChunkNumbers], ids: Sequence[Array] | None, folder: Location
) -> ChunkNumbers:
    parts = []
    for reducer, numbers in enumerate(by_reducer):
        read = numbers.read()
        final = read if ids is None else ids[reducer].take(read.view(np.uint32), mode="clip")
        parts.append(numbers.split(final))
    return ChunkNumbers.save(
        folder, [np.concatenate(of_chunk) for of_chunk in zip(*parts, strict=True)]
    )


def look_up(
    chunks: Sequence[Chunk], tokens: pa.Array, folder: Location, runtime: Runtime
) -> list[ChunkNumbers]:
    """Returns, for each chunk, each of its tokens' index in `tokens`, which must have no
    repeats."""
    kind = tokens.type if all(chunk.holds_integers for chunk in chunks) else TEXT
    words = list(runtime.map(_save_words, _numbered_blocks(tokens), folder.make_folder()))
    parts = buckets.partitions([*words, *(chunk.dictionary for chunk in chunks)])
    numbers = list(runtime.map(_look_up, parts, len(words), kind, folder))
    return regroup_by_chunk(numbers, None, folder, runtime)


def _numbered_blocks(tokens: pa.Array) -> Iterator[tuple[int, pa.RecordBatch]]:
    first = 0
    for block in stored_blocks(pa.table({"token": tokens})):
        yield first, block
        first += len(block)


def _save_words(numbered: tuple[int, pa.RecordBatch], folder: Location) -> Bucketed:
    first, block = numbered
    rows = block.append_column("id", pa.array(first + np.arange(len(block), dtype=np.int32)))
    return save_buckets(folder, rows, bucket_of_tokens(block["token"]))


def _look_up(
    segments: Sequence[Segment], word_files: int, kind: pa.DataType, folder: Location
) -> ChunkNumbers:
    """Finds the ids of some dictionary entries. The first `word_files` segments hold the
    vocabulary."""
    schema = pa.schema({"token": kind, "id": pa.int32()})
    tables = (segment.read().cast(schema) for segment in segments[:word_files])
    words = pa.concat_tables([schema.empty_table(), *tables])
    ids, numbers = np.append(words["id"].to_numpy(), np.int32(RARE)), []
    counted = pa.schema({"token": kind, "count": pa.int64()})
    for some in buckets.read_in_groups(segments[word_files:], counted, lambda: words.nbytes):
        found = pc.index_in(pa.concat_tables(some)["token"], value_set=words["token"])
        ends = np.cumsum([len(table) for table in some])
        numbers += np.split(ids[found.fill_null(-1).to_numpy()], ends[:-1])
    return ChunkNumbers.save(folder, numbers)
