"""What recommendations must beat: the most popular items, and co-occurrence counts.

Two items up to three apart in a session count 1/distance. An item's counts are scaled to sum to 1.
They are counted forwards or both ways, and asked with the last item or with the fading history.
In a basket, which has no order, any two items count once, and the whole basket asks.
Where items may repeat, an item counts with itself too, and the history alone is a third baseline.
"""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from rayvec.corpus.holdout import NO_HOLDOUT, Holdout
from rayvec.corpus.prepare import Preparer
from rayvec.evaluation.questions import NextItems, Questions
from rayvec.input.sources import Source
from rayvec.model.filters import NO_FILTER, TokenFilter
from rayvec.model.tokens import TokenIndex
from rayvec.options.sections import InputOptions
from rayvec.recommend.histories import Cases
from rayvec.runtime import Runtime
from rayvec.runtime.in_process import InProcess
from rayvec.runtime.machine import available_memory
from rayvec.store.pieces import EncodedFile, Pieces
from rayvec.store.prepared import ENCODED, Corpus
from rayvec.store.ranking import FADE
from rayvec_workers.errors import warn
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location

_WEIGHTS = {1: 6.0, 2: 3.0, 3: 2.0}  # by distance; whole numbers, so that ties are exact
_PAIR_BYTES = 64  # in the driver, with the copies that adding and scaling make
CELLS_AT_ONCE = 2**22  # of scores at once


def baselines_of(
    files: Sequence[Questions],
    corpus: Corpus,
    holdout: Holdout,
    runtime: Runtime | None,
    only: TokenFilter = NO_FILTER,
) -> list[dict[str, Array]]:
    """Returns each baseline's ranks of the targets, for each file; nothing for one of words.

    Without a `runtime` to count co-occurrences on, popularity is the only baseline.
    """

    def of_sessions(sessions: NextItems) -> dict[str, Array]:
        offered = only.offered(TokenIndex(tokens := corpus.tokens(), corpus.options))
        return baseline_ranks(corpus, holdout, sessions.cases(tokens, offered), runtime)

    return [of_sessions(file) if isinstance(file, NextItems) else {} for file in files]


def baselines_from_input(
    files: Sequence[Questions], source: Source, options: InputOptions, only: TokenFilter
) -> list[dict[str, Array]]:
    """Does as `baselines_of` for `eval --train`, from an input of which even rare items are
    kept."""
    if not any(isinstance(file, NextItems) for file in files):
        return [{} for _ in files]
    options = replace(options, min_count=1, max_vocab=None, phrases=0)
    with (
        tempfile.TemporaryDirectory(prefix="rayvec-") as folder,
        contextlib.closing(InProcess()) as runtime,
    ):
        corpus = source.corpus
        corpus = corpus or Preparer(Location.of(folder), options.restored(), runtime).prepare(
            source
        )
        return baselines_of(files, corpus, NO_HOLDOUT, runtime, only)


def baseline_ranks(
    corpus: Corpus, holdout: Holdout, cases: Cases, runtime: Runtime | None
) -> dict[str, Array]:
    """Returns each baseline's ranks of the targets. Ties go to the more popular item."""
    counts, offered = holdout.trained_counts(corpus.counts), cases.histories.offered
    popular = _by_popularity(counts if offered is None else np.where(offered, counts, -1))
    popularity = {
        "popularity": _ranks(sparse.csr_array((len(cases), corpus.words)), cases, popular)
    }
    if cases.histories.repeats:
        popularity = _by_history(cases, popular) | popularity
    if runtime is None:
        return popularity
    asked, room = np.unique(cases.histories.items), available_memory() / 2
    after, before = (sparse.csr_array((len(asked), corpus.words)) for _ in range(2))
    shared = (corpus.folder / ENCODED, holdout, asked, corpus.words, cases[:0])
    for later, earlier in runtime.map(_count_pairs, corpus.files, *shared):
        after, before = after + later, before + earlier
        if (after.nnz + before.nnz) * _PAIR_BYTES > room:
            warn("Co-occurrence counts do not fit in memory. Score fewer sessions.")
            return popularity
    ways = {"forwards": after, "both ways": after + before}
    sources = {"last item": 0.0, "history": FADE}
    if cases.unordered:
        ways, sources = {"any order": after}, {"basket": 1.0}
    ranks = {}
    for way, pairs in ways.items():
        shares = sparse.diags_array(1 / pairs.sum(axis=1).clip(1)) @ pairs
        for source, fade in sources.items():
            ranks[f"counts: {way}, {source}"] = _ask(shares.tocsr(), asked, cases, fade, popular)
    return ranks | popularity


