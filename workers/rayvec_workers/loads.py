"""Which rows a batch will touch, and how hard: known before training, from the batch alone."""

from __future__ import annotations

import numpy as np

from rayvec_workers.compiled import compiled
from rayvec_workers.examples import Examples, Objective, Pieces, draw_examples
from rayvec_workers.huffman import code_lengths, subtree_sums
from rayvec_workers.records import INPUT, OUTPUT, Array, Batch
from rayvec_workers.threads import Threads

# Each thread tallies the most frequent words for itself. The rest share one tally, where two
# threads seldom meet; if they do, a load comes out a little low, but never zero.
_PRIVATE_WORDS = 2**17


class Loads:
    """A row's load is Σ learning rate, over the (input, output) pair updates that touch it."""

    def __init__(self, objective: Objective, words: int, threads: Threads) -> None:
        self.words, self.threads = words, threads
        self.tree = objective.tree if objective.hierarchical else None
        # Paths need no walking: a word's load passes to all the nodes above it.
        self.objective = objective._replace(hierarchical=False)
        self.path_lengths = np.empty(0, np.int32) if self.tree is None else code_lengths(self.tree)

    def of(self, batch: Batch) -> tuple[Array, Array]:
        """The load of every row of the input and the output table; 0 where it is untouched."""
        pieces, shared = Pieces.of(batch), np.zeros((2, self.words))
        private_words = min(self.words, _PRIVATE_WORDS)

        def work(thread: int) -> Array:
            private, examples = (
                np.zeros((2, private_words)),
                Examples.room_for(batch, self.objective),
            )
            mine = np.arange(thread, len(batch.keys), self.threads.count)
            _tally(pieces, mine, self.objective, self.path_lengths, examples, private, shared)
            return private

        shared[:, :private_words] = sum(self.threads.on_each(work))
        if self.tree is None:
            return shared[INPUT], shared[OUTPUT]
        return shared[INPUT], subtree_sums(self.tree, shared[OUTPUT])


@compiled
def _tally(
    pieces: Pieces,
    chosen: Array,
    objective: Objective,
    path_lengths: Array,
    examples: Examples,
    private: Array,
    shared: Array,
) -> None:
    left, right, starts, outputs, _ = examples
    limit = private.shape[1]
    steps = np.empty(len(left) + 1, np.int64)
    for piece in chosen:
        tokens = draw_examples(pieces, piece, objective, examples)
        rate = max(np.float64(pieces.rates[piece]), 1e-30)  # rows are read even at rate 0
        steps[:] = 0  # differences of the number of updates that each position gets as an input
        for i in range(len(tokens)):
            if starts[i] == starts[i + 1]:
                continue
            updates = path_lengths[tokens[i]] if len(path_lengths) else starts[i + 1] - starts[i]
            steps[left[i]] += updates
            steps[i] -= updates
            steps[i + 1] += updates
            steps[right[i]] -= updates
            load = rate * (1 if objective.cbow else right[i] - left[i] - 1)
            for n in range(starts[i], starts[i + 1]):
                if outputs[n] < limit:
                    private[OUTPUT, outputs[n]] += load
                else:
                    shared[OUTPUT, outputs[n]] += load
        updates = 0
        for i in range(len(tokens)):
            updates += steps[i]
            if tokens[i] < limit:
                private[INPUT, tokens[i]] += rate * updates
            elif updates:
                shared[INPUT, tokens[i]] += rate * updates
