"""Making the kernel of a backend."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rayvec_workers.kernels import Backend, Kernel
from rayvec_workers.records import Array, Model

if TYPE_CHECKING:  # they load Numba, which the driver does not need to start a trainer
    from rayvec_workers.method.examples import Objective
    from rayvec_workers.threads import Threads

_TRITON_CAPABILITY = (8, 0)  # Triton does not support older GPUs, so torch trains on them


def make_kernel(
    backend: Backend, model: Model, counts: Array, objective: Objective, threads: Threads
) -> Kernel:
    """Makes a backend's kernel. It imports no other, as torch alone costs seconds."""
    if backend.name == "numba":
        from rayvec_workers.kernels.cpu.train import CpuKernel

        return CpuKernel(objective, threads)
    import torch

    from rayvec_workers.kernels.gpu.device import DeviceKernel, open_device

    torch.set_num_threads(threads.count)
    device = open_device(backend, model)
    is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < _TRITON_CAPABILITY
    if backend.name == "triton" and not is_old:
        from rayvec_workers.kernels.gpu.triton_engine import engine_for

        return DeviceKernel(engine_for(device), device, model, counts, objective)
    from rayvec_workers.kernels.gpu.torch_engine import TORCH

    return DeviceKernel(TORCH, device, model, counts, objective)
