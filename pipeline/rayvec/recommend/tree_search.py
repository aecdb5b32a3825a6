"""The likeliest words under hierarchical softmax: log p is Σ log σ(±θ·h) along a word's path."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rayvec.model.rows import Rows
from rayvec.model.search import Queries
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

    def scores(self, queries: Queries, is_empty: Array) -> Iterator[tuple[slice, Array]]:
        """Yields some queries, and every word's score for each. An empty history goes by counts."""
        step, who, what = (
            max(1, SCORES_AT_ONCE // len(self.counts)),
            queries.barred_queries,
            queries.barred_rows,
        )
        for some in (slice(first, first + step) for first in range(0, len(is_empty), step)):
            logs = self._log_probabilities(queries.vectors[some])
            if is_empty[some].any():
                logs[is_empty[some]] = np.log(self.counts / self.counts.sum())
            # An item that was only listed has no leaf.
            here = (who >= some.start) & (who < some.stop) & (what < len(self.counts))
            bonuses = -np.inf if queries.bonuses is None else queries.bonuses[here]
            logs[who[here] - some.start, what[here]] += bonuses
            if queries.offered is not None:
                logs[:, ~queries.offered[: len(self.counts)]] = -np.inf
            yield some, logs

    def ranks(self, queries: Queries, is_empty: Array, targets: Array) -> Array:
        """Returns each target's rank from 1. It loses ties."""
        ranks = np.zeros(len(targets))
        for some, logs in self.scores(queries, is_empty):
            ranks[some] = (logs >= np.take_along_axis(logs, targets[some, None], 1)).sum(axis=1)
        return ranks

    def best(self, queries: Queries, is_empty: Array, count: int) -> tuple[Array, Array]:
        ids = np.zeros((len(is_empty), count), np.int64)
        scores = np.zeros(ids.shape, np.float32)
        for some, logs in self.scores(queries, is_empty):
            best = np.argpartition(logs, -count)[:, -count:]
            values = np.take_along_axis(logs, best, axis=1)
            order = np.lexsort([best, -values])
            ids[some], scores[some] = (
                np.take_along_axis(array, order, 1) for array in (best, values)
            )
        return ids, scores
