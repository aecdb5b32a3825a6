"""Estimating a corpus's size and counts from a sample, read on this machine."""

from __future__ import annotations

import functools
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayvec.corpus.buckets import partitions
from rayvec.corpus.spool import Spool
from rayvec.corpus.vocabulary import sum_tokens
from rayvec.input.meaning.base import InputBatch
from rayvec.input.meaning.tokens import Words
from rayvec.input.reader import Part, Reader
from rayvec.options.sections import InputOptions
from rayvec.runtime.inline import Inline
from rayvec.store.prepared import Corpus
from rayvec.store.token_columns import TEXT, text_bytes
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Entry, Location

_SAMPLE_TOKENS, _PART_BYTES, _MOST_PARTS = 8_000_000, 2**20, 2000
_RELIABLE = 4  # a word that the sample saw so often has about the frequency that it showed
_MOST_WORDS = 2e8


@dataclass(frozen=True)
class Estimate:
    """The size and counts of a whole input, as a sample suggests them."""

    tokens: int
    counts: Array  # of the vocabulary, falling
    text_bytes: int  # of the vocabulary's tokens
    fraction: float  # of the input that was read
    edges: int = 0
    seen: pa.Array | None = None  # the first tokens of the vocabulary, if they were asked for
    lines: int = 0

    @classmethod
    def of_corpus(cls, corpus: Corpus, with_tokens: bool) -> Estimate:
        """Gives the exact figures of a corpus that is prepared."""
        account, seen = corpus.account, corpus.tokens() if with_tokens else None
        sizes = account.tokens_read, corpus.counts, corpus.text_bytes
        return cls(*sizes, fraction=1.0, seen=seen, lines=account.lines)


def estimate(
    entries: Sequence[Entry], options: InputOptions, with_tokens: bool = False
) -> Estimate:
    """Estimates the input's tokens and counts, without phrases."""
    covered: list[int] = []
    with tempfile.TemporaryDirectory(prefix="rayvec-") as name:
        spool = Spool(Location.of(name), options, _PART_BYTES)
        spooled = spool.task(entries, functools.partial(_read_sample, covered))
        spool.group_events(spooled, Inline())
        sums, names, text = [], list[pa.Array](), 0
        for segments in partitions([chunk.dictionary for chunk in spooled.chunks]):
            table, _ = sum_tokens(segments, TEXT)
            sums.append(table["count"].to_numpy())
            names += table["token"].chunks if with_tokens else []
            text += text_bytes(table["token"])
    seen, read = np.sort(np.concatenate(sums))[::-1], sum(covered)
    fraction = min(1.0, read / sum(entry.size for entry in entries)) if read else 1.0
    tokens, edges = round(seen.sum() / fraction), 0
    counts = scale_counts(seen, fraction, 1 if options.edges else options.min_count)
    if options.edges and len(counts):  # walks visit a node about in proportion to its edges
        tokens, edges = len(counts) * options.walks * options.walk_length, tokens // 2
        steps = tokens - len(counts) * options.walks
        counts = np.round(counts * (steps / counts.sum())).astype(np.int64) + options.walks
        counts = counts[counts >= options.min_count]
    counts = counts[: options.max_vocab]
    order = np.argsort(-np.concatenate(sums), kind="stable")[: len(counts)]
    first = pa.concat_arrays(names).take(order) if names else None
    lines = round(sum(chunk.breaks for chunk in spooled.chunks) / fraction)
    lines = tokens // options.walk_length if edges else lines
    text = text * len(counts) // max(1, len(seen))
    return Estimate(tokens, counts, text, fraction, edges, first, lines)


def _read_sample(covered: list[int], reader: Reader, entries: list[Entry]) -> Iterator[InputBatch]:
    """Reads parts from all over the input, and lists in `covered` the bytes that they took up."""
    ends = np.cumsum([-(-entry.size // _PART_BYTES) for entry in entries])
    order = np.random.default_rng(0).choice(ends[-1], min(ends[-1], _MOST_PARTS), replace=False)
    left, whole = _SAMPLE_TOKENS, set()
    for number in order.tolist():
        at = int(ends.searchsorted(number, "right"))
        entry, start = entries[at], (number - int(ends[at - 1] if at else 0)) * _PART_BYTES
        if at in whole:
            continue
        with entry.path.open() as file:
            span = range(start, min(entry.size, start + _PART_BYTES))
            if not reader.splits_at_any_line(file, entry.path.name):
                whole.add(at)
                span = range(entry.size)
            for batch in reader.read_part(file, Part(entry, span)):
                yield batch
                if (left := left - len(batch.values if isinstance(batch, Words) else batch)) < 0:
                    assert reader.open_file
                    covered.append(reader.open_file.bytes_done() if at in whole else len(span))
                    return
        covered.append(len(span))


def scale_counts(seen: Array, fraction: float, min_count: int) -> Array:
    """Returns the whole corpus's counts, from a sample's.

    Words that the sample saw often are scaled. Below those, the number of words that reach a count
    goes on as the power law (Zipf's) that the sample shows, as far as the tokens suffice. Where the
    sample has more rare words than its frequent ones foretell, as ids do, the rare ones count.
    """
    if fraction == 1 or not len(seen):
        return seen[seen >= min_count]
    sure = max(1, int((seen >= _RELIABLE).sum()))
    head, tail = seen[:sure] / fraction, np.empty(0)
    # Under a power law of exponent a, a sample's words are a share a of singletons (Heaps's law).
    exponent = float((seen == 1).mean())
    if exponent > 0 and head[-1] > min_count:
        spare = seen[sure:].sum() / fraction
        reach = min(
            sure * (head[-1] / min_count) ** exponent, sure + spare / min_count, _MOST_WORDS
        )
        tail = head[-1] * (np.arange(sure + 1, int(reach) + 1) / sure) ** (-1 / exponent)
        tail = tail[np.cumsum(tail) <= spare]
        more = min(_words_by_heaps(len(seen), exponent, fraction, min_count), _MOST_WORDS)
        more = min(more - sure - len(tail), (spare - tail.sum()) / min_count)
        tail = np.append(tail, np.full(max(0, int(more)), min_count))
    counts = np.round(np.concatenate([head, tail])).astype(np.int64)
    return counts[counts >= min_count]


def _words_by_heaps(distinct: int, exponent: float, fraction: float, min_count: int) -> float:
    """Estimates the vocabulary's size by Heaps's law: distinct words grow as tokens^a, and a share
    ∏(1 − a/k), for k < m, of them occur m times or more."""
    a, m = min(exponent, 1 - 1e-9), min_count
    share = math.exp(math.lgamma(m - a) - math.lgamma(1 - a) - math.lgamma(m))
    return distinct / fraction**a * share
