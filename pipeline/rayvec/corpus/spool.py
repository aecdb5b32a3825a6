"""The spool: the input, tokenised once and put on storage until the vocabulary is known.

A chunk's file holds its tokens (int32 indexes into its own dictionary), its line breaks (int32),
any edges' weights (float64), and the dictionary with its counts, in hash buckets.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from rayvec.corpus.buckets import (
    Bucketed,
    bucket_of_tokens,
    new_path,
    partitions,
    save_buckets,
    write_buckets,
)
from rayvec.corpus.sessions import read_sessions
from rayvec.options import InputOptions
from rayvec.readers.files import (
    Part,
    UnsplittableError,
    plan_parts,
    read_parts,
    read_standard_input,
)
from rayvec.readers.findings import Findings
from rayvec.readers.memory import read_block, read_memory
from rayvec.readers.reading import ColumnChoices, InputBatch, Reading
from rayvec.readers.sources import Files, RayDataset, Source, StandardInput
from rayvec.readers.tokens import Words, count_unsegmented, tokenize
from rayvec.runtime import Runtime
from rayvec.store.account import Account
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Entry, Location

_FLUSH_BYTES = 12 * 2**20


@dataclass(frozen=True)
class Chunk:
    dictionary: Bucketed
    tokens: int
    breaks: int  # distinct ones
    first_break: int
    last_break: int
    weights: int = 0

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

    account: Account = field(default_factory=Account)
    columns: ColumnChoices = field(default_factory=ColumnChoices)
    findings: Findings = field(default_factory=Findings)
    chunks: list[Chunk] = field(default_factory=list)
    events: list[Bucketed] = field(default_factory=list)

    def add(self, others: Iterable[Spooled]) -> None:
        for other in others:
            self.account.add(other.account)
            self.columns.add(other.columns)
            self.findings.add(other.findings)
            self.chunks += other.chunks
            self.events += other.events

    def group_events(self, folder: Location, options: InputOptions, runtime: Runtime) -> None:
        if self.events:
            self.add(runtime.map(spool, partitions(self.events), read_sessions, folder, options))


def spool_source(
    source: Source, folder: Location, options: InputOptions, runtime: Runtime, size: int
) -> Spooled:
    """Reads the whole input, in parts of `size` bytes. Input in memory is read by the driver."""
    spooled, folder = Spooled(), folder.make_folder()
    if isinstance(source, Files):
        spooled.add(_spool_files(source, folder, options, runtime, size))
    elif isinstance(source, StandardInput):
        spooled = spool(source, functools.partial(read_standard_input, size=size), folder, options)
    elif isinstance(source, RayDataset):
        spooled.add(
            runtime.map(spool, runtime.blocks_of(source.dataset), read_block, folder, options)
        )
    else:
        spooled = spool(source, read_memory, folder, options)
    spooled.columns.check(spooled.account, options)
    spooled.group_events(folder, options, runtime)
    spooled.findings.warn(spooled.account, isinstance(source, Files) and source.from_folders)
    return spooled


def _spool_files(
    source: Files, folder: Location, options: InputOptions, runtime: Runtime, size: int
) -> list[Spooled]:
    """Tables are split at line ends too. One that this fails for is read again, in one piece."""
    tasks, done = dict(enumerate(plan_parts(source.entries, size, True))), dict[int, Spooled]()
    waiting = list(tasks)
    while waiting:
        results = runtime.map(_spool_parts, [tasks[it] for it in waiting], folder, options, size)
        ended = dict(zip(waiting, results, strict=True))
        done |= {number: it for number, it in ended.items() if isinstance(it, Spooled)}
        whole = {it for it in ended.values() if isinstance(it, Entry)}
        waiting = [
            number for number, parts in tasks.items() if any(it.file in whole for it in parts)
        ]
        for number in waiting:
            tasks[number] = [
                Part(it.file, it.span) if it.file in whole else it for it in tasks[number]
            ]
    return [done[number] for number in tasks]


def _spool_parts(
    parts: list[Part], folder: Location, options: InputOptions, size: int
) -> Spooled | Entry:
    try:
        return spool(parts, functools.partial(read_parts, size=size), folder, options)
    except UnsplittableError as error:
        return error.args[0]


def spool(
    item: Any, read: Callable[..., Iterable[InputBatch]], folder: Location, options: InputOptions
) -> Spooled:
    """One task: spools what read(item, reading) yields, so that many small files make one chunk."""
    reading = Reading(options)
    spooled, account = Spooled(reading.account, reading.columns, reading.findings), reading.account
    for batches in _alike(read(item, reading)):
        if isinstance(batches[0], Words):
            spooled.chunks.append(_write_chunk(batches, folder, options, account))
        else:
            events = pa.concat_batches(batches)
            spooled.events.append(save_buckets(folder, events, bucket_of_tokens(events["session"])))
        batches.clear()
    return spooled


def _alike(batches: Iterable[InputBatch]) -> Iterator[list[InputBatch]]:
    """Gathers consecutive batches of one kind, up to about `_FLUSH_BYTES`."""

    def kind(batch: InputBatch) -> object:
        return (batch.from_text, batch.values.type) if isinstance(batch, Words) else batch.schema

    for _, group in itertools.groupby(batches, kind):
        held, size = [], 0
        for batch in group:
            held.append(batch)
            if (size := size + batch.nbytes) >= _FLUSH_BYTES:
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
    return Chunk(dictionary, len(tokens.ids), len(breaks), first, last, len(weights))
