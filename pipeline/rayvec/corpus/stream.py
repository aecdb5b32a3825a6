"""The stream: each epoch's pieces, shuffled and subsampled, as Arrow blocks for the trainers.

A piece's place in an epoch, its subsampling, its key and its learning rate follow from the seed,
the epoch and the piece alone. So one number, the cursor, says where a run stands: the count of
pieces trained, over all epochs, whoever trained them.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayvec.corpus.holdout import NO_HOLDOUT, Holdout
from rayvec.options.sections import ModelOptions
from rayvec.runtime import Loader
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
from rayvec_workers.rows import running_total
from rayvec_workers.storage.location import Location

BLOCK_PIECES = 4200  # as many as the largest files have
_LEAST_FILE = 32  # a smaller file costs as much as one of so many pieces
_FIRST_LEG = 8  # it is so many times shorter, as training waits for it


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
class Excerpt:
    """The pieces of one visit that one trainer gets, as ranges of cursors."""

    visit: Visit
    pieces: list[range]


@dataclass(frozen=True)
class Flow:
    """How one trainer's stream is made."""

    ahead: int = 1  # pieces that are read at once, or else those of one share
    tasks: int = 1  # at once; or none, if a thread of the trainer makes it


def excerpts(
    files: Sequence[EncodedFile], seed: int, shares: Iterable[range]
) -> Iterator[list[Excerpt]]:
    """Yields, for each share, where its pieces lie. No share may span two epochs."""
    sizes, epoch = np.array([file.pieces for file in files]), -1
    pieces = int(sizes.sum())
    for share in shares:
        if epoch != (epoch := share.start // pieces):
            order = permutation(derive(seed, SHUFFLE, epoch), len(files))
            starts = epoch * pieces + running_total(sizes[order])
        found = []
        first, last = starts.searchsorted([share.start, share.stop - 1], "right") - 1
        for at in range(first, last + 1):
            visit = Visit(epoch, int(order[at]), files[order[at]], int(starts[at]))
            within = range(max(share.start, visit.cursor), min(share.stop, visit.stop))
            found.append(Excerpt(visit, [within]))
        yield found


def thresholds(counts: Array, options: ModelOptions) -> Limits:
    distinct, words = equal_counts(counts)
    keep = keep_probability(distinct, options.sample, options.sample_rule, int(distinct @ words))
    frequent = np.flatnonzero(keep < 1).max(initial=-1) + 1
    limits = np.round(keep[:frequent] * 2.0**31).repeat(words[:frequent])
    return Limits(np.append(limits, [2**31, 0]).astype(np.uint32), len(counts))


@dataclass(frozen=True)
class EncodedText:
    """A corpus as the stream reads it."""

    folder: Location
    files: Sequence[EncodedFile]
    options: ModelOptions
    limits: Limits
    held_out: Mapping[str, Array]  # the places of tokens, by file

    @classmethod
    def of(
        cls, corpus: Corpus, options: ModelOptions, holdout: Holdout = NO_HOLDOUT
    ) -> EncodedText:
        limits = thresholds(corpus.counts, options)
        return cls(corpus.folder / ENCODED, corpus.files, options, limits, holdout.places)

    @functools.cached_property
    def end(self) -> int:
        return self.options.epochs * sum(file.pieces for file in self.files)

    def read(self, pieces: range) -> pa.Table:
        """Returns some pieces of one epoch, made here and now."""
        (found,) = excerpts(self.files, self.options.seed, [pieces])
        return load_block(found, self)


def warm_up() -> None:
    """Compiles the subsampling, or loads it from the cache."""
    from rayvec_workers.method.subsampling import subsampled

    subsampled(np.zeros(1, np.int32), np.arange(2), Limits(np.zeros(2, np.uint32), 1), 0)


def trial_block(_: object) -> pa.Table:
    warm_up()
    return pa.table({"key": [0]})


def try_loading(loader: Loader, tasks: int) -> None:
    """Makes one `trial_block`, which leaves the processes that a stream needs ready for it."""
    loader([None], tasks).result()


def load_block(wanted: Sequence[Excerpt], source: EncodedText) -> pa.Table:
    """Returns a row for each piece: its `lines` after subsampling, its `key` and its `rate`."""
    return pa.concat_tables(_load(excerpt, source) for excerpt in wanted)


def _load(excerpt: Excerpt, source: EncodedText) -> pa.Table:
    from rayvec_workers.method.subsampling import subsampled  # the driver has no need of Numba

    visit, options = excerpt.visit, source.options
    pieces = Pieces.read(source.folder, visit.file)
    key = derive(options.seed, SUBSAMPLE, visit.epoch, visit.number)
    tokens = pieces.tokens
    if visit.file.name in source.held_out:
        tokens = tokens.copy()
        # An id past the words' is always dropped.
        tokens[source.held_out[visit.file.name]] = source.limits.words
    if options.is_unordered:
        tokens = shuffled_lines(derive(key, SETS), tokens, pieces.line_starts)
    kept = subsampled(tokens, pieces.line_starts, source.limits, key)
    pieces = Pieces(pieces.numbers, pieces.piece_lines, *kept)
    keys = draw(derive(options.seed, PIECE_KEYS, visit.epoch), pieces.numbers)
    cursors = np.concatenate([np.arange(part.start, part.stop) for part in excerpt.pieces])
    order = np.argsort(keys)[cursors - visit.cursor]
    rates = np.float32(options.learning_rate((cursors + 0.5) / source.end))
    return pa.table({"lines": pieces.taking(order).nested(), "key": keys[order], "rate": rates})


class Stream:
    """One trainer's shares, in their order. It lives in the trainer, and has them made beside it.

    They are made a leg at a time: one share, or several small ones. When the first share of a leg
    is taken, the next leg is begun. So at most two legs are held.
    """

    def __init__(
        self, shares: Callable[[], Iterator[range]], flow: Flow, loader: Loader, source: EncodedText
    ) -> None:
        self._loader, self._flow = loader, flow
        self._coming = excerpts(source.files, source.options.seed, shares())
        self._made: deque[tuple[range, pa.Table]] = deque()
        self._begin_leg(flow.ahead // _FIRST_LEG)

    def _begin_leg(self, ahead: int) -> None:
        """Its length counts the pieces that are read. A file is read whole, and once in a leg."""
        self._leg, wanted, read = list[range](), list[Excerpt](), 0
        for found in self._coming:
            self._leg.append(range(found[0].pieces[0].start, found[-1].pieces[-1].stop))
            for excerpt in found:
                if wanted and wanted[-1].visit == excerpt.visit:
                    wanted[-1].pieces.extend(excerpt.pieces)
                else:
                    wanted.append(excerpt)
                    read += max(excerpt.visit.file.pieces, _LEAST_FILE)
            if read >= ahead:
                break
        # Each block costs Ray Data some milliseconds, so one of small files holds several.
        files = max(1, len(wanted) * BLOCK_PIECES // max(1, read))
        files = max(1, min(files, len(wanted) // max(1, self._flow.tasks)))
        items = [wanted[first : first + files] for first in range(0, len(wanted), files)]
        self._loading = self._loader(items, self._flow.tasks)

    def take(self, pieces: range) -> pa.Table:
        """Waits for the next share, which must be this one."""
        if not self._made:
            rows = pa.concat_tables(self._loading.result())
            starts = itertools.accumulate(map(len, self._leg), initial=0)
            for share, start in zip(self._leg, starts, strict=False):
                self._made.append((share, rows.slice(start, len(share))))
            self._begin_leg(self._flow.ahead)
        share, rows = self._made.popleft()
        if share != pieces:
            raise RuntimeError(f"the stream is at {share}, and the round at {pieces}")
        return rows

    def close(self) -> None:
        self._loading.cancel()
