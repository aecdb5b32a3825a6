"""The vocabulary: exact counts, summed and sorted across the cluster.

Each reducer sums some hash buckets, and saves its frequent words as a sorted run, cut at splitters
that all reducers share. Each sorting task merges the stretch between two splitters, from every run.
The driver learns only the words' ids; it reads their tokens a block at a time.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.corpus.buckets import (
    BUCKETS,
    Bucketed,
    Segment,
    partitions,
    read_in_groups,
    save_sorted,
)
from rayvec.corpus.spool import Chunk
from rayvec.corpus.word_ids import RARE, ChunkNumbers, ids_in, regroup_by_chunk
from rayvec.runtime import Runtime
from rayvec.store.token_columns import TEXT, text_bytes
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location

RUN_ROWS = 2**21  # that one task sorts, of counts that are summed already
_ORDER = [("count", "descending"), ("token", "ascending")]
_Key: TypeAlias = tuple[int, str | int]  # (−count, token): Python orders these as _ORDER does


def most_frequent(counts: pa.Table, min_count: int, cap: int | None) -> Array:
    """Returns the rows of the most frequent tokens, by falling count. Ties go by token order."""
    rows = np.flatnonzero(counts["count"].to_numpy() >= min_count)
    frequent = counts.take(rows) if len(rows) < len(counts) else counts
    return rows[pc.sort_indices(frequent.combine_chunks(), _ORDER)[:cap].to_numpy()]


def sum_tokens(segments: Sequence[Segment], kind: pa.DataType) -> tuple[pa.Table, list[Array]]:
    """Returns the distinct tokens with their counts, and for each segment its entries' rows among
    them."""
    schema = pa.schema({"token": kind, "count": pa.int64()})
    total, rows = schema.empty_table(), []

    def held_bytes() -> int:
        return total.nbytes

    for some in read_in_groups(segments, schema, held_bytes):
        both = pa.concat_tables([total, *some])
        # Tokens are numbered as they first appear, so those of `total` keep their rows.
        encoded = both["token"].combine_chunks().dictionary_encode()
        indexes, counts = encoded.indices.to_numpy(), np.zeros(len(encoded.dictionary), np.int64)
        np.add.at(counts, indexes, both["count"].to_numpy())
        ends = np.cumsum([len(table) for table in some])
        rows += np.split(indexes[len(total) :].copy(), ends[:-1])
        total = pa.table([encoded.dictionary, counts], schema=schema)
    return total, rows


@dataclass(frozen=True)
class _Counting:
    kind: pa.DataType
    min_count: int
    cap: int | None
    folder: Location


@dataclass(frozen=True)
class _SortedRun:
    """One reducer's frequent words, in order. Bucket b lies between splitters b − 1 and b."""

    file: Bucketed
    words: int
    text_bytes: int


@dataclass(frozen=True)
class Counted:
    """A vocabulary in scratch files, with columns `token` and `count`."""

    words: int
    parts: list[Segment]  # in order; they may go on past `words`
    chunk_ids: Sequence[ChunkNumbers] = ()  # if it was counted from chunks

    def blocks(self) -> Iterator[pa.Table]:
        left = self.words
        for part in self.parts:
            yield (block := part.read()[:left])
            left -= len(block)

    def table(self) -> pa.Table:
        return pa.concat_tables(self.blocks()).combine_chunks()


