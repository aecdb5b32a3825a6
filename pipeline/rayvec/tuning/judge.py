"""Scoring trials. Two thirds of the questions choose the best, and the rest give its score."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rayvec.readers.tokens import running_total
from rayvec.store.ranking import Ranking
from rayvec.vectors.cached import CachedRows
from rayvec.vectors.evaluation import Score, evaluate
from rayvec.vectors.fitting import fit_ranking
from rayvec.vectors.questions import Analogies, NextItems, Questions, RatedPairs
from rayvec.vectors.recall import DEPTHS, steady_recall
from rayvec.vectors.recommending import Recommender
from rayvec.vectors.stored import Stored
from rayvec_workers.errors import RayvecError
from rayvec_workers.method.generator import permutation
from rayvec_workers.records import INPUT, Array

_LEAST_QUESTIONS = 9
_EARLY_CASES = 3000


@dataclass(frozen=True)
class Judge:
    choosing: list[Questions]
    unseen: list[Questions]

    @classmethod
    def of(cls, files: Sequence[Questions]) -> Judge:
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

    def score(self, model: Stored, counts: Array, early: bool) -> tuple[float, Ranking | None]:
        """The mean over the files, and the ranking that the first file of sessions gives."""
        values, ranking, rows = list[float](), None, CachedRows(model.tables[INPUT])
        for questions in self.choosing:
            if not isinstance(questions, NextItems):
                values.append(evaluate(model, rows, questions).headline[1] or 0.0)
                continue
            cases = questions.cases(model.tokens)
            cases = cases[:: -(-len(cases) // _EARLY_CASES) if early else 1]
            recommender = _recommender(model, counts, ranking)
            if ranking is None:
                ranking, places = fit_ranking(recommender, cases, max(DEPTHS))
            else:
                places = recommender.places(cases, max(DEPTHS))
            values.append(steady_recall(places))
        return float(np.mean(values)), ranking

    def final_scores(
        self,
        model: Stored,
        counts: Array,
        ranking: Ranking | None,
        baselines: Sequence[dict[str, Array]],
    ) -> list[Score]:
        scores, rows = [], CachedRows(model.tables[INPUT])
        for questions, others in zip(self.unseen, baselines, strict=True):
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


def _count(questions: Questions) -> int:
    if isinstance(questions, Analogies):
        return sum(map(len, questions.sections.values()))
    return len(questions.last if isinstance(questions, NextItems) else questions.pairs)


def _some(questions: Questions, which: Array) -> Questions:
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
    return NextItems(questions.file, previous, last, items, running_total(lengths[which]))
