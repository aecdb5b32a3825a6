"""The arithmetic of training, in registers: a few input vectors against a position's output rows.

Both objectives are sums of log σ(s · u·h) with a sign s = ±1 for each output row u: negative
sampling has + for the target and − for each negative, hierarchical softmax the bits of the
target's path. With g = lr · s · σ(−s · u·h), a step is  h += Σ_u g·u  and  u += Σ_h g·h.

Rows are named by address, and `stride` is a padded row's size in bytes. A list of rows is an array
of addresses. The scores, and then g, form a matrix with a line of `pitch` bytes for each input.
"""

import math
from collections.abc import Callable
from typing import Any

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
from rayvec_workers.rows import CACHE_LINE

# These three fill AVX2's 16 registers.
_TILE = 6  # output rows that two inputs are scored against at once
_STRETCH = 14  # the most vectors of one row that are held at once
_PAIRED = 7  # the same, where those of two rows are held
_CHAINS = 8  # the fewest that keep the multiply-add units busy

AHEAD = 24  # how far down the list of output rows an update prefetches

# A thread's loss is 8 sums and 8 products, in float32: Σ sums + Σ log(products). Multiplying the
# terms 1 + e^−|x| spares a logarithm for each.
SUMS, PRODUCTS, LOSS_SIZE = 0, 8, 16

_INT = types.int64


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


@generated(Address, _INT, Address, _INT, Address, _INT, _INT)
def score(
    code: Code,
    inputs: Address,
    count: ir.Value,
    outputs: Address,
    size: ir.Value,
    matrix: Address,
    pitch: ir.Value,
    stride: ir.Value,
) -> None:
    """matrix[j, k] = inputs[j] · outputs[k]. Overwrites up to 7 cells past each line's end."""
    b = code.builder
    even = b.and_(count, I64(-2))
    with code.loop(size, _TILE) as first_output:

        def tile(rows: int) -> None:
            us = [outputs.at(first_output, 8).follow(k) for k in range(rows)]

            def lines(first: ir.Value, together: int) -> None:
                hs = [inputs.at(first, 8).follow(n) for n in range(together)]
                for n, dots in enumerate(_dot_products(code, hs, us, stride)):
                    matrix.at(first, pitch).at(n, pitch).at(first_output, 4).store(dots)

            with b.if_then(b.icmp_signed(">", even, I64(0))), code.loop(even, 2) as j:
                lines(j, 2)  # two inputs at once halve the loads and hide the latency
            with b.if_then(b.icmp_signed("<", even, count)):
                lines(even, 1)

        code.unrolled(b.sub(size, first_output), _TILE, tile)


@generated(Address, _INT, _INT, _INT, Address, types.float32, Address)
def gradients(
    code: Code,
    matrix: Address,
    count: ir.Value,
    size: ir.Value,
    pitch: ir.Value,
    signs: Address,
    rate: ir.Value,
    loss: Address,
) -> None:
    """Turns the scores into g, and adds their loss."""
    sums, products = loss.at(SUMS, 4), loss.at(PRODUCTS, 4)
    with code.loop(size, 8) as first:
        real = code.ones_first(code.builder.sub(size, first))
        sign = signs.at(first, 4).load(8) * real
        step = sign * code.splat(rate, 8)
        linear, product = Variable(sums.load(8)), Variable(products.load(8))
        with code.loop(count) as j:
            cell = matrix.at(j, pitch).at(first, 4)
            x = cell.load(8) * sign
            distance = abs(x)
            # The cap keeps subnormal numbers, which are slow, out of the tables.
            e = (distance.if_above(30.0, 30.0, distance) * -1.0).exp()
            term = e.times_plus(real, 1.0)
            cell.store(step * x.if_above(0.0, e, 1.0) / term)
            # −log σ(x) = max(−x, 0) + log(1 + e^−|x|)
            linear.set(linear.get() + x.if_above(0.0, 0.0, distance))
            product.set(product.get() * term)
        mantissa, exponent = product.get().frexp()
        products.store(mantissa)
        sums.store(exponent.times_plus(math.log(2), linear.get()))


def _stretches(code: Code, stride: ir.Value, emit: Callable[[ir.Value, range], None]) -> None:
    """Cuts rows into stretches that fit the registers: emit(its offset, its vectors' offsets)."""
    b = code.builder
    vectors = b.udiv(stride, I64(VECTOR_BYTES))
    # Stretches of _CHAINS vectors, until what is left fits.
    last = b.sub(vectors, I64(_STRETCH - _CHAINS))
    with code.loop(last, _CHAINS) as first:
        left = b.sub(vectors, first)
        length = b.select(b.icmp_signed(">", left, I64(_STRETCH)), I64(_CHAINS), left)
        offset = b.mul(first, I64(VECTOR_BYTES))
        code.unrolled(
            length, _STRETCH, lambda n: emit(offset, range(0, n * VECTOR_BYTES, VECTOR_BYTES))
        )


