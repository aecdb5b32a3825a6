"""Scores. Words are matched without regard to case, and coverage always stands beside a score."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from rayvec.store.token_columns import positions
from rayvec.vectors.histories import Cases
from rayvec.vectors.lookup import Lookup
from rayvec.vectors.questions import Analogies, NextItems, Questions, RatedPairs
from rayvec.vectors.recall import Recall, recalls, verdict
from rayvec.vectors.recommending import fading_mean
from rayvec.vectors.search import Queries, nearest, ranks, unit
from rayvec.vectors.stored import Rows, Stored
from rayvec.vectors.tokens import TokenIndex
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array

WORD_LIMIT = 300_000  # the most frequent words that take part by default, as in gensim


@dataclass(frozen=True)
class Score:
    """The result on one file or section. Metrics are None where nothing was covered."""

    name: str
    kind: str
    questions: int
    covered: int
    metrics: dict[str, float | None]
    sections: list[Score] = field(default_factory=list)
    recall: list[Recall] = field(default_factory=list)  # of sessions: over all, covered or not
    verdict: str | None = None  # if a baseline wins
    unseen: int | None = None  # of the covered, those that needed subwords or attributes

    @property
    def headline(self) -> tuple[str, float | None]:
        """The one figure that says most, and its name."""
        for first in self.recall[:1]:
            return f"recall@{first.k} of {first.method}", first.recall
        return next(iter(self.metrics.items()))

    def lines(self) -> list[str]:
        """The score, and below it its details."""
        details = [*self.sections, *self.recall, *filter(None, [self.verdict])]
        return [str(self), *(f"  {detail}" for detail in details)]

    @property
    def figures(self) -> str:
        """For sessions, the recall comes first: the others pass over cases with unknown items."""
        figures = ", ".join(f"{name} {shown_metric(name, it)}" for name, it in self.metrics.items())
        if not self.recall:
            return figures
        name, value = self.headline
        return f"{name} {shown_metric(name, value)} of all cases; by cosine, {figures}"

    def __str__(self) -> str:
        share = self.covered / max(1, self.questions)
        unseen = f", {self.unseen:,} of them with unseen tokens" if self.unseen else ""
        return (
            f"{os.path.basename(self.name)}: {self.figures} "
            f"(coverage {share:.1%}: {self.covered:,} of {self.questions:,}{unseen})"
        )


def shown_metric(name: str, value: float | None) -> str:
    is_share = name.startswith(("accuracy", "hit_rate", "recall"))
    return "n/a" if value is None else format(value, ".1%" if is_share else ".3f")


def evaluate(
    model: Stored,
    rows: Rows,
    questions: Questions,
    limit: int | None = None,
    others: Mapping[str, Array] = {},
    depths: Sequence[int] = (10,),
) -> Score:
    """Scores the rows on the questions. With a `limit`, only so many first tokens take part.

    For sessions, `others` has the places of the targets under other methods than the cosine.
    """
    if limit is not None and limit < 1:
        raise RayvecError(f"--restrict-vocab must be at least 1, not {shown(limit)}.")
    tokens = model.tokens
    if isinstance(questions, NextItems):
        cosine = _cosine_places(questions.cases(tokens[:limit]), rows, limit)
        own = {name: it for name, it in others.items() if name == "recommend"}
        places = {**own, "cosine": cosine, **others}
        score = _next_items(tokens[:limit], model, rows, questions)
        return replace(score, recall=recalls(places, depths), verdict=verdict(places, depths[0]))
    words = _Folded(tokens[: limit or WORD_LIMIT])
    asked = _Asked(words, model, rows, composes=limit is None)
    if isinstance(questions, Analogies):
        return _analogies(asked, questions)
    return _similarity(asked, questions)


def covers_any(tokens: pa.Array, questions: Questions) -> bool:
    """Whether the vocabulary has all that at least one of the questions needs."""
    if isinstance(questions, NextItems):
        cases = questions.cases(tokens)
        return bool(((cases.targets >= 0) & (cases.histories.lengths > 0)).any())
    words = _Folded(tokens[:WORD_LIMIT])
    if isinstance(questions, Analogies):
        ids = words.find([it for section in questions.sections.values() for it in section], 4)
    else:
        ids = words.find(questions.pairs, 2)
    return bool((ids >= 0).all(axis=1).any())


class _Folded:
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
        """Every row that each of these rows stands for: (index into ids, row)."""
        order = np.argsort(self.standing_for, kind="stable")
        first, stop = (
            self.standing_for[order].searchsorted(ids, side) for side in ("left", "right")
        )
        owners = np.repeat(np.arange(len(ids)), stop - first)
        return owners, order[first[owners] + np.arange(len(owners)) - owners.searchsorted(owners)]


@dataclass(frozen=True)
class _Asked:
    """Finds the vectors of questions' words."""

    words: _Folded
    model: Stored
    rows: Rows
    composes: bool  # whether unseen words take part

    def find(self, questions: Sequence[Sequence[str]], width: int) -> tuple[Array, Array, Array]:
        """By question and word: its row or −1, whether it has a vector, and that at length 1."""
        ids, model = self.words.find(questions, width), self.model
        distinct, index = np.unique(ids[ids >= 0], return_inverse=True)
        vectors = np.zeros((*ids.shape, self.rows.dim), np.float32)
        vectors[ids >= 0] = unit(self.rows.take(distinct))[index]
        if self.composes and (ids < 0).any() and model.subwords():
            fold = str.lower if self.words.is_lower_case else str
            unseen = [fold(questions[row][column]) for row, column in np.argwhere(ids < 0)]
            places = {word: at for at, word in enumerate(dict.fromkeys(unseen))}
            values, _ = Lookup(TokenIndex(model.tokens), self.rows, model.subwords).of(list(places))
            vectors[ids < 0] = unit(values)[[places[word] for word in unseen]]
        return ids, (ids >= 0) | vectors.any(axis=2), vectors

    def unseen(self, ids: Array) -> int | None:
        """How many of these covered questions have a word that was not seen."""
        if not (self.model.listed or (self.composes and self.model.subwords())):
            return None
        return int(((ids < 0) | (ids >= self.model.words)).any(axis=1).sum())


