"""Composing vectors on a torch device, and passing their updates back to their rows there.

`cpu.composing` explains the rule, and names its terms.
"""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from rayvec_workers.kernels.cpu.composing import ATTRIBUTE_STIFFNESS, LIMIT, Composer, all_values
from rayvec_workers.kernels.gpu.tables import TableOnDevice, copy_back, memory_explained, on_device
from rayvec_workers.kernels.gpu.wave import DeviceTable
from rayvec_workers.method.stiffness import DIRECTIONS, FEEDBACK, Stiffness
from rayvec_workers.records import Array, Features, LocalTable
from rayvec_workers.threads import Threads


class DeviceComposer(Composer):
    """A `Composer` whose rows stay on a device. The host still finds the rows of a round."""

    def __init__(
        self,
        device: torch.device,
        features: Features,
        words: int,
        rows: int,
        threads: Threads,
        attributes: int = 0,
    ) -> None:
        super().__init__(features, words, rows, threads, attributes)
        self._upload = functools.partial(torch.tensor, device=device)
        with memory_explained():
            self._starts, self._rows = map(self._upload, features)
            self._commonness = self._upload(self.shares[:, 0])
        self.device = device
        self.release()

    def release(self) -> None:
        self._held: tuple[LocalTable, DeviceTable, Tensor] | None = None  # with its frozen rows

    def sync(self) -> None:
        if self._held:
            copy_back(self._held[1], self._held[0])

    def _hold(self, table: LocalTable) -> tuple[DeviceTable, Tensor]:
        if not self._held or self._held[0] is not table:
            frozen = np.zeros(len(table.slots), bool) if table.frozen is None else table.frozen
            self._held = table, on_device(table, self.device), self._upload(frozen)
        return self._held[1:]

    def _rows_of(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the tokens' rows, each row's place among the tokens, and each token's first."""
        firsts = self._starts[tokens]
        sizes = self._starts[tokens + 1] - firsts
        owners, offsets = torch.repeat_interleave(sizes), sizes.cumsum(0) - sizes
        places = torch.arange(len(owners), device=self.device) + (firsts - offsets)[owners]
        return self._rows[places].long(), owners, offsets

    @memory_explained()
    def compose(self, table: LocalTable, ids: Array, to_train: bool = True) -> LocalTable:
        source = self._hold(table)[0] if to_train else on_device(table, self.device)
        rows, _, offsets = listed = self._rows_of(self._upload(ids).long())
        vectors = embedding_bag(source.slots[rows].long(), source.rows, offsets, mode="mean")
        if to_train:
            self._listed, self._trained = listed, (vectors, vectors.clone())
        return TableOnDevice(vectors, *self._slots_and_frozen(table, ids))

    @memory_explained()
    def hand_back(self, table: LocalTable, loads: Array, stiffness: Stiffness) -> None:
        (target, frozen), (rows, owners, offsets) = self._hold(table), self._listed
        changes = self._trained[0] - self._trained[1]
        by_row = rows.argsort(stable=True)[len(offsets) :]  # own rows have the lowest numbers
        owners = owners[by_row]
        shared, which, counts = rows[by_row].unique_consecutive(True, True)
        updates, taken = self._damped(changes, loads, stiffness, shared, owners, counts)

        def add(rows: Tensor, values: Tensor) -> None:
            moves = ~frozen[rows]
            target.rows.index_add_(0, target.slots[rows[moves]], values[moves])

        add(shared, updates)
        p, w = self._commonness[shared], taken * ~frozen[shared]
        terms = torch.stack([p, (1 - p) * (1 - 2 * w)], dim=1)[which]
        common, lacking = changes.new_zeros(len(changes), 2).index_add_(0, owners, terms).T
        add(rows[offsets], changes * (1 + common + lacking.clamp(min=0))[:, None])

    def _damped(
        self,
        changes: Tensor,
        token_loads: Array,
        stiffness: Stiffness,
        shared: Tensor,
        owners: Tensor,
        counts: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Returns each shared row's update and its w. Row n has the next counts[n] `owners`."""
        sums = functools.partial(
            embedding_bag, owners, offsets=counts.cumsum(0) - counts, mode="sum"
        )
        loads, stiff = self._upload(token_loads)[:, None], stiffness.directions.T[: DIRECTIONS - 1]
        x = loads * self._upload(all_values(stiffness), dtype=torch.float32)
        come, load = sums((x / (1 + x / 2)).clamp(max=1)), sums(loads)
        stiffer = FEEDBACK / max(float(token_loads.sum()), 1e-30) * load
        stiffer += ATTRIBUTE_STIFFNESS * (shared < self.first_bucket)[:, None]
        added = torch.minimum(stiffer * load, counts[:, None]) * (counts > LIMIT)[:, None]
        factors = LIMIT / (come + added).clamp(min=LIMIT)
        directions = self._upload(np.ascontiguousarray(stiff), dtype=torch.float32)
        directions = pad(directions, (0, changes.shape[1] - stiff.shape[1]))
        total, rest = sums(changes), factors[:, -1:]
        along = (factors[:, : len(stiff)] - rest) * (total @ directions.T)
        return rest * total + along @ directions, rest[:, 0]
