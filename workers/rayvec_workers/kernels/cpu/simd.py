"""Explicit float vectors: a thin layer over LLVM's IR builder, for use in Numba intrinsics.

Python loops over these objects unroll at compile time, so a tile's rows stay in registers. LLVM
lowers the vectors to AVX2, AVX-512 or NEON.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)


def _target_features() -> str:
    if config.CPU_FEATURES is not None:
        return config.CPU_FEATURES
    try:
        return binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every platform
        return ""


VECTOR_FLOATS = 16 if "+avx512f" in _target_features() else 8  # floats in a vector of a row
VECTOR_BYTES = 4 * VECTOR_FLOATS


class Vector:
    """A float vector in a register."""

    def __init__(self, code: Code, value: ir.Value) -> None:
        self.code, self.builder, self.value = code, code.builder, value
        self.width: int = value.type.count

    def _operand(self, other: Vector | float) -> ir.Value:
        return other.value if isinstance(other, Vector) else ir.Constant(self.value.type, other)

    def _like(self, value: ir.Value) -> Vector:
        return Vector(self.code, value)

    def _llvm(self, name: str, *others: Vector | float) -> Vector:
        operands = [self.value, *map(self._operand, others)]
        return self._like(
            self.code.call(f"llvm.{name}.v{self.width}f32", self.value.type, operands)
        )

    def __add__(self, other: Vector | float) -> Vector:
        return self._like(self.builder.fadd(self.value, self._operand(other)))

    def __sub__(self, other: Vector | float) -> Vector:
        return self._like(self.builder.fsub(self.value, self._operand(other)))

    def __mul__(self, other: Vector | float) -> Vector:
        return self._like(self.builder.fmul(self.value, self._operand(other)))

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._like(self.builder.fdiv(self.value, self._operand(other)))

    def __abs__(self) -> Vector:
        return self._llvm("fabs")

    def times_plus(self, factor: Vector | float, term: Vector | float) -> Vector:
        return self._llvm("fmuladd", factor, term)

    def if_above(self, bound: float, then: Vector | float, otherwise: Vector | float) -> Vector:
        above = self.builder.fcmp_ordered(">", self.value, self._operand(bound))
        return self._like(self.builder.select(above, self._operand(then), self._operand(otherwise)))

    def shuffle(self, other: Vector | float, picks: Sequence[int]) -> Vector:
        """Picks elements from this vector followed by the other."""
        mask = ir.Constant(ir.VectorType(I32, len(picks)), list(picks))
        return self._like(self.builder.shuffle_vector(self.value, self._operand(other), mask))

    def repeated(self) -> Vector:
        """Returns a vector of eight, which holds these four elements twice."""
        return self.shuffle(self, [0, 1, 2, 3] * 2)

    def _bits(self) -> ir.Value:
        return self.builder.bitcast(self.value, ir.VectorType(I32, self.width))

    def exp(self) -> Vector:
        """e^x to about 3e-6 of its value, for |x| < 80: 2^n · e^r with |r| ≤ ln(2)/2."""
        rounder = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
        shifted = self.times_plus(1 / math.log(2), rounder)
        r = (shifted - rounder).times_plus(-math.log(2), self)
        series = r.times_plus(1 / 120, 1 / 24)
        for coefficient in (1 / 6, 1 / 2, 1.0, 1.0):
            series = series.times_plus(r, coefficient)
        n = shifted._bits()
        scaled = self.builder.add(series._bits(), self.builder.shl(n, ir.Constant(n.type, 23)))
        return self._like(self.builder.bitcast(scaled, self.value.type))

    def log1p(self) -> Vector:
        """log(1 + x) to about 1e-5 of its value, for 0 ≤ x ≤ 1, by a fitted polynomial."""
        series = self.times_plus(-0.023335604, 0.099863851)
        for coefficient in (-0.20883141, 0.32475758, -0.49930251, 0.99999033):
            series = series.times_plus(self, coefficient)
        return series * self

    def frexp(self) -> tuple[Vector, Vector]:
        """(m, n) with x = m · 2^n and m in [1, 2), for positive x."""
        b, bits = self.builder, self._bits()
        n = b.sub(b.lshr(bits, ir.Constant(bits.type, 23)), ir.Constant(bits.type, 127))
        m = b.sub(bits, b.shl(n, ir.Constant(bits.type, 23)))
        return self._like(b.bitcast(m, self.value.type)), self._like(b.sitofp(n, self.value.type))


class Variable:
    """A vector that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, start: Vector) -> None:
        self.code = start.code
        self.cell = cgutils.alloca_once(start.builder, start.value.type)
        self.set(start)

    def get(self) -> Vector:
        return Vector(self.code, self.code.builder.load(self.cell))

    def set(self, vector: Vector) -> None:
        self.code.builder.store(vector.value, self.cell)


