"""The torch backend on the CPU, and the Triton kernel in its interpreter."""

import dataclasses
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from helpers import MODES
from rayvec_workers.errors import RayvecError, UnfitDeviceError
from rayvec_workers.kernels import Backend
from rayvec_workers.method.examples import Objective
from rayvec_workers.records import LocalTable
from reference import Case, awkward_cases, make_model, path_of

CASES = {
    f"{a} {o}: {name}": case for a, o in MODES for name, case in awkward_cases(a, o, 6).items()
}


def kernel_for(case, backend, in_flight=1):
    if backend == "triton":
        pytest.importorskip("triton")
    kernel = case.kernel(Backend(backend))
    kernel.in_flight, kernel.engine = in_flight, dataclasses.replace(kernel.engine, span=10**6)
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
    case.check(case.trained(kernel), case.expected(on_device=True, factors=factors))


@pytest.mark.parametrize(("architecture", "loss"), MODES)
def test_torch_lanes_all_read_before_any_writes(architecture, loss):
    case = awkward_cases(
        architecture, loss, 759 if (architecture, loss) == ("skipgram", "ns") else 71
    )["usual"]
    in_flight, span = (48, 16) if case.objective.in_blocks else (4, 20)
    case.attach(kernel := kernel_for(case, "torch", in_flight=in_flight))
    factors = with_factors(kernel, case)
    case.check(case.trained(kernel), case.expected(on_device=True, span=span, factors=factors))


@pytest.mark.parametrize(("loss", "length", "in_flight"), [("hs", 41, 3), ("ns", 300, 32)])
def test_triton_lanes_cover_every_position_once(loss, length, in_flight):
    """The interpreter runs the programs in turn, which is plain SGD."""
    case = awkward_cases("skipgram", loss, length)["usual"]
    case.attach(kernel := kernel_for(case, "triton", in_flight=in_flight))
    factors = with_factors(kernel, case)
    case.check(case.trained(kernel), case.expected(on_device=True, factors=factors))


@pytest.mark.parametrize("architecture", ["skipgram", "cbow"])
def test_triton_takes_many_negatives_in_several_steps(architecture):
    """At a tiny rate, one step or several makes no difference."""
    case = Case(make_model(500, 8, architecture, negative=70), [[[3, 400, 17]]])
    case.rates *= 1e-2
    case.attach(kernel := kernel_for(case, "triton"))
    case.check(case.trained(kernel), case.expected(on_device=True), tolerance=1e-2)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_rows_past_two_to_the_31_cells(backend):
    case = Case(make_model(30, 100), [[[1, 2, 29]]])
    case.attach(kernel := kernel_for(case, backend))
    near, first = case.local[0], 2**31 // 96
    rows = np.zeros((first + len(near.rows), 100), np.float32)
    rows[first:] = near.rows
    kernel.attach([LocalTable(rows, near.slots + np.int32(first)), case.local[1]])
    case.local[0] = LocalTable(rows[first:], near.slots)
    factors = with_factors(kernel, case)
    case.check(case.trained(kernel), case.expected(on_device=True, factors=factors))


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
    case.attach(kernel := kernel_for(case, "torch", in_flight=4000))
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


def zipf_case(architecture, loss, words=5000):
    rng = np.random.default_rng(0)
    lines = np.minimum(rng.zipf(1.3, (200, 32)) - 1, rng.integers(5000, size=(200, 32)))
    lines[:20] = 4321  # a burst of a rare word
    return Case(make_model(words, 16, architecture, loss), [lines.tolist()], scale=2.0)


def factors_of_waves(kernel, *batches):
    seen = []

    def train(wave, objective, tables, factors):
        seen.append((wave, [it.numpy().copy() for it in factors]))
        return torch.zeros(()), torch.zeros(())

    kernel.engine = dataclasses.replace(kernel.engine, train=train)
    for batch in batches:
        kernel.train(batch)
    return seen


