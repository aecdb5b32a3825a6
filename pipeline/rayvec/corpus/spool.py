"""The spool: the input, tokenised once and put on storage until the vocabulary is known.

A chunk's file holds its tokens (int32 indexes into its own dictionary), its line breaks (int32),
any edges' weights (float64), and the dictionary with its counts, in hash buckets.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.corpus.buckets import (
    Bucketed,
    Segment,
    bucket_of_tokens,
    new_path,
    partitions,
    save_buckets,
    write_buckets,
)
from rayvec.input.findings import Findings
from rayvec.input.meaning.base import InputBatch, Meaning
from rayvec.input.meaning.events import gap_length
from rayvec.input.meaning.tokens import Words, count_unsegmented, tokenize
from rayvec.input.reader import PART_BYTES, Part, Reader, UnsplittableError, meaning_of, plan_parts
from rayvec.input.sources import MemoryTable, PythonLists, RayDataset, Source, StandardInput
from rayvec.options.sections import InputOptions
from rayvec.runtime import Runtime
from rayvec.store.account import Account
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Entry, Location

FLUSH_BYTES = 12 * 2**20


@dataclass(frozen=True)
class Chunk:
    """Some megabytes of tokenised input in a file, with its numbers of tokens and line breaks."""

    dictionary: Bucketed
    tokens: int
    breaks: int  # distinct ones
    first_break: int
    last_break: int
    weights: int = 0
    has_lone_nodes: bool = False  # in place of edges

    @property
    def holds_integers(self) -> bool:
        return bool(self.dictionary.schema.field("token").type == pa.int64())

    def read_ids(self, start: int, stop: int) -> Array:
        return self._read(start, stop - start)

    def read_breaks(self) -> Array:
        return self._read(self.tokens, self.breaks)

    def read_weights(self) -> Array:
        if not self.weights:
            return np.empty(0)
        return self._read(self.tokens + self.breaks, 2 * self.weights).view(np.float64).copy()

    def _read(self, start: int, count: int) -> Array:
        data = self.dictionary.path.read_range(4 * start, 4 * (start + count))
        return np.frombuffer(data, np.int32)


@dataclass
class Spooled:
    """What reading leaves: chunks in the input's order, or event rows yet to be grouped."""

    findings: Findings = field(default_factory=Findings)
    chunks: list[Chunk] = field(default_factory=list)
    events: list[Bucketed] = field(default_factory=list)

    def add(self, others: Iterable[Spooled]) -> None:
        for other in others:
            self.findings.add(other.findings)
            self.chunks += other.chunks
            self.events += other.events


@dataclass(frozen=True)
class Spool:
    """Reads input into a folder, in parts of `part_bytes`."""

    folder: Location
    options: InputOptions
    part_bytes: int = PART_BYTES

    def meaning(self) -> Meaning:
        return meaning_of(self.options)

    def save_rows(self, events: pa.RecordBatch) -> Bucketed:
        return save_buckets(self.folder, events, bucket_of_tokens(events["session"]))

    def read(self, source: Source, runtime: Runtime) -> Spooled:
        """Reads the whole input. The driver reads what is in its memory, and tasks the rest."""
        spooled = Spooled()
        self.folder.make_folder()
        match source:
            case MemoryTable(batches):
                spooled = self.task(batches, Reader.read_batches)
            case PythonLists(rows):
                spooled = self.task(rows, Reader.read_lists)
            case StandardInput():
                spooled = self.task(None, Reader.read_standard_input)
            case RayDataset(dataset):
                blocks = runtime.blocks_of(dataset)
                spooled.add(runtime.map(_spool, blocks, self, Reader.read_block))
            case _:
                spooled.add(self._read_files(source.entries, runtime))
        replace(self.meaning(), findings=spooled.findings).check_parts_agree()
        self.group_events(spooled, runtime)
        return spooled

    def group_events(self, spooled: Spooled, runtime: Runtime) -> None:
        """Turns events into sessions. Each task sorts those of some hash buckets."""
        if spooled.events:
            spooled.add(runtime.map(_spool, partitions(spooled.events), self, _read_sessions))

    def _read_files(self, entries: Sequence[Entry], runtime: Runtime) -> list[Spooled]:
        """Reads the files in parts. A table that proves not to split at line ends is read again
        whole."""
        tasks = dict(enumerate(plan_parts(entries, self.part_bytes, splits_tables=True)))
        waiting, done = list(tasks), dict[int, Spooled]()
        while waiting:
            results = runtime.map(_spool, [tasks[n] for n in waiting], self, Reader.read_parts)
            ended = dict(zip(waiting, results, strict=True))
            done |= {
                number: result for number, result in ended.items() if isinstance(result, Spooled)
            }
            whole = {result for result in ended.values() if isinstance(result, Entry)}
            waiting = [n for n, parts in tasks.items() if any(part.file in whole for part in parts)]
            for number in waiting:
                tasks[number] = [
                    Part(part.file, part.span) if part.file in whole else part
                    for part in tasks[number]
                ]
        return [done[number] for number in tasks]

    def task(self, item: Any, read: Callable[[Reader, Any], Iterable[InputBatch]]) -> Spooled:
        """Spools what read(reader, item) yields. Many small files make one chunk."""
        reader, folder = Reader(self.meaning(), self.part_bytes), self.folder
        spooled, account = Spooled(reader.findings), reader.findings.account
        for batches in _alike(read(reader, item)):
            if isinstance(batches[0], Words):
                spooled.chunks.append(_write_chunk(batches, folder, self.options, account))
            else:
                spooled.events.append(self.save_rows(pa.concat_batches(batches)))
            batches.clear()
        return spooled