class Address:
    """A place in memory."""

    def __init__(self, code: Code, value: ir.Value) -> None:
        self.code, self.builder = code, code.builder
        is_number = isinstance(value.type, ir.IntType)
        self.pointer = self.builder.inttoptr(value, cgutils.voidptr_t) if is_number else value

    def at(self, index: ir.Value | int, size: ir.Value | int = 1) -> Address:
        """The place `index` items of `size` bytes further on."""
        index, size = (I64(n) if isinstance(n, int) else n for n in (index, size))
        return Address(self.code, self.builder.gep(self.pointer, [self.builder.mul(index, size)]))

    def _as(self, kind: ir.Type) -> ir.Value:
        return self.builder.bitcast(self.pointer, kind.as_pointer())

    def load(self, width: int = VECTOR_FLOATS) -> Vector:
        return Vector(self.code, self.builder.load(self._as(ir.VectorType(F32, width)), align=4))

    def store(self, vector: Vector) -> None:
        self.builder.store(vector.value, self._as(vector.value.type), align=4)

    def broadcast(self) -> Vector:
        return self.code.splat(self.builder.load(self._as(F32)))

    def follow(self, index: ir.Value | int) -> Address:
        """Reads this place as an array of addresses."""
        return Address(self.code, self.builder.load(self.at(index, 8)._as(I64)))

    def prefetch(self) -> None:
        """Prefetches for writing, so that another core's line comes over in one trip."""
        self.code.call("llvm.prefetch.p0", ir.VoidType(), [self.pointer, I32(1), I32(3), I32(1)])


class Code:
    """The function being generated."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def call(self, name: str, result: ir.Type, operands: list[ir.Value]) -> ir.Value:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, operands)

    def constant(self, value: float, width: int = VECTOR_FLOATS) -> Vector:
        return Vector(self, ir.Constant(ir.VectorType(F32, width), value))

    def splat(self, scalar: ir.Value, width: int = VECTOR_FLOATS) -> Vector:
        one = self.builder.insert_element(self.constant(0.0, width).value, scalar, I32(0))
        return Vector(self, one).shuffle(0.0, [0] * width)

    @contextlib.contextmanager
    def loop(self, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
        """for i in range(0, stop, step), and at least once."""
        b = self.builder
        before, body = b.block, b.append_basic_block("loop")
        b.branch(body)
        b.position_at_end(body)
        index = b.phi(I64)
        index.add_incoming(I64(0), before)
        yield index
        following = b.add(index, I64(step))
        index.add_incoming(following, b.block)
        after = b.append_basic_block("after")
        back = b.cbranch(b.icmp_signed("<", following, stop), body, after)
        # These loops are short and already fill the registers: unrolling only adds branches.
        hint = b.module.add_metadata([ir.MetaDataString(b.module, "llvm.loop.unroll.disable")])
        node = ir.MDValue(b.module, [], name=str(len(b.module.metadata)))
        node.operands = (node, hint)
        node.__class__ = _LoopNode
        back.set_metadata("llvm.loop", node)
        b.position_at_end(after)

    def unrolled(self, size: ir.Value, most: int, emit: Callable[[int], None]) -> None:
        """Runs the code of emit(min(size, most)), where size is positive."""
        b = self.builder
        cases = [b.append_basic_block(f"size{n + 1}") for n in range(most)]
        done, switch = b.append_basic_block("done"), b.switch(size, cases[-1])
        for n, case in enumerate(cases, 1):
            switch.add_case(I64(n), case)
            b.position_at_end(case)
            emit(n)
            b.branch(done)
        b.position_at_end(done)

    def numbers(self, values: Sequence[float]) -> Vector:
        return Vector(self, ir.Constant(ir.VectorType(F32, len(values)), list(map(float, values))))

    def ones_first(self, count: ir.Value) -> Vector:
        """A vector of eight: ones in the first `count`, then zeros."""
        numbers = self.numbers(range(8))
        return (self.splat(self.builder.sitofp(count, F32), 8) - numbers).if_above(0.0, 1.0, 0.0)

    def sums(self, vectors: Sequence[Vector]) -> Vector:
        """A vector of eight, of which element k is the sum of vectors[k]."""

        def pairwise(
            left: Sequence[int], right: Sequence[int], items: list[Vector]
        ) -> list[Vector]:
            pairs = zip(items[::2], [*items[1::2], items[-1]], strict=False)
            return [a.shuffle(b, left) + a.shuffle(b, right) for a, b in pairs]

        items = [
            v if v.width == 8 else v.shuffle(v, range(8)) + v.shuffle(v, range(8, 16))
            for v in vectors
        ]
        for _ in range(2):  # within 128-bit halves, where shuffles are cheapest
            items = pairwise([0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15], items)
        return pairwise([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15], items)[0]


class _LoopNode(ir.MDValue):
    """Loop metadata names itself as its first operand, so it cannot be hashed by content."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__


def generated(*arguments: Any) -> Callable[[Callable[..., None]], Any]:
    """Makes `emit(code, *values)` a Numba intrinsic that takes one tuple of these types.

    `Address` stands for an int64 that `emit` receives as an address.
    """
    kinds = [types.int64 if kind is Address else kind for kind in arguments]

    def decorate(emit: Callable[..., None]) -> Any:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, given: Any) -> Any:
            code = Code(builder)
            values = cgutils.unpack_tuple(builder, given[0])
            casts = zip(values, signature.args[0], kinds, arguments, strict=True)
            operands = []
            for value, actual, kind, wanted in casts:
                value = context.cast(builder, value, actual, kind)
                operands.append(Address(code, value) if wanted is Address else value)
            emit(code, *operands)
            return context.get_dummy_value()

        def typer(typing_context: Any, *values: Any) -> Any:
            return types.void(types.StarArgTuple.from_types(values)), lower

        typer.__name__ = emit.__name__
        function = intrinsic(typer)
        function.emit = emit  # to generate its code for another processor
        return function

    return decorate


@intrinsic
def take_ticket(typing_context: Any, counter: Any) -> Any:
    """Atomically adds one to counter[0], and returns what it held."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, given: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, given[0])
        return builder.atomic_rmw("add", array.data, I64(1), "monotonic")

    return types.int64(counter), lower
