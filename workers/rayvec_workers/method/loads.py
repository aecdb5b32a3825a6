"""Which rows a batch will touch, and how hard: known before training, from the batch alone."""

from __future__ import annotations

from typing import Any

import numpy as np

from rayvec_workers.compiled import compiled, readonly
from rayvec_workers.method.examples import Examples, Objective, draw_examples
from rayvec_workers.method.huffman import subtree_sums
from rayvec_workers.records import INPUT, OUTPUT, SHARING_BITS, Array, Batch
from rayvec_workers.threads import Threads

# Each thread tallies the most frequent words for itself. The rest share one tally, where two
# threads seldom meet; if they do, a load comes out a little low, but never zero.
_PRIVATE_WORDS = 2**17


class Loads:
    """Finds each row's load: Σ learning rate, over the pair updates that touch it."""

    def __init__(self, objective: Objective, words: int, threads: Threads) -> None:
        self.objective, self.words, self.threads = objective, words, threads

    def of(self, batch: Batch) -> tuple[Array, Array]:
        """The load of every row of the input and the output table; 0 where it is untouched."""
        pieces, shared = Batch(*map(readonly, batch)), np.zeros((2, self.words))
        private_words = min(self.words, _PRIVATE_WORDS)

        def work(thread: int) -> Array:
            private = np.zeros((2, private_words))
            examples = Examples.room_for(batch, self.objective)
            mine = np.arange(thread, len(batch.keys), self.threads.count)
            _tally(pieces, mine, self.objective, examples, private, shared)
            return private

        shared[:, :private_words] = sum(self.threads.on_each(work))
        if not self.objective.hierarchical:
            return shared[INPUT], shared[OUTPUT]
        # Paths need no walking: a word's load passes to all the nodes above it.
        return shared[INPUT], subtree_sums(self.objective.tree, shared[OUTPUT])


@compiled
def _tally(
    pieces: Batch,
    chosen: Array,
    objective: Objective,
    examples: Examples,
    private: Array,
    shared: Array,
) -> None:
    left, right, negatives = examples
    limit, negative = np.uint32(private.shape[1]), objective.negative

    def add(table: int, row: Any, load: float) -> None:
        if np.uint32(row) < limit:
            private[table, np.uint32(row)] += load
        elif load:
            shared[table, np.uint32(row)] += load

    steps = np.empty(len(left) + 1, np.int64)
    inputs = np.empty(negatives.shape, np.int32)
    for piece in chosen:
        tokens = draw_examples(pieces, piece, objective, examples)
        rate = max(np.float64(pieces.rates[piece]), 1e-30)  # rows are read even at rate 0
        steps[:] = 0  # differences of the number of updates that each position gets as an input
        inputs[:] = 0  # how many meet each of the negatives
        for i in range(len(tokens)):
            target, size = np.uint32(tokens[i]), right[i] - left[i] - 1
            count, drawn = min(size, 1) if objective.cbow else size, np.uint64(i & ~SHARING_BITS)
            add(OUTPUT, target, rate * count)
            updates = np.int64(objective.path_lengths[target] if objective.hierarchical else 1)
            for k in range(negative):
                used = negatives[drawn, k] != target
                inputs[drawn, k] += count * used
                updates += used
            steps[np.uint64(left[i])] += updates
            steps[i] -= updates
            steps[i + 1] += updates
            steps[np.uint64(right[i])] -= updates
        updates = np.int64(0)
        for i in range(len(tokens)):
            updates += steps[i]
            add(INPUT, tokens[i], rate * updates)
            for k in range(0 if i & SHARING_BITS else negative):
                add(OUTPUT, negatives[i, k], rate * inputs[i, k])
