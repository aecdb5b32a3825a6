"""Recall at k: the share of all cases whose next item is among a method's first k answers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rayvec_workers.records import Array

DEPTHS = (5, 10, 20)
_Z = 1.96  # for 95%
_BASELINES = {
    "counts": "Co-occurrence counts beat",
    "history": "The history alone beats",
    "popularity": "Popularity beats",
    "adamic-adar": "Adamic-Adar beats",
    "degree": "The degree alone beats",
}


@dataclass(frozen=True)
class Recall:
    """One method's recall at k, with its interval."""

    method: str  # recommend, cosine, counts, history or popularity
    k: int
    recall: float
    low: float  # Wilson's 95% interval
    high: float

    @classmethod
    def of(cls, method: str, k: int, ranks: Array) -> Recall:
        share, spread = float(np.mean(ranks <= k)), _Z**2 / len(ranks)
        middle = (share + spread / 2) / (1 + spread)
        half = math.sqrt(spread * (share * (1 - share) + spread / 4)) / (1 + spread)
        return cls(method, k, share, max(0.0, middle - half), min(1.0, middle + half))

    def __str__(self) -> str:
        return (
            f"recall@{self.k} of {self.method:10} {self.recall:6.1%} "
            f"({self.low:.1%} to {self.high:.1%})"
        )


def steady_hits(ranks: Array) -> Array:
    """Returns each case's share of `DEPTHS` at which it is a hit. That varies less by chance than a
    hit at one depth, so choices go by it."""
    return np.mean([ranks <= k for k in DEPTHS], axis=0)


def recalls(ranks: Mapping[str, Array], depths: Sequence[int]) -> list[Recall]:
    """Returns each method's recall at each depth. Of several ways to count, the best stands."""
    found = [
        Recall.of(name.split(":")[0], k, of_method)
        for k in depths
        for name, of_method in ranks.items()
    ]
    groups = dict.fromkeys((result.method, result.k) for result in found)
    return [
        max(
            (result for result in found if (result.method, result.k) == group),
            key=lambda result: result.recall,
        )
        for group in groups
    ]


def verdict(ranks: Mapping[str, Array], k: int, measure: str = "recall") -> str | None:
    """Says so if a baseline does better than the model, and whether chance could explain that."""
    ours = "recommend" if "recommend" in ranks else "cosine"
    rivals = [name for name in ranks if name.split(":")[0] in _BASELINES]
    hits = {name: of_method <= k for name, of_method in ranks.items()}
    best = max(rivals, key=lambda name: hits[name].sum(), default=ours)
    if (lead := int(hits[best].sum() - hits[ours].sum())) <= 0:
        return None
    is_clear = lead > _Z * math.sqrt(np.count_nonzero(hits[best] != hits[ours]))  # McNemar's test
    named = "`recommend`" if ours == "recommend" else "the cosine"
    return (
        f"{_BASELINES[best.split(':')[0]]} {named} "
        f"here: {measure}@{k} is {hits[best].mean():.1%} against {hits[ours].mean():.1%}"
        + ("." if is_clear else ", which chance could explain.")
    )


def clearly_better(ranks: Array, other: Array) -> bool:
    """Whether a method beats another on the same cases, by more than chance could explain."""
    leads = steady_hits(ranks) - steady_hits(other)
    return bool(leads.sum() > _Z * math.sqrt(leads @ leads))
