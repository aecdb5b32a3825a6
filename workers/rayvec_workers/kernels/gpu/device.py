"""A kernel on a torch device. It keeps the tables there, and feeds a batch to it in waves.

A wave is the tokens of one kernel launch. Many lanes train it at once, each a span of consecutive
tokens (see `wave.py`).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayvec_workers.errors import UnfitDeviceError
from rayvec_workers.kernels import Backend
from rayvec_workers.kernels.gpu.composing import DeviceComposer
from rayvec_workers.kernels.gpu.damping import Damping
from rayvec_workers.kernels.gpu.packing import DevicePacker
from rayvec_workers.kernels.gpu.tables import copy_back, memory_explained, on_device
from rayvec_workers.kernels.gpu.wave import DeviceObjective, DeviceTable, Wave
from rayvec_workers.method.examples import Objective
from rayvec_workers.records import TABLES, Array, Batch, LocalTable, Model, Tally

_TOKENS_FOR_ONE_IN_FLIGHT = 1024  # of the corpus, so that a small one has few positions in flight
_SHORTEST_SPAN = 16
# Pairs of (waves trained so far, factor on a wave's length). Waves start short, as the damping is
# set once a wave and rows change fastest at first. Later, longer waves need fewer launches.
_LENGTHS = ((24, 4), (8, 2), (0, 1))
_TOKENS_OF_A_PIECE = 1000  # roughly, after subsampling
_WORKING_BYTES, _BYTES_PER_WORD = 2**29, 100


@dataclass(frozen=True)
class Engine:
    """A function that trains a wave, and the positions in flight that suit it.

    train(wave, objective, tables, factors) returns the summed loss and the number of pairs; the
    factors damp each row's updates. A wave has `span` times as many positions as are in flight.
    Once it has run, most_in_flight() says how many the device holds at once, if that is limited.
    """

    train: Callable[
        [Wave, DeviceObjective, Sequence[DeviceTable], Sequence[Tensor]], tuple[Tensor, Tensor]
    ]
    in_flight: int
    span: int
    most_in_flight: Callable[[], int] | None = None
    lengthens: bool = False  # whether waves grow as training goes on


def short_message(error: object) -> str:
    """Returns an error in one short line."""
    return (str(error).strip() or repr(error)).splitlines()[0][:200].rstrip(".!")


def open_device(backend: Backend, model: Model) -> torch.device:
    """Returns the backend's device, unless torch cannot use it or it has too little memory."""
    try:
        device = torch.device(backend.device)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UnfitDeviceError(
            f"torch {torch.__version__} cannot use --device {backend.device}: "
            f"{short_message(error)}. Install a build of torch for it and its driver, "
            "or pass --device cpu."
        ) from error
    if device.type == "cuda":
        need = backend.row_bytes + _WORKING_BYTES + _BYTES_PER_WORD * model.vocabulary_size
        free, total = torch.cuda.mem_get_info(device)
        if need > (free := min(free, int(total * backend.gpu_share))):
            raise UnfitDeviceError(
                f"A trainer needs {need / 1e9:.1f} GB of GPU memory, "
                f"and its GPU has {free / 1e9:.1f} GB "
                "free. Lower --trainer-memory, --dim or --max-vocab."
            )
    return device


