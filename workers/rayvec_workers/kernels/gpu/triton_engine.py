"""All four modes as one fused Triton kernel. Each program is a lane.

For each position it draws the window and the outputs, takes their products as small matrix
multiplications, and adds the changes atomically. Rows are read afresh each time, past the L1 cache,
which does not see other programs' atomics: so a row is stale by one position of each lane and no
more, which is what the damping allows for.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayvec_workers.kernels.gpu.device import Engine
from rayvec_workers.kernels.gpu.wave import DeviceObjective, DeviceTable, Wave
from rayvec_workers.method import generator
from rayvec_workers.method.examples import Objective
from rayvec_workers.records import INPUT, OUTPUT, SHARING_BITS, STEP_INPUTS

WARPS = 4
PROGRAMS_PER_SM = 16  # of four warps each: the 2,048 threads that one holds at most
H100_SMS = 132
SPAN = 128
MOST_OUTPUTS = 32  # in one step; a position with more takes several

GOLDEN, MIX_1, MIX_2 = map(tl.constexpr, (generator.GOLDEN, generator.MIX_1, generator.MIX_2))
INPUTS, UNSHARED = tl.constexpr(STEP_INPUTS), tl.constexpr(~SHARING_BITS)


@triton.jit
def _draw(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """`generator.draw`."""
    x = (counter + 1).to(tl.uint64) * tl.full((), GOLDEN, tl.uint64) + key
    x = (x ^ (x >> 30)) * tl.full((), MIX_1, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full((), MIX_2, tl.uint64)
    return x ^ (x >> 31)


@triton.jit
def _below(bits: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return ((bits >> 32).to(tl.int64) * bound) >> 32


@triton.jit
def _window(
    tokens: tl.tensor, at: tl.tensor, left: tl.tensor, first: tl.tensor, size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The window's words from number `first` on, and which of them exist."""
    numbers = first + tl.arange(0, INPUTS)
    places, real = left + numbers, numbers < size
    return tl.load(tokens + places + (places >= at).to(tl.int64), real, 0), real


