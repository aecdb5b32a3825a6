"""Exact nearest neighbours by cosine or by inner product, in one scan for any number of queries."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from rayvec.model.rows import ChosenRows, Rows
from rayvec_workers.records import Array
from rayvec_workers.threads import Threads, one_blas_thread

SCORES_AT_ONCE = 2**21  # that a thread computes at once: few enough to stay in the cache
ROWS_AT_ONCE = 2**13
_GROUP = 32  # scores, of which only the largest is looked at unless it may be an answer
_MANY_QUERIES = 64  # repay a copy of the rows that a filter leaves
_PENALTIES = np.array([-np.inf, 0], np.float32)  # by whether a row is offered


def unit(vectors: Array) -> Array:
    """Scales vectors to length 1. A zero vector stays zero."""
    lengths = np.sqrt(np.einsum("...i,...i", vectors, vectors, dtype=np.float64))[..., None]
    return (vectors * (1 / np.where(lengths > 1e-30, lengths, 1)).astype(np.float32)).astype(
        np.float32, copy=False
    )


@dataclass(frozen=True)
class Queries:
    """Vectors, and the pairs (query, row) that must not be an answer, or else get a bonus."""

    vectors: Array
    barred_queries: Array
    barred_rows: Array
    by_cosine: bool = True  # they are then unit vectors; otherwise, rows score as they are
    bonuses: Array | None = None  # if given, these are added to those pairs' scores
    offered: Array | None = None  # if given, for each row, whether it may be an answer at all

    @classmethod
    def barring(cls, vectors: Array, rows: Array, offered: Array | None = None) -> Queries:
        """Makes cosine queries, of which number i may not be answered by rows[i], one row or
        several."""
        rows = rows.reshape(len(vectors), -1)
        owners = np.repeat(np.arange(len(rows)), rows.shape[1])
        return cls(unit(vectors), owners, rows.reshape(-1), offered=offered)

    def among(self, ids: Array) -> Queries:
        """Returns these queries for a table of only the offered rows, which have these ids."""
        assert self.offered is not None
        kept = self.offered[self.barred_rows]
        pairs = self.barred_queries[kept], ids.searchsorted(self.barred_rows[kept])
        bonuses = None if self.bonuses is None else self.bonuses[kept]
        return Queries(self.vectors, *pairs, self.by_cosine, bonuses)


@contextlib.contextmanager
def _threads(queries: Queries) -> Iterator[Threads]:
    """Gives many queries our own threads, in place of BLAS's, which share only the product."""
    if len(queries.vectors) * ROWS_AT_ONCE <= SCORES_AT_ONCE:
        yield Threads(1)
        return
    with one_blas_thread() as count:
        yield Threads(count)


def _candidates(rows: Rows, limit: int | None, by_cosine: bool) -> Iterator[tuple[int, Array]]:
    """Yields the first `limit` rows, in parts: (the first row's number, the part)."""
    start, stop = 0, min(rows.count, limit or rows.count)
    for block in rows.blocks():
        for at in range(0, min(len(block), stop - start), ROWS_AT_ONCE):
            part = block[at : min(at + ROWS_AT_ONCE, stop - start)]
            yield start + at, unit(part) if by_cosine else part
        start += len(block)
        if start >= stop:
            return


def _scan(
    rows: Rows, queries: Queries, limit: int | None, visit: Callable[[slice, int, Array], None]
) -> None:
    """Calls visit(some queries, the first of some rows, their cosines).

    A query meets the rows in order, and is never in two calls at once.
    """

    def tile(first: int, candidates: Array, pairs: Array, some: slice) -> None:
        scores, who = queries.vectors[some] @ candidates.T, queries.barred_queries[pairs]
        pairs = pairs[(who >= some.start) & (who < some.stop)]
        cells = queries.barred_queries[pairs] - some.start, queries.barred_rows[pairs] - first
        scores[cells] += -np.inf if queries.bonuses is None else queries.bonuses[pairs]
        if queries.offered is not None:
            scores += _PENALTIES.take(queries.offered[first : first + len(candidates)])
        visit(some, first, scores)

    with _threads(queries) as threads:
        for first, candidates in _candidates(rows, limit, queries.by_cosine):
            here = (queries.barred_rows >= first) & (queries.barred_rows < first + len(candidates))
            step = SCORES_AT_ONCE // len(candidates)
            parts = (slice(low, low + step) for low in range(0, len(queries.vectors), step))
            threads.map(functools.partial(tile, first, candidates, np.flatnonzero(here)), parts)


