"""Fitting a ranking's weights on cases that the model was not trained on."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rayvec.recommend.histories import Cases, Histories
from rayvec.recommend.recall import DEPTHS, clearly_better, steady_hits
from rayvec.recommend.recommender import ItemRows, Recommender, fading_mean
from rayvec.store.ranking import Ranking
from rayvec_workers.records import Array
from rayvec_workers.rows import blocks

_POOL = 100  # candidates for a case: the model's own best. Only the top of a ranking matters.
_LEAST_CASES, _MOST_CASES = 50, 5000
_PRIOR = 2.0  # times the squared distance from the model's own weights, beside the summed loss
_LAST_SHARES = (0.5, 1.0, 0.0)  # tried under hierarchical softmax
_REPEATS = [(bonus, 1, 0, 0, last) for bonus in (1, -2, 4) for last in (0, -8)]  # and these
_OWN_POOL = 50  # more candidates, from the history itself


def fit_ranking(
    recommender: Recommender, cases: Cases, inherited: Ranking | None = None
) -> tuple[Ranking, Array]:
    """Returns the ranking to use, and each case's rank under weights that were fitted without it.

    Each half of the cases is ranked by the other half's weights, and the fit is their mean. It
    replaces an `inherited` ranking if it is clearly better, and the model's own unless it is
    clearly worse.
    """
    unfitted, standing, depth = (
        recommender.ranked_by(None),
        recommender.ranked_by(inherited),
        max(DEPTHS),
    )
    before = standing.ranks(cases, depth)
    if len(cases) < _LEAST_CASES:
        return standing.ranking, before
    fit = (_tree_fitter if unfitted.model.loss == "hs" else _blend_fitter)(
        unfitted, cases[:_MOST_CASES]
    )
    rankings, ranks = [fit(half) for half in (0, 1)], np.empty(len(cases))
    for half, ranking in enumerate(reversed(rankings)):
        ranks[half::2] = unfitted.ranked_by(ranking).ranks(cases[half::2], depth)
    if not clearly_better(ranks, before) if inherited else clearly_better(before, ranks):
        return standing.ranking, before
    return unfitted.ranking.with_weights(
        np.mean([candidate.weights for candidate in rankings], axis=0)
    ), ranks


def _tree_fitter(unfitted: Recommender, cases: Cases) -> Callable[[int], Ranking]:
    shares = (0.0,) if unfitted.model.is_unordered else _LAST_SHARES
    repeats = _REPEATS if cases.histories.repeats else [()]
    rankings = [
        unfitted.ranking.with_weights([last, 0, 0, 0, 1 - last, 0, 0, 0, 0, *repeat])
        for last, repeat in itertools.product(shares, repeats)
    ]
    ranks = {
        candidate: unfitted.ranked_by(candidate).ranks(cases, max(DEPTHS)) for candidate in rankings
    }
    return lambda half: max(
        rankings, key=lambda candidate: steady_hits(ranks[candidate][half::2]).sum()
    )


def _blend_fitter(unfitted: Recommender, cases: Cases) -> Callable[[int], Ranking]:
    """Returns a function that fits the weights on one half of the cases, by a softmax over each
    case's candidates whose features are the terms of the score."""
    pool, scores = _candidates(unfitted, cases.histories)
    ranks = cases.ranks(pool, scores)
    usable = np.flatnonzero(np.isfinite(ranks) & (cases.histories.lengths > 0))
    features, barred = _features(unfitted, cases[usable], pool[usable]), scores[usable] == -np.inf
    answers, prior = ranks[usable].astype(np.int64) - 1, np.array(unfitted.ranking.weights)

    def fit(half: int) -> Ranking:
        mine = usable % 2 == half
        weights = _softmax_weights(features[mine], barred[mine], answers[mine], prior)
        return unfitted.ranking.with_weights(weights)

    return fit


def _candidates(unfitted: Recommender, histories: Histories) -> tuple[Array, Array]:
    """Returns the best items of each history, and their scores. If its own items may repeat, the
    latest and most frequent of those are added."""
    size, others = min(_POOL, len(unfitted.counts)), replace(histories, repeats=False)
    pool, scores = unfitted.without_listed().best(others, size)
    if not histories.repeats:
        return pool, scores
    owners, items, terms = histories.own_items(unfitted.ranking.fade)
    order = np.lexsort([-terms[:, 1] - terms[:, 3], owners])
    places = np.arange(len(owners)) - owners.searchsorted(owners)
    own = np.full((len(histories), _OWN_POOL), -1)
    own[owners[places < _OWN_POOL], places[places < _OWN_POOL]] = items[order][places < _OWN_POOL]
    return np.hstack([pool, own.clip(0)]), np.hstack([scores, np.where(own < 0, -np.inf, 0)])


def _features(unfitted: Recommender, cases: Cases, pool: Array) -> Array:
    """Returns the terms of the score, by case, candidate and weight."""
    items, dim = ItemRows(unfitted.tables[::-1], unfitted.counts), unfitted.tables[0].dim
    distinct = np.unique(pool)
    rows, features = items.take(distinct), np.zeros((*pool.shape, len(unfitted.ranking.weights)))
    means = np.stack(
        [fading_mean(cases.histories, items, fade) for fade in (0.0, unfitted.ranking.fade)], 2
    )
    # A set has no last item, so its weights stay zero.
    means[..., 0] *= not unfitted.model.is_unordered
    for some in blocks(len(pool), pool.shape[1] * items.dim):
        candidates = rows[distinct.searchsorted(pool[some])]
        item_u, item_v = candidates[..., :dim], candidates[..., dim : 2 * dim]
        u, v = means[some, :dim], means[some, dim : 2 * dim]
        for term, products in enumerate((item_u @ v, item_v @ u, item_v @ v, item_u @ u)):
            features[some, :, term:8:4] = products
        features[some, :, 8] = candidates[..., 2 * dim]
    if cases.histories.repeats and len(pool):
        owners, own, terms = cases.histories.own_items(unfitted.ranking.fade)
        pairs, asked = owners << 32 | own, np.arange(len(pool))[:, None] << 32 | pool
        at = pairs.searchsorted(asked).clip(max=len(pairs) - 1)
        features[..., 9:] = terms[at] * (pairs[at] == asked)[..., None]
    return features


def _softmax_weights(features: Array, barred: Array, answers: Array, prior: Array) -> Array:
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    right = np.arange(len(answers)), answers
    wanted = features[right].sum(axis=0)

    def loss(weights: Array) -> tuple[float, Array]:
        logs, away = log_softmax(np.where(barred, -np.inf, features @ weights), 1), weights - prior
        expected = np.tensordot(np.exp(logs), features)
        return _PRIOR * away @ away - logs[right].sum(), 2 * _PRIOR * away + expected - wanted

    return minimize(loss, prior, jac=True, method="BFGS", tol=1e-3).x if len(answers) else prior
