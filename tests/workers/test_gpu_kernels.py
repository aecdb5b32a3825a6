"""The torch backend on the CPU, and the Triton kernel in its interpreter."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from helpers import MODES
from rayvec_workers.errors import RayvecError
from rayvec_workers.kernels import Backend
from rayvec_workers.records import LocalTable
from reference import Case, awkward_cases, make_model

CASES = {
    f"{a} {o}: {name}": case for a, o in MODES for name, case in awkward_cases(a, o, 6).items()
}


def kernel_for(case, backend, lanes=1):
    if backend == "triton":
        pytest.importorskip("triton")
    kernel = case.kernel(Backend(backend))
    kernel.in_flight, kernel.engine = lanes, dataclasses.replace(kernel.engine, span=10**6)
    return kernel


def with_factors(kernel, case):
    factors = [torch.linspace(0.2, 1, case.model.rows(table)) for table in (0, 1)]
    kernel.damping.factors = lambda *_: factors
    return [factor[:, None] for factor in factors]


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", CASES)
def test_one_lane_agrees_with_autograd(name, backend):
    case = CASES[name]
    case.attach(kernel := kernel_for(case, backend))
    factors = with_factors(kernel, case)
    case.check(case.trained(kernel), case.expected(factors=factors))


@pytest.mark.parametrize(("architecture", "loss"), MODES)
def test_torch_lanes_all_read_before_any_writes(architecture, loss):
    case = awkward_cases(architecture, loss, 71)["usual"]
    case.attach(kernel := kernel_for(case, "torch", lanes=4))
    factors = with_factors(kernel, case)
    case.check(case.trained(kernel), case.expected(span=20, factors=factors))


def test_triton_lanes_cover_every_position_once():
    """The interpreter runs the programs in turn, which is plain SGD."""
    case = awkward_cases("skipgram", "ns", 41)["usual"]
    case.attach(kernel := kernel_for(case, "triton", lanes=3))
    factors = with_factors(kernel, case)
    case.check(case.trained(kernel), case.expected(factors=factors))


@pytest.mark.parametrize("architecture", ["skipgram", "cbow"])
def test_triton_takes_many_negatives_in_several_steps(architecture):
    """At a tiny rate, one step or several makes no difference."""
    case = Case(make_model(500, 8, architecture, negative=70), [[[3, 400, 17]]])
    case.rates *= 1e-2
    case.attach(kernel := kernel_for(case, "triton"))
    case.check(case.trained(kernel), case.expected(), tolerance=1e-2)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_rows_past_two_to_the_31_cells(backend):
    case = Case(make_model(30, 100), [[[1, 2, 29]]])
    case.attach(kernel := kernel_for(case, backend))
    near, first = case.local[0], 2**31 // 96
    rows = np.zeros((first + len(near.rows), 100), np.float32)
    rows[first:] = near.rows
    kernel.attach([LocalTable(rows, near.slots + np.int32(first)), case.local[1]])
    case.local[0] = LocalTable(rows[first:], near.slots)
    case.check(case.trained(kernel), case.expected())


def test_frozen_rows_keep_their_bits():
    case = awkward_cases("skipgram", "ns", 40)["usual"]
    frozen = np.arange(30) % 2 == 0
    case.tables[0][:, 0] = -0.0
    case.attach(kernel := kernel_for(case, "torch"), (frozen, frozen))
    for after, before in zip(case.trained(kernel)[0], case.tables, strict=True):
        assert after[frozen].tobytes() == before[frozen].tobytes()
        assert (after[~frozen] != before[~frozen]).any()


@pytest.mark.parametrize(("architecture", "loss"), MODES)
def test_damping_holds_hot_rows_and_spares_rare_ones(architecture, loss):
    rng = np.random.default_rng(0)
    lines = np.minimum(rng.zipf(1.3, (2000, 32)) - 1, rng.integers(5000, size=(2000, 32))).tolist()
    case = Case(make_model(5000, 16, architecture, loss), [lines])
    case.attach(kernel := kernel_for(case, "torch", lanes=4000))
    seen, original = [], kernel.damping.factors
    kernel.damping.factors = lambda *arguments: seen.append(original(*arguments)) or seen[-1]
    damped = case.trained(kernel)
    assert seen[0][0][0] < 0.05 and seen[0][1][0] < 0.05
    assert seen[0][0][1000:].median() > 0.8 and seen[0][1][1000:].median() > 0.8

    case.attach(kernel)
    kernel.damping.factors = lambda *_: [torch.ones_like(factor) for factor in seen[0]]
    assert damped[1] / damped[2] < 6
    assert not case.trained(kernel)[1] / damped[2] < 1000


def test_a_device_that_torch_lacks_is_an_error():
    with pytest.raises(RayvecError, match="cannot use --device xpu"):
        Case(make_model(5), [[[1]]]).kernel(Backend("torch", "xpu"))


def test_too_little_gpu_memory_is_an_error(monkeypatch):
    from rayvec_workers.kernels.gpu.device import open_device

    monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.tensor(0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (4 * 10**9, 8 * 10**9))
    assert open_device(Backend("triton", "cuda", 10**9), make_model(5)).type == "cuda"
    with pytest.raises(RayvecError, match=r"needs 6\.5 GB of GPU memory, and its GPU has 4\.0 GB"):
        open_device(Backend("triton", "cuda", 6 * 10**9), make_model(5))
    with pytest.raises(RayvecError, match=r"has 1\.0 GB"):
        open_device(Backend("triton", "cuda", 10**9, gpu_share=1 / 8), make_model(5))


_COMPILE = """
import sys
import numpy as np, triton
from triton.backends.compiler import GPUTarget
from rayvec_workers.method.examples import Objective
from rayvec_workers.kernels.gpu import triton_engine as engine
from rayvec.cluster.needs import model_of
from rayvec.options import ModelOptions

kernel = engine.wave_kernel
floats = ("rates", "losses", "_rows", "_factors")
modes = [("skipgram", "ns"), ("skipgram", "hs"), ("cbow", "ns"), ("cbow", "hs")]
for (architecture, loss), width in zip(modes, (128, 100, 4, 300)):
    counts = 10**7 // np.arange(1, 10**5 + 1)
    objective = Objective.of(model_of(ModelOptions(architecture, loss, width), len(counts)), counts)
    constants = engine.constants(objective, width)
    signature = {
        name: "constexpr" if name in constants
        else "i32" if name in ("size", "span", "words", "window")
        else "*fp32" if name.endswith(floats) else "*i32" if name.endswith("slots") else "*i64"
        for name in kernel.arg_names
    }
    pointers = [n for n, kind in enumerate(signature.values()) if kind[0] == "*"]
    aligned = {(n,): [["tt.divisibility", 16]] for n in pointers}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    for capability in (80, 90):
        options = {"num_warps": engine.WARPS, "num_stages": 1}
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        ptx = compiled.asm["ptx"]
        assert compiled.asm["cubin"] and "ld.global.cg" in ptx and "mma" in ptx
        print(architecture, loss, capability, compiled.metadata.shared)
"""


@pytest.mark.timeout(400)
def test_triton_kernel_compiles_for_sm_80_and_sm_90():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, "-c", _COMPILE], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    shared_memory = [int(line.split()[-1]) for line in done.stdout.splitlines()]
    assert len(shared_memory) == 8 and max(shared_memory) <= 48 * 1024
