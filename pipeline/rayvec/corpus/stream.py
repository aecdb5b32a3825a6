"""The stream: each epoch's pieces, shuffled and subsampled, as Arrow blocks for the trainers.

A piece's place in an epoch, its subsampling, its key and its learning rate follow from the seed,
the epoch and the piece alone. So one number, the cursor, says where a run stands: the count of
pieces trained, over all epochs, whoever trained them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayvec.corpus.holdout import NO_HOLDOUT, Holdout
from rayvec.options.sections import ModelOptions
from rayvec.runtime import Flow, Runtime
from rayvec.store.pieces import EncodedFile, Pieces
from rayvec.store.prepared import ENCODED, Corpus
from rayvec_workers.method.generator import (
    PIECE_KEYS,
    SETS,
    SHUFFLE,
    SUBSAMPLE,
    derive,
    draw,
    permutation,
    shuffled_lines,
)
from rayvec_workers.method.sampling import Limits, equal_counts, keep_probability
from rayvec_workers.records import Array
from rayvec_workers.shard_client import Future
from rayvec_workers.storage.location import Location


@dataclass(frozen=True)
class Visit:
    """One file in one epoch."""

    epoch: int
    number: int
    file: EncodedFile
    cursor: int  # of its first piece

    @property
    def stop(self) -> int:
        return self.cursor + self.file.pieces


@dataclass(frozen=True)
class Share:
    """One trainer's pieces: these rows of these blocks."""

    parts: list[slice]
    blocks: list[Future]


def visits(corpus: Corpus, options: ModelOptions) -> Iterator[Visit]:
    cursor = 0
    for epoch in range(options.epochs):
        for number in permutation(derive(options.seed, SHUFFLE, epoch), len(corpus.files)).tolist():
            yield Visit(epoch, number, corpus.files[number], cursor)
            cursor += corpus.files[number].pieces


def thresholds(counts: Array, options: ModelOptions) -> Limits:
    distinct, words = equal_counts(counts)
    keep = keep_probability(distinct, options.sample, options.sample_rule, int(distinct @ words))
    frequent = np.flatnonzero(keep < 1).max(initial=-1) + 1
    limits = np.round(keep[:frequent] * 2.0**31).repeat(words[:frequent])
    return Limits(np.append(limits, [2**31, 0]).astype(np.uint32), len(counts))


def load_block(
    visit: Visit,
    folder: Location,
    options: ModelOptions,
    end: int,
    limits: Limits,
    held_out: Mapping[str, Array] = {},
) -> pa.Table:
    """Reads one encoded file for one epoch, and subsamples and shuffles its pieces."""
    from rayvec_workers.method.subsampling import subsampled  # the driver has no need of Numba

    pieces = Pieces.read(folder, visit.file)
    key = derive(options.seed, SUBSAMPLE, visit.epoch, visit.number)
    tokens = pieces.tokens
    if visit.file.name in held_out:
        tokens = tokens.copy()
        tokens[held_out[visit.file.name]] = limits.words  # an id past the words' is always dropped
    if options.is_unordered:
        tokens = shuffled_lines(derive(key, SETS), tokens, pieces.line_starts)
    kept = subsampled(tokens, pieces.line_starts, limits, key)
    pieces = Pieces(pieces.numbers, pieces.piece_lines, *kept)
    keys = draw(derive(options.seed, PIECE_KEYS, visit.epoch), pieces.numbers)
    order = np.argsort(keys)
    rates = options.learning_rate((visit.cursor + np.arange(len(order)) + 0.5) / end)
    return pa.table(
        {"lines": pieces.taking(order).nested(), "key": keys[order], "rate": np.float32(rates)}
    )


class Stream:
    """Hands out the pieces from `cursor` on. The driver holds only references to them."""

    def __init__(
        self,
        corpus: Corpus,
        options: ModelOptions,
        cursor: int,
        runtime: Runtime,
        flow: Flow,
        holdout: Holdout = NO_HOLDOUT,
    ) -> None:
        self._end = end = corpus.pieces * options.epochs
        coming = [v for v in visits(corpus, options) if v.stop > min(cursor, end - 1)]
        limits = thresholds(corpus.counts, options)
        shared = (corpus.folder / ENCODED, options, end, limits, holdout.places)
        self._blocks = runtime.stream(load_block, coming, *shared, flow=flow)
        self._coming, self._made = iter(coming), coming[0].cursor
        self._held: list[tuple[Visit, Future]] = []

    def fetch(self, stop: int) -> None:
        """Waits until the pieces before `stop` are made."""
        while self._made < stop:
            self._held.append((visit := next(self._coming), next(self._blocks)))
            self._made = visit.stop

    def take(self, ranges: Sequence[range]) -> list[Share]:
        """Hands out these consecutive ranges of pieces, and lets go of the blocks they use up."""
        self.fetch(stop := ranges[-1].stop)
        shares = [Share([], []) for _ in ranges]
        for pieces, share in zip(ranges, shares, strict=True):
            for visit, block in self._held:
                first, last = max(pieces.start, visit.cursor), min(pieces.stop, visit.stop)
                if first < last:
                    share.parts.append(slice(first - visit.cursor, last - visit.cursor))
                    share.blocks.append(block)
        self._held = [held for held in self._held if held[0].stop > min(stop, self._end - 1)]
        return shares

    def sample(self, cursor: int, pieces: int) -> Share:
        """Returns some pieces from near `cursor`, which may be the end. It uses none of them up."""
        self.fetch(min(cursor + 1, self._end))
        return Share([slice(0, pieces)], [self._held[0][1]])

    def close(self) -> None:
        self._held.clear()
        self._blocks.close()
