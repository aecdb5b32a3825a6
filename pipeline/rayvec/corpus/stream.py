"""The stream: each epoch's pieces, shuffled and subsampled, as Arrow blocks for the trainers.

A piece's place in an epoch, its subsampling, its key and its learning rate follow from the seed,
the epoch and the piece alone. So one number, the cursor, says where a run stands: the count of
pieces trained, over all epochs, whoever trained them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayvec.runtime import Future, Runtime
from rayvec.store.pieces import EncodedFile, Pieces
from rayvec.store.prepared import ENCODED, Corpus
from rayvec_workers.method.generator import (
    PIECE_KEYS,
    SHUFFLE,
    SUBSAMPLE,
    derive,
    draw,
    permutation,
)
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location

_CACHED_TOKENS = 2**15  # subsampled at once


@dataclass(frozen=True)
class Course:
    """The passes over a corpus."""

    epochs: int = 5
    lr: float = 0.025
    min_lr: float = 0.0001
    seed: int = 0

    def learning_rate(self, progress: Array | float) -> Array | float:
        """One linear decay over the whole run, as `progress` goes from 0 to 1."""
        return self.lr + (self.min_lr - self.lr) * progress


@dataclass(frozen=True)
class Visit:
    """One file in one epoch."""

    epoch: int
    number: int
    file: EncodedFile
    cursor: int  # of its first piece


@dataclass(frozen=True)
class Share:
    """One trainer's pieces: these rows of these blocks."""

    parts: list[slice]
    blocks: list[Future]


def visits(corpus: Corpus, course: Course) -> Iterator[Visit]:
    cursor = 0
    for epoch in range(course.epochs):
        for number in permutation(derive(course.seed, SHUFFLE, epoch), len(corpus.files)).tolist():
            yield Visit(epoch, number, corpus.files[number], cursor)
            cursor += corpus.files[number].pieces


def thresholds(keep: Array) -> Array:
    """A token stays if 31 random bits are below its word's entry. The last is for dropped words."""
    return np.append(np.round(keep * 2.0**31), 0).astype(np.uint32)


def load_block(visit: Visit, folder: Location, course: Course, end: int, limits: Array) -> pa.Table:
    pieces = Pieces.read(folder, visit.file)
    # NumPy promises that a bit generator's raw stream never changes.
    bits = np.random.PCG64(derive(course.seed, SUBSAMPLE, visit.epoch, visit.number))
    keep = np.empty(len(pieces.tokens), bool)
    for start in range(0, len(keep), _CACHED_TOKENS):
        tokens = pieces.tokens[start : start + _CACHED_TOKENS]
        chance = bits.random_raw(-(-len(tokens) // 2)).view(np.uint32)[: len(tokens)] >> 1
        keep[start : start + len(tokens)] = chance < limits.take(tokens, mode="clip")
    pieces = pieces.keeping(keep)
    keys = draw(derive(course.seed, PIECE_KEYS, visit.epoch), pieces.numbers)
    order = np.argsort(keys)
    rates = course.learning_rate((visit.cursor + np.arange(len(order)) + 0.5) / end)
    return pa.table(
        {"lines": pieces.taking(order).nested(), "key": keys[order], "rate": np.float32(rates)}
    )


class Stream:
    """Hands out the pieces from `cursor` on. The driver holds only references to them.

    At least `ahead` pieces are made in advance.
    """

    def __init__(
        self, corpus: Corpus, course: Course, keep: Array, cursor: int, runtime: Runtime, ahead: int
    ) -> None:
        files = max(2, -(-ahead * len(corpus.files) // corpus.pieces))
        coming = [v for v in visits(corpus, course) if v.cursor + v.file.pieces > cursor]
        shared = (corpus.folder / ENCODED, course, corpus.pieces * course.epochs, thresholds(keep))
        self._blocks = runtime.stream(load_block, coming, *shared, ahead=files)
        self._coming = iter(coming)
        self._held: deque[tuple[Visit, Future]] = deque()

    def fetch(self, stop: int) -> None:
        """Waits until the pieces before `stop` are made."""
        while not self._held or self._held[-1][0].cursor + self._held[-1][0].file.pieces < stop:
            self._held.append((next(self._coming), next(self._blocks)))

    def share(self, start: int, stop: int) -> Share:
        self.fetch(stop)
        share = Share([], [])
        for visit, block in self._held:
            first, last = max(start - visit.cursor, 0), min(stop - visit.cursor, visit.file.pieces)
            if first < last:
                share.parts.append(slice(first, last))
                share.blocks.append(block)
        return share

    def release(self, cursor: int) -> None:
        """Lets go of the blocks before `cursor`."""
        while self._held and self._held[0][0].cursor + self._held[0][0].file.pieces <= cursor:
            self._held.popleft()

    def close(self) -> None:
        self._held.clear()
        self._blocks.close()
