"""Dropping tokens of frequent words. Beside a GPU, this is most of the host's work."""

import numpy as np

from rayvec_workers.compiled import compiled, readonly
from rayvec_workers.method.sampling import Limits
from rayvec_workers.records import Array

_CACHED_TOKENS = 2**15  # subsampled at once


def subsampled(tokens: Array, line_starts: Array, limits: Limits, key: int) -> tuple[Array, Array]:
    """Returns the tokens that stay, and their lines' starts."""
    bits = np.random.PCG64(key)  # NumPy promises that its raw stream never changes
    kept, starts = np.empty(len(tokens), np.int32), np.zeros(len(line_starts), np.int64)
    tokens, line_starts = readonly(tokens), readonly(line_starts)
    limits = limits._replace(table=readonly(limits.table))
    count = line = 0
    for first in range(0, len(tokens), _CACHED_TOKENS):
        some = tokens[first : first + _CACHED_TOKENS]
        chances = bits.random_raw(-(-len(some) // 2)).view(np.uint32) >> 1
        count, line = _keep_alive(
            some, first, chances, limits, line_starts, line, kept, count, starts
        )
    return starts, kept[:count]


@compiled
def _keep_alive(
    tokens: Array,
    first: int,
    chances: Array,
    limits: Limits,
    line_starts: Array,
    line: int,
    kept: Array,
    count: int,
    starts: Array,
) -> tuple[int, int]:
    """Goes on from token `first`, `line` and `count` kept. Returns the next count and line."""
    (table, words), before = limits, np.empty(len(tokens) + 1, np.int64)
    for i in range(len(tokens)):  # with no branch, which would be a coin toss
        before[i], kept[np.uint64(count)] = count, tokens[i]
        entry = min(tokens[i], len(table) - 2) + (tokens[i] >= words)
        count += chances[i] < table[np.uint64(entry)]
    before[len(tokens)] = count
    while line < len(line_starts) and line_starts[line] <= first + len(tokens):
        starts[line] = before[line_starts[line] - first]
        line += 1
    return count, line
