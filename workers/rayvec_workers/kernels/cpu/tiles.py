"""The arithmetic of training, in registers: a few input vectors against up to six output rows.

Both objectives are sums of log σ(s · u·h) with a sign s = ±1 for each output row u: negative
sampling has + for the target and − for each negative, hierarchical softmax the bits of the
target's path. With g = lr · s · σ(−s · u·h), a step is  h += Σ_u g·u  and  u += Σ_h g·h.

Rows are named by address, and `stride` is a padded row's size in bytes.
"""

import math

from llvmlite import ir
from numba import types

from rayvec_workers.kernels.cpu.simd import (
    I64,
    VECTOR_BYTES,
    Address,
    Code,
    Variable,
    Vector,
    generated,
)
from rayvec_workers.records import STEP_INPUTS

TILE = 6  # six rows and their six changes, with three temporaries, fill AVX2's 16 registers
AHEAD = 4 * TILE  # how far down the list of output rows a tile prefetches

# A thread's float32 state: 8 sums and 8 products, with loss = Σ sums + Σ log(products), then
# 8 values of g for each input. Multiplying the terms 1 + e^−|x| spares a logarithm for each.
SUMS, PRODUCTS, GRADIENTS = 0, 8, 16
STATE_SIZE = GRADIENTS + 8 * (STEP_INPUTS + 1)


def _dot_products(
    code: Code, inputs: list[Address], outputs: list[Address], stride: ir.Value
) -> list[Vector]:
    """For each input, a vector of its dot products with the outputs."""
    totals = [[Variable(code.constant(0.0)) for _ in outputs] for _ in inputs]
    with code.loop(stride, VECTOR_BYTES) as column:
        hs = [row.at(column).load() for row in inputs]
        for k, row in enumerate(outputs):
            u = row.at(column).load()
            for h, total in zip(hs, totals, strict=True):
                total[k].set(h.times_plus(u, total[k].get()))
    return [code.sums([variable.get() for variable in total]) for total in totals]


def _gradients(
    code: Code, size: int, count: ir.Value, signs: Address, rate: ir.Value, state: Address
) -> None:
    """Turns the dot products in the state into g, and adds their loss."""
    sign = signs.load(8)
    step = sign * code.splat(rate, 8)
    linear = Variable(code.constant(0.0, 8))
    product = Variable(state.at(PRODUCTS, 4).load(8))
    with code.loop(count) as i:
        cell = state.at(GRADIENTS, 4).at(i, 32)
        x = cell.load(8) * sign
        distance = abs(x)
        # The cap keeps subnormal numbers, which are slow, out of the tables.
        e = (distance.if_above(30.0, 30.0, distance) * -1.0).exp()
        cell.store(step * x.if_above(0.0, e, 1.0) / (e + 1.0))
        # −log σ(x) = max(−x, 0) + log(1 + e^−|x|)
        linear.set(linear.get() + x.if_above(0.0, 0.0, distance))
        product.set(product.get() * (e + 1.0))
    mantissa, exponent = product.get().first(size, 1.0).frexp()
    kept = state.at(PRODUCTS, 4).load(8)
    state.at(PRODUCTS, 4).store(mantissa.shuffle(kept, [k + 8 * (k >= size) for k in range(8)]))
    sums = state.at(SUMS, 4)
    sums.store(sums.load(8) + exponent.times_plus(math.log(2), linear.get().first(size, 0.0)))


