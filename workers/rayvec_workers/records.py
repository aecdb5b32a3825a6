"""The records that pass between the driver, the trainers and the shards."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# A model is two tables. Whatever exists once for each is a pair, indexed by these.
INPUT, OUTPUT = TABLES = (0, 1)
TABLE_NAMES = ("input", "output")

# Under hierarchical softmax, skip-gram trains this many words of a window in one step. All of a
# step's gradients are taken before any is applied, so a wider step would overshoot the output rows
# that its words share.
STEP_INPUTS = 16

# In CBOW each word of a window gets the whole change of their mean, up to so many words. In a wider
# window they share that many changes: a word that is in 200 windows in a row would otherwise learn
# little but the last line that it stood in.
UNDIVIDED_WORDS = 16

# In CBOW, positions that differ only in these bits share their negatives. They are near enough for
# the rows to be still in the cache, and far enough apart that windows of up to 7 do not overlap:
# shared between adjacent positions, they cost four analogy points.
SHARING_BITS = 0b110000

# In skip-gram with negative sampling, a piece draws K negatives for so many positions.
RING_POSITIONS = 8
# It trains so many inputs at a step on the CPU (see `method.blocks`). So that none overshoots, a
# block takes several steps if an input's targets weigh more than this.
CPU_BLOCK, MOST_STEP_WEIGHT = 4, 6


class Bits(NamedTuple):
    """For each value of a row that travels, and of its change: 4, 6 or 8."""

    pull: int
    push: int


def packed_bytes(dim: int, bits: int) -> int:
    """Returns the size of a packed row: its peak, and whole groups of 1, 2 or 4 values."""
    group = 8 // math.gcd(8, bits)
    return 2 + -(-dim // group) * group * bits // 8


@dataclass(frozen=True)
class Model:
    """What is trained: the tables' shape and the objective."""

    vocabulary_size: int
    dim: int
    architecture: Literal["skipgram", "cbow"]
    loss: Literal["ns", "hs"]
    window: int
    fixed_window: bool
    negative: int
    ns_exponent: float
    seed: int
    context: Literal["both", "before"] = "both"
    feature_rows: tuple[int, int] = (0, 0)  # by table; they come after the words' own

    def rows(self, table: int) -> int:
        """Returns a table's number of rows. Under hierarchical softmax the outputs are V − 1
        nodes."""
        of_words = self.vocabulary_size - (table == OUTPUT and self.loss == "hs")
        return of_words + self.feature_rows[table]

    @property
    def table_bytes(self) -> int:
        return 4 * self.dim * (self.rows(INPUT) + self.rows(OUTPUT))


class Features(NamedTuple):
    """Token t's vector is the mean of the rows rows[starts[t]] to rows[starts[t + 1]].

    A word's own row comes first. −1 stands for a row of zeros, which no word that trains has.
    """

    starts: Array  # int64
    rows: Array  # int32

    @property
    def sizes(self) -> Array:
        return np.diff(self.starts)

    @classmethod
    def stacked(cls, parts: Sequence[Features]) -> Features:
        """Returns the tokens of one part after those of another."""
        sizes = np.concatenate([[0], *(part.sizes for part in parts)])
        rows = np.concatenate([np.empty(0, np.int32), *(part.rows for part in parts)])
        return cls(np.cumsum(sizes, dtype=np.int64), rows)

    @classmethod
    def joined(cls, parts: Sequence[Features]) -> Features:
        """For the same tokens, the rows of one part after those of another."""
        sizes = np.stack([part.sizes for part in parts], axis=1).reshape(-1)
        sources = np.tile(np.arange(len(parts), dtype=np.int8), len(parts[0].sizes)).repeat(sizes)
        rows = np.empty(len(sources), np.int32)
        for number, part in enumerate(parts):
            rows[sources == number] = part.rows
        return cls(np.sum([part.starts for part in parts], axis=0), rows)

    def taken(self, tokens: Array) -> Features:
        """Returns the feature rows of the given tokens. Token −1 has none."""
        firsts = self.starts[tokens]
        sizes = np.where(tokens < 0, 0, self.starts[tokens + 1] - firsts)
        starts = np.append(0, np.cumsum(sizes, dtype=np.int64))
        places = np.arange(starts[-1]) + np.repeat(firsts - starts[:-1], sizes)
        return Features(starts, self.rows[places])

    def filtered(self, kept: Array) -> Features:
        return Features(
            self.starts - np.flatnonzero(~kept).searchsorted(self.starts), self.rows[kept]
        )

    def among(self, held: Array, first: int) -> Features:
        """Renumbers the rows: held[i] becomes first + i, and any other −1. `held` is rising."""
        rows = np.full(len(self.rows), -1, np.int32)
        for start in range(0, len(rows) if len(held) else 0, 2**20):
            some = self.rows[start : start + 2**20]
            places = held.searchsorted(some).clip(max=len(held) - 1)
            rows[start : start + 2**20] = np.where(held[places] == some, places + first, -1)
        return Features(self.starts, rows)


@dataclass(frozen=True)
class Vocabulary:
    """What a trainer knows of the vocabulary."""

    counts: Array  # falling
    frozen: Sequence[Array | None] = (None, None)  # by table: true for rows that must not change
    features: Sequence[Features | None] = (None, None)  # by table
    attributes: int = 0  # so many of the features' rows, the first, are attributes'


