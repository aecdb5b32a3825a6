"""What comes next after a history, by the model's own prediction or by a fitted ranking."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from rayvec.corpus.user_items import UserItems
from rayvec.model.filters import both
from rayvec.model.rows import CachedRows, ChosenRows, Rows
from rayvec.model.search import Queries, all_scores, nearest, ranks_among
from rayvec.model.trained import TrainedModel
from rayvec.options.sections import ModelOptions
from rayvec.recommend.histories import Cases, Histories
from rayvec.store.ranking import UNFITTED_REPEAT, Ranking
from rayvec_workers.errors import RayvecError
from rayvec_workers.records import INPUT, OUTPUT, Array

if TYPE_CHECKING:
    from rayvec.recommend.tree_search import TreeSearch

HISTORIES_AT_ONCE, _ANSWERS_AT_ONCE = 2**13, 2**22
# Of the first ten answers after a single item, listed items get 1.5 times their share of the
# catalogue, and a fifth at most. After longer histories they get a little less.
_PROBES, _DEPTH, _LISTED_SHARE, _MOST_LISTED = 1024, 10, 1.5, 0.2
_NEVER = -1e4
_SORTED_DEPTH = 100  # further down, a rank is found by counting


@dataclass(frozen=True)
class ItemRows:
    """Each item's side of its score: u, for a blend also v, and then the log of its count.

    If some items are only listed, and so have no count, a last column is 1 for those.
    """

    tables: Sequence[Rows]  # cut into the same blocks
    counts: Array  # of the seen items, which come first

    @property
    def count(self) -> int:
        return self.tables[0].count

    @property
    def dim(self) -> int:
        return sum(table.dim for table in self.tables) + 1 + (self.count > len(self.counts))

    def _joined(self, parts: Sequence[Array], ids: Array) -> Array:
        is_listed = ids >= len(self.counts)
        logs = np.log(np.where(is_listed, 1, self.counts.take(ids, mode="clip").clip(1)))
        columns = [logs, is_listed][: 1 + (self.count > len(self.counts))]
        return np.hstack([*parts, np.stack(columns, axis=1).astype(np.float32)])

    def blocks(self) -> Iterator[Array]:
        start = 0
        for parts in zip(*(table.blocks() for table in self.tables), strict=True):
            yield self._joined(parts, np.arange(start, start := start + len(parts[0])))

    def take(self, ids: Array) -> Array:
        return self._joined([table.take(ids) for table in self.tables], ids)


class Recommender:
    """Scores every item as the next one after a history, by a `Ranking`."""

    def __init__(
        self,
        tables: Sequence[Rows],
        counts: Array,
        model: ModelOptions,
        ranking: Ranking | None,
        edges: UserItems | None = None,
        is_item: Array | None = None,
    ) -> None:
        """`counts` are the seen items'. The tables may go on with items that were only listed.
        A two-sided graph has `edges`, and not all its rows are items."""
        self.tables, self.counts, self.model = tables, counts, model
        self.edges, self.is_item = edges, is_item
        self.listed = tables[INPUT].count - len(counts) if model.loss == "ns" else 0  # on offer
        self.ranking = ranking or Ranking.own(model)
        self._inputs, self._nodes = CachedRows(tables[INPUT]), CachedRows(tables[OUTPUT])

    @classmethod
    def of(cls, model: TrainedModel) -> Recommender:
        outputs = model.predicting_rows
        if model.run is None or model.counts is None or outputs is None:
            raise RayvecError(
                f"{model.path} holds the input vectors only, and recommending needs the output "
                "vectors too. Load the run's whole folder, or ask for neighbours by cosine."
            )
        tables, counts = [model.tables[INPUT], outputs], model.counts[: model.words]
        graph = model.edges, model.items_of_graph()
        return cls(tables, counts, model.run.spec.model, model.run.ranking(), *graph)

    def ranked_by(self, ranking: Ranking | None) -> Recommender:
        return Recommender(self.tables, self.counts, self.model, ranking, self.edges, self.is_item)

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
        """Returns a row for each history. An empty one asks for the most frequent items."""
        queries = self._queries(histories)
        if self.listed:
            queries[:, -1] = np.where(histories.lengths, self.listed_offset, _NEVER)
        return queries

    def _queries(self, histories: Histories) -> Array:
        ranking, dim = self.ranking, self.tables[INPUT].dim
        queries = np.zeros((len(histories), self.items.dim), np.float32)
        queries[:, dim * (1 + ranking.is_blend)] = np.where(
            histories.lengths, ranking.popularity, 1
        )
        if not ranking.is_blend:
            queries[:, :dim] = self._input(histories)
            return queries
        for weights, fade in ((ranking.last, 0.0), (ranking.history, ranking.fade)):
            (vu, uv, vv, uu), mean = weights, fading_mean(histories, self.items, fade)
            u, v = mean[:, :dim], mean[:, dim : 2 * dim]
            queries[:, : 2 * dim] += np.hstack([vu * v + uu * u, uv * u + vv * v])
        return queries

    @functools.cached_property
    def listed_offset(self) -> float:
        """What is added to a listed item's score. Its vectors lack all that only events could
        teach, so by its score alone it would hardly ever be offered, and so never get any."""
        if self.ranking.listed is not None:
            return self.ranking.listed
        seen, depth = len(self.counts), min(_DEPTH, len(self.counts) - 1)
        steps = (np.arange(_PROBES) + 0.5) * (self.counts.sum() / _PROBES)
        probes = Histories(np.cumsum(self.counts).searchsorted(steps), np.arange(_PROBES + 1))
        vectors, none = self._queries(probes), np.empty(0, np.int64)
        asked = Queries(vectors, probes.owners, probes.items, False, offered=self.is_item)
        _, theirs = nearest(self.items, asked, depth, seen)
        others = ChosenRows(self.items, np.arange(seen, self.items.count))
        _, of_listed = nearest(others, Queries(vectors, none, none, False), depth)
        # A query's best listed item must pass its last seen one, and the next the one before.
        needs = np.sort((theirs[:, ::-1][:, : of_listed.shape[1]] - of_listed).reshape(-1))
        needs = needs[np.isfinite(needs)] if np.isfinite(needs).any() else np.zeros(1)
        share = min(_MOST_LISTED, _LISTED_SHARE * self.listed / self.items.count)
        return float(needs[min(int(share * theirs.size), len(needs) - 1)])

    def without_listed(self) -> Recommender:
        return self.ranked_by(replace(self.ranking, listed=_NEVER))

    def _input(self, histories: Histories) -> Array:
        """Returns h, the vector from which the model predicts, for each history."""
        ranking = self.ranking
        last, mean = (fading_mean(histories, self._inputs, fade) for fade in (0.0, ranking.fade))
        return ranking.last[0] * last + ranking.history[0] * mean

    def best(self, histories: Histories, count: int) -> tuple[Array, Array]:
        """Returns each history's best items, and their scores; −inf pads a short list."""
        count = min(count, len(self.counts) + self.listed)
        ids = np.zeros((len(histories), count), np.int64)
        scores = np.zeros(ids.shape, np.float32)
        step = max(1, min(HISTORIES_AT_ONCE, _ANSWERS_AT_ONCE // count))
        for some in (slice(first, first + step) for first in range(0, len(histories), step)):
            ids[some], scores[some] = self._best(histories[some], count)
        return ids, scores

    def _best(self, histories: Histories, count: int) -> tuple[Array, Array]:
        if self.model.loss == "hs":
            return self._tree.best(self._asking(histories), histories.lengths == 0, count)
        return nearest(self.items, self._asking(histories), count)

    def _asking(self, histories: Histories) -> Queries:
        """Bars each history's own items; or, if they may repeat, gives them their bonus."""
        vectors = self._input(histories) if self.model.loss == "hs" else self.queries(histories)
        offered = both(histories.offered, self.is_item)
        if histories.repeats:
            owners, items, terms = histories.own_items(self.ranking.fade)
            bonuses = terms @ (self.ranking.repeat or UNFITTED_REPEAT)
            return Queries(vectors, owners, items, False, bonuses, offered)
        barred = [(some.owners, some.items) for some in (histories, histories.had) if some]
        if self.edges:
            users, items = self.edges.items_of(histories.items)
            barred.append((histories.owners[users], items))
        owners, items = map(np.concatenate, zip(*barred, strict=True))
        return Queries(vectors, owners, items, False, offered=offered)

    def scores(self, histories: Histories) -> Array:
        """Returns a line for each history, with each row's score; −inf if it is no answer."""
        queries = self._asking(histories)
        if self.model.loss == "ns":
            return all_scores(self.items, queries)
        logs = np.vstack([logs for _, logs in self._tree.scores(queries, histories.lengths == 0)])
        listed = self.tables[INPUT].count - len(self.counts)
        return np.pad(logs, ((0, 0), (0, listed)), constant_values=-np.inf)

    @functools.cached_property
    def _tree(self) -> TreeSearch:
        from rayvec.recommend.tree_search import TreeSearch  # it loads the compiler

        return TreeSearch(self._nodes, self.counts)

    def ranks(self, cases: Cases, count: int) -> Array:
        """Returns each target's rank from 1, or infinity if that is past `count`."""
        ranks = cases.ranks(*self.best(cases.histories, min(count, _SORTED_DEPTH)))
        is_offered = (cases.targets >= 0) & (cases.targets < len(self.counts) + self.listed)
        further = np.flatnonzero(np.isinf(ranks) & is_offered & (count > _SORTED_DEPTH))
        for first in range(0, len(further), HISTORIES_AT_ONCE):
            some = cases[at := further[first : first + HISTORIES_AT_ONCE]]
            queries = self._asking(some.histories)
            if self.model.loss == "hs":
                ranks[at] = self._tree.ranks(queries, some.histories.lengths == 0, some.targets)
            else:
                ranks[at] = ranks_among(self.items, queries, some.targets)
        ranks[further] = ranks[further].clip(_SORTED_DEPTH + 1)
        return np.where(ranks <= count, ranks, np.inf)


def with_listed_offset(model: TrainedModel) -> Ranking:
    """Returns the model's ranking with its offset worked out, which spares each program a scan."""
    recommender = Recommender.of(model)
    return replace(recommender.ranking, listed=recommender.listed_offset)


def fading_mean(histories: Histories, rows: Rows, fade: float) -> Array:
    steps = list(histories.fading(fade))
    distinct = np.unique(np.concatenate([histories.items[:0], *(items for _, items, _ in steps)]))
    values, means = rows.take(distinct), np.zeros((len(histories), rows.dim), np.float32)
    for owners, items, weights in steps:
        means[owners] += weights.astype(np.float32)[:, None] * values[distinct.searchsorted(items)]
    return means
