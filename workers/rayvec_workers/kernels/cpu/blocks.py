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
    Rows,
    Tables,
    address,
    copy_hot_rows,
    hand_back_hot_rows,
    locate,
)
from rayvec_workers.method.blocks import MOST_STEP_WEIGHT, draw_ring, ring_size
from rayvec_workers.method.examples import Objective
from rayvec_workers.records import INPUT, OUTPUT, RING_POSITIONS, Array, Batch
from rayvec_workers.rows import aligned_rows

# A step takes enough negatives that none weighs more than this. Heavier ones cost quality.
MOST_NEGATIVE_WEIGHT = 1.9
_PADDING = 3 * INPUTS  # positions after a piece, for its last block and the prefetches
_STAMPS = 4096
unsigned = np.uint64  # such an index needs no check for Python's negative ones


class Scratch(NamedTuple):
    """One thread's working memory."""

    inputs: Rows  # of each position of the piece
    targets: Rows
    ring: Rows  # and after its end, its start again
    lows: Array  # a position's targets lie at distances strictly between these two
    highs: Array
    totals: Array  # the sum of their weights
    one_side: Array
    stamps: Array  # by an id's low bits, the last position so far where such a target stood
    outputs: Rows  # of one step: its targets, and then its negatives
    coming: Array  # addresses of the targets and inputs that the next blocks add
    hidden: Array
    weights: Array
    matrix: Array
    loss: Array

    @classmethod
    def room_for(cls, batch: Batch, objective: Objective, tables: Tables) -> Scratch:
        positions, negative = batch.longest_piece + _PADDING, objective.negative
        reach = 2 * min(objective.window, positions)
        lines = INPUTS + reach + math.ceil(negative * MOST_STEP_WEIGHT) + SPARE_LINES
        return cls(
            inputs=Rows.room_for(positions, tables.inputs),
            targets=Rows.room_for(positions, tables.outputs),
            ring=Rows.room_for((positions + 2 * reach) * negative, tables.outputs),
            lows=np.zeros(positions, np.float32),
            highs=np.zeros(positions, np.float32),
            totals=np.zeros(positions, np.float32),
            one_side=objective.one_side(),
            stamps=np.zeros(_STAMPS, np.int32),
            outputs=Rows.room_for(lines, tables.outputs),
            coming=np.zeros(2 * INPUTS, np.int64),
            hidden=aligned_rows(INPUTS, tables.spare.shape[1]),
            weights=aligned_rows(lines, INPUTS),
            matrix=aligned_rows(lines, INPUTS),
            loss=np.zeros(LOSS_SUMS, np.float32),
        )


@compiled
def train(
    pieces: Batch, tickets: Array, objective: Objective, tables: Tables, scratch: Scratch
) -> tuple[float, float]:
    """Trains pieces until none is left. Returns their summed loss, and their pairs' weight."""
    loss, pairs, negative = 0.0, 0.0, objective.negative
    while True:
        piece = take_ticket(tickets)
        if piece >= len(pieces.keys):
            return loss, pairs
        starts = pieces.line_starts[pieces.piece_lines[piece] : pieces.piece_lines[piece + 1] + 1]
        weight, heaviest = _find_targets(starts, objective, scratch)
        if not weight:
            continue
        tokens, size = pieces.tokens[starts[0] : starts[-1]], starts[-1] - starts[0]
        for i in range(size + _PADDING):
            scratch.inputs.ids[i] = scratch.targets.ids[i] = tokens[min(i, size - 1)]
        ring, drawn = scratch.ring.ids, ring_size(size, negative)
        draw_ring(pieces.keys[piece], objective.noise, ring[:drawn])
        lapped = drawn + math.ceil(heaviest + 1) * negative  # no block takes more
        for n in range(drawn, lapped):
            ring[n] = ring[n - drawn]
        locate(scratch.inputs, size + _PADDING, tables, INPUT)
        locate(scratch.targets, size + _PADDING, tables, OUTPUT)
        locate(scratch.ring, lapped, tables, OUTPUT)
        copy_hot_rows(tables)
        loss += _train_piece(size, pieces.rates[piece], objective, tables.inputs.stride, scratch)
        hand_back_hot_rows(tables)
        pairs += weight


