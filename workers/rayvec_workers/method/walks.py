"""Random walks on a graph, as DeepWalk and node2vec draw them.

A walk that came from t to v goes on to x in proportion to weight(v, x) · α, where α is 1/p if x is
t, 1 if t has an edge to x, and 1/q otherwise. Steps are drawn by rejection, so nothing is stored
for a pair of edges. Each walk has a key of its own, and is the same whichever task draws it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from rayvec_workers.compiled import compiled, inlined
from rayvec_workers.method.examples import draw_one
from rayvec_workers.records import Array

_LANES = 64  # walks that take their steps in turn, so that their cache misses overlap
_LEAST_TRIES = 32


class Graph(NamedTuple):
    """Node v's edges are entries starts[v] to starts[v + 1], by rising target."""

    starts: Array  # int64
    targets: Array  # int32
    totals: Array  # float64: the weights, summed within each node; empty if there are none


@compiled
def count_edges(ends: Array, weights: Array, directed: bool, degrees: Array) -> None:
    """Adds some edges to each node's number of them. Edge i is ends[2i] to ends[2i + 1]."""
    for i in range(len(ends) // 2):
        if not len(weights) or weights[i] > 0:
            source, target = ends[2 * i], ends[2 * i + 1]
            degrees[source] += 1
            degrees[target] += not directed and source != target


@compiled
def place_edges(ends: Array, weights: Array, directed: bool, graph: Graph) -> None:
    """Enters the edges that `count_edges` counted. starts[v] falls from v's end to its start."""
    starts, targets, totals = graph
    for i in range(len(ends) // 2):
        if not len(weights) or weights[i] > 0:
            for side in range(1 if directed or ends[2 * i] == ends[2 * i + 1] else 2):
                source = ends[2 * i + side]
                starts[source] -= 1
                targets[starts[source]] = ends[2 * i + 1 - side]
                if len(weights):
                    totals[starts[source]] = weights[i]


@compiled
def merge_edges(graph: Graph, directed: bool) -> int:
    """Sorts each node's edges, joins repeated ones and sums the weights. Returns the repeats."""
    starts, targets, totals = graph
    kept = repeats = 0
    for node in range(len(starts) - 1):
        begin, end = starts[node], starts[node + 1]
        starts[node] = kept
        if not len(totals):
            targets[begin:end].sort()
        elif begin < end:
            order = begin + np.argsort(targets[begin:end])
            targets[begin:end] = targets[order]
            # Scaled first, as finite weights may have no finite sum.
            totals[begin:end] = np.cumsum(totals[order] / totals[begin:end].max())
        for at in range(begin, end):
            if kept > starts[node] and targets[kept - 1] == targets[at]:
                repeats += directed or node <= targets[at]
            else:
                targets[kept] = targets[at]
                kept += 1
            if len(totals):
                totals[kept - 1] = totals[at]
    starts[-1] = kept
    return repeats


@inlined
def _uniform(key: int, counter: int) -> float:
    return float(draw_one(key, counter) >> np.uint64(11)) * 2.0**-53


@inlined
def _first_above(values: Array, begin: int, end: int, value: float) -> int:
    """Returns the first of these rising entries that exceeds the value, or else the last."""
    at, left = begin, end - begin
    while left > 1:
        half = left >> 1
        at += half * (values[np.uint64(at + half - 1)] <= value)
        left -= half
    return at


@inlined
def _sum_before(totals: Array, begin: int, at: int) -> float:
    """Returns the weight of a node's edges before entry `at`. Its first is `begin`."""
    return float(at - begin) if not len(totals) or at == begin else totals[at - 1]


@inlined
def _by_weight(totals: Array, begin: int, end: int, chance: float) -> int:
    """Returns one of these entries in proportion to its weight, given a uniform number below 1."""
    at = min(begin + int(chance * (end - begin)), end - 1)
    if len(totals):
        at = _first_above(totals, begin, end, chance * totals[end - 1])
    return at


@inlined
def _by_rejection(graph: Graph, before: int, node: int, key: int, back: float, away: float) -> int:
    """node2vec's step from `node`, with α = `back` for a return, and `away` for a far node.

    It gives −1 once `_by_weighing` would cost no more, as under an extreme p or q.
    """
    starts, targets, totals = graph
    begin, end, bound = starts[node], starts[node + 1], max(1.0, away)
    # What a return has above the others' bound is drawn apart, so that it does not raise the bound.
    usual, extra = bound * (totals[end - 1] if len(totals) else end - begin), 0.0
    if back > bound:
        at = _first_above(targets, begin, end, before - 1)
        weight = _sum_before(totals, begin, at + 1) - _sum_before(totals, begin, at)
        extra = (back - bound) * weight * (targets[at] == before)
    chosen, attempt = -1, 0
    while chosen < 0 and (
        attempt < _LEAST_TRIES or attempt < min(end - begin, starts[before + 1] - starts[before])
    ):
        attempt += 1
        chance = _uniform(key, 2 * attempt) * (1 + extra / usual)
        height, target = _uniform(key, 2 * attempt + 1) * bound, before
        if chance < 1:
            target = targets[_by_weight(totals, begin, end, chance)]
        bias = back if target == before else min(1.0, away)
        if target != before and height >= bias:
            at = _first_above(targets, starts[before], starts[before + 1], target - 1)
            bias = 1.0 if targets[at] == target else away
        chosen = target if height < bias else -1
    return chosen


@compiled
def _by_weighing(graph: Graph, before: int, node: int, key: int, back: float, away: float) -> int:
    """Returns the same step, from the exact chances. Its cost follows the lesser of two degrees.

    The node's edges that lead back or near part the others into stretches that all have α = `away`.
    """
    starts, targets, totals = graph
    begin, end = starts[node], starts[node + 1]
    fewer, more = (
        (node, before) if end - begin < starts[before + 1] - starts[before] else (before, node)
    )
    near, count = np.empty(starts[fewer + 1] - starts[fewer] + 2, np.int64), 0
    for at in range(starts[fewer], starts[fewer + 1]):
        other = _first_above(targets, starts[more], starts[more + 1], targets[at] - 1)
        if targets[other] == targets[at] != before:
            near[count] = at if fewer == node else other
            count += 1
    near[count] = _first_above(targets, begin, end, before - 1)
    count += targets[near[count]] == before
    near[:count].sort()
    near[count] = end
    # Stretch 2k is the far edges before near[k], and stretch 2k + 1 is that edge.
    bounds = np.full(2 * count + 2, begin)
    bounds[1::2], bounds[2::2] = near[: count + 1], near[:count] + 1
    sums, total = np.empty(len(bounds) - 1), 0.0
    for k in range(len(sums)):
        bias = away if k % 2 == 0 else back if targets[bounds[k]] == before else 1.0
        total += bias * (
            _sum_before(totals, begin, bounds[k + 1]) - _sum_before(totals, begin, bounds[k])
        )
        sums[k] = total
    k = _by_weight(sums, 0, len(sums), _uniform(key, 0))
    low, high = _sum_before(totals, begin, bounds[k]), _sum_before(totals, begin, bounds[k + 1])
    point = low + _uniform(key, 1) * (high - low)
    at = (
        _first_above(totals, bounds[k], bounds[k + 1], point) if len(totals) else begin + int(point)
    )
    return int(targets[min(at, bounds[k + 1] - 1)])


@compiled
def draw_walks(graph: Graph, keys: Array, p: float, q: float, walks: Array) -> None:
    """Fills in each row of `walks` from its first node. After a dead end, it holds −1."""
    starts, targets, totals = graph
    for first in range(0, len(walks), _LANES):
        lanes = range(first, min(first + _LANES, len(walks)))
        for step in range(1, walks.shape[1]):
            if step > 1 and not p == q == 1:
                _step_with_memory(graph, keys, 1 / p, 1 / q, walks, lanes.start, lanes.stop, step)
                continue
            for lane in lanes:
                node, walks[lane, step] = walks[lane, step - 1], -1
                if node >= 0 and starts[node] < starts[node + 1]:
                    chance = _uniform(keys[lane], step)
                    at = _by_weight(totals, starts[node], starts[node + 1], chance)
                    walks[lane, step] = targets[at]


@compiled
def _step_with_memory(
    graph: Graph,
    keys: Array,
    back: float,
    away: float,
    walks: Array,
    first: int,
    stop: int,
    step: int,
) -> None:
    starts = graph.starts
    for lane in range(first, stop):
        before, node, chosen = walks[lane, step - 2], walks[lane, step - 1], -1
        if node >= 0 and starts[node] < starts[node + 1]:
            key: Any = draw_one(keys[lane], step)
            # From a leaf to a hub under a large q, nearly every try would be rejected.
            near, edges = starts[before + 1] - starts[before], starts[node + 1] - starts[node]
            if away * _LEAST_TRIES >= 1 or near * _LEAST_TRIES >= edges:
                chosen = _by_rejection(graph, before, node, key, back, away)
            if chosen < 0:
                chosen = _by_weighing(graph, before, node, key, back, away)
        walks[lane, step] = chosen