def _by_history(cases: Cases, popular: Array) -> dict[str, Array]:
    """Ranks the history's own items first: the most frequent ones, or else the latest."""
    histories, shape = cases.histories, (len(cases), len(popular))
    places = np.arange(len(histories.items))[::-1]
    pairs, firsts, counts = np.unique(
        (histories.owners << 32 | histories.items)[places], return_index=True, return_counts=True
    )
    cells, latest = (pairs >> 32, pairs & 0xFFFFFFFF), (places[firsts] + 1) / (len(places) + 1)
    ways = {"frequent": counts + latest * (not cases.unordered)}
    ways |= {} if cases.unordered else {"latest": latest}
    return {
        f"history: {way}": _ranks(sparse.csr_array((scores, cells), shape), cases, popular)
        for way, scores in ways.items()
    }


def _by_popularity(counts: Array) -> Array:
    """Returns each item's position when the items are ordered by falling count."""
    popular = np.empty(len(counts), np.int64)
    popular[np.argsort(-counts, kind="stable")] = np.arange(len(counts))
    return popular


def _count_pairs(
    file: EncodedFile, folder: Location, holdout: Holdout, asked: Array, words: int, kind: Cases
) -> list[Any]:
    """Returns what follows each of the asked items in one file, and what comes before it.

    Without an order, the first of these has all that shares a line with the item. Of
    `kind`, it only matters whether such cases have an order, and may repeat.
    """
    pieces = Pieces.read(folder, file)
    keep = pieces.tokens < words
    keep[holdout.places.get(file.name, [])] = False
    pieces = pieces.keeping(keep)
    items, lengths = pieces.tokens, np.diff(pieces.line_starts)
    lines, is_asked = np.repeat(np.arange(len(lengths)), lengths), np.isin(items, asked)
    sums = [sparse.csr_array((len(asked), words)) for _ in range(2)]
    if kind.unordered:
        baskets = sparse.csr_array(
            (np.ones(len(items)), (lines, items)), (len(lengths), words)
        ).sign()
        together = (baskets[:, asked].T @ baskets).tocoo()
        together.data[asked[together.coords[0]] == together.coords[1]] *= kind.histories.repeats
        return [together.tocsr(), sums[1]]
    for gap, weight in _WEIGHTS.items():
        counts = (items[:-gap] != items[gap:]) | kind.histories.repeats
        pairs = np.flatnonzero((lines[:-gap] == lines[gap:]) & counts)
        for side, (asking, other) in enumerate([(0, gap), (gap, 0)]):
            at = pairs[is_asked[pairs + asking]]
            cells = asked.searchsorted(items[at + asking]), items[at + other]
            sums[side] += sparse.csr_array((np.full(len(at), weight), cells), sums[side].shape)
    return sums


def _ask(shares: Any, asked: Array, cases: Cases, fade: float, popular: Array) -> Array:
    weights = sparse.csr_array((len(cases), len(asked)))
    for owners, items, values in cases.histories.fading(fade):
        weights += sparse.csr_array((values, (owners, asked.searchsorted(items))), weights.shape)
    cells = np.minimum((weights > 0) @ np.diff(shares.indptr).astype(float), len(popular))
    edges = [*np.flatnonzero(np.diff(np.cumsum(cells) // CELLS_AT_ONCE, prepend=-1)), len(cases)]
    parts = itertools.starmap(slice, itertools.pairwise(edges))
    return np.concatenate([_ranks(weights[part] @ shares, cases[part], popular) for part in parts])


def _ranks(scores: Any, cases: Cases, popular: Array) -> Array:
    """Returns each target's rank among the items that may come next. Scores that are left out are
    zero."""
    histories, targets = cases.histories, cases.targets.clip(0)
    # Scores are at most 1, so this makes the history's negative.
    barred = (
        np.full(len(histories.items), 0.0 if histories.repeats else -2.0),
        (histories.owners, histories.items),
    )
    scores = (scores + sparse.csr_array(barred, scores.shape)).tocoo()
    (owners, items), values = scores.coords, scores.data
    if histories.offered is not None:  # the others are the least popular, too
        values = np.where(histories.offered[items], values, -1)
    is_target, wanted = items == targets[owners], np.zeros(len(cases))
    wanted[owners[is_target]] = values[is_target]
    is_earlier, bar = popular[items] < popular[targets][owners], wanted[owners]

    def count(which: Array) -> Array:
        return np.bincount(owners[which], minlength=len(cases))

    ahead = count((values > bar) | ((values == bar) & is_earlier))
    ahead += (wanted == 0) * (popular[targets] - count(is_earlier))  # more popular, with no score
    return np.where(cases.targets >= 0, ahead + 1.0, np.inf)
