"""The counter-based generator, SplitMix64: draw(key, n) needs none of the draws before it.

So a trainer can know a batch's negatives before it trains, and every backend draws the same.
"""

import numpy as np

from rayvec_workers.records import Array

GOLDEN = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB

# Separate streams under one seed.
INITIAL_ROWS, PIECE_KEYS, SHUFFLE, SUBSAMPLE, SCATTER, DITHER, WALKS, HOLDOUT, SETS = range(9)


def draw(key: int | Array, counters: Array) -> Array:
    """Returns 64 random bits for each counter."""
    x = (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(GOLDEN) + np.uint64(key)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(MIX_1)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(MIX_2)
    return x ^ (x >> np.uint64(31))


def derive(*parts: int) -> int:
    """Returns one key from several numbers, such as a seed, a stream and an epoch."""
    key = 0
    for part in parts:
        key = int(draw(key, np.array([part], np.uint64))[0])
    return key


def permutation(key: int, size: int) -> Array:
    return np.argsort(draw(key, np.arange(size)), kind="stable")


def shuffled_lines(key: int, ids: Array, line_starts: Array) -> Array:
    """Returns each line's ids in a random order, which does not depend on the order that they came
    in."""
    lines = np.arange(len(line_starts) - 1, dtype=np.uint64).repeat(np.diff(line_starts)) << 32
    in_order = np.sort(lines | ids.astype(np.uint64)).astype(ids.dtype)
    return in_order[np.argsort(lines | draw(key, np.arange(len(ids))) >> 32, kind="stable")]


def initial_rows(seed: int, ids: Array, dim: int) -> Array:
    """Returns input vectors before training: uniform in ±0.5/√dim, whichever shard holds them.

    word2vec.c's ±0.5/dim starts closer to the saddle at zero, and spends longer leaving it.
    """
    draws = -(-dim // 4)
    counters = ids.astype(np.int64)[:, None] * draws + np.arange(draws)
    uniform = draw(derive(seed, INITIAL_ROWS), counters).view(np.int16)[:, :dim]
    return (uniform + np.float32(0.5)) * np.float32(0.5 / (2**15 * dim**0.5))
