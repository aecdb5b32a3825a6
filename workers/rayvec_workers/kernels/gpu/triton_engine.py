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
from rayvec_workers.kernels.gpu.triton_blocks import block_kernel
from rayvec_workers.kernels.gpu.triton_kernel import wave_kernel
from rayvec_workers.kernels.gpu.wave import BLOCK_INPUTS, DeviceObjective, DeviceTable, Wave
from rayvec_workers.method.examples import Objective
from rayvec_workers.records import INPUT, TABLES

SPAN = 128
# No more positions in flight than these were shown to keep the quality: 16 for each SM of an H100.
IN_FLIGHT_PER_SM, H100_SMS = 16, 132
_MOST_OUTPUTS = 32  # in one step of a position; one with more takes several
_SMALLEST_DOT = 16
_BLOCK_WARPS = 8
_WHOLE_ROW, _PART_OF_A_ROW = 128, 64  # the columns that a block holds at once


def launch_options(objective: Objective) -> dict[str, Any]:
    # Pipelined loads would read rows earlier, and so make them staler. Fusing a product with its
    # sum is not the default in every Triton.
    warps = _BLOCK_WARPS if objective.in_blocks else 1
    return {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": True}


def constants(objective: Objective, width: int) -> dict[str, Any]:
    """Returns what the kernel is compiled for. With these tiles, an SM of an H100 holds one block
    or 16 single positions."""
    shared = {
        "FIXED_WINDOW": objective.fixed_window,
        "LOOKS_AHEAD": objective.looks_ahead,
        "NEGATIVE": objective.negative,
        "WIDTH": width,
    }
    if objective.in_blocks:
        whole = max(_SMALLEST_DOT, triton.next_power_of_2(width))
        return shared | {"COLUMNS": whole if whole <= _WHOLE_ROW else _PART_OF_A_ROW}
    outputs = min(_MOST_OUTPUTS, triton.next_power_of_2(objective.most_outputs))
    outputs = max(outputs, 2 if objective.cbow else _SMALLEST_DOT)
    return shared | {
        "CBOW": objective.cbow,
        "HIERARCHICAL": objective.hierarchical,
        "OUTPUT_STEPS": triton.cdiv(objective.most_outputs, outputs),
        "OUTPUTS": outputs,
        "COLUMNS": 32 if objective.cbow else _SMALLEST_DOT,
    }


def programs_per_sm(registers: int, shared_bytes: int, most_shared_bytes: int) -> int:
    """Returns how many programs of one warp an SM holds at once, up to IN_FLIGHT_PER_SM.

    An SM has four parts of 16,384 registers, and gives a thread its own in eights. It sets 1 KiB of
    shared memory aside for each program.
    """
    by_registers = 4 * (16_384 // (32 * 8 * triton.cdiv(registers, 8)))
    return max(1, min(IN_FLIGHT_PER_SM, by_registers, most_shared_bytes // (shared_bytes + 1024)))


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
        self.in_blocks = False

    def train(
        self,
        wave: Wave,
        objective: DeviceObjective,
        tables: Sequence[DeviceTable],
        factors: Sequence[Tensor],
    ) -> tuple[Tensor, Tensor]:
        host, self.in_blocks = objective.host, wave.blocks is not None
        losses = torch.empty(wave.lanes, dtype=torch.float32, device=self.device)
        pairs = torch.empty_like(losses)
        text = wave.tokens, wave.begins, wave.ends
        rest: list[Any] = [
            part for t in TABLES for part in (tables[t].rows, tables[t].slots, factors[t])
        ]
        rest += losses, pairs, len(wave.tokens), wave.span
        if wave.blocks:
            kernel, (ring, steps, back) = block_kernel, wave.blocks
            arguments = [*text, wave.rates, ring, *rest, len(ring), host.window, steps, back]
        else:
            kernel, table = wave_kernel, objective.tree if host.hierarchical else objective.noise
            arguments = [*text, wave.places, wave.keys, wave.rates, table, *rest]
            arguments += len(factors[INPUT]), host.window
        with _explained():
            self.compiled = kernel[(wave.lanes,)](
                *arguments, **constants(host, tables[INPUT].rows.shape[1]), **launch_options(host)
            )
        return losses.sum(), pairs.sum()

    def most_in_flight(self) -> int:
        """Returns the positions that the GPU trains at once, with the compiled kernel."""
        if self.device.type != "cuda":  # the interpreter
            return IN_FLIGHT_PER_SM
        driver = triton.runtime.driver.active
        gpu = driver.utils.get_device_properties(driver.get_current_device())
        if self.in_blocks:  # one to an SM
            return BLOCK_INPUTS * gpu["multiprocessor_count"]
        needs = self.compiled.n_regs, self.compiled.metadata.shared
        return programs_per_sm(*needs, gpu["max_shared_mem"]) * gpu["multiprocessor_count"]


def engine_for(device: torch.device) -> Engine:
    launcher = _Launcher(device)
    return Engine(
        launcher.train, IN_FLIGHT_PER_SM * H100_SMS, SPAN, launcher.most_in_flight, lengthens=True
    )