def _spool(item: Any, spool: Spool, read: Callable[..., Iterable[InputBatch]]) -> Any:
    """Runs as a task. In place of a result, it returns a table's file that could not be split."""
    try:
        return spool.task(item, read)
    except UnsplittableError as error:
        return error.args[0]


def _alike(batches: Iterable[InputBatch]) -> Iterator[list[InputBatch]]:
    """Gathers consecutive batches of one kind, up to about `FLUSH_BYTES`."""

    def kind(batch: InputBatch) -> object:
        if isinstance(batch, Words):
            return batch.from_text, batch.values.type, batch.are_lone_nodes
        return batch.schema

    for _, group in itertools.groupby(batches, kind):
        held, size = [], 0
        for batch in group:
            held.append(batch)
            if (size := size + batch.nbytes) >= FLUSH_BYTES:
                yield held
                held, size = [], 0
        if held:
            yield held


def _write_chunk(
    runs: list[Words], folder: Location, options: InputOptions, account: Account
) -> Chunk:
    tokens = tokenize(runs, options)
    buckets = bucket_of_tokens(tokens.dictionary)
    order = np.argsort(buckets, kind="stable")
    rank = np.empty(len(order), np.int32)
    rank[order] = np.arange(len(order))
    counts = np.bincount(tokens.ids, minlength=len(order))
    rows = pa.record_batch({"token": tokens.dictionary, "count": counts}).take(order)
    breaks = tokens.breaks[np.diff(tokens.breaks, prepend=-1) > 0].astype(np.int32)

    account.tokens_read += len(tokens.ids)
    account.empty_lines += len(tokens.breaks)  # until the lines that hold tokens are known
    if runs[0].from_text:
        account.tokens_unsegmented += count_unsegmented(tokens.dictionary, counts)
    path = new_path(folder)
    weights = np.concatenate([[], *(run.weights for run in runs if run.weights is not None)])

    def fill(file: BinaryIO) -> Bucketed:
        file.write(rank.take(tokens.ids).data)
        file.write(breaks.data)
        file.write(weights.data)
        return write_buckets(file, path, rows, buckets[order])

    dictionary = path.write_with(fill, durable=False)
    first, last = (int(breaks[0]), int(breaks[-1])) if len(breaks) else (0, 0)
    return Chunk(
        dictionary, len(tokens.ids), len(breaks), first, last, len(weights), runs[0].are_lone_nodes
    )


def _read_sessions(reader: Reader, segments: Sequence[Segment]) -> Iterator[Words]:
    return group_sessions([segment.read() for segment in segments], reader.meaning)


def group_sessions(tables: list[pa.Table], meaning: Meaning) -> Iterator[Words]:
    """Groups events into sessions, and notes their number and the largest."""
    if not (sessions := sorted_sessions(tables, meaning.options)):
        return
    items, starts, keys = sessions
    sizes = np.diff(starts, append=len(items))
    largest = (int(sizes.max()), keys[int(sizes.argmax())].as_py().replace("\0", ", "))
    meaning.findings.add(Findings(sessions=len(sizes), events=len(items), largest=largest))
    yield Words(items, starts + sizes, from_text=False)


class SortedSessions(NamedTuple):
    items: pa.Array
    starts: Array
    keys: pa.Array  # one for each session; under --session-gap, several in a row may have the same


def sorted_sessions(tables: list[pa.Table], options: InputOptions) -> SortedSessions | None:
    """Returns the sessions in the order of (bucket, key), if there are any. Events that tie keep
    their order."""
    if not tables or not len(events := _joined(tables, options)):
        return None
    keys = pc.dictionary_encode(events["session"].combine_chunks())
    sessions = pa.table({"bucket": bucket_of_tokens(keys.dictionary), "key": keys.dictionary})
    rank = np.empty(len(sessions), np.int64)
    by_key = pc.sort_indices(sessions, [("bucket", "ascending"), ("key", "ascending")])
    rank[by_key.to_numpy()] = np.arange(len(sessions))
    session = rank.take(keys.indices.to_numpy())
    order = np.lexsort([events["order"].to_numpy(), session] if options.order_by else [session])
    items = events["item"].combine_chunks().take(order)
    is_first = np.diff(session := session[order], prepend=-1) != 0
    if options.session_gap:
        times = events["order"].to_numpy()[order]
        pauses = np.diff(times.view(np.int64) if times.dtype.kind == "M" else times)
        is_first[1:] |= pauses >= gap_length(options.session_gap)
    starts = np.flatnonzero(is_first)
    return SortedSessions(items, starts, keys.dictionary.take(by_key.take(session[starts])))


def _joined(tables: list[pa.Table], options: InputOptions) -> pa.Table:
    if len({table["item"].type for table in tables}) > 1:
        tables = [t.set_column(0, "item", t["item"].cast(pa.string())) for t in tables]
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise RayvecError(
            f"Column {shown(options.order_by)} is not of one kind throughout the input. "
            "Write it as whole numbers everywhere, as fractions everywhere, or as times everywhere."
        ) from error
