"""A trainer's tables on a torch device: taking them there, and bringing their changes back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rayvec_workers.errors import UnfitDeviceError
from rayvec_workers.kernels.gpu.wave import DeviceTable
from rayvec_workers.records import Array, LocalTable
from rayvec_workers.rows import blocks


@contextlib.contextmanager
def memory_explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UnfitDeviceError(
            "A trainer's GPU ran out of memory. Lower --trainer-memory, --dim or --max-vocab."
        ) from error


@dataclass(frozen=True)
class TableOnDevice(LocalTable):
    """Its rows are a tensor."""

    rows: Any

    def take(self, ids: Array) -> Array:
        return self.rows[torch.tensor(self.slots[ids]).long().to(self.rows.device)].cpu().numpy()


def on_device(local: LocalTable, device: torch.device) -> DeviceTable:
    """Returns the table to train. Rows that lie on the device already are not copied."""
    # A round with no pairs pulls no rows, and masked look-ups still need one to point at.
    rows = local.rows if len(local.rows) else np.zeros((1, local.rows.shape[1]), np.float32)
    # Frozen rows must keep their bits, and adding 0 turns −0 into +0. So even on the CPU,
    # a table of the host's with frozen rows is trained on a copy.
    is_copied = local.frozen is not None and not isinstance(local, TableOnDevice)
    values = torch.as_tensor(rows).to(device, copy=is_copied)
    return DeviceTable(values, torch.from_numpy(local.slots).to(device))


def copy_back(table: DeviceTable, local: LocalTable) -> None:
    """Brings a table of the host's up to date with what `on_device` made of it."""
    if isinstance(local, TableOnDevice) or table.rows.data_ptr() == local.rows.ctypes.data:
        return
    for block in blocks(*local.rows.shape):
        if local.frozen is None:
            torch.from_numpy(local.rows[block]).copy_(table.rows[block])
        else:
            values = table.rows[block].cpu().numpy()
            np.copyto(local.rows[block], values, where=values != local.rows[block])
