"""A token's vector as the mean of several rows, and passing its update on to those rows.

A token has its own row, and one for each of its features (n-grams and attributes), which other
tokens share. As in fastText, each of these rows gets the token's whole update. A shared row thus
gets the sum of many updates that were made without knowing of each other, and would overshoot. So
it is damped.

A token's load m is the sum of its learning rates, and the stiffness λ is the loss's curvature along
a direction (see `method.stiffness`). Along that direction, the token has come a fraction a = 1 −
e^(−m·λ) of the way to its optimum. Where S = Σ a over a row's tokens exceeds a limit, the row's
summed update is scaled by limit / S. The few stiffest directions each have their own λ, and all
others have one. As in `method.merge`, a row that bears a fraction s of the whole load counts as
stiffer by κ · s. An attribute's row counts as stiffer still, since the summed update of a useless
attribute would swamp those of its tokens.

The token's own row is only one part of the mean, so it makes up for shared rows that do little. If
a fraction p of all tokens have a row, it does not set the token apart from those. If a row was
damped to a fraction w, it took little of the update; from w = 1/2 on, it counts as having done its
part. So the own row's update is multiplied by 1 + Σ p + max(0, Σ (1 − p)(1 − 2w)).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rayvec_workers.compiled import compiled, inlined, readonly
from rayvec_workers.kernels.cpu.tables import TableMap, address, addresses, mapped
from rayvec_workers.kernels.cpu.tiles import add_sums, copy_rows, prefetch_row, score, set_sums
from rayvec_workers.method.stiffness import DIRECTIONS, FEEDBACK, Stiffness
from rayvec_workers.records import Array, Features, LocalTable, Touched
from rayvec_workers.rows import aligned_rows
from rayvec_workers.threads import Threads

LIMIT = 2.0  # an overshoot of more than this would grow from stretch to stretch
ATTRIBUTE_STIFFNESS = 0.2
_AHEAD = 8  # rows that are prefetched
_OTHERS = DIRECTIONS - 1  # the last stands for all the directions that are not listed


class Changes(NamedTuple):
    """The updates of some composed vectors, as compiled code takes them."""

    origin: int  # the address of the first one's row
    measures: Array  # a line a token: its change along each stiff direction, its load, all its a
    directions: Array  # their rows' addresses
    feedback: float  # κ over the whole load
    first_bucket: int  # the shared rows before it are attributes'


class Composer:
    """Composes the vectors of one table's tokens, and passes their updates back to its rows."""

    def __init__(
        self, features: Features, words: int, rows: int, threads: Threads, attributes: int = 0
    ) -> None:
        self.first_bucket = words + attributes
        self.features, self.words, self.threads = Features(*map(readonly, features)), words, threads
        self._slots, self._ids = np.zeros(words, np.int32), np.empty(0, np.int32)
        self._numbers = np.zeros(rows, np.uint32)
        self._loads = np.zeros(rows - words, np.float32)
        self.shares = np.zeros((rows, 2), np.float32)  # each shared row's p, and its last w
        everyone = readonly(np.arange(words, dtype=np.int32))
        _spread(everyone, readonly(np.ones(words, np.float32)), self.features, words, self._loads)
        self.shares[words:, 0], self._loads[:] = self._loads / words, 0
        self._memory = aligned_rows(0, 0)

    def rows_of(self, tokens: Touched) -> Touched:
        """Returns the rows behind these tokens. Each bears the whole load of all that share it."""
        ids, loads = readonly(tokens.ids), readonly(tokens.loads)
        self.threads.on_parts(
            lambda part: _spread(ids[part], loads[part], self.features, self.words, self._loads),
            len(ids),
        )
        shared = np.flatnonzero(self._loads).astype(np.int32)
        touched = Touched(
            np.append(ids, shared + self.words), np.append(loads, self._loads[shared])
        )
        self._loads[shared] = 0
        return touched

    def compose(self, table: LocalTable, ids: Array, to_train: bool = True) -> LocalTable:
        """Returns these tokens' vectors, as a table of their own."""
        count, width = len(ids), table.rows.shape[1]
        if not to_train:
            vectors = before = aligned_rows(count, width)
        else:
            if len(self._memory) < 2 * count or self._memory.shape[1] != width:
                self._memory = aligned_rows(4 * count, width)
            vectors, before = self._vectors, self._before = np.split(self._memory[: 2 * count], 2)
        composed, source = LocalTable(vectors, *self._slots_and_frozen(table, ids)), mapped(table)

        def work(part: slice) -> None:
            _compose(self._ids[part], self.features, source, vectors[part], before[part])

        self.threads.map(work, self._parts())
        return composed

    def _slots_and_frozen(self, table: LocalTable, ids: Array) -> tuple[Array, Array | None]:
        self._slots[self._ids] = 0  # the GPU kernels need every slot to point at a row
        self._slots[ids], self._ids = np.arange(len(ids), dtype=np.int32), readonly(ids)
        return self._slots, None if table.frozen is None else table.frozen[: self.words]

    def sync(self) -> None:
        """Brings the table up to date, if `hand_back` has changed a copy of it."""

    def release(self) -> None:
        """Drops any such copy."""

    def hand_back(self, table: LocalTable, loads: Array, stiffness: Stiffness) -> None:
        """Adds what the composed vectors have learned to the rows that they came from."""
        directions = aligned_rows(DIRECTIONS, table.rows.shape[1])
        dim, listed = stiffness.directions.shape
        directions[:listed, :dim] = stiffness.directions.T
        values = all_values(stiffness)
        measures = aligned_rows(len(self._ids), 2 * DIRECTIONS)
        rows = addresses(directions, np.arange(DIRECTIONS))
        feedback, target = FEEDBACK / max(float(loads.sum()), 1e-30), mapped(table)
        changes = Changes(self._before.ctypes.data, measures, rows, feedback, self.first_bucket)

        def measure(at: slice) -> None:
            _measure(self._vectors[at], self._before[at], loads[at], rows, values, measures[at])

        def hand_back(part: int) -> None:
            listed = _by_row(part, len(parts), self._ids, self.features, self._numbers)
            _to_shared_rows(*listed, changes, target, self.shares)

        def to_own_rows(at: slice) -> None:
            _to_own_rows(self._ids[at], self._before[at], self.features, target, self.shares)

        self.threads.map(measure, parts := self._parts())
        self.threads.map(hand_back, range(len(parts)))
        self.threads.map(to_own_rows, parts)

    def _parts(self) -> list[slice]:
        return self.threads.parts(len(self._ids), least=256)


