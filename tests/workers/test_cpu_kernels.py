import itertools
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from helpers import MODES, ROOT
from rayvec_workers.kernels import Backend
from rayvec_workers.kernels.cpu.train import CpuKernel
from rayvec_workers.records import LocalTable
from rayvec_workers.threads import Threads
from reference import Case, awkward_cases, examples, make_model

CASES = {
    f"{a} {o}: {name}": case for a, o in MODES for name, case in awkward_cases(a, o, 40).items()
}


@pytest.mark.parametrize("name", CASES)
def test_update_and_loss_agree_with_autograd(name):
    case = CASES[name]
    case.attach(kernel := case.kernel(Backend()))
    case.check(case.trained(kernel), case.expected())


@pytest.mark.parametrize("architecture", ["skipgram", "cbow"])
def test_frozen_rows_are_read_and_never_written(architecture):
    case = awkward_cases(architecture, "ns", 40)["seven dimensions, fifteen negatives"]
    frozen = np.arange(9) % 2 == 0
    case.attach(kernel := case.kernel(Backend()), (frozen, frozen))
    case.check(case.trained(kernel), case.expected(factors=[np.float64(~frozen)[:, None]] * 2))


def test_threads_train_each_piece_once():
    case = Case(make_model(50, 8, fixed_window=True, window=1), [[[1, 2, 3]]] * 500)
    case.attach(kernel := CpuKernel(case.objective, Threads(4)))
    assert kernel.train(case.batch()).pairs == 4 * 500


def test_threads_average_their_changes_to_the_top_of_the_tree():
    case = Case(make_model(300, 20, loss="hs"), [[[0, 299, 7, 150, 1]], []])
    case.attach(kernel := CpuKernel(case.objective, Threads(2)))
    tables, loss, pairs = case.expected()
    tables[1][:255] = (tables[1][:255] + case.tables[1][:255]) / 2
    case.check(case.trained(kernel), (tables, loss, pairs))


@pytest.mark.parametrize("architecture", ["skipgram", "cbow"])
def test_threads_average_their_changes_to_the_most_frequent_words_outputs(architecture):
    """Ten words are seen 10,000 times or more."""
    case = Case(make_model(300, 20, architecture), [[[0, 299, 9, 10, 1, 150]], []])
    case.attach(kernel := CpuKernel(case.objective, Threads(2)))
    tables, loss, pairs = case.expected()
    tables[1][:10] = (tables[1][:10] + case.tables[1][:10]) / 2
    case.check(case.trained(kernel), (tables, loss, pairs))


@pytest.mark.parametrize(
    "options",
    [{}, {"fixed_window": True}, {"context": "before"}, {"window": 13, "negative": 20}],
    ids=str,
)
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_blocks_have_the_expected_loss_and_gradient_of_drawn_windows(options, backend):
    """Against drawn windows and negatives. At a rate near 0, the rows hardly move."""
    lines = np.random.default_rng(0).integers(6, size=17).tolist(), [1, 2], [3]
    case = Case(make_model(6, 4, **options), [lines] * 3000, scale=1.0)
    case.rates[:] = 1e-7
    case.tables[0][:, 0] = case.tables[1][:, 1] = 0  # where such small changes are not rounded away
    v, u = (table.astype(float) for table in case.tables)
    counts = np.zeros((2, 6, 6))  # of true and of noise pairs
    for _, context, outputs in examples(
        case.model, case.objective, case.pieces[:500], case.keys[:500]
    ):
        for (row, sign), word in itertools.product(outputs, context):
            counts[int(sign < 0), word, row] += 6
    chances = 1 / (1 + np.exp(-v @ u.T))
    loss = -(counts[0] * np.log(chances) + counts[1] * np.log1p(-chances)).sum()
    g = 1e-7 * (counts[0] * (1 - chances) - counts[1] * chances)
    case.attach(kernel := case.kernel(Backend(backend)))
    tables, found, pairs = case.trained(kernel)
    assert pairs == pytest.approx(counts[0].sum(), rel=0.02)
    assert found == pytest.approx(loss, rel=0.03)
    for after, change in (tables[0][:, 0], g @ u[:, 0]), (tables[1][:, 1], g.T @ v[:, 1]):
        np.testing.assert_allclose(after, change, atol=0.06 * abs(change).max())