@triton.jit
def _cells(
    rows: tl.tensor,
    slots: tl.tensor,
    ids: tl.tensor,
    real: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to some columns of some rows, and their mask. Offsets have 64 bits."""
    offsets = tl.load(slots + ids, real, 0).to(tl.int64) * WIDTH
    return rows + offsets[:, None] + columns[None, :], real[:, None] & (columns < WIDTH)[None, :]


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
    lane = tl.program_id(0).to(tl.int64)
    loss, count = tl.zeros((INPUTS, OUTPUTS), tl.float32), tl.zeros((), tl.int64)
    numbers = tl.arange(0, OUTPUTS)
    for at in range(lane * span, tl.minimum((lane + 1) * span, size)):
        target, rate = tl.load(tokens + at), tl.load(rates + at)
        key = tl.load(keys + at).to(tl.uint64, bitcast=True)
        place = tl.load(places + at)
        counter = place * (NEGATIVE + 1)
        reach = window if FIXED_WINDOW else 1 + _below(_draw(key, counter), window)
        left = tl.maximum(tl.load(begins + at), at - reach)
        right = tl.minimum(tl.load(ends + at), at + reach + 1) if LOOKS_AHEAD else at + 1
        context = right - left - 1
        # CBOW's one step takes the whole window; each of skip-gram's takes INPUTS words of it.
        together = tl.maximum(context, 1) if CBOW else INPUTS
        count += tl.minimum(context, 1) if CBOW else context

        for first in range(0, context, together):
            stop = tl.minimum(context, first + together)
            node = target + words - 1
            for step in range(OUTPUT_STEPS):
                if HIERARCHICAL:
                    ids, signs = tl.zeros((OUTPUTS,), tl.int64), tl.zeros((OUTPUTS,), tl.float32)
                    depth = 0
                    while (node > 0) & (depth < OUTPUTS):
                        link = tl.load(noise_or_tree + node)
                        node = link >> 1
                        ids = tl.where(numbers == depth, node, ids)
                        signs = tl.where(
                            numbers == depth, 1.0 - 2.0 * (link & 1).to(tl.float32), signs
                        )
                        depth += 1
                else:
                    number = step * OUTPUTS + numbers
                    bits = _draw(key, (place & UNSHARED) * (NEGATIVE + 1) + number)
                    ids = _below(bits, words)
                    entry = tl.load(noise_or_tree + ids, number <= NEGATIVE, 0).to(
                        tl.uint64, bitcast=True
                    )
                    stays = (bits << 32 >> 32) < (entry >> 32)
                    ids = tl.where(stays, ids, (entry << 32 >> 32).to(tl.int64))
                    signs = tl.where((number <= NEGATIVE) & (ids != target), -1.0, 0.0)
                    ids = tl.where(number == 0, target, ids)
                    signs = tl.where(number == 0, 1.0, signs)
                used = signs != 0

                scores = tl.zeros((INPUTS, OUTPUTS), tl.float32)
                for column in range(0, WIDTH, COLUMNS):
                    columns = column + tl.arange(0, COLUMNS)
                    u_cells, u_mask = _cells(output_rows, output_slots, ids, used, columns, WIDTH)
                    u = tl.load(u_cells, u_mask, 0.0, cache_modifier=".cg")
                    for part in range(first, stop, INPUTS):
                        near, real = _window(tokens, at, left, part, stop)
                        h_cells, h_mask = _cells(
                            input_rows, input_slots, near, real, columns, WIDTH
                        )
                        h = tl.load(h_cells, h_mask, 0.0, cache_modifier=".cg")
                        scores = tl.dot(h, tl.trans(u), scores)
                counted = tl.arange(0, INPUTS) < (1 if CBOW else stop - first)
                if CBOW:  # u·h is the mean of u·v, and every word of the window gets the same g
                    scores = tl.broadcast_to(
                        tl.sum(scores, 0)[None, :] / context.to(tl.float32), (INPUTS, OUTPUTS)
                    )
                x = scores * signs[None, :]
                e = tl.exp(-tl.abs(x))
                loss += tl.where(
                    counted[:, None] & used[None, :], tl.maximum(-x, 0.0) + tl.log(1 + e), 0.0
                )
                g = rate * signs[None, :] * tl.where(x > 0, e, 1.0) / (1 + e)

                u_factors = tl.load(output_factors + ids, used, 0.0)
                if CBOW:
                    u_factors = u_factors / context.to(tl.float32)
                for column in range(0, WIDTH, COLUMNS):
                    columns = column + tl.arange(0, COLUMNS)
                    u_cells, u_mask = _cells(output_rows, output_slots, ids, used, columns, WIDTH)
                    h_change = tl.dot(g, tl.load(u_cells, u_mask, 0.0, cache_modifier=".cg"))
                    u_change = tl.zeros((OUTPUTS, COLUMNS), tl.float32)
                    for part in range(first, stop, INPUTS):
                        near, real = _window(tokens, at, left, part, stop)
                        h_cells, h_mask = _cells(
                            input_rows, input_slots, near, real, columns, WIDTH
                        )
                        h = tl.load(h_cells, h_mask, 0.0, cache_modifier=".cg")
                        u_change = tl.dot(tl.trans(g), h, u_change)
                    tl.atomic_add(u_cells, u_change * u_factors[:, None], u_mask, sem="relaxed")
                    for part in range(first, stop, INPUTS):
                        near, real = _window(tokens, at, left, part, stop)
                        h_cells, h_mask = _cells(
                            input_rows, input_slots, near, real, columns, WIDTH
                        )
                        h_factors = tl.load(input_factors + near, real, 0.0)
                        tl.atomic_add(h_cells, h_change * h_factors[:, None], h_mask, sem="relaxed")
                tl.debug_barrier()  # the next step reads rows that other warps have just changed
    tl.store(losses + lane, tl.sum(loss))
    tl.store(pairs + lane, count)


def constants(objective: Objective, width: int) -> dict[str, Any]:
    """What the kernel is compiled for."""
    outputs = min(MOST_OUTPUTS, max(16, triton.next_power_of_2(objective.most_outputs)))
    return {
        "CBOW": objective.cbow,
        "HIERARCHICAL": objective.hierarchical,
        "FIXED_WINDOW": objective.fixed_window,
        "LOOKS_AHEAD": objective.looks_ahead,
        "NEGATIVE": objective.negative,
        "OUTPUT_STEPS": triton.cdiv(objective.most_outputs, outputs),
        "OUTPUTS": outputs,
        "WIDTH": width,
        "COLUMNS": min(128, max(16, triton.next_power_of_2(width))),
    }


def train_wave(
    wave: Wave, objective: DeviceObjective, tables: Sequence[DeviceTable], factors: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    host, device = objective.host, wave.tokens.device
    losses = torch.empty(wave.lanes, dtype=torch.float32, device=device)
    pairs = torch.empty(wave.lanes, dtype=torch.int64, device=device)
    wave_kernel[(wave.lanes,)](
        *(wave.tokens, wave.begins, wave.ends, wave.places, wave.keys, wave.rates),
        objective.tree if host.hierarchical else objective.noise,
        *(tables[INPUT].rows, tables[INPUT].slots, factors[INPUT]),
        *(tables[OUTPUT].rows, tables[OUTPUT].slots, factors[OUTPUT]),
        *(losses, pairs, len(wave.tokens), wave.span, len(factors[INPUT]), host.window),
        **constants(host, tables[INPUT].rows.shape[1]),
        num_warps=WARPS,
        num_stages=1,  # pipelined loads would read rows earlier, and so make them staler
    )
    return losses.sum(), pairs.sum()


def engine_for(device: torch.device) -> Engine:
    """As many lanes as the GPU holds, but no more than were shown to keep the quality."""
    on_gpu = device.type == "cuda"
    processors = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1
    return Engine(train_wave, PROGRAMS_PER_SM * min(processors, H100_SMS), SPAN)
