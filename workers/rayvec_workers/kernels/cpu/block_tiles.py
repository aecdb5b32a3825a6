"""The arithmetic of a block's step, in registers: four inputs h against a list of output rows u.

The weights, the scores and then g are matrices with a line of four floats for each output row, so a
vector of eight holds two lines. Each product keeps a tile of 4 by 3 vectors in registers, and so
needs 7 loads for 12 multiply-adds. `hidden` is the four inputs' copies, one after another.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types

from rayvec_workers.kernels.cpu.simd import (
    I64,
    VECTOR_BYTES,
    Address,
    Code,
    Variable,
    generated,
)
from rayvec_workers.records import CPU_BLOCK
from rayvec_workers.rows import CACHE_LINE

INPUTS, TILE = CPU_BLOCK, 3
LOSS_SUMS = 16  # scores that become g at once. Fewer would wait on each other's long chains.
SPARE_LINES = LOSS_SUMS // INPUTS  # that a matrix needs after its last
_LINE = 4 * INPUTS  # the bytes of a matrix's line
_INT, _FLOAT = types.int64, types.float32


@generated(Address, _INT, _FLOAT, _FLOAT, Address, Address, Address, _FLOAT, _FLOAT)
def weigh(
    code: Code,
    weights: Address,
    targets: ir.Value,
    first: ir.Value,
    gap: ir.Value,
    places: Address,
    lows: Address,
    highs: Address,
    top: ir.Value,
    slope: ir.Value,
) -> None:
    """Fills in the weights of so many targets, which stand at positions first, first + gap, ...

    An input at a place reaches the other positions strictly between its low and its high, and each
    weighs top − slope · distance. The line after the targets' gets each input's total.
    """
    place, low, high = (values.load(INPUTS).repeated() for values in (places, lows, highs))
    top, slope, gap, first = (code.splat(value, 8) for value in (top, slope, gap, first))
    positions = Variable(gap.times_plus(code.numbers([0] * INPUTS + [1] * INPUTS), first))
    totals = Variable(code.constant(0.0, 8))
    with code.loop(targets, 2) as target:
        at = positions.get()
        weight = abs(at - place).if_above(0.0, top - slope * abs(at - place), 0.0)
        weight = (high - at).if_above(0.0, (at - low).if_above(0.0, weight, 0.0), 0.0)
        weights.at(target, _LINE).store(weight)
        totals.set(totals.get() + weight)
        positions.set(gap.times_plus(2.0, at))
    total = totals.get()
    weights.at(targets, _LINE).store(total + total.shuffle(total, [4, 5, 6, 7, 0, 1, 2, 3]))


@generated(Address, _INT, _FLOAT)
def spread(code: Code, weights: Address, count: ir.Value, factor: ir.Value) -> None:
    """Sets so many lines to the first times a factor, and the spare lines after them to zero."""
    line = weights.load(8) * code.splat(factor, 8)
    with code.loop(count, 2) as k:
        weights.at(k, _LINE).store(line)
    weights.at(count, _LINE).store(code.constant(0.0, LOSS_SUMS))


@generated(Address, Address, _INT, Address, _INT)
def score(
    code: Code,
    hidden: Address,
    outputs: Address,
    count: ir.Value,
    matrix: Address,
    stride: ir.Value,
) -> None:
    """Sets each output's line to u·h. Overwrites the line after them."""

    def tile(first: ir.Value, size: int) -> None:
        rows = [outputs.at(first, 8).follow(k) for k in range(size)]
        totals = [[Variable(code.constant(0.0)) for _ in range(INPUTS)] for _ in rows]
        with code.loop(stride, VECTOR_BYTES) as column:
            us = [row.at(column).load() for row in rows]
            for j in range(INPUTS):
                h = hidden.at(j, stride).at(column).load()
                for u, total in zip(us, totals, strict=True):
                    total[j].set(h.times_plus(u, total[j].get()))
        for k in range(0, size, 2):
            two_lines = [variable.get() for total in totals[k : k + 2] for variable in total]
            matrix.at(first, _LINE).at(k, _LINE).store(code.sums(two_lines))

    with code.loop(count, TILE) as first:
        code.unrolled(code.builder.sub(count, first), TILE, lambda size: tile(first, size))


