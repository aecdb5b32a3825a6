"""A 2-D map of a thousand vectors: exact t-SNE (van der Maaten and Hinton, 2008).

At this size it takes a few lines of NumPy, which spares every node scikit-learn and SciPy.
"""

import numpy as np

from rayvec_workers.records import Array

_PERPLEXITY, _STEPS, _EARLY_STEPS = 20.0, 400, 100


def _affinities(vectors: Array) -> Array:
    distances = 1 - vectors.astype(np.float64) @ vectors.T
    np.fill_diagonal(distances, 1e9)
    distances -= distances.min(axis=1, keepdims=True)
    wanted = np.log(max(1.0, min(_PERPLEXITY, (len(vectors) - 1) / 3)))
    low, high = np.full((len(vectors), 1), -5.0), np.full((len(vectors), 1), 15.0)
    for _ in range(16):  # bisects each point's log precision for the wanted entropy
        middle = (low + high) / 2
        p = np.exp(-np.minimum(np.exp(middle) * distances, 60))
        p /= p.sum(axis=1, keepdims=True)
        diffuse = -(p * np.log(p)).sum(axis=1, keepdims=True) > wanted
        low, high = np.where(diffuse, middle, low), np.where(diffuse, high, middle)
    return ((p + p.T) / (2 * len(p)) + 1e-12).astype(np.float32)


def project(vectors: Array) -> Array:
    """Returns a point in the unit square for each of two or more unit vectors."""
    p = _affinities(vectors)
    places = np.random.default_rng(0).normal(0, 1e-2, (len(p), 2)).astype(np.float32)
    velocity = np.zeros_like(places)
    for step in range(_STEPS):
        squares = (places**2).sum(axis=1)
        q = 1 / (1 + np.maximum(0, squares[:, None] + squares - 2 * places @ places.T))
        np.fill_diagonal(q, 0)
        exaggeration = 4 if step < _EARLY_STEPS else 1
        force = (exaggeration * p - q / q.sum()) * q
        gradient = force.sum(axis=1, keepdims=True) * places - force @ places
        velocity = 0.8 * velocity - len(p) / exaggeration * gradient
        places += velocity
    places -= places.min(axis=0)
    return places / np.maximum(places.max(axis=0), 1e-9)
