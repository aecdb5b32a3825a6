"""CBOW and hierarchical softmax on the CPU. A step trains one position's window."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rayvec_workers.compiled import compiled
from rayvec_workers.kernels.cpu.simd import take_ticket
from rayvec_workers.kernels.cpu.tables import (
    RowList,
    ThreadTables,
    address,
    addresses,
    copy_hot_rows,
    hand_back_hot_rows,
    locate,
)
from rayvec_workers.kernels.cpu.tiles import (
    LOSS_SIZE,
    PRODUCTS,
    SUMS,
    add_sums,
    add_sums_and_prefetch,
    copy_rows,
    gradients,
    prefetch_row,
    score,
    set_sums,
    update_from_one,
)
from rayvec_workers.method.examples import Examples, Objective, draw_examples
from rayvec_workers.records import (
    INPUT,
    OUTPUT,
    SHARING_BITS,
    STEP_INPUTS,
    UNDIVIDED_WORDS,
    Array,
    Batch,
)
from rayvec_workers.rows import aligned_rows

_SLACK = 32  # spare entries after a list, for vector loads and prefetches past its end
unsigned = np.uint64  # such an index needs no check for Python's negative ones


class PositionScratch(NamedTuple):
    """One thread's working memory."""

    examples: Examples
    inputs: RowList  # of each position of the piece
    outputs: RowList  # position i's are entries starts[i] to starts[i + 1]; it has none if alone
    starts: Array
    signs: Array
    nodes: Array  # where the paths stand, as they are listed
    places: Array  # and their next entries
    fractions: Array  # 1, 1/2, 1/3, ...
    hidden: Array  # the h of a step
    hidden_rows: Array
    matrix: Array
    loss: Array

    @classmethod
    def room_for(cls, batch: Batch, objective: Objective, tables: ThreadTables) -> PositionScratch:
        positions, hidden = (
            batch.longest_piece + _SLACK,
            aligned_rows(STEP_INPUTS, tables.spare.shape[1]),
        )
        listed = positions * objective.most_outputs
        return cls(
            examples=Examples.room_for(batch, objective),
            inputs=RowList.room_for(positions, tables.inputs),
            outputs=RowList.room_for(listed, tables.outputs),
            starts=np.zeros(positions, np.int64),
            signs=np.zeros(listed, np.float32),
            nodes=np.zeros(positions, np.uint32),
            places=np.zeros(positions, np.uint32),
            fractions=1 / np.arange(1, positions, dtype=np.float32),
            hidden=hidden,
            hidden_rows=addresses(hidden, np.arange(STEP_INPUTS)),
            matrix=aligned_rows(STEP_INPUTS, (objective.most_outputs + 14) // 8 * 8),
            loss=aligned_rows(1, LOSS_SIZE)[0],
        )


@compiled
def train_positions(
    pieces: Batch,
    tickets: Array,
    objective: Objective,
    tables: ThreadTables,
    scratch: PositionScratch,
) -> tuple[float, float]:
    """Trains pieces until none is left. Returns their summed loss, and their number of pairs."""
    terms, loss, pairs = scratch.loss, 0.0, 0
    while True:
        piece = take_ticket(tickets)
        if piece >= len(pieces.keys):
            return loss, pairs
        tokens = draw_examples(pieces, piece, objective, scratch.examples)
        for i in range(len(tokens)):
            scratch.inputs.ids[i] = tokens[i]
        if objective.hierarchical:
            _list_paths(tokens, objective, scratch)
        else:
            _list_negatives(tokens, objective, scratch)
        locate(scratch.inputs, len(tokens), tables, INPUT)
        locate(scratch.outputs, scratch.starts[len(tokens)], tables, OUTPUT)
        copy_hot_rows(tables)
        for k in range(8):
            terms[SUMS + k], terms[PRODUCTS + k] = 0, 1
        pairs += _train_piece(
            len(tokens), pieces.rates[piece], objective, tables.inputs.stride, scratch
        )
        for k in range(8):
            loss += terms[SUMS + k] + np.log(np.float64(terms[PRODUCTS + k]))
        hand_back_hot_rows(tables)


@compiled
def _list_negatives(tokens: Array, objective: Objective, scratch: PositionScratch) -> None:
    """Lists each position's target and negatives, with their signs."""
    (left, right, negatives), _, (ids, _, _), starts, signs = scratch[:5]
    n = unsigned(0)
    for i in range(len(tokens)):
        starts[i], target = n, np.uint32(tokens[i])
        if right[i] - left[i] == 1:
            continue
        ids[n], signs[n] = target, 1
        n += unsigned(1)
        for k in range(objective.negative):
            word = negatives[unsigned(i & ~SHARING_BITS), k]
            ids[n], signs[n] = word, -1
            n += unsigned(word != target)  # a negative equal to the target is skipped
    starts[len(tokens)] = n


@compiled
def _list_paths(tokens: Array, objective: Objective, scratch: PositionScratch) -> None:
    """Lists the nodes of each position's path, with their signs.

    All paths climb a level at a time, as a single one would wait for each link in turn.
    """
    (left, right, _), _, (ids, _, _), starts, signs, nodes, places = scratch[:7]
    tree, climbing = objective.tree, unsigned(0)
    for i in range(len(tokens)):
        target, has_window = np.uint32(tokens[i]), right[i] - left[i] > 1
        starts[i + 1] = starts[i] + objective.path_lengths[target] * has_window
        nodes[climbing], places[climbing] = len(tree) // 2 + target, starts[i]
        climbing += unsigned(has_window)
    while climbing:
        count, climbing = climbing, unsigned(0)
        for i in range(count):
            link, at = tree[nodes[i]], places[i]
            ids[at], signs[at] = link >> 1, 1 - 2 * np.int32(link & 1)
            nodes[climbing], places[climbing] = link >> 1, at + 1
            climbing += unsigned(link > 1)  # the root is node 0


@compiled
def _train_piece(
    size: int, rate: float, objective: Objective, stride: int, scratch: PositionScratch
) -> int:
    """Trains each position against the words of its window. Returns the number of pairs."""
    (left, right, _), inputs, outputs, starts, signs, _, _, fractions = scratch[:8]
    h, loss, cbow = address(scratch.hidden_rows, 0), address(scratch.loss, 0), objective.cbow
    g, pitch = address(scratch.matrix, 0), scratch.matrix.strides[0]
    distinct = objective.hierarchical  # a path names no row twice
    lead, pairs = min(objective.window + 2, _SLACK), 0
    for i in range(size):
        prefetch_row(inputs.rows[i + lead], stride)
        # The position's own word moves to the front, and the last one's back in among the others.
        # Its window is then entries left + 1 to right.
        row, home, last_row, last_home = (
            inputs.rows[i],
            inputs.homes[i],
            inputs.rows[0],
            inputs.homes[0],
        )
        inputs.rows[i], inputs.homes[i], inputs.rows[0], inputs.homes[0] = (
            last_row,
            last_home,
            row,
            home,
        )
        at, u_count, words = starts[i], starts[i + 1] - starts[i], right[i] - left[i] - 1
        if not u_count:
            continue
        u, u_homes = address(outputs.rows, at), address(outputs.homes, at)

        for j in range(0, 1 if cbow else words, STEP_INPUTS):
            rows, homes = (
                address(inputs.rows, left[i] + 1 + j),
                address(inputs.homes, left[i] + 1 + j),
            )
            count = 1 if cbow else min(words - j, STEP_INPUTS)
            if cbow:  # h is the words' mean
                set_sums(h, 1, rows, words, address(fractions, words - 1), 0, 0, stride)
            else:  # each word is an h
                copy_rows(h, rows, count, stride)
            score(h, count, u, u_count, g, pitch, stride)
            gradients(g, count, u_count, pitch, address(signs, at), rate, loss)
            if cbow:
                share = min(1.0, UNDIVIDED_WORDS / words)
                update_from_one(h, u, u_homes, u_count, distinct, g, homes, words, share, stride)
            else:
                add_sums(homes, count, u, u_count, g, pitch, 4, stride)
                add_sums_and_prefetch(u_homes, u_count, h, count, g, 4, pitch, stride)
            pairs += count
    return pairs