def _analogies(asked: _Asked, analogies: Analogies) -> Score:
    """3CosAdd: the answer is the word nearest to b − a + c, other than those three."""
    names, words, rows = list(analogies.sections), asked.words, asked.rows
    section = np.repeat(np.arange(len(names)), [len(analogies.sections[name]) for name in names])
    found, known, vectors = asked.find([it for name in names for it in analogies.sections[name]], 4)
    covered = known.all(axis=1) & (found[:, 3] >= 0)  # an unseen word is never an answer
    ids, (a, b, c, _) = found[covered], vectors[covered].swapaxes(0, 1)
    owners, barred = words.variants(ids[:, :3].reshape(-1))
    queries = Queries(unit(b - a + c), owners // 3, barred)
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
    """The values' ranks. Tied values share the mean of theirs."""
    _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[index]


def _correlation(x: Array, y: Array) -> float | None:
    return float(np.corrcoef(x, y)[0, 1]) if len(x) > 1 and np.ptp(x) and np.ptp(y) else None


def _similarity(asked: _Asked, rated: RatedPairs) -> Score:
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


def _cosine_places(cases: Cases, rows: Rows, limit: int | None) -> Array:
    """Among the neighbours of the history's last known item, or of a basket's mean. The history's
    own items are left out."""
    histories = cases.histories
    vectors = unit(fading_mean(histories, rows, float(cases.unordered)))
    queries = Queries(vectors, histories.owners, histories.items)
    places = np.full(len(cases), np.inf)
    if len(known := np.flatnonzero((histories.lengths > 0) & (cases.targets >= 0))):
        places[known] = ranks(rows, queries, cases.targets.clip(0), limit)[known]
    return places


def _next_items(tokens: pa.Array, model: Stored, rows: Rows, steps: NextItems) -> Score:
    """How high a session's last item ranks among the neighbours of the item before it."""
    items = pa.concat_arrays([steps.previous, steps.last])
    previous, last = positions(items, tokens).astype(np.int64).reshape(2, -1)
    covered = (previous >= 0) & (last >= 0)
    metrics: dict[str, float | None] = dict.fromkeys(["hit_rate_at_1", "hit_rate_at_10", "mrr"])
    if covered.any():
        queries = Queries.barring(rows.take(previous[covered]), previous[covered])
        places = ranks(rows, queries, last[covered], len(tokens))
        values: tuple[Array, ...] = (places <= 1, places <= 10, 1 / places)
        metrics = {name: float(np.mean(v)) for name, v in zip(metrics, values, strict=True)}
    unseen = int((covered & (np.maximum(previous, last) >= model.words)).sum())
    score = Score(steps.file, "sessions", len(covered), int(covered.sum()), metrics)
    return replace(score, unseen=unseen) if model.listed else score
