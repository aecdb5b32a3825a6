"""The Huffman tree of hierarchical softmax.

A tree over V words is one array of 2V − 1 links: the V − 1 inner nodes, the root first, then the
words. A link is 2 · parent + bit, where bit 0 stands for σ(θ·h) and bit 1 for σ(−θ·h). An inner
node's number is its row in the output table, and parents come before their children.
"""

import numpy as np

from rayvec_workers.compiled import compiled, readonly
from rayvec_workers.records import Array


def huffman_tree(counts: Array) -> Array:
    """Returns the links of an optimal tree over `counts`, which must be in falling order."""
    return _build(readonly(counts.astype(np.int64, copy=False)))


@compiled
def _build(counts: Array) -> Array:
    # Two queues, both rising: the words from the rarest, and the inner nodes as they are made.
    inner = len(counts) - 1
    links = np.zeros(2 * inner + 1, np.uint32)
    weights = np.zeros(inner, np.int64)
    word, node = inner, inner - 1
    for parent in range(inner - 1, -1, -1):
        for bit in range(2):
            if word >= 0 and (node == parent or counts[word] <= weights[node]):
                weights[parent] += counts[word]
                links[inner + word] = 2 * parent + bit
                word -= 1
            else:
                weights[parent] += weights[node]
                links[node] = 2 * parent + bit
                node -= 1
    return links


@compiled
def code_lengths(links: Array) -> Array:
    """Returns the number of inner nodes on each word's path."""
    depths = np.zeros(len(links), np.int32)
    for node in range(1, len(links)):
        depths[node] = depths[links[node] >> 1] + 1
    return depths[len(links) // 2 :]


@compiled
def subtree_sums(links: Array, values: Array) -> Array:
    """For each inner node, the sum of `values` over the words below it."""
    inner = len(links) // 2
    sums = np.zeros(inner)
    for node in range(len(links) - 1, 0, -1):
        sums[links[node] >> 1] += values[node - inner] if node >= inner else sums[node]
    return sums


@compiled
def leaf_ranges(links: Array) -> Array:
    """With the words laid out from left to right, where each node's begin, and where they stop."""
    inner = len(links) // 2
    sizes = np.ones(len(links), np.int64)
    sizes[:inner] = subtree_sums(links, np.ones(inner + 1))
    ranges = np.zeros((2, len(links)), np.int64)
    ranges[1, 0] = sizes[0]
    for node in range(1, len(links)):
        parent = links[node] >> 1
        ranges[0, node] = ranges[1, parent] - sizes[node] if links[node] & 1 else ranges[0, parent]
        ranges[1, node] = ranges[0, node] + sizes[node]
    return ranges
