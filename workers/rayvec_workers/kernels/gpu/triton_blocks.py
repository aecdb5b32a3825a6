"""Skip-gram with negative sampling as a Triton kernel, in blocks (see `method.blocks`).

Each program is a lane. A step is three matrix products on the tensor cores, of 16 inputs and 64
outputs: 32 places of targets, and then 32 negatives. The first COLUMNS values of each row are read
once, and stay on the chip from the scores to the changes. Wider rows have the rest read again.
"""

from __future__ import annotations

import triton
import triton.language as tl

from rayvec_workers.kernels.gpu.triton_rows import add_to_rows, logistic, read_rows, row_starts
from rayvec_workers.kernels.gpu.wave import BLOCK_INPUTS, BLOCK_OUTPUTS
from rayvec_workers.records import RING_POSITIONS

INPUTS, HALF, PER_DRAW = map(tl.constexpr, (BLOCK_INPUTS, BLOCK_OUTPUTS, RING_POSITIONS))


@triton.jit
def _step(
    inputs: tl.tensor,
    real: tl.tensor,
    input_factors: tl.tensor,
    outputs: tl.tensor,
    used: tl.tensor,
    output_factors: tl.tensor,
    weights: tl.tensor,
    rates: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Trains these input rows against these output rows, and returns the loss.

    The weights have a line for each output, so that the warps share out the longer side.
    """
    kept = tl.arange(0, COLUMNS)
    h, u = read_rows(inputs, real, kept, WIDTH), read_rows(outputs, used, kept, WIDTH)
    scores = tl.dot(u, tl.trans(h))
    for column in range(COLUMNS, WIDTH, COLUMNS):
        more_h = read_rows(inputs, real, column + kept, WIDTH)
        scores = tl.dot(read_rows(outputs, used, column + kept, WIDTH), tl.trans(more_h), scores)
    loss, g = logistic(scores, weights)
    for_inputs = tl.trans(g * (rates * input_factors)[None, :])
    for_outputs = g * rates[None, :] * output_factors[:, None]
    add_to_rows(inputs, real, kept, tl.dot(for_inputs, u), WIDTH)
    add_to_rows(outputs, used, kept, tl.dot(for_outputs, h), WIDTH)
    for column in range(COLUMNS, WIDTH, COLUMNS):
        columns = column + kept
        h, u = read_rows(inputs, real, columns, WIDTH), read_rows(outputs, used, columns, WIDTH)
        add_to_rows(inputs, real, columns, tl.dot(for_inputs, u), WIDTH)
        add_to_rows(outputs, used, columns, tl.dot(for_outputs, h), WIDTH)
    return loss


@triton.jit(do_not_specialize=["size", "span", "ring_size", "window", "steps", "back"])
def block_kernel(
    tokens: tl.tensor,
    begins: tl.tensor,
    ends: tl.tensor,
    rates: tl.tensor,
    ring: tl.tensor,
    input_rows: tl.tensor,
    input_slots: tl.tensor,
    input_factors: tl.tensor,
    output_rows: tl.tensor,
    output_slots: tl.tensor,
    output_factors: tl.tensor,
    losses: tl.tensor,
    pairs: tl.tensor,
    size: tl.tensor,
    span: tl.tensor,
    ring_size: tl.tensor,
    window: tl.tensor,
    steps: tl.tensor,
    back: tl.tensor,
    FIXED_WINDOW: tl.constexpr,
    LOOKS_AHEAD: tl.constexpr,
    NEGATIVE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    lane, numbers = tl.program_id(0), tl.arange(0, 2 * HALF)
    is_target = numbers < HALF
    loss, count = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    stop = tl.minimum((lane + 1) * span, size)
    # Values that are hoisted out of these loops would spill.
    for start in tl.range(lane * span, stop, INPUTS, disable_licm=True):
        at = start + tl.arange(0, INPUTS)
        real = at < size
        for step in tl.range(steps, disable_licm=True):
            # These are the same in each step, but keeping them makes wide rows spill on sm_80.
            words, rate = tl.load(tokens + at, real, 0), tl.load(rates + at, real, 0.0)
            begin = tl.load(begins + at, real, 0).to(tl.int32) if LOOKS_AHEAD else at
            end = tl.load(ends + at, real, 0).to(tl.int32)
            inputs = row_starts(input_rows, input_slots, words, real, WIDTH)
            factors = tl.load(input_factors + words, real, 0.0)

            near = start - back + step + steps * numbers
            distances = tl.abs(near[:, None] - at[None, :])
            reached = (near[:, None] >= begin[None, :]) & (near[:, None] < end[None, :])
            reached = reached & is_target[:, None] & (distances > 0) & (distances <= window)
            weight = 1.0 if FIXED_WINDOW else (window + 1 - distances) / window
            weights = tl.where(reached, weight, 0.0)
            count += tl.sum(weights)

            in_ring = (start // PER_DRAW * NEGATIVE + step * HALF + numbers % HALF) % ring_size
            used = (tl.max(weights, 1) > 0) | (numbers >= HALF)
            ids = tl.load(tl.where(is_target, tokens + near, ring + in_ring), used, 0).to(tl.int32)
            against = tl.where(
                (ids[:, None] != ids[None, :]) & (numbers >= HALF)[:, None], 1.0, 0.0
            )
            weights -= tl.dot(against, weights) * (NEGATIVE / HALF)

            outputs = row_starts(output_rows, output_slots, ids, used, WIDTH)
            loss += _step(
                inputs, real, factors, outputs, used, tl.load(output_factors + ids, used, 0.0),
                weights, rate, WIDTH, COLUMNS,
            )  # fmt: skip
            tl.debug_barrier()  # the next step reads rows that other threads have just changed
    tl.store(losses + lane, loss)
    tl.store(pairs + lane, count)
