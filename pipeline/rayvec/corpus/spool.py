"""The spool: the input, tokenised once and put on storage until the vocabulary is known.

A chunk's file holds its tokens (int32 indexes into its own dictionary), its line breaks (int32),
and the dictionary with its counts, in hash buckets.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from rayvec.corpus.buckets import Bucketed, bucket_of_tokens, new_path, save_buckets, write_buckets
from rayvec.options import InputOptions
from rayvec.readers.tokens import Words, count_unsegmented, tokenize
from rayvec.store.account import Account
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location

_FLUSH_BYTES = 12 * 2**20


@dataclass(frozen=True)
class Chunk:
    dictionary: Bucketed
    tokens: int
    breaks: int  # distinct ones
    first_break: int
    last_break: int

    @property
    def holds_integers(self) -> bool:
        return bool(self.dictionary.schema.field("token").type == pa.int64())

    def read_ids(self, start: int, stop: int) -> Array:
        return self._read(start, stop - start)

    def read_breaks(self) -> Array:
        return self._read(self.tokens, self.breaks)

    def _read(self, start: int, count: int) -> Array:
        data = self.dictionary.path.read_range(4 * start, 4 * (start + count))
        return np.frombuffer(data, np.int32)


@dataclass
class Spooled:
    """What a reader leaves: chunks in the input's order, or event rows yet to be grouped."""

    chunks: list[Chunk] = field(default_factory=list)
    events: list[Bucketed] = field(default_factory=list)
    account: Account = field(default_factory=Account)

    # Each column that some file or chunk took its tokens from, or had and did not, and where.
    chosen: dict[str, str] = field(default_factory=dict)
    passed_over: dict[str, str] = field(default_factory=dict)
    lacking: str = ""  # an error to raise, unless another chunk has the columns that one lacked

    def add(self, other: Spooled) -> None:
        self.chosen |= other.chosen
        self.passed_over |= other.passed_over
        self.lacking = self.lacking or other.lacking
        self.chunks += other.chunks
        self.events += other.events
        self.account.add(other.account)


class Spooler:
    """Gathers what a task reads, so that many small files make one chunk."""

    def __init__(self, folder: Location, options: InputOptions) -> None:
        self.folder, self.options = folder, options
        self.spooled = Spooled()
        self.account = self.spooled.account
        self._words: list[Words] = []
        self._events: list[pa.RecordBatch] = []
        self._held = 0
        self.bytes_done: Callable[[], int] = int  # of the open file, for readers of a sample

    def add_words(self, words: Words) -> None:
        last = self._words[-1] if self._words else words
        if (last.from_text, last.values.type) != (words.from_text, words.values.type):
            self._flush()
        self._words.append(words)
        self._hold(words.values.nbytes + words.breaks.nbytes)

    def add_events(self, events: pa.RecordBatch) -> None:
        if self._events and self._events[-1].schema != events.schema:
            self._flush()
        self._events.append(events)
        self._hold(events.nbytes)

    def finish(self) -> Spooled:
        self._flush()
        return self.spooled

    def _hold(self, size: int) -> None:
        self._held += size
        if self._held >= _FLUSH_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._words:
            self.spooled.chunks.append(self._write_chunk())
        if self._events:
            events = pa.concat_batches(self._events)
            buckets = bucket_of_tokens(events["session"])
            self.spooled.events.append(save_buckets(self.folder, events, buckets))
        self._words, self._events, self._held = [], [], 0

    def _write_chunk(self) -> Chunk:
        tokens = tokenize(self._words, self.options)
        buckets = bucket_of_tokens(tokens.dictionary)
        order = np.argsort(buckets, kind="stable")
        rank = np.empty(len(order), np.int32)
        rank[order] = np.arange(len(order))
        counts = np.bincount(tokens.ids, minlength=len(order))
        rows = pa.record_batch({"token": tokens.dictionary, "count": counts}).take(order)
        breaks = tokens.breaks[np.diff(tokens.breaks, prepend=-1) > 0].astype(np.int32)

        self.account.tokens_read += len(tokens.ids)
        self.account.empty_lines += len(tokens.breaks)  # until the lines that hold tokens are known
        if self._words[0].from_text:
            self.account.tokens_unsegmented += count_unsegmented(tokens.dictionary, counts)
        path = new_path(self.folder)

        def fill(file: BinaryIO) -> Bucketed:
            file.write(rank.take(tokens.ids).data)
            file.write(breaks.data)
            return write_buckets(file, path, rows, buckets[order])

        dictionary = path.write_with(fill, durable=False)
        first, last = (int(breaks[0]), int(breaks[-1])) if len(breaks) else (0, 0)
        return Chunk(dictionary, len(tokens.ids), len(breaks), first, last)
