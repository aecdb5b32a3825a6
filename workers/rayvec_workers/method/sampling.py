"""The paper's two sampling formulas."""

from typing import NamedTuple

import numpy as np

from rayvec_workers.records import RING_POSITIONS, SHARING_BITS, Array

SURE_DRAWS = 3  # a word that is expected so often is missed one time in twenty


class Limits(NamedTuple):
    """A token stays if 31 random bits are below its word's limit. The table fits a core's cache."""

    table: Array  # of each frequent word; then of all the other words; then of ids past `words`
    words: int


def equal_counts(counts: Array) -> tuple[Array, Array]:
    """Returns the distinct values among falling counts, which are few, and how many words have
    each."""
    firsts = np.append(0, np.flatnonzero(counts[1:] != counts[:-1]) + 1)
    return counts[firsts], np.diff(firsts, append=len(counts))


def noise_distribution(counts: Array, exponent: float) -> Array:
    """P_n(w) ∝ count(w)^exponent."""
    weights = counts.astype(np.float64)
    weights **= exponent
    weights /= weights.sum()
    return weights


def draws_per_token(negative: int, cbow: bool) -> float:
    """Returns the negatives drawn for a token: under `negative`, as positions share their draws."""
    return negative / (2 ** SHARING_BITS.bit_count() if cbow else RING_POSITIONS)


def draws_every_word(draws: float, least_chance: float) -> bool:
    """Whether nearly every word will be among so many negatives."""
    return draws * least_chance >= SURE_DRAWS


def keep_probability(counts: Array, threshold: float, rule: str, total: int | None = None) -> Array:
    """Returns each word's chance to survive subsampling, from its frequency f and a threshold t."""
    if threshold == 0:
        return np.ones(len(counts))
    ratio = threshold * float(total or counts.sum()) / counts
    return np.minimum(1.0, np.sqrt(ratio) + (ratio if rule == "word2vec" else 0))