def _tile(
    code: Code,
    size: int,
    inputs: Address,
    input_rows: Address,
    count: ir.Value,
    outputs: Address,
    output_rows: Address,
    signs: Address,
    rate: ir.Value,
    stride: ir.Value,
    state: Address,
) -> None:
    b = code.builder
    gradients = state.at(GRADIENTS, 4)
    sources = [outputs.follow(k) for k in range(size)]

    def score(first: ir.Value, together: int) -> None:
        rows = [inputs.at(first, stride).at(n, stride) for n in range(together)]
        for n, dots in enumerate(_dot_products(code, rows, sources, stride)):
            gradients.at(first, 32).at(n, 32).store(dots)

    even = b.and_(count, I64(-2))
    with b.if_then(b.icmp_signed(">", even, I64(0))), code.loop(even, 2) as i:
        score(i, 2)  # two inputs at once halve the loads and hide the latency
    with b.if_then(b.icmp_signed("<", even, count)):
        score(even, 1)
    _gradients(code, size, count, signs, rate, state)

    with code.loop(stride, VECTOR_BYTES) as column:
        us = [row.at(column).load() for row in sources]
        changes = [Variable(code.constant(0.0)) for _ in us]
        with code.loop(count) as i:
            h = inputs.at(i, stride).at(column).load()
            home = input_rows.follow(i).at(column)
            updated = home.load()
            for k, (u, change) in enumerate(zip(us, changes, strict=True)):
                g = gradients.at(i, 32).at(k, 4).broadcast()
                updated = g.times_plus(u, updated)
                change.set(g.times_plus(h, change.get()))
            home.store(updated)
        for k, change in enumerate(changes):
            home = output_rows.follow(k).at(column)
            home.store(home.load() + change.get())
            output_rows.follow(k + AHEAD).at(column).prefetch()


@generated(
    types.int64,
    Address,
    Address,
    types.int64,
    Address,
    Address,
    Address,
    types.float32,
    types.int64,
    Address,
)
def train_tile(code: Code, size: ir.Value, *arguments: ir.Value) -> None:
    """train_tile(size, inputs, input_rows, count, outputs, output_rows, signs, rate, stride, state)

    Reads `count` input vectors, which lie one after another at `inputs`, and the `size` rows that
    `outputs` lists. Adds their changes to the rows that `input_rows` and `output_rows` list.
    Reading and writing are apart so that a row that a step names twice gets its exact gradient.
    """
    b = code.builder
    done = b.append_basic_block("done")
    switch = b.switch(size, done)
    for n in range(1, TILE + 1):
        case = b.append_basic_block(f"tile{n}")
        switch.add_case(I64(n), case)
        b.position_at_end(case)
        _tile(code, n, *arguments)
        b.branch(done)
    b.position_at_end(done)


@generated(Address, types.int64, Address, types.int64)
def gather_rows(
    code: Code, rows: Address, count: ir.Value, copies: Address, stride: ir.Value
) -> None:
    """Copies the listed rows to consecutive places."""
    with code.loop(count) as i:
        row, copy = rows.follow(i), copies.at(i, stride)
        with code.loop(stride, VECTOR_BYTES) as column:
            copy.at(column).store(row.at(column).load())


@generated(Address, types.int64, Address, Address, types.int64)
def average_rows(
    code: Code, rows: Address, count: ir.Value, mean: Address, zeroed: Address, stride: ir.Value
) -> None:
    """CBOW's h: the mean of the listed rows. Also clears the row that will gather h's change."""
    scale = code.constant(1.0) / code.splat(code.builder.sitofp(count, ir.FloatType()))
    with code.loop(stride, VECTOR_BYTES) as column:
        total = Variable(code.constant(0.0))
        with code.loop(count) as i:
            total.set(total.get() + rows.follow(i).at(column).load())
        mean.at(column).store(total.get() * scale)
        zeroed.at(column).store(code.constant(0.0))


@generated(Address, types.int64, Address, types.int64)
def add_to_rows(
    code: Code, rows: Address, count: ir.Value, change: Address, stride: ir.Value
) -> None:
    with code.loop(count) as i:
        row = rows.follow(i)
        with code.loop(stride, VECTOR_BYTES) as column:
            row.at(column).store(row.at(column).load() + change.at(column).load())


@generated(Address, types.int64)
def prefetch_row(code: Code, row: Address, stride: ir.Value) -> None:
    with code.loop(stride, 64) as column:
        row.at(column).prefetch()


@generated(Address, types.int64, Address, Address, types.float32, types.int64)
def add_differences(
    code: Code,
    rows: Address,
    count: ir.Value,
    after: Address,
    before: Address,
    scale: ir.Value,
    stride: ir.Value,
) -> None:
    """Adds scale · (after − before) to the listed rows; both lie one row after another."""
    with code.loop(count) as i, code.loop(stride, VECTOR_BYTES) as column:
        cell = rows.follow(i).at(column)
        change = after.at(i, stride).at(column).load() - before.at(i, stride).at(column).load()
        cell.store(change.times_plus(code.splat(scale), cell.load()))
