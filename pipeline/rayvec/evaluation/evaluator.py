"""The one evaluator, which `eval`, `train --eval`, --holdout and `tune` all score with."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rayvec.evaluation.questions import Analogies, HeldEdges, NextItems, Questions, RatedPairs
from rayvec.evaluation.score import Score
from rayvec.evaluation.words import (
    WORD_LIMIT,
    FoldedWords,
    WordVectors,
    score_analogies,
    score_similarity,
)
from rayvec.model.filters import NO_FILTER, TokenFilter
from rayvec.model.rows import CachedRows, Rows
from rayvec.model.search import Queries, ranks_among, unit
from rayvec.model.trained import TrainedModel
from rayvec.recommend.histories import Cases
from rayvec.recommend.recall import recalls, verdict
from rayvec.recommend.recommender import Recommender, fading_mean
from rayvec.store.token_columns import positions
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.method.generator import draw
from rayvec_workers.records import INPUT, Array

_DECOYS = 1000


class Evaluator:
    """Scores one model. `rows` are its input vectors, if the caller holds them in some way."""

    def __init__(
        self, model: TrainedModel, rows: Rows | None = None, only: TokenFilter = NO_FILTER
    ) -> None:
        self.model, self.rows = model, rows or CachedRows(model.tables[INPUT])
        self.offered = only.offered(model.index())

    @functools.cached_property
    def recommender(self) -> Recommender:
        return Recommender.of(self.model)

    def score(
        self,
        questions: Questions,
        others: Mapping[str, Array] = {},
        limit: int | None = None,
        depths: Sequence[int] = (10,),
    ) -> Score:
        """Scores the model on some questions. With a `limit`, only so many first tokens take part.

        For sessions, `others` has the ranks of the targets under other methods, by their names.
        """
        if limit is not None and limit < 1:
            raise RayvecError(f"--restrict-vocab must be at least 1, not {shown(limit)}.")
        if isinstance(questions, NextItems):
            return self._sessions(questions, dict(others), limit, depths)
        if isinstance(questions, HeldEdges):
            count, auc = len(questions), float(self.link_scores(questions).mean())
            return Score(questions.file, "links", count, count, {"auc": auc})
        words = FoldedWords(self.model.tokens[: limit or WORD_LIMIT])
        vectors = WordVectors(words, self.model, self.rows, composes=limit is None)
        if isinstance(questions, Analogies):
            return score_analogies(vectors, questions, self.offered)
        if self.offered is not None:
            raise RayvecError(
                f"{questions.file} holds rated pairs, which have no answers to filter. "
                "Score it without --allow and --deny."
            )
        return score_similarity(vectors, questions)

    def _sessions(
        self,
        sessions: NextItems,
        others: dict[str, Array],
        limit: int | None,
        depths: Sequence[int],
    ) -> Score:
        tokens, ranks = self.model.tokens[:limit], dict[str, Array]()
        cases = sessions.cases(tokens, self.offered)
        if "recommend" in others:
            ranks["recommend"] = others.pop("recommend")
        elif self.model.run and limit is None:
            ranks["recommend"] = self.recommender.ranks(cases, max(depths))
        ranks |= {"cosine": _cosine_ranks(cases, self.rows, limit), **others}
        score = _next_items(tokens, self.model, self.rows, sessions, self.offered)
        return replace(score, recall=recalls(ranks, depths), verdict=verdict(ranks, depths[0]))

    def link_scores(self, held: HeldEdges) -> Array:
        """Returns, for each edge, the share of decoys that its source is less like than its target.

        Their mean is the AUC. The decoys are other edges' targets, so degree alone scores a half.
        A directed edge's target is taken by its output vector, as a user is not like its items.
        """
        sources, targets = np.divmod(held.edges, 2**32)
        if not held.directed:  # either end may be the source
            turned = draw(0, held.edges) % 2 == 0
            sources, targets = np.where(turned, [targets, sources], [sources, targets])
        firsts = unit(self.rows.take(sources))
        seconds = unit((self.model.tables[-1] if held.directed else self.rows).take(targets))
        true = (firsts * seconds).sum(axis=1, keepdims=True)
        return (firsts @ seconds[:_DECOYS].T < true).mean(axis=1)


def covers_any(tokens: pa.Array, questions: Questions) -> bool:
    """Whether the vocabulary has all that at least one of the questions needs."""
    if isinstance(questions, NextItems):
        cases = questions.cases(tokens)
        return bool(((cases.targets >= 0) & (cases.histories.lengths > 0)).any())
    words = FoldedWords(tokens[:WORD_LIMIT])
    if isinstance(questions, Analogies):
        ids = words.find([q for section in questions.sections.values() for q in section], 4)
    else:
        assert isinstance(questions, RatedPairs)
        ids = words.find(questions.pairs, 2)
    return bool((ids >= 0).all(axis=1).any())


def _cosine_ranks(cases: Cases, rows: Rows, limit: int | None) -> Array:
    """Returns each target's rank among the neighbours of its history's last known item, or of a
    basket's mean. The history's own items are left out, unless they may repeat."""
    histories = cases.histories
    vectors = unit(fading_mean(histories, rows, float(cases.unordered)))
    barred = slice(0 if histories.repeats else None)
    queries = Queries(
        vectors, histories.owners[barred], histories.items[barred], offered=histories.offered
    )
    ranks = np.full(len(cases), np.inf)
    if len(known := np.flatnonzero((histories.lengths > 0) & (cases.targets >= 0))):
        ranks[known] = ranks_among(rows, queries, cases.targets.clip(0), limit)[known]
    return ranks


def _next_items(
    tokens: pa.Array, model: TrainedModel, rows: Rows, steps: NextItems, offered: Array | None
) -> Score:
    """Scores how high a session's last item ranks among the neighbours of the item before it."""
    items = pa.concat_arrays([steps.previous, steps.last])
    previous, last = positions(items, tokens).astype(np.int64).reshape(2, -1)
    covered = (previous >= 0) & (last >= 0)
    metrics: dict[str, float | None] = dict.fromkeys(["hit_rate_at_1", "hit_rate_at_10", "mrr"])
    if covered.any():
        queries = Queries.barring(rows.take(previous[covered]), previous[covered], offered)
        ranks = ranks_among(rows, queries, last[covered], len(tokens))
        values: tuple[Array, ...] = (ranks <= 1, ranks <= 10, 1 / ranks)
        metrics = {name: float(np.mean(v)) for name, v in zip(metrics, values, strict=True)}
    unseen = int((covered & (np.maximum(previous, last) >= model.words)).sum())
    score = Score(steps.file, "sessions", len(covered), int(covered.sum()), metrics)
    return replace(score, unseen=unseen) if model.listed else score