def all_values(stiffness: Stiffness) -> Array:
    """Returns λ for each of the `DIRECTIONS`, of which a short vector has fewer."""
    return np.pad(stiffness.values, (0, DIRECTIONS - len(stiffness.values)), "edge")


@compiled
def _spread(ids: Array, loads: Array, features: Features, words: int, sums: Array) -> None:
    """Adds tokens' loads to their shared rows. Racing threads may drop some, but never all."""
    starts, rows = features
    for k in range(len(ids)):
        for at in range(starts[ids[k]] + 1, starts[ids[k] + 1]):
            sums[np.uint64(rows[at] - words)] += loads[k]


@inlined
def _count_rows(ids: Array, starts: Array) -> int:
    count = 0
    for token in ids:
        count += starts[token + 1] - starts[token]
    return count


@compiled
def _compose(
    ids: Array, features: Features, table: TableMap, vectors: Array, copies: Array
) -> None:
    (starts, rows), stride = features, table.stride
    sources, count = np.zeros(_count_rows(ids, starts) + 3 * _AHEAD, np.int64), 0
    for token in ids:  # in a loop of their own, the look-ups' cache misses overlap
        for at in range(starts[token], starts[token + 1]):
            sources[count] = table.origin + table.slots[np.uint32(rows[at])] * stride
            count += 1
    targets, weight, first = np.empty(2, np.int64), np.empty(1, np.float32), 0
    for k in range(len(ids)):
        size = starts[ids[k] + 1] - starts[ids[k]]
        for ahead in range(first + 3 * _AHEAD, first + 3 * _AHEAD + size):
            prefetch_row(sources[ahead], stride)
        targets[0], targets[1] = address(vectors, 0) + k * stride, address(copies, 0) + k * stride
        weight[0], own_row = 1 / size, address(targets, 0)
        set_sums(own_row, 1, address(sources, first), size, address(weight, 0), 0, 0, stride)
        copy_rows(own_row + 8, own_row, 1, stride)
        first += size
    _keep_alive(sources, targets, weight)


@compiled
def _keep_alive(a: Array, b: Array, c: Array) -> int:
    """Keeps arrays alive: Numba frees one after its last use, and taking its address is not a
    use."""
    return len(a) + len(b) + len(c)


@compiled
def _measure(
    vectors: Array, before: Array, loads: Array, directions: Array, values: Array, measures: Array
) -> None:
    """Turns `before` into the changes, and fills in their measures."""
    own_row, stride = np.empty(1, np.int64), vectors.shape[1] * 4
    for k in range(len(vectors)):
        change, after = before[k], vectors[k]
        for column in range(len(change)):
            change[column] = after[column] - change[column]
        own_row[0], line = address(change, 0), address(measures[k], 0)
        score(address(own_row, 0), 1, address(directions, 0), _OTHERS, line, 0, stride)
        measures[k, _OTHERS] = loads[k]
        for i in range(DIRECTIONS):
            x = loads[k] * values[i]
            measures[k, DIRECTIONS + i] = min(
                x / (np.float32(1) + x / np.float32(2)), np.float32(1)
            )
    _keep_alive(own_row, own_row, values)