def _weighted_sums(adding: bool, prefetching: bool = False) -> Any:
    def emit(
        code: Code,
        targets: Address,
        target_count: ir.Value,
        sources: Address,
        source_count: ir.Value,
        weights: Address,
        target_step: ir.Value,
        source_step: ir.Value,
        stride: ir.Value,
    ) -> None:
        def stretch(offset: ir.Value, columns: range) -> None:
            with code.loop(target_count) as t:
                target = targets.follow(t).at(offset)
                totals = [
                    Variable(target.at(column).load() if adding else code.constant(0.0))
                    for column in columns
                ]
                if prefetching:
                    coming = targets.at(AHEAD, 8).follow(t).at(offset)
                    for column in range(0, columns.stop, CACHE_LINE):
                        coming.at(column).prefetch()
                with code.loop(source_count) as s:
                    source = sources.follow(s).at(offset)
                    weight = weights.at(t, target_step).at(s, source_step).broadcast()
                    for column, total in zip(columns, totals, strict=True):
                        total.set(weight.times_plus(source.at(column).load(), total.get()))
                for column, total in zip(columns, totals, strict=True):
                    target.at(column).store(total.get())

        _stretches(code, stride, stretch)

    emit.__name__ = f"weighted_sums_{adding}_{prefetching}"
    return generated(Address, _INT, Address, _INT, Address, _INT, _INT, _INT)(emit)


# f(targets, their count, sources, their count, weights, target_step, source_step, stride) gives
# target t the sum over s of sources[s] times the weight t · target_step + s · source_step bytes in.
set_sums = _weighted_sums(adding=False)
add_sums = _weighted_sums(adding=True)
add_sums_and_prefetch = _weighted_sums(adding=True, prefetching=True)


@generated(Address, Address, Address, _INT, _INT, Address, Address, _INT, types.float32, _INT)
def update_from_one(
    code: Code,
    hidden: Address,
    outputs: Address,
    homes: Address,
    size: ir.Value,
    distinct: ir.Value,
    g: Address,
    words: Address,
    count: ir.Value,
    share: ir.Value,
    stride: ir.Value,
) -> None:
    """For one h: adds g·h to each output row u, at its home, and share · Σ_u g·u to every word.

    h and that sum stay in registers. If no output is named twice, one pass over them does both.
    """
    b = code.builder
    vectors = b.udiv(stride, I64(VECTOR_BYTES))

    def stretch(offset: ir.Value, length: int) -> None:
        columns = range(0, length * VECTOR_BYTES, VECTOR_BYTES)
        hs = [hidden.follow(0).at(offset).at(column).load() for column in columns]
        totals = [Variable(code.constant(0.0)) for _ in columns]

        def visit(rows: Address, summing: bool, changing: bool) -> None:
            with code.loop(size) as k:
                row, home = rows.follow(k).at(offset), homes.follow(k).at(offset)
                coming, weight = homes.at(AHEAD, 8).follow(k).at(offset), g.at(k, 4).broadcast()
                for column in range(0, columns.stop * changing, CACHE_LINE):
                    coming.at(column).prefetch()
                for column, h, total in zip(columns, hs, totals, strict=True):
                    u = row.at(column).load()
                    if summing:
                        total.set(weight.times_plus(u, total.get()))
                    if changing:
                        home.at(column).store(weight.times_plus(h, u))

        with b.if_else(b.icmp_signed("!=", distinct, I64(0))) as (once, twice):
            with once:
                visit(outputs, summing=True, changing=True)
            with twice:
                visit(outputs, summing=True, changing=False)
                visit(homes, summing=False, changing=True)
        with code.loop(count) as j:
            word = words.follow(j).at(offset)
            for column, total in zip(columns, totals, strict=True):
                cell = word.at(column)
                cell.store(total.get().times_plus(code.splat(share), cell.load()))

    with code.loop(vectors, _PAIRED) as first:
        offset = b.mul(first, I64(VECTOR_BYTES))
        code.unrolled(b.sub(vectors, first), _PAIRED, lambda length: stretch(offset, length))


@generated(Address, Address, _INT, _INT)
def copy_rows(
    code: Code, targets: Address, sources: Address, count: ir.Value, stride: ir.Value
) -> None:
    def stretch(offset: ir.Value, columns: range) -> None:
        with code.loop(count) as i:
            target, source = targets.follow(i).at(offset), sources.follow(i).at(offset)
            for column in columns:
                target.at(column).store(source.at(column).load())

    _stretches(code, stride, stretch)


@generated(Address, _INT)
def prefetch_row(code: Code, row: Address, stride: ir.Value) -> None:
    with code.loop(stride, CACHE_LINE) as column:
        row.at(column).prefetch()


@generated(Address, _INT, Address, Address, _INT)
def copy_twice(
    code: Code, rows: Address, count: ir.Value, first: Address, second: Address, stride: ir.Value
) -> None:
    """Copies listed rows to two lists, reading each once, as another thread may change it."""
    with code.loop(count) as i, code.loop(stride, VECTOR_BYTES) as column:
        value = rows.follow(i).at(column).load()
        for copies in (first, second):
            copies.follow(i).at(column).store(value)


@generated(Address, _INT, Address, Address, types.float32, _INT)
def add_differences(
    code: Code,
    rows: Address,
    count: ir.Value,
    after: Address,
    before: Address,
    scale: ir.Value,
    stride: ir.Value,
) -> None:
    """Adds scale · (after − before) to the rows; all three are lists."""
    with code.loop(count) as i, code.loop(stride, VECTOR_BYTES) as column:
        cell = rows.follow(i).at(column)
        change = after.follow(i).at(column).load() - before.follow(i).at(column).load()
        cell.store(change.times_plus(code.splat(scale), cell.load()))
