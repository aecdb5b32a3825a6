"""Which rows a batch will touch, and how hard: known before training, from the batch alone.

The loads are expected values: drawing each window and walking each path would cost an eighth of the
training itself. No row is missed, as the negatives are drawn. If the batch is so long that nearly
every word will be a negative, it takes all the output rows, and draws nothing.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from rayvec_workers.compiled import compiled, readonly
from rayvec_workers.method.blocks import draw_ring, ring_size
from rayvec_workers.method.examples import Objective, below, draw_one, word_or_alias
from rayvec_workers.method.noise import chances_in
from rayvec_workers.method.sampling import draws_every_word, draws_per_token
from rayvec_workers.records import (
    INPUT,
    OUTPUT,
    SHARING_BITS,
    TABLES,
    UNDIVIDED_WORDS,
    Array,
    Batch,
    Touched,
)
from rayvec_workers.threads import LEAST_PART, Threads

# Each thread tallies the most frequent words for itself. The rest share one tally, where two
# threads seldom meet; if they do, a load comes out a little low, but never zero.
_PRIVATE_WORDS = 2**16
_LINE = 8  # words in a cache line of the tally


class Sheet(NamedTuple):
    """Where loads add up. It is made once, and collecting them clears it."""

    sums: Array  # by word, then table; after the words, each further thread's private words
    is_used: Array  # by line. Those of the private words always count as used.
    private_words: int


class Loads:
    """Finds each row's load: Σ learning rate, over the pair updates that touch it."""

    def __init__(
        self, objective: Objective, words: int, threads: Threads, private: int = _PRIVATE_WORDS
    ) -> None:
        self.objective, self.threads = objective, threads
        lines = -(-words // _LINE)
        private = min(lines * _LINE, private)
        sums = np.zeros((lines * _LINE + (threads.count - 1) * private, 2), np.float32)
        self.sheet = Sheet(sums, np.zeros(lines, bool), private)
        self.sheet.is_used[: private // _LINE] = True
        self.one_side = objective.one_side()

    def warm_up(self) -> None:
        """Compiles what only long batches need, or loads it from the cache."""
        _add_to_all(self.sheet, 0, chances_in(self.objective.noise[:0]), np.float32(0))

    def of(self, batch: Batch) -> list[Touched]:
        """Returns the touched rows of the input and of the output table."""
        pieces, objective, count = Batch(*map(readonly, batch)), self.objective, self.threads.count
        takes_all = self.takes_all_outputs(len(batch.tokens))
        rest = (count, objective, not takes_all, self.one_side, self.sheet)
        drawn = sum(self.threads.on_each(lambda thread: _tally(pieces, thread, *rest)))
        if takes_all:
            load = np.float32(drawn * objective.negative)
            self.threads.on_parts(
                lambda part: _add_to_all(self.sheet, part.start, self._chances[part], load),
                len(objective.noise),
            )
        inputs, outputs = self._collect()
        if not objective.hierarchical:
            return [inputs, outputs]
        words, nodes = outputs, self._nodes_above(outputs)
        # So far an input counts one output for each target, and that has a path of them.
        mean_path = nodes.loads.sum() / words.loads.sum() if len(words.ids) else 1
        return [Touched(inputs.ids, inputs.loads * np.float32(mean_path)), nodes]

    def takes_all_outputs(self, tokens: int) -> bool:
        """Whether a batch of so many tokens takes every output row, and draws no negatives."""
        words = len(self.objective.noise)
        draws = tokens * draws_per_token(self.objective.negative, self.objective.cbow)
        # No chance need be looked at if even equal ones are too small.
        return (
            words > 0
            and draws_every_word(draws, 1 / words)
            and draws_every_word(draws, self._least_chance)
        )

    @functools.cached_property
    def _chances(self) -> Array:
        return chances_in(self.objective.noise)

    @functools.cached_property
    def _least_chance(self) -> float:
        return float(self._chances.min())

    def _nodes_above(self, words: Touched) -> Touched:
        parts = self.threads.parts(len(words.ids))

        def climb(thread: int) -> None:
            ids, loads = words.ids[parts[thread]], words.loads[parts[thread]]
            _climb(ids, loads, self.objective.tree, thread, self.sheet)

        self.threads.map(climb, range(len(parts)))
        return self._collect()[OUTPUT]

    def _collect(self) -> list[Touched]:
        lines = np.flatnonzero(self.sheet.is_used)
        # A line of private words has a copy for each thread, and takes so much longer.
        private, others = np.split(lines, [self.sheet.private_words // _LINE])
        least = max(1, LEAST_PART // self.threads.count)
        jobs = [private[part] for part in self.threads.parts(len(private), least)]
        jobs += [others[part] for part in self.threads.parts(len(others))]
        parts = self.threads.map(functools.partial(_collect, self.sheet), jobs)
        return [
            Touched(
                self.threads.joined([ids[table, : sizes[table]] for ids, _, sizes in parts]),
                self.threads.joined([loads[table, : sizes[table]] for _, loads, sizes in parts]),
            )
            for table in TABLES
        ]


@compiled
def _add(sheet: Sheet, thread: int, table: int, words: Array, loads: Array, factor: float) -> None:
    """Adds loads · factor. The loop does nothing else, so that its cache misses overlap."""
    sums, is_used, private_words = sheet
    private = (len(is_used) * _LINE + (thread - 1) * private_words) * (thread > 0)
    for i in range(len(words)):
        word = np.int64(words[i])
        sums[np.uint64(word + private * (word < private_words)), table] += loads[i] * np.float32(
            factor
        )
        if not is_used[np.uint64(word) // np.uint64(_LINE)]:
            is_used[np.uint64(word) // np.uint64(_LINE)] = True


@compiled
def _add_to_all(sheet: Sheet, first: int, chances: Array, load: np.float32) -> None:
    """Shares a load out among the output rows from `first` on."""
    for i in range(len(chances)):
        sheet.sums[first + i, OUTPUT] += max(chances[i] * load, np.float32(1e-37))
        sheet.is_used[(first + i) // _LINE] = True


@compiled
def _tally(
    pieces: Batch,
    thread: int,
    threads: int,
    objective: Objective,
    draws: bool,
    one_side: Array,
    sheet: Sheet,
) -> float:
    """Adds up this thread's pieces. Returns the targets' load, which each negative has too."""
    line_starts, noise, total = pieces.line_starts, objective.noise, 0.0
    window, negative, cbow = objective.window, objective.negative, objective.cbow
    looks_ahead = objective.looks_ahead
    for piece in range(thread, len(pieces.keys), threads):
        lines = range(pieces.piece_lines[piece], pieces.piece_lines[piece + 1])
        origin, key = line_starts[lines.start], pieces.keys[piece]
        words = pieces.tokens[origin : line_starts[lines.stop]].copy()
        as_input, as_target = np.zeros(len(words), np.float32), np.zeros(len(words), np.float32)
        rate = max(pieces.rates[piece], np.float32(1e-30))  # rows are read even at rate 0
        for line in lines:
            begin, end = line_starts[line] - origin, line_starts[line + 1] - origin
            for i in range(begin, end if end - begin > 1 else begin):
                before = one_side[np.uint64(min(i - begin, window))]
                after, at = one_side[np.uint64(min(end - 1 - i, window))], np.uint64(i)
                # The words in its own window, and the windows that it is in.
                in_window = before + after if looks_ahead else before
                windows = in_window if looks_ahead else after
                as_input[at] = rate * (min(windows, UNDIVIDED_WORDS) if cbow else windows)
                as_target[at] = rate * (np.float32(in_window > 0) if cbow else in_window)
                total += as_target[at]
        _add(sheet, thread, INPUT, words, as_input, negative + 1.0)
        _add(sheet, thread, OUTPUT, words, as_target, 1.0)

        if not (draws and negative):
            continue
        if cbow:
            _add_shared_negatives(sheet, thread, key, objective, as_target)
        elif as_target.any():  # the blocks go round the ring at an even pace
            ring = np.empty(ring_size(len(words), negative), np.int32)
            draw_ring(key, noise, ring)
            load = as_target.sum() * negative / len(ring)
            _add(sheet, thread, OUTPUT, ring, np.ones(len(ring), np.float32), load)
    return total


@compiled
def _add_shared_negatives(
    sheet: Sheet, thread: int, key: int, objective: Objective, as_target: Array
) -> None:
    """Gives each negative of a piece the loads of the targets that share it."""
    noise, negative, as_drawn = objective.noise, objective.negative, np.zeros_like(as_target)
    for i in range(len(as_target)):
        as_drawn[np.uint64(i & ~SHARING_BITS)] += as_target[i]
    drawing = np.flatnonzero(as_drawn)
    bits = np.empty(len(drawing) * negative, np.uint64)
    words, loads = np.empty(len(bits), np.int32), np.empty(len(bits), np.float32)
    for n in range(len(drawing)):
        i = int(drawing[n])
        for k in range(negative):
            at = np.uint64(n * negative + k)
            bits[at], loads[at] = draw_one(key, i * (negative + 1) + 1 + k), as_drawn[i]
    for n in range(len(bits)):
        word = below(bits[n], len(noise))
        words[n] = word_or_alias(bits[n], word, noise[word])
    _add(sheet, thread, OUTPUT, words, loads, 1.0)


@compiled
def _climb(words: Array, loads: Array, tree: Array, thread: int, sheet: Sheet) -> None:
    """Adds the words' loads to all the nodes above them, meeting each node once.

    Rarer words and later nodes have later parents. So the parents come in falling order from two
    queues, as when the tree was built: the words from the rarest, and the nodes as they are met.
    """
    nodes, node_loads, met = np.empty(4096, np.int32), np.empty(4096, np.float32), 0
    inner, room = len(tree) // 2, len(words) + 1
    parents, parent_loads = np.empty(room, np.int64), np.empty(room, np.float32)  # a ring
    word, head, tail = len(words) - 1, 0, 0
    while word >= 0 or head != tail:
        node = np.int64(tree[inner + words[word]] >> 1) if word >= 0 else -1
        node, load = max(node, parents[head] if head != tail else -1), np.float32(0)
        while word >= 0 and tree[inner + words[word]] >> 1 == node:
            load, word = load + loads[word], word - 1
        while head != tail and parents[head] == node:
            load, head = load + parent_loads[head], (head + 1) * (head + 1 < room)
        nodes[met], node_loads[met], met = node, load, met + 1
        if met == len(nodes) or not node:  # the root comes last
            _add(sheet, thread, OUTPUT, nodes[:met], node_loads[:met], 1.0)
            met = 0
        if node:
            parents[tail], parent_loads[tail] = tree[node] >> 1, load
            tail = (tail + 1) * (tail + 1 < room)


@compiled
def _collect(sheet: Sheet, lines: Array) -> tuple[Array, Array, Array]:
    """Takes these lines' loads off the sheet. For each table: ids, loads, and their number."""
    sums, is_used, private_words = sheet
    room = len(lines) * _LINE
    ids, loads = np.empty((2, room), np.int32), np.empty((2, room), np.float32)
    sizes = np.zeros(2, np.int64)
    for line in lines:
        first = line * _LINE
        is_used[line] = first < private_words
        copies = range(len(is_used) * _LINE + first, len(sums) * is_used[line], private_words)
        for table in range(2):
            size = np.uint64(sizes[table])
            for word in range(first, first + _LINE):
                load, sums[word, table] = sums[word, table], 0
                for copy in copies:
                    load += sums[copy + word - first, table]
                    sums[copy + word - first, table] = 0
                ids[table, size], loads[table, size] = word, load
                size += np.uint64(load > 0)
            sizes[table] = size
    return ids, loads, sizes