@compiled
def _find_targets(starts: Array, objective: Objective, scratch: Scratch) -> tuple[float, float]:
    """Finds each position's reach. Returns the sum of all the totals, and the largest."""
    lows, highs, totals, one_side = scratch.lows, scratch.highs, scratch.totals, scratch.one_side
    window, weight, heaviest = objective.window, 0.0, 0.0
    for line in range(len(starts) - 1):
        begin, end = starts[line] - starts[0], starts[line + 1] - starts[0]
        for i in range(begin, end):
            # An input's targets are the positions whose windows hold it.
            before, after = min(i - begin, window) * objective.looks_ahead, min(end - 1 - i, window)
            total, at = one_side[unsigned(before)] + one_side[unsigned(after)], unsigned(i)
            lows[at], highs[at], totals[at] = -before - 1, after + 1, total
            weight, heaviest = weight + total, max(heaviest, total)
    size = starts[-1] - starts[0]
    for i in range(size, size + INPUTS):
        lows[i] = highs[i] = totals[i] = 0
    return weight, heaviest


@inlined
def _shape(heaviest: float, negative: int) -> tuple[int, int]:
    """Returns a block's number of steps, and each one's number of negatives."""
    heaviest -= 1e-4  # so that rounding never adds one
    steps = math.ceil(heaviest / MOST_STEP_WEIGHT)
    return steps, max(negative, math.ceil(negative * heaviest / (steps * MOST_NEGATIVE_WEIGHT)))


@compiled
def _train_piece(
    size: int, rate: float, objective: Objective, stride: int, scratch: Scratch
) -> float:
    """Trains each block in turn, and returns the loss."""
    inputs, targets, ring, lows, highs, totals, _, stamps, outputs, coming = scratch[:10]
    hidden, g = address(scratch.hidden, 0), address(scratch.matrix, 0)
    rows, homes, weights = address(outputs.rows, 0), address(outputs.homes, 0), scratch.weights
    negative, fresh = objective.negative, ring_size(INPUTS, objective.negative)
    slope = np.float32(0 if objective.fixed_window else 1 / objective.window)
    scratch.loss[:], stamps[:], stamped = 0, -1, 0
    for start in range(0, size, INPUTS):
        heaviest = 0.0
        for j in range(INPUTS):
            heaviest = max(heaviest, totals[unsigned(start + j)])
        if not heaviest:
            continue
        last = min(start + INPUTS, size) - 1
        first, stop = start + int(lows[unsigned(start)]) + 1, last + int(highs[unsigned(last)])
        for i in range(stamped, stop):
            stamps[targets.ids[unsigned(i)] % np.uint32(_STAMPS)] = i
        for j in range(INPUTS):
            coming[j] = targets.rows[unsigned(stop + j)]
            coming[INPUTS + j] = inputs.rows[unsigned(start + 2 * INPUTS + j)]
        steps, negatives = _shape(heaviest, negative)
        stamped, at, share = (
            stop,
            start * negative // RING_POSITIONS,
            np.float32(negative / negatives),
        )

        for step in range(steps):  # each takes every `steps`-th target, and its own negatives
            count = 0
            for i in range(first + step, stop, steps):
                k, n = unsigned(count), unsigned(i)
                outputs.rows[k], outputs.homes[k], count = (
                    targets.rows[n],
                    targets.homes[n],
                    count + 1,
                )
            low, high, offset = address(lows, start), address(highs, start), first + step - start
            weigh(address(weights, 0), count, offset, steps, low, high, 1 + slope, slope)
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
