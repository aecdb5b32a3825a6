"""Launching the Triton kernel: its tiles, the lanes that a GPU holds of it, and its errors."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from rayvec_workers.errors import UnfitDeviceError
from rayvec_workers.kernels.gpu.device import Engine, short_message
from rayvec_workers.kernels.gpu.triton_kernel import wave_kernel
from rayvec_workers.kernels.gpu.wave import DeviceObjective, DeviceTable, Wave
from rayvec_workers.method.examples import Objective
from rayvec_workers.records import INPUT, OUTPUT

# Pipelined loads would read rows earlier, and so make them staler.
LAUNCH = {"num_warps": 1, "num_stages": 1}
SPAN = 128
# No more lanes than these were shown to keep the quality. Any GPU's SM takes 16 programs.
MOST_PROGRAMS, H100_SMS = 16, 132
_MOST_OUTPUTS = 32  # in one step; a position with more takes several
_SMALLEST_DOT = 16


def constants(objective: Objective, width: int) -> dict[str, Any]:
    """Returns what the kernel is compiled for. On an H100 these tiles fit 128 registers a
    thread."""
    outputs = min(_MOST_OUTPUTS, triton.next_power_of_2(objective.most_outputs))
    outputs = max(outputs, 2 if objective.cbow else _SMALLEST_DOT)
    return {
        "CBOW": objective.cbow,
        "HIERARCHICAL": objective.hierarchical,
        "FIXED_WINDOW": objective.fixed_window,
        "LOOKS_AHEAD": objective.looks_ahead,
        "NEGATIVE": objective.negative,
        "OUTPUT_STEPS": triton.cdiv(objective.most_outputs, outputs),
        "OUTPUTS": outputs,
        "WIDTH": width,
        "COLUMNS": 32 if objective.cbow else _SMALLEST_DOT,
    }


def programs_per_sm(registers: int, shared_bytes: int, most_shared_bytes: int) -> int:
    """Returns how many programs of one warp an SM holds at once, up to MOST_PROGRAMS.

    An SM has four parts of 16,384 registers, and gives a thread its own in eights. It sets 1 KiB of
    shared memory aside for each program.
    """
    by_registers = 4 * (16_384 // (32 * 8 * triton.cdiv(registers, 8)))
    return max(1, min(MOST_PROGRAMS, by_registers, most_shared_bytes // (shared_bytes + 1024)))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Triton's errors in building, loading or starting a kernel, each with its cure."""
    kinds = (triton.TritonError, RuntimeError, AssertionError, OSError, subprocess.SubprocessError)
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except kinds as error:
        if isinstance(error, subprocess.SubprocessError) or "C compiler" in str(error):
            cure = "Install a C compiler and Python's headers on the node"
        elif "libcuda" in str(error):
            cure = "Add the folder of the driver's libcuda.so.1 to LD_LIBRARY_PATH"
        elif "active driver" in str(error):
            cure = "Run it on a node with an NVIDIA GPU and its driver, with --device cuda"
        else:
            cure = "Use the Triton that came with torch, and a GPU that it supports"
        cause = error  # a compiler's error quotes the source, once for each function on the way
        while isinstance(cause, triton.CompilationError) and cause.__cause__:
            cause = cause.__cause__
        said = short_message(getattr(cause, "error_message", None) or cause)
        raise UnfitDeviceError(
            f"Triton {triton.__version__} cannot run the kernel: {said}. "
            f"{cure}; or pass --backend torch."
        ) from error


class _Launcher:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.compiled: Any = None  # as it was last launched

    def train(
        self,
        wave: Wave,
        objective: DeviceObjective,
        tables: Sequence[DeviceTable],
        factors: Sequence[Tensor],
    ) -> tuple[Tensor, Tensor]:
        host = objective.host
        losses = torch.empty(wave.lanes, dtype=torch.float32, device=self.device)
        pairs = torch.empty(wave.lanes, dtype=torch.int64, device=self.device)
        with _explained():
            self.compiled = wave_kernel[(wave.lanes,)](
                *(wave.tokens, wave.begins, wave.ends, wave.places, wave.keys, wave.rates),
                objective.tree if host.hierarchical else objective.noise,
                *(tables[INPUT].rows, tables[INPUT].slots, factors[INPUT]),
                *(tables[OUTPUT].rows, tables[OUTPUT].slots, factors[OUTPUT]),
                *(losses, pairs, len(wave.tokens), wave.span, len(factors[INPUT]), host.window),
                **constants(host, tables[INPUT].rows.shape[1]),
                **LAUNCH,
            )
        return losses.sum(), pairs.sum()

    def most_lanes(self) -> int:
        """Returns the programs of the compiled kernel that the GPU runs at once."""
        if self.device.type != "cuda":  # the interpreter
            return MOST_PROGRAMS
        driver = triton.runtime.driver.active
        gpu = driver.utils.get_device_properties(driver.get_current_device())
        needs = self.compiled.n_regs, self.compiled.metadata.shared
        return programs_per_sm(*needs, gpu["max_shared_mem"]) * gpu["multiprocessor_count"]


def engine_for(device: torch.device) -> Engine:
    launcher = _Launcher(device)
    return Engine(
        launcher.train, MOST_PROGRAMS * H100_SMS, SPAN, launcher.most_lanes, lengthens=True
    )
