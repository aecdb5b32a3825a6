"""From a piece of text to its training examples: each position's window, and in CBOW its negatives.

Position i of a piece owns the generator's counters from i · (negative + 1): the first draws its
window, the others its negatives. Positions 16, 32 and 48 further on use the same negatives, and do
not draw their own. Skip-gram with negative sampling has its own way: see `blocks`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rayvec_workers.compiled import compiled, inlined
from rayvec_workers.method.generator import GOLDEN, MIX_1, MIX_2
from rayvec_workers.method.huffman import code_lengths, huffman_tree
from rayvec_workers.method.noise import alias_table
from rayvec_workers.records import INPUT, MOST_STEP_WEIGHT, SHARING_BITS, Array, Batch, Model

# The output rows that are hot: the top of the Huffman tree, or words that are this frequent.
_HOT_NODES, _HOT_SHARE, _HOT_COUNT = 255, 1e-3, 10_000


class Objective(NamedTuple):
    """A model's objective, as compiled code takes it."""

    cbow: bool
    hierarchical: bool
    window: int
    fixed_window: bool
    looks_ahead: bool  # whether a window also holds the words after its position
    negative: int
    step_weight: float  # the most that an input's targets weigh in one step of a CPU's block
    most_outputs: int  # of one position
    hot_outputs: int  # so many rows, the first, see enough data to converge within a piece
    noise: Array  # the alias table; empty under hierarchical softmax
    tree: Array  # the Huffman tree's links; empty under negative sampling
    path_lengths: Array  # of each word, in that tree

    @classmethod
    def of(cls, model: Model, counts: Array) -> Objective:
        hierarchical = model.loss == "hs"
        tree = huffman_tree(counts) if hierarchical else np.empty(0, np.uint32)
        lengths = code_lengths(tree) if hierarchical else np.empty(0)
        hot_words = np.count_nonzero(
            counts[:_HOT_NODES] >= max(_HOT_COUNT, _HOT_SHARE * counts.sum())
        )
        return cls(
            cbow=model.architecture == "cbow",
            hierarchical=hierarchical,
            window=model.window,
            fixed_window=model.fixed_window,
            looks_ahead=model.context == "both",
            negative=0 if hierarchical else model.negative,
            # A feature's row adds up the noise of all its tokens, so it needs lighter negatives.
            step_weight=MOST_STEP_WEIGHT / (2 if model.feature_rows[INPUT] else 1),
            most_outputs=int(lengths.max()) if hierarchical else model.negative + 1,
            hot_outputs=_HOT_NODES if hierarchical else int(hot_words),
            noise=np.empty(0, np.uint64)
            if hierarchical
            else alias_table(counts, model.ns_exponent),
            tree=tree,
            path_lengths=lengths.astype(np.uint8),
        )

    @property
    def in_blocks(self) -> bool:
        """Whether it trains as `blocks` describes, and not a position at a time."""
        return not (self.cbow or self.hierarchical)

    def one_side(self) -> Array:
        """Returns the expected number of context words on one side, by the line's words there."""
        window = self.window
        reaches = np.ones(window) if self.fixed_window else 1 - np.arange(window) / window
        return np.append(0, np.cumsum(reaches)).astype(np.float32)

    def chance_loss(self, targets: Array) -> float:
        """Returns the mean loss of a pair when every score is zero: log 2 for each output row."""
        outputs = self.most_outputs * 1.0
        if self.hierarchical and len(targets):
            outputs = self.path_lengths[targets].mean()
        return float(outputs * np.log(2))


class Examples(NamedTuple):
    """One piece's draws. Position i's window is positions left[i] to right[i], without i."""

    left: Array
    right: Array
    negatives: Array  # position i's are in row i & ~SHARING_BITS

    @classmethod
    def room_for(cls, batch: Batch, objective: Objective) -> Examples:
        size = batch.longest_piece
        negatives = np.empty((size, objective.negative), np.uint32)
        return cls(np.empty(size, np.int64), np.empty(size, np.int64), negatives)


@inlined
def draw_one(key: int, counter: int) -> np.uint64:
    """`generator.draw`, for one counter."""
    x = np.uint64(counter + 1) * np.uint64(GOLDEN) + np.uint64(key)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(MIX_1)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(MIX_2)
    return x ^ (x >> np.uint64(31))


@inlined
def below(bits: np.uint64, bound: int) -> np.uint64:
    """Returns a uniform number below `bound`, from the high half of the bits."""
    return (bits >> np.uint64(32)) * np.uint64(bound) >> np.uint64(32)


@inlined
def word_or_alias(bits: np.uint64, word: np.uint64, entry: np.uint64) -> np.uint64:
    """Returns a negative, from a draw and the alias table's entry for the word that it points
    at."""
    low_half = np.uint64(2**32 - 1)
    # All ones where the alias is taken: a branch here would be a coin toss.
    take = np.uint64(0) - np.uint64((bits & low_half) >= (entry >> np.uint64(32)))
    return word ^ ((word ^ (entry & low_half)) & take)


@compiled
def draw_examples(pieces: Batch, piece: int, objective: Objective, into: Examples) -> Array:
    """Fills in one piece's windows and negatives, and returns its tokens."""
    first_line, end_line = pieces.piece_lines[piece], pieces.piece_lines[piece + 1]
    line_starts, key = pieces.line_starts, pieces.keys[piece]
    origin = line_starts[first_line]
    tokens = pieces.tokens[origin : line_starts[end_line]]
    left, right, negatives = into.left, into.right, into.negatives
    noise, negative, window = objective.noise, objective.negative, objective.window
    for line in range(first_line, end_line):
        begin, end = line_starts[line] - origin, line_starts[line + 1] - origin
        for i in range(begin, end):
            drawn = 1 + np.int64(below(draw_one(key, i * (negative + 1)), window))
            reach = window if objective.fixed_window else drawn
            left[np.uint64(i)] = max(begin, i - reach)
            right[np.uint64(i)] = min(end, i + reach * objective.looks_ahead + 1)

    for i in range(len(tokens)):
        for k in range(0 if i & SHARING_BITS else negative):
            bits = draw_one(key, i * (negative + 1) + 1 + k)
            word = below(bits, len(noise))
            negatives[i, k] = word_or_alias(bits, word, noise[word])
    return tokens
