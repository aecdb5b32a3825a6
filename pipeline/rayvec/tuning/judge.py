"""Scoring trials. Two thirds of the questions choose the best, and the rest give its score."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rayvec.corpus.holdout import NO_HOLDOUT, Holdout
from rayvec.evaluation.evaluator import Evaluator
from rayvec.evaluation.questions import HeldEdges, NextItems, Questions
from rayvec.evaluation.score import Score
from rayvec.model.trained import TrainedModel
from rayvec.recommend.fitting import fit_ranking
from rayvec.recommend.recall import DEPTHS, steady_hits
from rayvec.store.ranking import Ranking
from rayvec.training.scoring import without_held_out
from rayvec_workers.errors import RayvecError
from rayvec_workers.method.generator import permutation
from rayvec_workers.records import Array

_LEAST_QUESTIONS = 9
_EARLY_CASES = 3000
_PARTS = 10  # of the cases, each with a score of its own, which tell a real lead from luck


class Verdict(NamedTuple):
    """A trial's score, its scores on the tenths of the cases, and any ranking that was fitted."""

    score: float
    parts: list[float]
    ranking: Ranking | None


@dataclass(frozen=True)
class Judge:
    """Scores trials on the `choosing` cases, and the winner on the `unseen` ones."""

    choosing: list[Questions]
    unseen: list[Questions]
    holdout: Holdout  # what the trials do not train on

    @classmethod
    def of(cls, files: Sequence[Questions], holdout: Holdout = NO_HOLDOUT) -> Judge:
        judge = cls([], [], holdout)
        for questions in files:
            if (count := len(questions)) < _LEAST_QUESTIONS:
                raise RayvecError(
                    f"Tuning needs at least {_LEAST_QUESTIONS} cases, and {questions.file} has "
                    f"{count}. Give --eval a file with more; a few thousand do well."
                )
            chooses = permutation(0, count) % 3 > 0
            judge.choosing.append(questions.subset(chooses))
            name = f"{questions.file} (the third that did not choose)"
            judge.unseen.append(replace(questions.subset(~chooses), file=name))
        return judge

    def _evaluator(self, model: TrainedModel, ranking: Ranking | None) -> Evaluator:
        return Evaluator(
            without_held_out(model, self.holdout).with_details(ranking=lambda: ranking)
        )

    def score(self, model: TrainedModel, early: bool) -> Verdict:
        """Returns the mean over the files. The first file of sessions gives the ranking."""
        values, ranking, evaluator = list[list[float]](), None, self._evaluator(model, None)
        for questions in self.choosing:
            if isinstance(questions, HeldEdges):
                values.append(_means(evaluator.link_scores(questions)))
            elif isinstance(questions, NextItems):
                cases = questions.cases(model.tokens)
                cases = cases[:: -(-len(cases) // _EARLY_CASES) if early else 1]
                if ranking is None:
                    ranking, ranks = fit_ranking(evaluator.recommender, cases)
                else:
                    ranks = evaluator.recommender.ranked_by(ranking).ranks(cases, max(DEPTHS))
                values.append(_means(steady_hits(ranks)))
            else:
                numbers = np.arange(len(questions)) % _PARTS
                parts = [questions.subset(numbers == n) for n in range(0 if early else _PARTS)]
                scores = (
                    evaluator.score(q).headline[1] if len(q) else 0 for q in (questions, *parts)
                )
                values.append([score or 0.0 for score in scores])
        means = [np.mean(of_files) for of_files in zip(*values, strict=False)]
        return Verdict(float(means[0]), np.round(means[1:], 5).tolist(), ranking)

    def final_scores(
        self, model: TrainedModel, ranking: Ranking | None, baselines: Sequence[dict[str, Array]]
    ) -> list[Score]:
        return list(map(self._evaluator(model, ranking).score, self.unseen, baselines))


def digest_of(files: Sequence[Questions]) -> str:
    """Returns a digest of the files' content, whatever they are named."""

    def content(questions: Questions) -> Any:
        if isinstance(questions, NextItems):
            return questions.items.to_pylist(), questions.starts.tolist()
        return replace(questions, file="")

    return hashlib.sha256(repr(list(map(content, files))).encode()).hexdigest()


def _means(values: Array) -> list[float]:
    """Returns the mean of all the cases' values, and then of each part's."""
    parts = (values[first::_PARTS] for first in range(_PARTS))
    return [float(part.mean()) if len(part) else 0.0 for part in (values, *parts)]
