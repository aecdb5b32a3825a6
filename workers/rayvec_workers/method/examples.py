"""From a piece of text to its training examples: each position's window and output rows.

Position i of a piece owns the generator's counters from i · (negative + 1): the first draws its
window, the others its negatives, which the whole window shares. Positions 16, 32 and 48 further
on use the same negatives, and do not draw their own.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rayvec_workers.compiled import compiled, inlined
from rayvec_workers.method.generator import GOLDEN, MIX_1, MIX_2
from rayvec_workers.method.huffman import code_lengths, huffman_tree
from rayvec_workers.method.noise import alias_table
from rayvec_workers.records import SHARING_BITS, Array, Batch, Model

SLACK = 32  # spare entries after the output lists, for vector loads and prefetches past the end


class Objective(NamedTuple):
    """A model's objective, as compiled code takes it."""

    cbow: bool
    hierarchical: bool
    window: int
    fixed_window: bool
    looks_ahead: bool  # whether a window also holds the words after its position
    negative: int
    most_outputs: int  # of one position
    noise: Array  # the alias table; empty under hierarchical softmax
    tree: Array  # the Huffman tree's links; empty under negative sampling
    path_lengths: Array  # of each word, in that tree

    @classmethod
    def of(cls, model: Model, counts: Array) -> Objective:
        hierarchical = model.loss == "hs"
        tree = huffman_tree(counts) if hierarchical else np.empty(0, np.uint32)
        lengths = code_lengths(tree) if hierarchical else np.empty(0)
        return cls(
            cbow=model.architecture == "cbow",
            hierarchical=hierarchical,
            window=model.window,
            fixed_window=model.fixed_window,
            looks_ahead=model.context == "both",
            negative=0 if hierarchical else model.negative,
            most_outputs=int(lengths.max()) if hierarchical else model.negative + 1,
            noise=np.empty(0, np.uint64)
            if hierarchical
            else alias_table(counts, model.ns_exponent),
            tree=tree,
            path_lengths=lengths.astype(np.uint8),
        )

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
        size = int(np.diff(batch.line_starts[batch.piece_lines]).max(initial=0))
        negatives = np.empty((size, objective.negative), np.uint32)
        return cls(np.empty(size, np.int64), np.empty(size, np.int64), negatives)


class Outputs(NamedTuple):
    """Position i's output rows and their signs are entries starts[i] to starts[i + 1].

    A position with no neighbour has none.
    """

    starts: Array
    rows: Array
    signs: Array

    @classmethod
    def room_for(cls, examples: Examples, objective: Objective) -> Outputs:
        size = len(examples.left)
        room = size * objective.most_outputs + SLACK
        return cls(
            np.empty(size + 1, np.int64), np.zeros(room, np.uint32), np.zeros(room, np.float32)
        )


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


@compiled
def list_outputs(tokens: Array, objective: Objective, examples: Examples, into: Outputs) -> None:
    left, right, negatives = examples
    starts, rows, signs = into
    tree, one = objective.tree, np.uint64(1)
    n = np.uint64(0)  # unsigned indexes need no check for Python's negative ones
    for i in range(len(tokens)):
        starts[i], target = n, np.uint32(tokens[i])
        if right[i] - left[i] == 1:
            continue
        if objective.hierarchical:
            node = np.uint64(len(tree) // 2) + target
            for _ in range(objective.path_lengths[target]):  # a known count lets walks overlap
                link = np.uint64(tree[node])
                node = link >> one
                rows[n], signs[n] = node, 1 - 2 * np.int32(link & one)
                n += one
            continue
        rows[n], signs[n] = target, 1
        n += one
        for k in range(objective.negative):
            word = negatives[np.uint64(i & ~SHARING_BITS), k]
            rows[n], signs[n] = word, -1
            n += np.uint64(word != target)  # a negative equal to the target is skipped
    starts[len(tokens)] = n
