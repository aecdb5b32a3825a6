"""The paper's two sampling formulas."""

import numpy as np

from rayvec_workers.records import Array


def noise_distribution(counts: Array, exponent: float) -> Array:
    """P_n(w) ∝ count(w)^exponent."""
    weights = counts.astype(np.float64) ** exponent
    return weights / weights.sum()


def keep_probability(counts: Array, threshold: float, rule: str) -> Array:
    """Subsampling of frequent words, for a word of frequency f and a threshold t.

    The paper keeps sqrt(t/f) of a word's tokens; word2vec.c and gensim keep sqrt(t/f) + t/f.
    """
    if threshold == 0:
        return np.ones(len(counts))
    ratio = threshold * float(counts.sum()) / counts
    return np.minimum(1.0, np.sqrt(ratio) + (ratio if rule == "word2vec" else 0))
