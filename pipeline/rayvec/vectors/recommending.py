"""What comes next after a history, by the model's own prediction or by a fitted ranking."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rayvec.options import ModelOptions
from rayvec.store.ranking import Ranking
from rayvec.vectors.cached import CachedRows
from rayvec.vectors.histories import Cases, Histories
from rayvec.vectors.search import Queries, nearest
from rayvec.vectors.stored import Rows, Stored
from rayvec_workers.errors import RayvecError
from rayvec_workers.records import INPUT, OUTPUT, Array

if TYPE_CHECKING:
    from rayvec.vectors.tree_search import TreeSearch

_HISTORIES_AT_ONCE, _ANSWERS_AT_ONCE = 2**13, 2**22


@dataclass(frozen=True)
class ItemRows:
    """Each item's side of its score: u, for a blend also v, and then the log of its count."""

    tables: Sequence[Rows]  # cut into the same blocks
    counts: Array

    @property
    def count(self) -> int:
        return len(self.counts)

    @property
    def dim(self) -> int:
        return sum(table.dim for table in self.tables) + 1

    def _joined(self, parts: Sequence[Array], ids: Array | slice) -> Array:
        return np.hstack([*parts, np.log(self.counts[ids].clip(1)).astype(np.float32)[:, None]])

    def blocks(self) -> Iterator[Array]:
        start = 0
        for parts in zip(*(table.blocks() for table in self.tables), strict=True):
            yield self._joined(parts, slice(start, start := start + len(parts[0])))

    def take(self, ids: Array) -> Array:
        return self._joined([table.take(ids) for table in self.tables], ids)


class Recommender:
    def __init__(
        self, tables: Sequence[Rows], counts: Array, model: ModelOptions, ranking: Ranking | None
    ) -> None:
        self.tables, self.counts, self.model = tables, counts, model
        self.ranking = ranking or Ranking.own(model)
        self._inputs, self._nodes = CachedRows(tables[INPUT]), CachedRows(tables[OUTPUT])

    @classmethod
    def of(cls, model: Stored) -> Recommender:
        outputs = model.predicting_rows
        if model.spec is None or model.counts is None or outputs is None:
            raise RayvecError(
                f"{model.path} holds the input vectors only, and recommending needs the output "
                "vectors too. Load the run's whole folder, or ask for neighbours by cosine."
            )
        return cls([model.tables[INPUT], outputs], model.counts, model.spec.model, model.ranking())

    def ranked_by(self, ranking: Ranking | None) -> Recommender:
        return Recommender(self.tables, self.counts, self.model, ranking)

    @functools.cached_property
    def items(self) -> Rows:
        """The rows whose inner products with `queries` are the scores."""
        if self.model.loss == "hs":
            raise RayvecError(
                "Under hierarchical softmax a score is a sum along a path, and no inner product. "
                "Use `recommend`, or train with --loss ns."
            )
        return CachedRows(ItemRows(self.tables[::-1][: 1 + self.ranking.is_blend], self.counts))

    def queries(self, histories: Histories) -> Array:
        """A row for each history. An empty one asks for the most frequent items."""
        ranking, dim = self.ranking, self.tables[INPUT].dim
        queries = np.zeros((len(histories), self.items.dim), np.float32)
        queries[:, -1] = np.where(histories.lengths, ranking.popularity, 1)
        if not ranking.is_blend:
            queries[:, :dim] = self._input(histories)
            return queries
        for weights, fade in ((ranking.last, 0.0), (ranking.history, ranking.fade)):
            (vu, uv, vv, uu), mean = weights, fading_mean(histories, self.items, fade)
            u, v = mean[:, :dim], mean[:, dim:-1]
            queries[:, :-1] += np.hstack([vu * v + uu * u, uv * u + vv * v])
        return queries

    def _input(self, histories: Histories) -> Array:
        """h, from which the model predicts."""
        ranking = self.ranking
        last, mean = (fading_mean(histories, self._inputs, fade) for fade in (0.0, ranking.fade))
        return ranking.last[0] * last + ranking.history[0] * mean

    def best(self, histories: Histories, count: int) -> tuple[Array, Array]:
        """Each history's best items but its own, and their scores; −inf pads a short list."""
        count = min(count, len(self.counts))
        ids = np.zeros((len(histories), count), np.int64)
        scores = np.zeros(ids.shape, np.float32)
        step = max(1, min(_HISTORIES_AT_ONCE, _ANSWERS_AT_ONCE // count))
        for some in (slice(first, first + step) for first in range(0, len(histories), step)):
            ids[some], scores[some] = self._best(histories[some], count)
        return ids, scores

    def _best(self, histories: Histories, count: int) -> tuple[Array, Array]:
        if self.model.loss == "hs":
            return self._tree.best(self._input(histories), histories, count)
        queries = Queries(self.queries(histories), histories.owners, histories.items, False)
        return nearest(self.items, queries, count)

    @functools.cached_property
    def _tree(self) -> TreeSearch:
        from rayvec.vectors.tree_search import TreeSearch  # it loads the compiler

        return TreeSearch(self._nodes, self.counts)

    def places(self, cases: Cases, count: int) -> Array:
        return cases.places(*self.best(cases.histories, count))


def fading_mean(histories: Histories, rows: Rows, fade: float) -> Array:
    steps = list(histories.fading(fade))
    distinct = np.unique(np.concatenate([histories.items[:0], *(items for _, items, _ in steps)]))
    values, means = rows.take(distinct), np.zeros((len(histories), rows.dim), np.float32)
    for owners, items, weights in steps:
        means[owners] += weights.astype(np.float32)[:, None] * values[distinct.searchsorted(items)]
    return means
