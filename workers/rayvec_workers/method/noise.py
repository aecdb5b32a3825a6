"""The noise distribution of negative sampling, P_n(w) ∝ count(w)^0.75, as an alias table.

Entry i is threshold · 2^32 + alias. A draw takes a uniform i and 32 more random bits, and gives
word i if those are below the threshold, else the alias (Walker's method, as Vose builds it).
"""

import numpy as np

from rayvec_workers.compiled import compiled
from rayvec_workers.method.sampling import noise_distribution
from rayvec_workers.records import Array


def alias_table(counts: Array, exponent: float) -> Array:
    mass = noise_distribution(counts, exponent)
    mass *= len(counts)
    return _build(mass)


@compiled
def _build(mass: Array) -> Array:
    size = len(mass)
    table = np.empty(size, np.uint64)
    # One array holds both stacks: the light words from the front, the heavy from the back.
    stacks = np.empty(size, np.int32)
    light, heavy = 0, size
    for word in range(size):
        table[word] = word
        if mass[word] < 1:
            stacks[light] = word
            light += 1
        else:
            heavy -= 1
            stacks[heavy] = word
    while light > 0 and heavy < size:
        word, alias = stacks[light - 1], stacks[heavy]
        table[word] = np.uint64(mass[word] * 2.0**32) << np.uint64(32) | np.uint64(alias)
        mass[alias] = (mass[alias] - 1) + mass[word]
        if mass[alias] < 1:
            stacks[light - 1] = alias
            heavy += 1
        else:
            light -= 1
    return table


@compiled
def chances_in(table: Array) -> Array:
    """Returns each word's chance of being drawn from an alias table."""
    chances = np.zeros(len(table))
    for word in range(len(table)):
        kept = (table[word] >> np.uint64(32)) / 2.0**32
        chances[word] += kept / len(table)
        chances[table[word] & np.uint64(2**32 - 1)] += (1 - kept) / len(table)
    return chances.astype(np.float32)