@compiled
def _by_row(
    part: int, parts: int, ids: Array, features: Features, numbers: Array
) -> tuple[Array, Array, Array]:
    """Returns one part of the tokens' shared rows, each once. The tokens of rows[n], as places in
    `ids`, are owners[edges[n]] to owners[edges[n + 1]]. `numbers` is zeros, and is left so."""
    (starts, listed), room = features, _count_rows(ids, features.starts) + 1
    entries, tokens, count = np.empty(room, np.uint32), np.empty(room, np.uint32), np.uint64(0)
    for k in range(len(ids)):
        for row in listed[starts[ids[k]] + 1 : starts[ids[k] + 1]]:
            entries[count], tokens[count] = row, k
            # Rows whose numbers share a cache line go to one part.
            count += np.uint64(
                ((np.int64(row >> 4) * 0x9E3779B1 & 0xFFFFFFFF) * parts >> 32) == part
            )

    # A counting sort, by the order in which the rows are met.
    rows, edges, distinct = np.empty(room, np.uint32), np.zeros(room + 2, np.uint32), np.uint32(0)
    for at in range(count):
        rows[distinct], number = entries[at], numbers[entries[at]]
        distinct = np.uint32(distinct + (number == 0))
        number = number if number else distinct
        numbers[entries[at]] = number
        entries[at] = number
        edges[entries[at] + np.uint32(1)] += 1
    for n in range(distinct):
        numbers[rows[n]] = 0
        edges[n + 2] += edges[n + 1]
    owners = np.zeros(np.int64(count) + _AHEAD, np.uint32)
    for at in range(count):
        owners[edges[entries[at]]] = tokens[at]
        edges[entries[at]] += 1
    return rows[:distinct], edges, owners


@compiled
def _to_shared_rows(
    rows: Array, edges: Array, owners: Array, changes: Changes, table: TableMap, shares: Array
) -> None:
    """Adds to each shared row the damped sum of its tokens' updates, and notes its w in
    `shares`."""
    stride, measures, limit = table.stride, changes.measures, np.float32(LIMIT)
    targets = np.zeros(len(rows) + _AHEAD, np.int64)
    for n in range(len(rows)):
        targets[n] = table.origin + table.slots[rows[n]] * stride
    sources = changes.origin + owners.astype(np.int64) * stride
    sums, weights = np.empty(2 * DIRECTIONS, np.float32), np.empty(DIRECTIONS, np.float32)
    directions, factors = address(changes.directions, 0), address(weights, 0)
    for n in range(len(rows)):
        prefetch_row(targets[n + _AHEAD], stride)
        first, stop, target = np.int64(edges[n]), np.int64(edges[n + 1]), address(targets, n)
        if len(table.frozen) and table.frozen[rows[n]]:
            shares[rows[n], 1] = 0
            continue
        weights[_OTHERS] = 1
        if stop - first > limit:  # no token's a exceeds 1
            sums[:] = 0
            for at in range(first, stop):
                owner = owners[np.uint64(at)]
                for i in range(2 * DIRECTIONS):
                    sums[i] += measures[owner, i]
            load, is_attribute = sums[_OTHERS], rows[n] < changes.first_bucket
            stiffer = changes.feedback * load + ATTRIBUTE_STIFFNESS * is_attribute
            added = min(np.float32(stiffer * load), np.float32(stop - first))
            if sums[DIRECTIONS] + added > limit:
                weights[_OTHERS] = rest = limit / max(limit, sums[DIRECTIONS + _OTHERS] + added)
                for i in range(_OTHERS):
                    weights[i] = (limit / max(limit, sums[DIRECTIONS + i] + added) - rest) * sums[i]
                add_sums(target, 1, directions, _OTHERS, factors, 0, 4, stride)
        shares[rows[n], 1] = weights[_OTHERS]
        for at in range(first, stop, _AHEAD):
            size = min(int(stop) - at, _AHEAD)
            for coming in range(at + _AHEAD, at + _AHEAD + size):
                prefetch_row(sources[np.uint64(coming)], stride)
            add_sums(target, 1, address(sources, at), size, factors + 4 * _OTHERS, 0, 0, stride)
    _keep_alive(sources, targets, weights)


@compiled
def _to_own_rows(
    ids: Array, changes: Array, features: Features, table: TableMap, shares: Array
) -> None:
    """Gives each token's own row its change, and more if its shared rows took little of that."""
    (starts, rows), stride = features, table.stride
    pair, weight = np.empty(2, np.int64), np.empty(1, np.float32)
    for k in range(len(ids)):
        prefetch_row(
            table.origin + table.slots[ids[min(k + _AHEAD, len(ids) - 1)]] * stride, stride
        )
        if len(table.frozen) and table.frozen[ids[k]]:
            continue
        common = lacking = np.float32(0)
        for at in range(starts[ids[k]] + 1, starts[ids[k] + 1]):
            p, w = shares[np.uint32(rows[at]), 0], shares[np.uint32(rows[at]), 1]
            common, lacking = common + p, lacking + (1 - p) * (1 - 2 * w)
        weight[0] = 1 + common + max(lacking, np.float32(0))
        pair[0], pair[1] = table.origin + table.slots[ids[k]] * stride, address(changes[k], 0)
        add_sums(address(pair, 0), 1, address(pair, 1), 1, address(weight, 0), 0, 0, stride)
    _keep_alive(pair, pair, weight)
