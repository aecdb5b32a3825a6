"""A shuffle through storage. Writers sort their rows into hash buckets; each reducer takes a range
of buckets from every file, with one request a file. The driver sees offsets, never rows.
"""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from rayvec_workers.method.generator import draw
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location

BUCKETS = 256
REDUCER_BYTES = 16 * 2**20
_CACHED_BYTES = 2**16  # of text, hashed at once
_PAIR_CODES = draw(1, np.arange(2**16)).astype(np.uint32)


@dataclass(frozen=True)
class Segment:
    """Some consecutive buckets of one file."""

    path: Location
    schema: pa.Schema
    start: int
    stop: int

    def read(self) -> pa.Table:
        data = self.path.read_range(self.start, self.stop)
        messages = pa.ipc.MessageReader.open_stream(pa.py_buffer(data))
        batches = [pa.ipc.read_record_batch(message, self.schema) for message in messages]
        return pa.Table.from_batches(batches, self.schema).combine_chunks()


@dataclass(frozen=True)
class Bucketed:
    """A file of hash buckets. Bucket b is a record batch, from offsets[b] to offsets[b + 1]."""

    path: Location
    schema: pa.Schema
    offsets: Array

    def segment(self, first: int = 0, stop: int = BUCKETS) -> Segment:
        return Segment(self.path, self.schema, int(self.offsets[first]), int(self.offsets[stop]))


def bucket_of_numbers(numbers: Array) -> Array:
    return (draw(0, numbers) >> np.uint64(56)).astype(np.uint8)


def bucket_of_tokens(tokens: pa.Array) -> Array:
    """Returns a hash of each token's text; an integer goes where its digits would."""
    strings = tokens.cast(pa.string())
    if not len(strings):
        return np.empty(0, np.uint8)
    offsets = np.frombuffer(strings.buffers()[1], np.int32, len(strings) + 1, 4 * strings.offset)
    text = np.frombuffer(strings.buffers()[2] or b"", np.uint8)
    firsts = offsets[:-1].searchsorted(np.arange(0, int(offsets[-1]) + 1, _CACHED_BYTES))
    edges = np.unique(np.append(firsts, len(strings))).tolist()
    sums = [_sum_of_codes(text, offsets[a : b + 1]) for a, b in itertools.pairwise(edges)]
    return bucket_of_numbers(np.concatenate(sums))


def _sum_of_codes(text: Array, offsets: Array) -> Array:
    """Sums random codes for each token's pairs of neighbouring bytes, which takes no loop."""
    data, ends = text[offsets[0] : offsets[-1]], offsets - offsets[0]
    following = np.append(data[1:], np.uint8(0))
    following[ends[1:][ends[1:] > 0] - 1] = 0
    sums = np.zeros(len(data) + 1, np.uint32)
    pairs = data.astype(np.uint16) << 8 | following
    np.cumsum(_PAIR_CODES.take(pairs[: len(data)]), out=sums[1:], dtype=np.uint32)
    return sums[ends[1:]] - sums[ends[:-1]]


def write_buckets(file: BinaryIO, path: Location, rows: pa.RecordBatch, buckets: Array) -> Bucketed:
    """Appends rows that are already sorted by their `buckets`."""
    offsets = [file.tell()]
    for start, stop in itertools.pairwise(buckets.searchsorted(np.arange(BUCKETS + 1))):
        size = file.write(rows.slice(start, stop - start).serialize()) if stop > start else 0
        offsets.append(offsets[-1] + size)
    return Bucketed(path, rows.schema, np.array(offsets))


def new_path(folder: Location) -> Location:
    """Returns a name that was never used: Ray may run a task again, and readers keep files open."""
    return folder / uuid.uuid4().hex


def save_sorted(folder: Location, rows: pa.Table, buckets: Array) -> Bucketed:
    """Saves rows that are already sorted by their `buckets`."""
    path, batches = new_path(folder), rows.combine_chunks().to_batches()
    (batch,) = batches or [pa.RecordBatch.from_pylist([], rows.schema)]
    return path.write_with(lambda file: write_buckets(file, path, batch, buckets), durable=False)


def save_buckets(folder: Location, rows: pa.RecordBatch, buckets: Array) -> Bucketed:
    order = np.argsort(buckets, kind="stable")
    return save_sorted(folder, pa.table(rows.take(order)), buckets[order])


def partitions(files: Sequence[Bucketed], most_bytes: int | None = None) -> list[list[Segment]]:
    """Returns what each reducer reads. Together they hold the buckets in order, however many they
    are."""
    size = sum(int(file.offsets[-1] - file.offsets[0]) for file in files)
    count = min(BUCKETS, max(1, -(-size // (most_bytes or REDUCER_BYTES))))
    edges = [BUCKETS * k // count for k in range(count + 1)]
    return [[file.segment(*edge) for file in files] for edge in itertools.pairwise(edges)]


def read_in_groups(
    segments: Sequence[Segment], schema: pa.Schema, held_bytes: Callable[[], int]
) -> Iterator[list[pa.Table]]:
    """Reads the segments, in groups at least as large as what the reducer holds.

    Hashing that again for each group then costs no more than hashing the groups.
    """
    group, size = [], 0
    for segment in segments:
        group.append(segment.read().cast(schema))
        size += group[-1].nbytes
        if size >= REDUCER_BYTES and size >= held_bytes():
            yield group
            group, size = [], 0
    if group:
        yield group


def sum_counts(segments: Sequence[Segment], key: pa.Field) -> pa.Table:
    """Sums the `count` column by `key`, a number, holding little more than the distinct keys."""
    schema = pa.schema([key, ("count", pa.int64())])
    total = schema.empty_table()

    def held_bytes() -> int:
        return total.nbytes

    for some in read_in_groups(segments, schema, held_bytes):
        grouped = pa.concat_tables([total, *some]).group_by(key.name, use_threads=False)
        sums = grouped.aggregate([("count", "sum")])
        total = pa.table([sums[key.name], sums["count_sum"]], schema=schema)
    return total