@pytest.mark.parametrize("rarest", [2**15, 2000])
@pytest.mark.parametrize(("architecture", "loss"), MODES)
def test_damping_agrees_with_its_formula_for_every_row(architecture, loss, rarest, monkeypatch):
    """Every row is (3, 0, ...), so λ is 9 whichever are drawn."""
    monkeypatch.setattr("rayvec_workers.kernels.gpu.damping.RAREST", rarest)
    case = zipf_case(architecture, loss)
    for table in case.tables:
        table[:] = 3 * np.eye(16)[0]
    case.attach(kernel := kernel_for(case, "torch", in_flight=100))
    before = case.batch()._replace(tokens=np.full(6400, 77, np.int32))  # which must leave no trace
    wave, factors = factors_of_waves(kernel, before, case.batch())[1]

    assert wave.in_flight == (112 if case.objective.in_blocks else 100)
    inputs = np.bincount(case.batch().tokens, minlength=5000) / 6400
    if loss == "ns":
        outputs = inputs + 5 * case.counts**0.75 / (case.counts**0.75).sum()
    else:
        outputs = np.zeros(4999)
        for word in np.flatnonzero(inputs):
            outputs[[node for node, _ in path_of(word, case.objective.tree)]] += inputs[word]
    updates = wave.mean_window * outputs.sum(), 1 if architecture == "cbow" else wave.mean_window
    for found, shares, times in zip(factors, (inputs, outputs), updates, strict=True):
        x = {"ns": 0.13, "hs": 0.2}[loss] * 9 * shares * times * 0.05 * (wave.in_flight - 1)
        expected = 1 / x.clip(min=1) / (1 if loss == "hs" else (x / 4).clip(1, 8))
        is_sampled = shares >= 1 / rarest
        np.testing.assert_allclose(found[is_sampled], expected[is_sampled], rtol=5e-3)
        assert (found[expected == 1] == 1).all() and 0 < (expected < 1).sum() < 1000
    assert factors[0][4321] < 0.5