@generated(Address, Address, _INT, _FLOAT, Address)
def gradients(
    code: Code, matrix: Address, weights: Address, count: ir.Value, rate: ir.Value, loss: Address
) -> None:
    """Turns the scores into g = lr · w · σ(−sign(w) · u·h), and adds their loss to the sums.

    A negative's weight w is below zero, and the spare lines' weights are zero.
    """
    sums, rate = Variable(loss.load(LOSS_SUMS)), code.splat(rate, LOSS_SUMS)
    with code.loop(count, SPARE_LINES) as k:
        cell, weight = matrix.at(k, _LINE), weights.at(k, _LINE).load(LOSS_SUMS)
        distance, agrees = abs(cell.load(LOSS_SUMS)), cell.load(LOSS_SUMS) * weight
        # The cap keeps subnormal numbers, which are slow, out of the tables.
        e = (distance.if_above(30.0, 30.0, distance) * -1.0).exp()
        cell.store(rate * weight * agrees.if_above(0.0, e, 1.0) / (e + 1.0))
        # −log σ(x) = max(−x, 0) + log(1 + e^−|x|)
        term = agrees.if_above(0.0, 0.0, distance) + e.log1p()
        sums.set(term.times_plus(abs(weight), sums.get()))
    loss.store(sums.get())


def _stretches(
    code: Code,
    stride: ir.Value,
    coming: Address,
    coming_count: ir.Value,
    emit: Callable[[ir.Value, range], None],
) -> None:
    """Cuts rows into stretches of up to TILE vectors: emit(its offset, its vectors' offsets).

    Four vectors are two and two, as one alone would leave the multiply-add units waiting.
    Each stretch prefetches its part of the coming rows, so that their waits overlap the arithmetic.
    """
    b = code.builder
    vectors = b.udiv(stride, I64(VECTOR_BYTES))
    with code.loop(vectors, TILE) as first:
        left = b.sub(vectors, first)
        is_after_two = b.and_(b.icmp_signed("==", left, I64(1)), b.icmp_signed(">", first, I64(0)))
        is_two = b.or_(is_after_two, b.icmp_signed("==", left, I64(TILE + 1)))
        offset = b.mul(b.sub(first, b.zext(is_after_two, I64)), I64(VECTOR_BYTES))
        with code.loop(coming_count) as k:
            for column in range(0, TILE * VECTOR_BYTES, CACHE_LINE):
                coming.follow(k).at(offset).at(column).prefetch()
        code.unrolled(
            b.select(is_two, I64(2), left),
            TILE,
            lambda n: emit(offset, range(0, n * VECTOR_BYTES, VECTOR_BYTES)),
        )


@generated(Address, Address, _INT, Address, Address, _INT, _INT)
def update_inputs(
    code: Code,
    homes: Address,
    outputs: Address,
    count: ir.Value,
    g: Address,
    coming: Address,
    coming_count: ir.Value,
    stride: ir.Value,
) -> None:
    """Adds Σ_u g·u to each of the four inputs, and prefetches the coming rows."""

    def stretch(offset: ir.Value, columns: range) -> None:
        totals = [[Variable(code.constant(0.0)) for _ in columns] for _ in range(INPUTS)]
        with code.loop(count) as k:
            us = [outputs.follow(k).at(offset).at(column).load() for column in columns]
            for j, of_input in enumerate(totals):
                weight = g.at(k, _LINE).at(j, 4).broadcast()
                for u, total in zip(us, of_input, strict=True):
                    total.set(weight.times_plus(u, total.get()))
        for j, of_input in enumerate(totals):
            home = homes.follow(j).at(offset)
            for column, total in zip(columns, of_input, strict=True):
                home.at(column).store(home.at(column).load() + total.get())

    _stretches(code, stride, coming, coming_count, stretch)


@generated(Address, Address, _INT, Address, Address, _INT, _INT)
def update_outputs(
    code: Code,
    hidden: Address,
    homes: Address,
    count: ir.Value,
    g: Address,
    coming: Address,
    coming_count: ir.Value,
    stride: ir.Value,
) -> None:
    """Adds Σ_h g·h to each output row, and prefetches the coming rows."""

    def stretch(offset: ir.Value, columns: range) -> None:
        hs = [
            [hidden.at(j, stride).at(offset).at(column).load() for column in columns]
            for j in range(INPUTS)
        ]
        with code.loop(count) as k:
            home = homes.follow(k).at(offset)
            us = [home.at(column).load() for column in columns]
            for j, of_input in enumerate(hs):
                weight = g.at(k, _LINE).at(j, 4).broadcast()
                us = [weight.times_plus(h, u) for h, u in zip(of_input, us, strict=True)]
            for column, u in zip(columns, us, strict=True):
                home.at(column).store(u)

    _stretches(code, stride, coming, coming_count, stretch)


@generated(Address, Address, _INT)
def copy_inputs(code: Code, hidden: Address, rows: Address, stride: ir.Value) -> None:
    sources = [rows.follow(j) for j in range(INPUTS)]
    with code.loop(stride, VECTOR_BYTES) as column:
        for j, source in enumerate(sources):
            hidden.at(j, stride).at(column).store(source.at(column).load())