class DeviceKernel:
    """A `Kernel` that trains copies of the tables on a device, with an `Engine`."""

    row_multiple = 4  # rows start on 16 bytes, for vector loads and atomics

    def __init__(
        self,
        engine: Engine,
        device: torch.device,
        model: Model,
        counts: Array,
        objective: Objective,
    ) -> None:
        self.engine, self.device, self.model = engine, device, model
        self.objective = DeviceObjective.of(objective, device)
        self.packer = DevicePacker(device)
        self.make_composer = functools.partial(DeviceComposer, device)
        self.damping = Damping(model, counts, self.objective)
        self.in_flight = max(
            1, min(engine.in_flight, int(counts.sum()) // _TOKENS_FOR_ONE_IN_FLIGHT)
        )
        self.copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.stretch = -(-self.in_flight * engine.span // _TOKENS_OF_A_PIECE)
        self.trained = 0  # tokens
        self.local: Sequence[LocalTable] = []
        self.tables: list[DeviceTable] = []

    def warm_up(self) -> None:
        """Compiles the kernels, by training two tokens at rate 0 on a row of the real width.

        Only a compiled kernel shows how many lanes the device holds.
        """
        width = -(-self.model.dim // self.row_multiple) * self.row_multiple
        slots = np.zeros(self.model.vocabulary_size, np.int32)
        self.attach([LocalTable(np.zeros((1, width), np.float32), slots)] * 2)
        tokens, edges = np.arange(2, dtype=np.int32), (np.array([0, 2]), np.array([0, 1]))
        try:
            self.train(Batch(tokens, *edges, np.zeros(1, np.uint64), np.zeros(1, np.float32)))
        except RuntimeError as error:  # also an operation that torch lacks on this device
            raise UnfitDeviceError(
                f"torch {torch.__version__} cannot run the kernels on {self.device}: "
                f"{short_message(error)}. Upgrade torch, or pass --device cpu."
            ) from error
        if self.engine.most_in_flight:
            self.in_flight = min(self.in_flight, self.engine.most_in_flight())

    @memory_explained()
    def attach(self, tables: Sequence[LocalTable]) -> None:
        held = zip(self.local, self.tables, strict=True)
        kept = {id(old): table for old, table in held if any(old is table for table in tables)}
        self.local, self.tables = tables, []  # which makes room for the new
        for number, local in enumerate(tables):
            self.tables.append(kept.get(id(local)) or on_device(local, self.device))
            self.damping.freeze(number, local.frozen)

    def read(self, table: int, ids: Array) -> Array:
        slots = self._upload(self.local[table].slots[ids]).long()
        return self.tables[table].rows[slots].cpu().numpy()

    def sync(self, tables: Sequence[int] = TABLES) -> None:
        """Copies the trained rows from the device back to the host, if that is where they lie."""
        for table in tables if self.local else ():
            copy_back(self.tables[table], self.local[table])

    @memory_explained()
    def train(self, batch: Batch) -> Tally:
        results = []
        for pieces, in_flight in self._waves(batch):
            if np.diff((part := batch.part(pieces)).line_starts).max() < 2:
                continue
            wave = Wave.of(part, in_flight, self.objective, self._upload)
            factors = self.damping.factors(wave, self.tables)
            results.append(self.engine.train(wave, self.objective, self.tables, factors))
        if not results:
            return Tally(tokens=len(batch.tokens))
        # Only now does the host wait for the device.
        loss, pairs = (
            sum(torch.stack(of_waves).tolist()) for of_waves in zip(*results, strict=True)
        )
        return Tally(tokens=len(batch.tokens), pairs=round(pairs), loss=loss)

    def _waves(self, batch: Batch) -> Iterator[tuple[slice, int]]:
        """Waves of about equal size: their pieces, and their positions in flight."""
        origins, usual = batch.line_starts[batch.piece_lines], self.in_flight * self.engine.span
        first = 0
        while left := int(origins[-1] - origins[first]):
            so_far = self.trained // usual if self.engine.lengthens else 0
            times = next(times for after, times in _LENGTHS if so_far >= after)
            count = -(-left // (usual * times))
            stop = int(origins.searchsorted(origins[first] + -(-left // count)))
            self.trained += (size := int(origins[stop] - origins[first]))
            yield slice(first, stop), min(self.in_flight, -(-size // _SHORTEST_SPAN))
            first = stop

    def _upload(self, array: Array) -> Tensor:
        """Copies to the device: on CUDA in a stream of its own, while the last wave trains."""
        if self.copy_stream is None:
            return torch.tensor(array).to(self.device)
        host = torch.empty(len(array), dtype=getattr(torch, array.dtype.name), pin_memory=True)
        host.numpy()[:] = array
        training = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self.copy_stream):
            copy = host.to(self.device, non_blocking=True)
        training.wait_stream(self.copy_stream)
        copy.record_stream(training)
        return copy
