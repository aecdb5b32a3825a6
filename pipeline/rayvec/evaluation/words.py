"""Scores on analogies and on rated pairs. Words are matched without regard to case."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayvec.evaluation.questions import Analogies, RatedPairs
from rayvec.evaluation.score import Score
from rayvec.model.rows import Rows
from rayvec.model.search import Queries, nearest, unit
from rayvec.model.tokens import Lookup, TokenIndex
from rayvec.model.trained import TrainedModel
from rayvec_workers.records import Array

WORD_LIMIT = 300_000  # the most frequent words that take part by default, as in gensim


class FoldedWords:
    """Finds tokens without regard to case. The most frequent form stands for all."""

    def __init__(self, tokens: pa.Array) -> None:
        self.row_of: dict[str, int] = {}
        texts = list(map(str, tokens.to_pylist()))
        folded = (text.upper() for text in texts)
        self.is_lower_case = all(text == text.lower() for text in texts[:10_000])
        self.standing_for = np.array(
            [self.row_of.setdefault(word, row) for row, word in enumerate(folded)]
        )

    def find(self, questions: Sequence[Sequence[str]], width: int) -> Array:
        found = [[self.row_of.get(word.upper(), -1) for word in words] for words in questions]
        return np.array(found, np.int64).reshape(-1, width)

    def variants(self, ids: Array) -> tuple[Array, Array]:
        """Finds all spellings of these words. Returns, for each, an index into `ids` and its
        row."""
        order = np.argsort(self.standing_for, kind="stable")
        first, stop = (
            self.standing_for[order].searchsorted(ids, side) for side in ("left", "right")
        )
        owners = np.repeat(np.arange(len(ids)), stop - first)
        return owners, order[first[owners] + np.arange(len(owners)) - owners.searchsorted(owners)]


@dataclass(frozen=True)
class WordVectors:
    """Finds the vectors of questions' words."""

    words: FoldedWords
    model: TrainedModel
    rows: Rows
    composes: bool  # whether unseen words take part

    def find(self, questions: Sequence[Sequence[str]], width: int) -> tuple[Array, Array, Array]:
        """Returns, by question and word: its row or −1, whether it has a vector, and its unit
        vector."""
        ids, model = self.words.find(questions, width), self.model
        distinct, index = np.unique(ids[ids >= 0], return_inverse=True)
        vectors = np.zeros((*ids.shape, self.rows.dim), np.float32)
        vectors[ids >= 0] = unit(self.rows.take(distinct))[index]
        if self.composes and (ids < 0).any() and model.subwords:
            fold = str.lower if self.words.is_lower_case else str
            unseen = [fold(questions[row][column]) for row, column in np.argwhere(ids < 0)]
            ranks = {word: at for at, word in enumerate(dict.fromkeys(unseen))}
            values, _ = Lookup(TokenIndex(model.tokens), self.rows, model.subwords).of(list(ranks))
            vectors[ids < 0] = unit(values)[[ranks[word] for word in unseen]]
        return ids, (ids >= 0) | vectors.any(axis=2), vectors

    def unseen(self, ids: Array) -> int | None:
        """Returns how many of these covered questions have a word that was not seen."""
        if not (self.model.listed or (self.composes and self.model.subwords)):
            return None
        return int(((ids < 0) | (ids >= self.model.words)).any(axis=1).sum())


def score_analogies(asked: WordVectors, analogies: Analogies, offered: Array | None) -> Score:
    """Scores by 3CosAdd: the answer is the word nearest to b − a + c, other than those three."""
    names, words, rows = list(analogies.sections), asked.words, asked.rows
    section = np.repeat(np.arange(len(names)), [len(analogies.sections[name]) for name in names])
    found, known, vectors = asked.find([q for name in names for q in analogies.sections[name]], 4)
    covered = known.all(axis=1) & (found[:, 3] >= 0)  # an unseen word is never an answer
    ids, (a, b, c, _) = found[covered], vectors[covered].swapaxes(0, 1)
    owners, barred = words.variants(ids[:, :3].reshape(-1))
    queries = Queries(unit(b - a + c), owners // 3, barred, offered=offered)
    answers, cosines = nearest(rows, queries, 1, len(words.standing_for))
    correct = np.zeros(len(section), bool)
    correct[covered] = (words.standing_for[answers[:, 0]] == ids[:, 3]) & (cosines[:, 0] > -np.inf)

    def score(name: str, chosen: Array, parts: Sequence[Score] = ()) -> Score:
        known = int(covered[chosen].sum())
        accuracy = int(correct[chosen].sum()) / known if known else None
        metrics, unseen = {"accuracy": accuracy}, asked.unseen(found[chosen & covered])
        return Score(name, "analogy", int(chosen.sum()), known, metrics, list(parts), unseen=unseen)

    parts = [score(name, section == number) for number, name in enumerate(names)]
    syntactic = np.array([name.startswith("gram") for name in names], bool)[section]
    if syntactic.any() and not syntactic.all():
        parts += [score("semantic", ~syntactic), score("syntactic", syntactic)]
    return score(analogies.file, np.ones(len(section), bool), parts if len(parts) > 1 else [])


def _ranked(values: Array) -> Array:
    """Returns the values' ranks. Tied values share the mean of theirs."""
    _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[index]


def _correlation(x: Array, y: Array) -> float | None:
    return float(np.corrcoef(x, y)[0, 1]) if len(x) > 1 and np.ptp(x) and np.ptp(y) else None


def score_similarity(asked: WordVectors, rated: RatedPairs) -> Score:
    ids, known, vectors = asked.find(rated.pairs, 2)
    covered = known.all(axis=1)
    first, second = vectors[covered].swapaxes(0, 1)
    cosines, ratings = (first * second).sum(axis=1), np.array(rated.ratings)[covered]
    metrics = {
        "spearman": _correlation(_ranked(cosines), _ranked(ratings)),
        "pearson": _correlation(cosines, ratings),
    }
    unseen = asked.unseen(ids[covered])
    return Score(rated.file, "similarity", len(ids), int(covered.sum()), metrics, unseen=unseen)