class Batch(NamedTuple):
    """Pieces of subsampled text. Piece p is lines piece_lines[p] to piece_lines[p + 1]."""

    tokens: Array  # int32 word ids
    line_starts: Array  # int64, one more than there are lines
    piece_lines: Array  # int64, one more than there are pieces
    keys: Array  # uint64: each piece's key to the counter-based generator
    rates: Array  # float32: each piece's learning rate

    @classmethod
    def empty(cls) -> Batch:
        none = np.zeros(1, np.int64)
        return cls(
            np.empty(0, np.int32), none, none, np.empty(0, np.uint64), np.empty(0, np.float32)
        )

    @property
    def longest_piece(self) -> int:
        return int(np.diff(self.line_starts[self.piece_lines]).max(initial=0))

    def part(self, pieces: slice) -> Batch:
        lines = self.piece_lines[pieces.start : pieces.stop + 1]
        starts = self.line_starts[lines[0] : lines[-1] + 1]
        tokens, keys = self.tokens[starts[0] : starts[-1]], self.keys[pieces]
        return Batch(tokens, starts - starts[0], lines - lines[0], keys, self.rates[pieces])

    @classmethod
    def from_arrow(
        cls, rows: pa.Table, join: Callable[[Sequence[Array]], Array] = np.concatenate
    ) -> Batch:
        """Makes a batch of rows of the stream: a row a piece, with `lines`, `key` and `rate`."""
        columns, tokens, lines = [cls.empty()], 0, 0
        for pieces in rows.to_batches():
            of_block = pieces["lines"].flatten()
            columns.append(
                cls(
                    tokens=of_block.flatten().to_numpy(),
                    line_starts=list_offsets(of_block, tokens)[1:],
                    piece_lines=list_offsets(pieces["lines"], lines)[1:],
                    keys=pieces["key"].to_numpy(),
                    rates=pieces["rate"].to_numpy(),
                )
            )
            tokens, lines = tokens + len(columns[-1].tokens), lines + len(of_block)
        return cls(*map(join, zip(*columns, strict=True)))


def list_offsets(lists: pa.Array, first: int = 0) -> Array:
    """Returns where each list starts in `lists.flatten()`, and where the last ends, plus
    `first`."""
    offsets = lists.offsets.to_numpy()
    return np.add(offsets, first - int(offsets[0]), dtype=np.int64)


@dataclass(frozen=True)
class LocalTable:
    """A trainer's copy of some rows of one table."""

    rows: Array  # float32, padded with zeros to whole vectors
    slots: Array  # int32: each of the model's rows' index in `rows`, if it is there
    frozen: Array | None = None  # bool, for each of the model's rows

    def take(self, ids: Array) -> Array:
        """Returns a copy of some of the model's rows, with their padding."""
        return self.rows[self.slots[ids]]


class Touched(NamedTuple):
    """The rows of one table that a batch touches."""

    ids: Array  # int32, rising
    loads: Array  # float32: Σ learning rate, over the pair updates that touch each row


@dataclass(frozen=True)
class Wanted:
    """A group of rows of one table, that a trainer asks of one shard. A request is a list of them.

    The shard keeps it for the round, so that the push need not name the rows again.
    """

    table: int
    bits: Bits
    key: int  # of the dither
    indexes: Array  # int32: within the shard, rising
    loads: Array | None  # bfloat16, as uint16; None if the rows are only read

    def __reduce__(self) -> tuple[Any, ...]:
        """The indexes travel as the gaps between them, in the narrowest type that holds those."""
        gaps = np.diff(self.indexes, prepend=np.int32(0))
        narrow = gaps.astype(np.min_scalar_type(gaps.max(initial=0)))
        return _wanted, (self.table, self.bits, self.key, narrow, self.loads)


def _wanted(table: int, bits: Bits, key: int, gaps: Array, loads: Array | None) -> Wanted:
    return Wanted(table, bits, key, np.cumsum(gaps, dtype=np.int32), loads)


Packed: TypeAlias = Sequence[Array]  # a pull or a push: packed rows, for each group of the request


@dataclass(frozen=True)
class Moment:
    """One trainer's estimate of a table's second moment, and the load that it stands for."""

    mean: Array  # symmetric, so only its upper triangle
    load: float
    top_share: float = 0.0  # of that load, on one row
    agreement: float = 0.0  # for CBOW: the variance of a window's mean, over that of its words


@dataclass(frozen=True)
class Tally:
    """What some training amounted to. Times are trainer-seconds."""

    tokens: int = 0
    pairs: int = 0
    loss: float = 0.0  # summed over the pairs
    pulled_bytes: int = 0
    pushed_bytes: int = 0
    input_seconds: float = 0.0  # of waiting for the stream
    pull_seconds: float = 0.0
    compute_seconds: float = 0.0
    push_seconds: float = 0.0
    chance_loss: float = 0.0  # of measured pairs: what a model of zeros would have

    def __add__(self, other: Tally) -> Tally:
        return Tally(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    @property
    def mean_loss(self) -> float:
        return self.loss / self.pairs if self.pairs else 0.0


@dataclass(frozen=True)
class RoundReport:
    """What a trainer tells the driver after a round, once the shards hold its pushes."""

    tally: Tally
    moments: Sequence[Moment]  # by table