def test_rows_past_two_to_the_31_cells():
    """The memory is reserved but never touched, apart from the rows in use."""
    case = awkward_cases("skipgram", "ns")["usual"]
    kernel = case.kernel(Backend())
    case.attach(kernel)
    near, first = case.local[0], 2**31 // 96
    rows = np.zeros((first + len(near.rows), near.rows.shape[1]), np.float32)
    rows[first:] = near.rows
    kernel.attach([LocalTable(rows, near.slots + np.int32(first)), case.local[1]])
    case.local[0] = LocalTable(rows[first:], near.slots)
    assert first * rows.shape[1] > 2**31
    case.check(case.trained(kernel), case.expected())


_EMIT = """
import sys
from llvmlite import binding, ir
from rayvec_workers.kernels.cpu import block_tiles, simd, tiles

triple, cpu = sys.argv[1:]
module = ir.Module()
function = ir.Function(module, ir.FunctionType(ir.VoidType(), [simd.I64] * 8), "step")
code = simd.Code(ir.IRBuilder(function.append_basic_block()))
values = [simd.Address(code, a) if n in (0, 2, 4) else a for n, a in enumerate(function.args)]
tiles.score.emit(code, *values[:7])
tiles.add_sums.emit(code, *values)
block = [simd.Address(code, a) if n in (0, 1, 3, 4) else a for n, a in enumerate(function.args)]
block_tiles.score.emit(code, *block[:4], block[7])
block_tiles.update_inputs.emit(code, *block[:7])
block_tiles.update_outputs.emit(code, *block[:7])
code.builder.ret_void()
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3)
parsed = binding.parse_assembly(str(module))
passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
passes.getModulePassManager().run(parsed, passes)
print(machine.emit_assembly(parsed))
"""


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instruction"),
    [
        ("x86_64-linux-gnu", "haswell", "+avx2", r"vfmadd\w+ps.*%ymm"),
        ("x86_64-linux-gnu", "skylake-avx512", "+avx512f", r"vfmadd\w+ps.*%zmm"),
        ("aarch64-linux-gnu", "neoverse-n1", "+neon", r"fmla\s+v\d+\.4s"),
    ],
)
def test_tiles_are_vector_code_on_other_processors(triple, cpu, features, instruction):
    environment = os.environ | {"NUMBA_CPU_FEATURES": features}
    done = subprocess.run(
        [sys.executable, "-c", _EMIT, triple, cpu], env=environment, capture_output=True, text=True
    )
    if "compatible with triple" in done.stderr:
        pytest.skip(f"this LLVM cannot generate code for {triple}")
    assert done.returncode == 0, done.stderr
    in_scores, in_updates = 3 * sum(range(7)), sum(range(15))  # of every size that is unrolled
    in_blocks = 3 * 4 * sum(range(4))
    assert len(re.findall(instruction, done.stdout)) >= in_scores + in_updates + in_blocks


@pytest.mark.slow  # it compiles from cold
def test_vectors_of_sixteen_floats_agree_with_autograd(tmp_path):
    """AVX-512's vectors, which LLVM splits to fit this processor."""
    script = """
import numba
numba.njit(lambda: 0)()  # settles the real target
real, numba.config.CPU_FEATURES = numba.config.CPU_FEATURES, "+avx512f"
from rayvec_workers.kernels.cpu import simd
numba.config.CPU_FEATURES = real
from reference import awkward_cases
from rayvec_workers.kernels import Backend
assert simd.VECTOR_FLOATS == 16
for mode in (("skipgram", "hs"), ("cbow", "hs"), ("skipgram", "ns")):
    for case in awkward_cases(*mode).values():
        case.attach(kernel := case.kernel(Backend()))
        case.check(case.trained(kernel), case.expected())
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
