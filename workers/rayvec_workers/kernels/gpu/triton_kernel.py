"""CBOW and hierarchical softmax as one fused Triton kernel. Each program is a lane, and one warp.

For each position it draws the window and the outputs, takes their products, and adds the changes
atomically.

Registers decide how many programs a GPU holds. So rows are taken COLUMNS at a time, and any number
of dimensions needs the same registers.
"""

from __future__ import annotations

import triton
import triton.language as tl

from rayvec_workers.kernels.gpu.triton_rows import add_to_rows, logistic, read_rows, row_starts
from rayvec_workers.method import generator
from rayvec_workers.records import SHARING_BITS, STEP_INPUTS, UNDIVIDED_WORDS

GOLDEN, MIX_1, MIX_2 = map(tl.constexpr, (generator.GOLDEN, generator.MIX_1, generator.MIX_2))
INPUTS, UNSHARED = tl.constexpr(STEP_INPUTS), tl.constexpr(~SHARING_BITS)
UNDIVIDED = tl.constexpr(UNDIVIDED_WORDS)
MEAN_INPUTS = tl.constexpr(8)  # CBOW adds up so many words of a window at once


@triton.jit
def _draw(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """`generator.draw`."""
    x = (counter + 1).to(tl.uint64) * tl.full((), GOLDEN, tl.uint64) + key
    x = (x ^ (x >> 30)) * tl.full((), MIX_1, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full((), MIX_2, tl.uint64)
    return x ^ (x >> 31)


@triton.jit
def _below(bits: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return (((bits >> 32).to(tl.int64) * bound) >> 32).to(tl.int32)


@triton.jit
def _negatives(
    noise: tl.tensor,
    words: tl.tensor,
    target: tl.tensor,
    key: tl.tensor,
    place: tl.tensor,
    numbers: tl.tensor,
    NEGATIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns these outputs' rows and signs. Number 0 is the target, and the sign of padding is
    0."""
    bits = _draw(key, (place & UNSHARED) * (NEGATIVE + 1) + numbers)
    ids = _below(bits, words)
    entry = tl.load(noise + ids, numbers <= NEGATIVE, 0).to(tl.uint64, bitcast=True)
    ids = tl.where((bits << 32 >> 32) < (entry >> 32), ids, entry.to(tl.int32))
    signs = tl.where((numbers <= NEGATIVE) & (ids != target), -1.0, 0.0)
    return tl.where(numbers == 0, target, ids), tl.where(numbers == 0, 1.0, signs)


@triton.jit
def _path(
    tree: tl.tensor, node: tl.tensor, OUTPUTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the rows and signs of the next nodes above `node`, and the last of them."""
    numbers, links, depth = tl.arange(0, OUTPUTS), tl.zeros((OUTPUTS,), tl.uint32), 0
    while (node > 0) & (depth < OUTPUTS):
        link = tl.load(tree + node)
        links = tl.where(numbers == depth, link.to(tl.uint32), links)
        node, depth = link >> 1, depth + 1
    signs = tl.where(numbers < depth, 1.0 - 2.0 * (links & 1).to(tl.float32), 0.0)
    return (links >> 1).to(tl.int32), signs, node


@triton.jit
def _window(
    tokens: tl.tensor, at: tl.tensor, first: tl.tensor, stop: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns some words around `at`, and which of them exist. Places are counted without `at`
    itself."""
    places = first + tl.arange(0, SIZE)
    return tl.load(tokens + places + (places >= at).to(tl.int32), places < stop, 0), places < stop


@triton.jit
def _skipgram_step(
    inputs: tl.tensor,
    real: tl.tensor,
    input_rates: tl.tensor,
    outputs: tl.tensor,
    signs: tl.tensor,
    output_rates: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Trains every one of these input rows against every one of these output rows."""
    used, scores = signs != 0, tl.zeros((INPUTS, signs.shape[0]), tl.float32)
    for column in range(0, WIDTH, COLUMNS):
        columns = column + tl.arange(0, COLUMNS)
        h, u = read_rows(inputs, real, columns, WIDTH), read_rows(outputs, used, columns, WIDTH)
        scores = tl.dot(h, tl.trans(u), scores)
    loss, g = logistic(scores, tl.where(real[:, None], signs[None, :], 0.0))
    for_inputs, for_outputs = g * input_rates[:, None], tl.trans(g * output_rates[None, :])
    for column in range(0, WIDTH, COLUMNS):
        columns = column + tl.arange(0, COLUMNS)
        h, u = read_rows(inputs, real, columns, WIDTH), read_rows(outputs, used, columns, WIDTH)
        add_to_rows(inputs, real, columns, tl.dot(for_inputs, u), WIDTH)
        add_to_rows(outputs, used, columns, tl.dot(for_outputs, h), WIDTH)
    return loss


@triton.jit
def _window_mean(
    tokens: tl.tensor,
    at: tl.tensor,
    left: tl.tensor,
    stop: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros((MEAN_INPUTS, columns.shape[0]), tl.float32)
    for first in range(left, stop, MEAN_INPUTS):
        near, real = _window(tokens, at, first, stop, MEAN_INPUTS)
        sums += read_rows(row_starts(rows, slots, near, real, WIDTH), real, columns, WIDTH)
    return tl.sum(sums, 0) / (stop - left).to(tl.float32)


@triton.jit
def _cbow_step(
    tokens: tl.tensor,
    at: tl.tensor,
    left: tl.tensor,
    stop: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    factors: tl.tensor,
    rate: tl.tensor,
    outputs: tl.tensor,
    signs: tl.tensor,
    output_rates: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Trains a window's mean against these output rows."""
    used, scores = signs != 0, tl.zeros_like(signs)
    for column in range(0, WIDTH, COLUMNS):
        columns = column + tl.arange(0, COLUMNS)
        h = _window_mean(tokens, at, left, stop, rows, slots, columns, WIDTH)
        scores += tl.sum(read_rows(outputs, used, columns, WIDTH) * h[None, :], 1)
    loss, g = logistic(scores, signs)
    rate *= tl.minimum(1.0, UNDIVIDED / (stop - left).to(tl.float32))
    for column in range(0, WIDTH, COLUMNS):
        columns = column + tl.arange(0, COLUMNS)
        h = _window_mean(tokens, at, left, stop, rows, slots, columns, WIDTH)
        change = rate * tl.sum(read_rows(outputs, used, columns, WIDTH) * g[:, None], 0)
        add_to_rows(outputs, used, columns, (g * output_rates)[:, None] * h[None, :], WIDTH)
        for first in range(left, stop, MEAN_INPUTS):
            near, real = _window(tokens, at, first, stop, MEAN_INPUTS)
            changes = tl.load(factors + near, real, 0.0)[:, None] * change[None, :]
            add_to_rows(row_starts(rows, slots, near, real, WIDTH), real, columns, changes, WIDTH)
    return loss


@triton.jit(do_not_specialize=["size", "span", "words", "window"])
def wave_kernel(
    tokens: tl.tensor,
    begins: tl.tensor,
    ends: tl.tensor,
    places: tl.tensor,
    keys: tl.tensor,
    rates: tl.tensor,
    noise_or_tree: tl.tensor,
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
    words: tl.tensor,
    window: tl.tensor,
    CBOW: tl.constexpr,
    HIERARCHICAL: tl.constexpr,
    FIXED_WINDOW: tl.constexpr,
    LOOKS_AHEAD: tl.constexpr,
    NEGATIVE: tl.constexpr,
    OUTPUT_STEPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    lane = tl.program_id(0)
    loss, count = tl.zeros((), tl.float32), tl.zeros((), tl.int32)
    for at in range(lane * span, tl.minimum((lane + 1) * span, size)):
        target, rate = tl.load(tokens + at).to(tl.int32), tl.load(rates + at)
        key, place = tl.load(keys + at).to(tl.uint64, bitcast=True), tl.load(places + at)
        reach = window if FIXED_WINDOW else 1 + _below(_draw(key, place * (NEGATIVE + 1)), window)
        left = tl.maximum(tl.load(begins + at).to(tl.int32), at - reach)
        stop = tl.minimum(tl.load(ends + at).to(tl.int32) - 1, at + reach) if LOOKS_AHEAD else at
        # CBOW's one step takes the whole window; each of skip-gram's takes INPUTS words of it.
        together = tl.maximum(stop - left, 1) if CBOW else INPUTS
        count += tl.minimum(stop - left, 1) if CBOW else stop - left
        for first in range(left, stop, together):
            node, step = target.to(tl.int64) + words - 1, 0
            while (step < OUTPUT_STEPS) & (node > 0):  # a path ends at the root, node 0
                if HIERARCHICAL:
                    ids, signs, node = _path(noise_or_tree, node, OUTPUTS)
                else:
                    numbers = step * OUTPUTS + tl.arange(0, OUTPUTS)
                    ids, signs = _negatives(
                        noise_or_tree, words, target, key, place, numbers, NEGATIVE
                    )
                outputs = row_starts(output_rows, output_slots, ids, signs != 0, WIDTH)
                output_rates = rate * tl.load(output_factors + ids, signs != 0, 0.0)
                if CBOW:
                    loss += _cbow_step(
                        tokens, at, left, stop, input_rows, input_slots, input_factors, rate,
                        outputs, signs, output_rates, WIDTH, COLUMNS,
                    )  # fmt: skip
                else:
                    near, real = _window(tokens, at, first, stop, INPUTS)
                    inputs = row_starts(input_rows, input_slots, near, real, WIDTH)
                    input_rates = rate * tl.load(input_factors + near, real, 0.0)
                    loss += _skipgram_step(
                        inputs, real, input_rates, outputs, signs, output_rates, WIDTH, COLUMNS
                    )
                tl.debug_barrier()  # the next step reads rows that other threads have just changed
                step += 1
    tl.store(losses + lane, loss)
    tl.store(pairs + lane, count.to(tl.float32))