@pytest.mark.parametrize("loss", ["ns", "hs"])
def test_a_wave_does_no_work_as_long_as_the_vocabulary(loss):
    class Sizes(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if function is not torch.Tensor.__getitem__:  # which reads only what it returns
                sizes.extend(it.numel() for it in (*arguments, result) if torch.is_tensor(it))
                if function is torch.Tensor.__setitem__:
                    sizes.remove(arguments[0].numel())
            return result

    case, sizes = zipf_case("skipgram", loss, words=400_000), []
    case.counts = 10**7 // np.arange(1, 400_001)
    case.objective = Objective.of(case.model, case.counts)
    case.attach(kernel := kernel_for(case, "torch", in_flight=100))
    ((wave, _),) = factors_of_waves(kernel, case.batch())
    kernel.damping.ranges = tuple(getattr(kernel.damping, "ranges", ()))  # views cost nothing
    with Sizes():
        kernel.damping.factors(wave, kernel.tables)
    assert 6400 <= max(sizes) < 200_000


@pytest.mark.parametrize(
    ("backend", "lengths"), [("torch", {1: 64}), ("triton", {1: 8, 2: 8, 4: 10})]
)
def test_waves_take_every_piece_once_and_tritons_grow_longer(backend, lengths):
    case = Case(make_model(64, 4), [[], *([[word] * 32] for word in range(64)), []])
    case.attach(kernel := kernel_for(case, backend, in_flight=2))
    kernel.engine = dataclasses.replace(kernel.engine, span=16)
    waves = [wave for wave, _ in factors_of_waves(kernel, case.batch())]
    assert torch.cat([wave.tokens for wave in waves]).tolist() == case.batch().tokens.tolist()
    assert Counter(len(wave.tokens) // 32 for wave in waves) == lengths


def test_the_lanes_are_those_that_the_compiled_kernel_leaves_room_for(monkeypatch):
    triton = pytest.importorskip("triton")
    from rayvec_workers.kernels.gpu.triton_engine import engine_for

    gpu = {"max_shared_mem": 227 * 1024, "multiprocessor_count": 108}
    driver = SimpleNamespace(
        get_current_device=lambda: 0, utils=SimpleNamespace(get_device_properties=lambda _: gpu)
    )
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    most_in_flight = engine_for(torch.device("cuda")).most_in_flight
    for registers, shared, programs in [(52, 0, 16), (128, 4096, 16), (129, 0, 12), (64, 40960, 5)]:
        most_in_flight.__self__.compiled = SimpleNamespace(
            n_regs=registers, metadata=SimpleNamespace(shared=shared)
        )
        assert most_in_flight() == 108 * programs
    kernel = kernel_for(Case(make_model(5, 4), [[[1]]]), "torch", in_flight=2112)
    kernel.engine = dataclasses.replace(kernel.engine, most_in_flight=most_in_flight)
    kernel.warm_up()
    assert kernel.in_flight == 108 * 5
    most_in_flight.__self__.in_blocks = True
    assert most_in_flight() == 108 * 16


@pytest.mark.parametrize(("capability", "is_torch"), [((7, 5), True), ((8, 0), False)])
def test_a_gpu_that_triton_does_not_support_gets_torch(capability, is_torch, monkeypatch):
    pytest.importorskip("triton")
    from rayvec_workers.kernels.gpu import device, torch_engine

    monkeypatch.setattr(device, "open_device", lambda *_: torch.device("cuda"))
    monkeypatch.setattr(device, "DeviceKernel", lambda engine, *_: engine)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    engine = Case(make_model(5, 4), [[[1]]]).kernel(Backend("triton", "cuda"))
    assert (engine is torch_engine.TORCH) == is_torch


def test_tritons_errors_come_with_their_own_cures(monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.runtime.errors import PTXASError

    for error, message in [
        (triton.OutOfResources(9, 8, "shared memory"), "shared memory.*GPU that it supports"),
        (PTXASError("sm_61 is not defined"), "sm_61.*GPU that it supports"),
        (triton.CompilationError(None, None, "no such dot"), "no such dot.*came with torch"),
        (RuntimeError("Failed to find C compiler. Please specify"), "Install a C compiler"),
        (subprocess.CalledProcessError(1, "gcc"), "gcc.*Python's headers"),
        (AssertionError("libcuda.so cannot found!\nPlease"), "LD_LIBRARY_PATH"),
    ]:
        launch = mock.MagicMock(**{"__getitem__.side_effect": error})
        monkeypatch.setattr("rayvec_workers.kernels.gpu.triton_engine.block_kernel", launch)
        with pytest.raises(UnfitDeviceError, match=f"{message}.*--backend torch"):
            Case(make_model(5, 4), [[[1]]]).kernel(Backend("triton")).warm_up()


def test_an_operation_that_torch_lacks_on_a_device_blames_no_compiler(monkeypatch):
    lacking = NotImplementedError("The operator 'aten::sort' is not implemented for MPS.")
    monkeypatch.setattr(torch.Tensor, "sort", mock.Mock(side_effect=lacking))
    with pytest.raises(UnfitDeviceError, match=r"aten::sort.*MPS\. Upgrade torch, or pass"):
        Case(make_model(5, 4), [[[1]]]).kernel(Backend("torch")).warm_up()


@pytest.mark.timeout(400)
def test_the_compiled_kernel_never_spills_and_an_sm_holds_the_programs_assumed():
    pytest.importorskip("triton")
    from rayvec_workers.kernels.gpu.triton_engine import IN_FLIGHT_PER_SM, programs_per_sm

    cases = [(90, *mode, dim) for mode in MODES for dim in (100, 300)] + [
        (80, *MODES[0], 128),
        (80, *MODES[0], 300),
    ]
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_triton.py"), json.dumps(cases)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    for case, found in zip(cases, json.loads(done.stdout), strict=True):
        assert (found["spilled"], found["reads_past_l1"]) == (0, True), case
        if case[1:3] == ("skipgram", "ns"):  # an SM holds one block
            assert found["registers"] * 32 * found["warps"] <= 2**16 and found["shared"] < 99 * 1024
            assert found["uses_tensor_cores"]
        else:
            held = programs_per_sm(found["registers"], found["shared"], 163 * 1024)
            assert found["warps"] == 1 and held >= (IN_FLIGHT_PER_SM if case[0] == 90 else 8), found
