"""Skip-gram with negative sampling on the CPU, in blocks of four inputs (see `method.blocks`)."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from rayvec_workers.compiled import compiled, inlined
from rayvec_workers.kernels.cpu.block_tiles import (
    INPUTS,
    LOSS_SUMS,
    SPARE_LINES,
    copy_inputs,
    gradients,
    score,
    spread,
    update_inputs,
    update_outputs,
    weigh,
)
from rayvec_workers.kernels.cpu.simd import take_ticket
from rayvec_workers.kernels.cpu.tables import (
    RowList,
    ThreadTables,
    address,
    copy_hot_rows,
    hand_back_hot_rows,
    locate,
)
from rayvec_workers.method.blocks import NEGATIVE_WEIGHT, draw_ring, ring_size
from rayvec_workers.method.examples import Objective
from rayvec_workers.records import INPUT, OUTPUT, Array, Batch
from rayvec_workers.rows import aligned_rows

# A step takes no more than this times K negatives. That is 13 by default, which with the 14 targets
# fills nine tiles. With 10, wiki17m loses two analogy points.
_MOST_SETS = 2.6
_PADDING = 3 * INPUTS  # positions after a piece, for its last block and the prefetches
_STAMPS = 4096
unsigned = np.uint64  # such an index needs no check for Python's negative ones


class Reaches(NamedTuple):
    """For each input of a piece, in float32. A position with no target is no input."""

    places: Array  # its position
    lows: Array  # its targets stand strictly between these two
    highs: Array
    totals: Array  # the sum of their weights


class BlockScratch(NamedTuple):
    """One thread's working memory."""

    inputs: RowList
    targets: RowList  # of each position of the piece
    ring: RowList  # and after its end, its start again
    reaches: Reaches
    one_side: Array
    stamps: Array  # by an id's low bits, the last position so far where such a target stood
    outputs: RowList  # of one step: its targets, and then its negatives
    coming: Array  # addresses of the targets and inputs that the next blocks add
    hidden: Array
    weights: Array
    matrix: Array
    loss: Array

    @classmethod
    def room_for(cls, batch: Batch, objective: Objective, tables: ThreadTables) -> BlockScratch:
        positions, negative = batch.longest_piece + _PADDING, objective.negative
        reach = 2 * min(objective.window, positions)
        lines = positions + math.ceil(negative * _MOST_SETS) + SPARE_LINES
        return cls(
            inputs=RowList.room_for(positions, tables.inputs),
            targets=RowList.room_for(positions, tables.outputs),
            ring=RowList.room_for((positions + 2 * reach) * negative, tables.outputs),
            reaches=Reaches(*np.zeros((len(Reaches._fields), positions), np.float32)),
            one_side=objective.one_side(),
            stamps=np.zeros(_STAMPS, np.int32),
            outputs=RowList.room_for(lines, tables.outputs),
            coming=np.zeros(2 * INPUTS, np.int64),
            hidden=aligned_rows(INPUTS, tables.spare.shape[1]),
            weights=aligned_rows(lines, INPUTS),
            matrix=aligned_rows(lines, INPUTS),
            loss=np.zeros(LOSS_SUMS, np.float32),
        )


@compiled
def train_blocks(
    pieces: Batch, tickets: Array, objective: Objective, tables: ThreadTables, scratch: BlockScratch
) -> tuple[float, float]:
    """Trains pieces until none is left. Returns their summed loss, and their pairs' weight."""
    loss, pairs, negative = 0.0, 0.0, objective.negative
    while True:
        piece = take_ticket(tickets)
        if piece >= len(pieces.keys):
            return loss, pairs
        starts = pieces.line_starts[pieces.piece_lines[piece] : pieces.piece_lines[piece + 1] + 1]
        tokens, size = pieces.tokens[starts[0] : starts[-1]], starts[-1] - starts[0]
        inputs = _find_inputs(tokens, starts, objective, scratch)
        if not inputs:
            continue
        for i in range(size + _PADDING):
            scratch.targets.ids[i] = tokens[min(i, size - 1)]
        totals = scratch.reaches.totals[:inputs]
        ring, drawn = scratch.ring.ids, ring_size(size, negative)
        draw_ring(pieces.keys[piece], objective.noise, ring[:drawn])
        lapped = drawn + math.ceil(totals.max() + 3) * negative  # no block takes more
        for n in range(drawn, lapped):
            ring[n] = ring[n - drawn]
        locate(scratch.inputs, inputs + _PADDING, tables, INPUT)
        locate(scratch.targets, size + _PADDING, tables, OUTPUT)
        locate(scratch.ring, lapped, tables, OUTPUT)
        copy_hot_rows(tables)
        loss += _train_piece(
            inputs, drawn, pieces.rates[piece], objective, tables.inputs.stride, scratch
        )
        hand_back_hot_rows(tables)
        for total in totals:
            pairs += total


