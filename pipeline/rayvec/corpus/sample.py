"""Estimating a corpus's size and counts from a sample, read on this machine."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayvec.corpus.buckets import partitions, sum_counts
from rayvec.corpus.sessions import spool_sessions
from rayvec.corpus.spool import Spooled, Spooler
from rayvec.options import InputOptions
from rayvec.readers.files import Part, is_read_by_range, read_part
from rayvec.readers.tokens import Words
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Entry, Location

_SAMPLE_TOKENS, _PART_BYTES, _MOST_PARTS = 8_000_000, 2**20, 2000
_RELIABLE = 4  # a word that the sample saw so often has about the frequency that it showed


@dataclass(frozen=True)
class Estimate:
    tokens: int
    counts: Array  # of the vocabulary, falling
    fraction: float  # of the input that was read


class _EnoughError(Exception):
    """The sample is as large as it should be."""


class _Sampler(Spooler):
    allowance = _SAMPLE_TOKENS

    def _spend(self, tokens: int) -> None:
        self.allowance -= tokens
        if self.allowance < 0:
            raise _EnoughError

    def add_words(self, words: Words) -> None:
        super().add_words(words)
        self._spend(len(words.values))

    def add_events(self, events: pa.RecordBatch) -> None:
        super().add_events(events)
        self._spend(len(events))


def estimate(entries: Sequence[Entry], options: InputOptions) -> Estimate:
    """Phrases are left out of account."""
    total = sum(entry.size for entry in entries)
    with tempfile.TemporaryDirectory(prefix="rayvec-") as name:
        folder = Location.of(name)
        spooled, read = _read_sample(entries, folder, options)
        for segments in partitions(spooled.events) if spooled.events else []:
            spooled.add(spool_sessions(segments, folder, options))
        segments = [chunk.dictionary.segment() for chunk in spooled.chunks]
        seen = np.sort(sum_counts(segments, pa.field("token", pa.string()))["count"].to_numpy())[
            ::-1
        ]
    fraction = min(1.0, read / total) if read else 1.0
    counts = scale_counts(seen, fraction, options.min_count)[: options.max_vocab]
    return Estimate(round(seen.sum() / fraction), counts, fraction)


def _read_sample(
    entries: Sequence[Entry], folder: Location, options: InputOptions
) -> tuple[Spooled, int]:
    """Reads parts from all over the input. Also returns how many of its bytes that covered."""
    ends = np.cumsum([-(-entry.size // _PART_BYTES) for entry in entries])
    order = np.random.default_rng(0).choice(ends[-1], min(ends[-1], _MOST_PARTS), replace=False)
    sampler, read, whole = _Sampler(folder, options), 0, set()
    for number in order.tolist():
        at = int(ends.searchsorted(number, "right"))
        entry, start = entries[at], (number - int(ends[at - 1] if at else 0)) * _PART_BYTES
        if at in whole:
            continue
        with entry.path.open() as file:
            span = range(start, min(entry.size, start + _PART_BYTES))
            if not is_read_by_range(file, entry.path.name, options):
                whole.add(at)
                span = range(entry.size)
            try:
                read_part(file, Part(entry, span), sampler, _PART_BYTES)
            except _EnoughError:
                return sampler.finish(), read + (sampler.bytes_done() if at in whole else len(span))
        read += len(span)
    return sampler.finish(), read


def scale_counts(seen: Array, fraction: float, min_count: int) -> Array:
    """The whole corpus's counts, from a sample's.

    Words that the sample saw often are scaled. Below those, the number of words that reach a count
    goes on as the power law (Zipf's) that the sample shows, as far as the tokens suffice.
    """
    if fraction == 1 or not len(seen):
        return seen[seen >= min_count]
    sure = max(1, int((seen >= _RELIABLE).sum()))
    head, tail = seen[:sure] / fraction, np.empty(0)
    # Under a power law of exponent a, a sample's words are a share a of singletons (Heaps's law).
    exponent = float((seen == 1).mean())
    if exponent > 0 and head[-1] > min_count:
        spare = seen[sure:].sum() / fraction
        reach = min(sure * (head[-1] / min_count) ** exponent, sure + spare / min_count, 2e8)
        tail = head[-1] * (np.arange(sure + 1, int(reach) + 1) / sure) ** (-1 / exponent)
        tail = tail[np.cumsum(tail) <= spare]
    counts = np.round(np.concatenate([head, tail])).astype(np.int64)
    return counts[counts >= min_count]
