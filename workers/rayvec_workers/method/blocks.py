"""Skip-gram with negative sampling, a block of consecutive inputs at a step.

A block's inputs share one list of output rows: the targets that any of them reaches, and some
negatives. No window is drawn. A target weighs the chance that a drawn window would hold it, and an
input's N negatives each weigh K / N times the sum of its targets' weights. So the expected gradient
is that of K negatives for each pair. A negative does not count against a target that it equals.

A piece draws its negatives as one ring, K for every eight positions. The blocks go round it at
an even pace, so each finds most of its negatives in the cache.
"""

from __future__ import annotations

from rayvec_workers.compiled import compiled, inlined
from rayvec_workers.method.examples import below, draw_one, word_or_alias
from rayvec_workers.records import RING_POSITIONS, Array

# What a negative should weigh at most. Heavier ones save time, but add noise to the gradient.
NEGATIVE_WEIGHT = 1.25


@inlined
def ring_size(positions: int, negative: int) -> int:
    return (positions * negative + RING_POSITIONS - 1) // RING_POSITIONS


@compiled
def draw_ring(key: int, noise: Array, ring: Array) -> None:
    """Fills in a piece's negatives. Number n has the generator's counter n."""
    for n in range(len(ring)):
        bits = draw_one(key, n)
        word = below(bits, len(noise))
        ring[n] = word_or_alias(bits, word, noise[word])
