"""From a piece of text to its training examples: each position's window and output rows.

Position i of a piece owns the generator's counters from i · (negative + 1): the first draws its
window, the others its negatives, which the whole window shares.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rayvec_workers.compiled import compiled, inlined, readonly
from rayvec_workers.generator import GOLDEN, MIX_1, MIX_2
from rayvec_workers.huffman import code_lengths, huffman_tree
from rayvec_workers.noise import alias_table
from rayvec_workers.records import Array, Batch, Model

SLACK = 32  # spare entries after the output lists, for vector loads and prefetches past the end


class Objective(NamedTuple):
    """A model's objective, as compiled code takes it."""

    cbow: bool
    hierarchical: bool
    window: int
    fixed_window: bool
    negative: int
    most_outputs: int  # of one position
    noise: Array  # the alias table; empty under hierarchical softmax
    tree: Array  # the Huffman tree's links; empty under negative sampling

    @classmethod
    def of(cls, model: Model, counts: Array) -> Objective:
        hierarchical = model.loss == "hs"
        tree = huffman_tree(counts) if hierarchical else np.empty(0, np.uint32)
        return cls(
            cbow=model.architecture == "cbow",
            hierarchical=hierarchical,
            window=model.window,
            fixed_window=model.fixed_window,
            negative=0 if hierarchical else model.negative,
            most_outputs=int(code_lengths(tree).max()) if hierarchical else model.negative + 1,
            noise=np.empty(0, np.uint64)
            if hierarchical
            else alias_table(counts, model.ns_exponent),
            tree=tree,
        )


class Pieces(NamedTuple):
    """A `Batch`, as compiled code takes it."""

    tokens: Array
    line_starts: Array
    piece_lines: Array
    keys: Array
    rates: Array

    @classmethod
    def of(cls, batch: Batch) -> Pieces:
        return cls(*(readonly(getattr(batch, name)) for name in cls._fields))


class Examples(NamedTuple):
    """One piece's examples. Position i's window is positions left[i] to right[i], without i.

    Its output rows and their signs are entries starts[i] to starts[i + 1]. A position with no
    neighbour has none.
    """

    left: Array
    right: Array
    starts: Array
    outputs: Array
    signs: Array

    @classmethod
    def room_for(cls, batch: Batch, objective: Objective) -> Examples:
        size = int(np.diff(batch.line_starts[batch.piece_lines]).max(initial=0))
        outputs = size * objective.most_outputs + SLACK
        return cls(
            left=np.empty(size, np.int64),
            right=np.empty(size, np.int64),
            starts=np.empty(size + 1, np.int64),
            outputs=np.zeros(outputs, np.uint32),
            signs=np.zeros(outputs, np.float32),
        )


@inlined
def _draw(key: int, counter: int) -> np.uint64:
    """`generator.draw`, for one counter."""
    x = np.uint64(counter + 1) * np.uint64(GOLDEN) + np.uint64(key)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(MIX_1)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(MIX_2)
    return x ^ (x >> np.uint64(31))


@inlined
def _below(bits: np.uint64, bound: int) -> np.uint64:
    """A uniform number below `bound`, from the high half of the bits."""
    return (bits >> np.uint64(32)) * np.uint64(bound) >> np.uint64(32)


@compiled
def draw_examples(pieces: Pieces, piece: int, objective: Objective, into: Examples) -> Array:
    """Fills `into` for one piece, and returns the piece's tokens."""
    first_line, end_line = pieces.piece_lines[piece], pieces.piece_lines[piece + 1]
    line_starts, key = pieces.line_starts, pieces.keys[piece]
    origin = line_starts[first_line]
    tokens = pieces.tokens[origin : line_starts[end_line]]
    left, right, starts, outputs, signs = into
    noise, tree, negative = objective.noise, objective.tree, objective.negative
    low_half = np.uint64(2**32 - 1)
    n = 0
    for line in range(first_line, end_line):
        begin, end = line_starts[line] - origin, line_starts[line + 1] - origin
        for i in range(begin, end):
            counter = i * (negative + 1)
            reach = objective.window
            if not objective.fixed_window:
                reach = 1 + int(np.int64(_below(_draw(key, counter), reach)))
            left[i], right[i], starts[i] = max(begin, i - reach), min(end, i + reach + 1), n
            if end - begin == 1:
                continue
            target = tokens[i]
            if objective.hierarchical:
                node = len(tree) // 2 + target
                while node:
                    link = np.int64(tree[np.uint64(node)])
                    node = link >> 1
                    outputs[np.uint64(n)], signs[np.uint64(n)] = node, 1 - 2 * (link & 1)
                    n += 1
                continue
            outputs[n], signs[n] = target, 1
            n += 1
            for k in range(negative):
                bits = _draw(key, counter + 1 + k)
                word = _below(bits, len(noise))
                entry = noise[word]
                # All ones where the alias is taken: a branch here would be a coin toss.
                take = np.uint64(0) - np.uint64((bits & low_half) >= (entry >> np.uint64(32)))
                word ^= (word ^ (entry & low_half)) & take
                outputs[np.uint64(n)], signs[np.uint64(n)] = word, -1
                n += np.int64(word) != target  # a negative equal to the target is skipped
    starts[len(tokens)] = n
    return tokens