def count_vocabulary(
    chunks: Sequence[Chunk],
    min_count: int,
    cap: int | None,
    folder: Location,
    runtime: Runtime,
    check: Callable[[int, int], None],
) -> Counted:
    """Counts the tokens, which stay int64 only if all of them are.

    `check` gets the number of words and the bytes of their text, before the driver holds any.
    """
    kind = pa.int64() if all(chunk.holds_integers for chunk in chunks) else TEXT
    counting = _Counting(kind, min_count, cap, folder.make_folder())
    parts, splitters = partitions([chunk.dictionary for chunk in chunks]), list[_Key]()
    if len(parts) > 1:
        sample = [chunk.dictionary.segment(0, 1) for chunk in chunks]
        (splitters,) = runtime.map(_choose_splitters, [sample], counting, len(parts))
    runs, entries = zip(*runtime.map(_reduce, parts, counting, splitters), strict=True)
    found = sum(run.words for run in runs)
    words = min(found, cap or found)
    check(words, sum(run.text_bytes for run in runs) * words // max(1, found))

    merged, ids = merge_runs(runs, words, folder, runtime)
    return Counted(words, merged, regroup_by_chunk(entries, ids, folder, runtime))


def _keys_of(counts: pa.Table) -> Callable[[int], _Key]:
    tokens, numbers = counts["token"], counts["count"].to_numpy()
    return lambda row: (-int(numbers[row]), tokens[row].as_py())


def sort_counts(
    counts: pa.Table, min_count: int, cap: int | None, folder: Location, runtime: Runtime
) -> tuple[Counted, Array]:
    """Makes a vocabulary of counts that are summed already. Also returns each row's id, or RARE."""
    counting = _Counting(counts["token"].type, min_count, cap, folder.make_folder())
    stretches = [counts.slice(at, RUN_ROWS) for at in range(0, max(1, len(counts)), RUN_ROWS)]
    sample = counts.take(np.arange(0, len(counts), BUCKETS))
    splitters = _splitters(sample, counting, len(stretches)) if stretches[1:] else []
    runs, rows = zip(*runtime.map(_sorted_run, stretches, counting, splitters), strict=True)
    found = sum(run.words for run in runs)
    merged, ids = merge_runs(runs, words := min(found, cap or found), folder, runtime)
    # A run's ids end with RARE, where the cap cuts it off.
    ids = [of_run[np.minimum(at, len(of_run) - 1)] for of_run, at in zip(ids, rows, strict=True)]
    return Counted(words, merged), np.concatenate(ids)


def _choose_splitters(segments: Sequence[Segment], counting: _Counting, runs: int) -> list[_Key]:
    """One hash bucket is a fair sample of them all."""
    return _splitters(sum_tokens(segments, counting.kind)[0], counting, runs)


def _splitters(sample: pa.Table, counting: _Counting, runs: int) -> list[_Key]:
    """Returns evenly spaced words of a sample, which has one word in `BUCKETS`."""
    share_of_cap = counting.cap and -(-counting.cap * runs // BUCKETS)
    order = most_frequent(sample, counting.min_count, share_of_cap)
    chosen = order[np.arange(1, BUCKETS) * len(order) // BUCKETS] if len(order) else order
    return list(map(_keys_of(sample), chosen.tolist()))


def _reduce(
    segments: Sequence[Segment], counting: _Counting, splitters: list[_Key]
) -> tuple[_SortedRun, ChunkNumbers]:
    """Also returns the row in the run of each dictionary entry, or RARE."""
    counts, rows = sum_tokens(segments, counting.kind)
    run, numbers = _sorted_run(counts, counting, splitters)
    return run, ChunkNumbers.save(counting.folder, [numbers.take(some) for some in rows])


def _sorted_run(
    counts: pa.Table, counting: _Counting, splitters: list[_Key]
) -> tuple[_SortedRun, Array]:
    """Also returns where each of the rows went, or RARE."""
    order = most_frequent(counts, counting.min_count, counting.cap)
    key = _keys_of(run := counts.take(order))
    cuts = [bisect.bisect_left(range(len(run)), splitter, key=key) for splitter in splitters]
    stretches = np.repeat(np.arange(len(cuts) + 1), np.diff([0, *cuts, len(run)]))
    file = save_sorted(counting.folder, run, stretches)
    return _SortedRun(file, len(run), text_bytes(run["token"])), ids_in(order, len(counts))


def merge_runs(
    runs: Sequence[_SortedRun], words: int, folder: Location, runtime: Runtime
) -> tuple[list[Segment], list[Array]]:
    """Returns the first `words` of all the runs, and for each run the ids of its rows, then
    RARE."""
    parts, start = list[Segment](), 0
    ids = [np.empty(run.words + 1, np.int32) for run in runs]  # untouched past those that are kept
    filled = [0] * len(runs)
    for part, places in runtime.map(merge_stretch, partitions([run.file for run in runs]), folder):
        if start < words or not parts:  # an empty vocabulary still has its columns
            parts.append(part)
        for number, of_run in enumerate(places):
            kept = of_run[of_run < words - start] + start if start < words else of_run[:0]
            ids[number][filled[number] : filled[number] + len(kept)] = kept
            filled[number] += len(kept)
        start += sum(map(len, places))
    for array, count in zip(ids, filled, strict=True):
        array[count] = RARE
    return parts, [array[: count + 1] for array, count in zip(ids, filled, strict=True)]


def merge_stretch(segments: Sequence[Segment], folder: Location) -> tuple[Segment, list[Array]]:
    """Merges a stretch of each run. Also returns where each run's rows went."""
    tables = [segment.read() for segment in segments]
    counts = pa.concat_tables(tables).combine_chunks()
    order = most_frequent(counts, 0, None)
    file = save_sorted(folder, counts.take(order), np.zeros(len(order), np.uint8))
    ends = np.cumsum([len(table) for table in tables])
    return file.segment(), np.split(ids_in(order, len(order)), ends[:-1])