@compiled
def _find_inputs(tokens: Array, starts: Array, objective: Objective, scratch: BlockScratch) -> int:
    """Lists a piece's inputs and their reaches, and returns their number."""
    (places, lows, highs, totals), one_side = scratch.reaches, scratch.one_side
    ids, window, both, count = scratch.inputs.ids, objective.window, objective.looks_ahead, 0
    for line in range(len(starts) - 1):
        begin, end = starts[line] - starts[0], starts[line + 1] - starts[0]
        for i in range(begin, end):
            # An input's targets are the positions whose windows hold it.
            before, after, n = (
                min(i - begin, window) * both,
                min(end - 1 - i, window),
                unsigned(count),
            )
            ids[n], places[n], lows[n], highs[n] = (
                tokens[unsigned(i)],
                i,
                i - before - both,
                i + after + 1,
            )
            totals[n] = one_side[unsigned(before)] + one_side[unsigned(after)]
            count += before + after > 0
    for i in range(count, count + _PADDING):
        ids[i], lows[i], highs[i], totals[i] = ids[max(0, count - 1)], 0, 0, 0
    return count


@inlined
def _shape(heaviest: float, negative: int, step_weight: float) -> tuple[int, int]:
    """Returns a block's number of steps, and each one's number of negatives."""
    steps = math.ceil(heaviest / step_weight - 1e-4)  # so that rounding never adds one
    sets = min(max(1.0, heaviest / (steps * NEGATIVE_WEIGHT)), _MOST_SETS)
    return steps, math.ceil(negative * sets - 1e-3)


@compiled
def _train_piece(
    size: int, drawn: int, rate: float, objective: Objective, stride: int, scratch: BlockScratch
) -> float:
    """Trains `size` inputs in blocks, with a ring of `drawn` negatives. Returns the loss."""
    inputs, targets, ring, (places, lows, highs, totals), _, stamps, outputs, coming = scratch[:8]
    hidden, g = address(scratch.hidden, 0), address(scratch.matrix, 0)
    rows, homes, weights = address(outputs.rows, 0), address(outputs.homes, 0), scratch.weights
    negative = objective.negative
    fresh = min(negative, -(-INPUTS * drawn // size))  # the negatives that the next block adds
    slope = np.float32(0 if objective.fixed_window else 1 / objective.window)
    scratch.loss[:], stamps[:], stamped = 0, -1, 0
    for start in range(0, size, INPUTS):
        heaviest = 0.0
        for j in range(INPUTS):
            heaviest = max(heaviest, totals[unsigned(start + j)])
        first, stop = (
            int(lows[unsigned(start)]) + 1,
            int(highs[unsigned(min(start + INPUTS, size) - 1)]),
        )
        for i in range(stamped, stop):
            stamps[targets.ids[unsigned(i)] % np.uint32(_STAMPS)] = i
        for j in range(INPUTS):
            coming[j] = targets.rows[unsigned(stop + j)]
            coming[INPUTS + j] = inputs.rows[unsigned(start + 2 * INPUTS + j)]
        steps, negatives = _shape(heaviest, negative, objective.step_weight)
        stamped, at, share = stop, start * drawn // size, np.float32(negative / negatives)

        for step in range(steps):  # each takes every `steps`-th target, and its own negatives
            count = 0
            for i in range(first + step, stop, steps):
                k, n = unsigned(count), unsigned(i)
                outputs.rows[k], outputs.homes[k], count = (
                    targets.rows[n],
                    targets.homes[n],
                    count + 1,
                )
            place, low, high = address(places, start), address(lows, start), address(highs, start)
            weigh(
                address(weights, 0), count, first + step, steps, place, low, high, 1 + slope, slope
            )
            spread(address(weights, INPUTS * count), negatives, -share)
            for i in range(negatives):
                k, n = unsigned(count + i), unsigned(at + i)
                outputs.rows[k], outputs.homes[k] = ring.rows[n], ring.homes[n]
                if stamps[ring.ids[n] % np.uint32(_STAMPS)] >= first:  # it may be a target too
                    for t in range(count):
                        if targets.ids[unsigned(first + step + t * steps)] == ring.ids[n]:
                            for j in range(INPUTS):
                                weights[k, j] += share * weights[t, j]
            count, at = count + negatives, at + negatives

            copy_inputs(hidden, address(inputs.rows, start), stride)
            score(hidden, rows, count, g, stride)
            gradients(g, address(weights, 0), count, rate, address(scratch.loss, 0))
            block = address(inputs.homes, start)
            update_inputs(block, rows, count, g, address(coming, 0), len(coming), stride)
            update_outputs(hidden, homes, count, g, address(ring.rows, at), fresh, stride)
    return scratch.loss.sum()
