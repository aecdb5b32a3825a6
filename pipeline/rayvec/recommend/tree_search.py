"""The likeliest words under hierarchical softmax: log p is Σ log σ(±θ·h) along a word's path."""

from __future__ import annotations

import numpy as np

from rayvec.model.rows import Rows
from rayvec.recommend.histories import Histories
from rayvec_workers.method.huffman import huffman_tree
from rayvec_workers.records import Array

SCORES_AT_ONCE = (
    2**23
)  # of words for inputs, at once; the nodes' rows are scanned again for the next


class TreeSearch:
    """Finds the likeliest words for an input vector, by walking the whole Huffman tree."""

    def __init__(self, nodes: Rows, counts: Array) -> None:
        self.nodes, self.counts, self.links = nodes, counts, huffman_tree(counts)

    def _log_probabilities(self, inputs: Array) -> Array:
        """Returns a row for each input, and a column for each word."""
        inner, links = self.nodes.count, self.links
        # Entry 2n + bit, as a link has it: at first log σ(±θ_n·h), and then the sum down to there.
        sums, start = np.empty((2 * inner, len(inputs)), np.float32), 0
        for block in self.nodes.blocks():
            z, of_block = block @ inputs.T, sums[2 * start : 2 * (start := start + len(block))]
            of_block[::2] = np.minimum(z, 0) - np.log1p(np.exp(-np.abs(z)))
            of_block[1::2] = of_block[::2] - z
        # Parents never fall as nodes rise, so a level of the tree is a range of nodes.
        parents, first = links[1:inner] >> 1, 1
        while first < inner:
            stop = 1 + int(parents.searchsorted(first))
            sums.reshape(inner, 2, -1)[first:stop] += sums[links[first:stop], None]
            first = stop
        return np.ascontiguousarray(sums[links[inner:]].T)

    def best(self, inputs: Array, histories: Histories, count: int) -> tuple[Array, Array]:
        ids = np.zeros((len(inputs), count), np.int64)
        scores, step = np.zeros(ids.shape, np.float32), max(1, SCORES_AT_ONCE // len(self.counts))
        for some in (slice(first, first + step) for first in range(0, len(inputs), step)):
            asked, logs = histories[some], self._log_probabilities(inputs[some])
            if not asked.lengths.all():
                logs[asked.lengths == 0] = np.log(self.counts / self.counts.sum())
            leaves = asked.items < len(self.counts)  # an item that was only listed has none
            logs[asked.owners[leaves], asked.items[leaves]] = -np.inf
            best = np.argpartition(logs, -count)[:, -count:]
            values = np.take_along_axis(logs, best, axis=1)
            order = np.lexsort([best, -values])
            ids[some], scores[some] = (
                np.take_along_axis(array, order, 1) for array in (best, values)
            )
        return ids, scores