def nearest(
    rows: Rows, queries: Queries, count: int, limit: int | None = None
) -> tuple[Array, Array]:
    """Returns each query's best rows among the first `limit`, and their cosines; −inf pads a short
    list."""
    if queries.offered is not None and len(queries.vectors) >= _MANY_QUERIES:
        chosen = np.flatnonzero(queries.offered[:limit])
        if len(chosen) >= count:
            ids, cosines = nearest(ChosenRows(rows, chosen), queries.among(chosen), count)
            return chosen[ids], cosines
    count = min(count, rows.count)
    ids = np.zeros((len(queries.vectors), count), np.int64)
    cosines = np.full(ids.shape, -np.inf, np.float32)

    def keep_best(some: slice, first: int, scores: Array) -> None:
        # Soon nearly no score beats a query's worst answer so far, and only those few are sorted.
        who, columns, values = _better(scores, cosines[some, -1], count)
        who += some.start
        both_ids, both = np.hstack([ids[who], columns + first]), np.hstack([cosines[who], values])
        order = np.argsort(-both, axis=1, kind="stable")[:, :count]
        ids[who] = np.take_along_axis(both_ids, order, axis=1)
        cosines[who] = np.take_along_axis(both, order, axis=1)

    _scan(rows, queries, limit, keep_best)
    return ids, cosines


def _better(scores: Array, floors: Array, count: int) -> tuple[Array, Array, Array]:
    """Returns the queries with a score above their floor; and for each, a line of the columns of
    such scores and one of their values, padded with −inf. The lines hold its best `count` at
    least."""
    # Group g has the columns g, g + groups and so on, so that its peak is a maximum of long lines.
    width = scores.shape[1]
    depth = math.gcd(width, _GROUP) if width > _GROUP**2 else 1
    grouped = scores.reshape(len(scores), depth, groups := width // depth)
    peaks, floors = grouped.max(axis=1) if depth > 1 else scores, floors[:, None]
    if count < groups and np.count_nonzero(peaks > floors) > 2 * count * len(scores):
        least = np.partition(peaks, -count)[:, -count, None]  # `count` scores are this high
        floors = np.maximum(floors, np.nextafter(least, -np.inf))
    queries, hot = np.divmod(np.flatnonzero(peaks > floors), groups)
    at, layers = np.nonzero(grouped[queries, :, hot] > floors[queries])
    queries, columns = np.divmod(np.sort(queries[at] * width + layers * groups + hot[at]), width)
    firsts = np.flatnonzero(np.diff(queries, prepend=-1))
    lines = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(queries)))
    places = np.arange(len(queries)) - firsts[lines]
    shape = (len(firsts), places.max(initial=0) + 1)
    listed, values = np.zeros(shape, np.int64), np.full(shape, -np.inf, np.float32)
    listed[lines, places], values[lines, places] = columns, scores[queries, columns]
    return queries[firsts], listed, values


def all_scores(rows: Rows, queries: Queries) -> Array:
    """Returns a line for each query, with every row's score."""
    whole = np.empty((len(queries.vectors), rows.count), np.float32)

    def keep(some: slice, first: int, scores: Array) -> None:
        whole[some, first : first + scores.shape[1]] = scores

    _scan(rows, queries, None, keep)
    return whole


def ranks_among(rows: Rows, queries: Queries, targets: Array, limit: int | None = None) -> Array:
    """Returns the rank, from 1, of row targets[i] among query i's neighbours. It loses ties. One
    that is not offered has none, which is infinity."""
    own, barred = rows.take(targets), (queries.barred_queries, queries.barred_rows)
    wanted = np.einsum("ij,ij->i", queries.vectors, unit(own) if queries.by_cosine else own)
    bonuses = np.full(len(barred[0]), -np.inf) if queries.bonuses is None else queries.bonuses
    is_other = barred[1] != targets[barred[0]]
    if queries.bonuses is not None:
        wanted[barred[0][~is_other]] += bonuses[~is_other]
    others = replace(
        queries,
        barred_queries=np.append(barred[0][is_other], np.arange(len(targets))),
        barred_rows=np.append(barred[1][is_other], targets),
        bonuses=np.append(bonuses[is_other], np.full(len(targets), -np.inf)),
    )
    places = np.ones(len(targets), np.int64)

    def count_better(some: slice, _: int, scores: Array) -> None:
        places[some] += np.count_nonzero(scores >= wanted[some, None], axis=1)

    _scan(rows, others, limit, count_better)
    return places if queries.offered is None else np.where(queries.offered[targets], places, np.inf)
