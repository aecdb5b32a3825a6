"""Scoring trials. Two thirds of the questions choose the best, and the rest give its score."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rayvec.readers.tokens import running_total
from rayvec.store.ranking import Ranking
from rayvec.tuning.links import HeldEdges
from rayvec.vectors.cached import CachedRows
from rayvec.vectors.evaluation import Score, evaluate
from rayvec.vectors.fitting import fit_ranking
from rayvec.vectors.questions import Analogies, NextItems, Questions, RatedPairs
from rayvec.vectors.recall import DEPTHS, steady_hits
from rayvec.vectors.recommending import Recommender
from rayvec.vectors.stored import Stored
from rayvec_workers.errors import RayvecError
from rayvec_workers.method.generator import permutation
from rayvec_workers.records import INPUT, Array

_LEAST_QUESTIONS = 9
_EARLY_CASES = 3000
_PARTS = 10  # of the cases, each with a score of its own, which tell a real lead from luck

Judged: TypeAlias = Questions | HeldEdges


class Verdict(NamedTuple):
    score: float
    parts: list[float]
    ranking: Ranking | None


@dataclass(frozen=True)
class Judge:
    choosing: list[Judged]
    unseen: list[Judged]

    @classmethod
    def of(cls, files: Sequence[Judged]) -> Judge:
        judge = cls([], [])
        for questions in files:
            if (count := _count(questions)) < _LEAST_QUESTIONS:
                raise RayvecError(
                    f"Tuning needs at least {_LEAST_QUESTIONS} cases, and {questions.file} has "
                    f"{count}. Give --eval a file with more; a few thousand do well."
                )
            chooses = permutation(0, count) % 3 > 0
            judge.choosing.append(_some(questions, chooses))
            name = f"{questions.file} (the third that did not choose)"
            judge.unseen.append(replace(_some(questions, ~chooses), file=name))
        return judge

    def score(self, model: Stored, counts: Array, early: bool) -> Verdict:
        """The mean over the files. The first file of sessions gives the ranking."""
        values, ranking, rows = list[list[float]](), None, CachedRows(model.tables[INPUT])
        for questions in self.choosing:
            if isinstance(questions, HeldEdges):
                values.append(_means(questions.scores(model)))
            elif isinstance(questions, NextItems):
                cases = questions.cases(model.tokens)
                cases = cases[:: -(-len(cases) // _EARLY_CASES) if early else 1]
                recommender = _recommender(model, counts, ranking)
                if ranking is None:
                    ranking, places = fit_ranking(recommender, cases)
                else:
                    places = recommender.places(cases, max(DEPTHS))
                values.append(_means(steady_hits(places)))
            else:
                numbers = np.arange(_count(questions)) % _PARTS
                parts = [_some(questions, numbers == it) for it in range(0 if early else _PARTS)]
                scores = (
                    evaluate(model, rows, it) if _count(it) else None for it in (questions, *parts)
                )
                values.append([(it and it.headline[1]) or 0.0 for it in scores])
        means = [np.mean(its) for its in zip(*values, strict=False)]
        return Verdict(float(means[0]), np.round(means[1:], 5).tolist(), ranking)

    def final_scores(
        self,
        model: Stored,
        counts: Array,
        ranking: Ranking | None,
        baselines: Sequence[dict[str, Array]],
    ) -> list[Score]:
        scores, rows = [], CachedRows(model.tables[INPUT])
        for questions, others in zip(self.unseen, baselines, strict=True):
            if isinstance(questions, HeldEdges):
                count, auc = _count(questions), float(questions.scores(model).mean())
                scores.append(Score(questions.file, "links", count, count, {"auc": auc}))
                continue
            if isinstance(questions, NextItems):
                cases = questions.cases(model.tokens)
                others = {
                    "recommend": _recommender(model, counts, ranking).places(cases, 10)
                } | others
            scores.append(evaluate(model, rows, questions, None, others))
        return scores


def digest_of(files: Sequence[Questions]) -> str:
    """Of their content, whatever they are named."""

    def content(questions: Questions) -> Any:
        if isinstance(questions, NextItems):
            return questions.items.to_pylist(), questions.starts.tolist()
        return replace(questions, file="")

    return hashlib.sha256(repr(list(map(content, files))).encode()).hexdigest()


def _recommender(model: Stored, counts: Array, ranking: Ranking | None) -> Recommender:
    own = Recommender.of(replace(model, ranking=lambda: None))
    return Recommender(own.tables, counts, own.model, ranking)


def _means(values: Array) -> list[float]:
    """The mean of all the cases' values, and then of each part's."""
    parts = (values[first::_PARTS] for first in range(_PARTS))
    return [float(it.mean()) if len(it) else 0.0 for it in (values, *parts)]


def _count(questions: Judged) -> int:
    if isinstance(questions, HeldEdges):
        return len(questions.edges)
    if isinstance(questions, Analogies):
        return sum(map(len, questions.sections.values()))
    return len(questions.last if isinstance(questions, NextItems) else questions.pairs)


def _some(questions: Any, which: Array) -> Any:
    if isinstance(questions, HeldEdges):
        return replace(questions, edges=questions.edges[which])
    if isinstance(questions, Analogies):
        flags = iter(which)
        kept = {name: [q for q in its if next(flags)] for name, its in questions.sections.items()}
        return Analogies(questions.file, {name: its for name, its in kept.items() if its})
    if isinstance(questions, RatedPairs):
        pairs, ratings = questions.pairs, questions.ratings
        return RatedPairs(
            questions.file,
            list(itertools.compress(pairs, which)),
            list(itertools.compress(ratings, which)),
        )
    lengths = np.diff(questions.starts)
    previous, last = questions.previous.filter(which), questions.last.filter(which)
    items = questions.items.filter(which.repeat(lengths))
    starts = running_total(lengths[which])
    return replace(questions, previous=previous, last=last, items=items, starts=starts)
