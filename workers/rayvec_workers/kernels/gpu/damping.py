"""Damping by load, so that thousands of stale lanes do not blow up the hot rows.

The lanes in flight all read a row, and then their changes are summed. Where x = slope · load · λ
exceeds 1, that sum would pass the row's optimum, so its changes are scaled by 1/x; all other rows
keep their whole step. An atomic add can scale a row only as a whole, so λ is the largest
eigenvalue of the other table's second moment.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rayvec_workers.kernels.gpu.wave import DeviceTable, Wave
from rayvec_workers.method.examples import Objective
from rayvec_workers.method.huffman import leaf_ranges
from rayvec_workers.method.sampling import noise_distribution
from rayvec_workers.records import INPUT, OUTPUT, Array, Model

_DAMPING_SLOPES = {"ns": 0.13, "hs": 0.2}  # the sigmoid's mean slope
_LEAST_STIFFNESS = 1.0  # fresh rows are tiny, but grow within a wave
# Under negative sampling a very frequent word is hot in both tables, so both correct the same error
# at once. Rows far past x = 1 lose nothing by taking only a part of their step.
_HOT, _MOST_MARGIN = 4.0, 8.0
_SAMPLES = 1024


class Damping:
    def __init__(
        self, model: Model, counts: Array, objective: Objective, device: torch.device
    ) -> None:
        self.model, self.hierarchical = model, objective.hierarchical
        self.steps = (torch.arange(_SAMPLES, device=device) + 0.5) / _SAMPLES
        if self.hierarchical:
            self.ranges = torch.tensor(leaf_ranges(objective.tree), device=device)
        else:
            noise = model.negative * noise_distribution(counts, model.ns_exponent)
            self.noise = torch.tensor(noise, dtype=torch.float32, device=device)

    def factors(self, wave: Wave, tables: Sequence[DeviceTable]) -> list[Tensor]:
        """For each table, a factor for each of the model's rows."""
        words, size = self.model.vocabulary_size, len(wave.tokens)
        counts = torch.zeros(words, dtype=torch.int64, device=wave.tokens.device)
        counts.index_add_(0, wave.tokens, torch.ones_like(wave.tokens))
        # How often a position has a row as its token, and among its outputs.
        shares = [counts / size] * 2
        if self.hierarchical:
            first, stop = self.ranges
            below = counts.new_zeros(words + 1).index_copy_(0, stop[words - 1 :], counts).cumsum(0)
            shares[OUTPUT] = (below[stop[: words - 1]] - below[first[: words - 1]]) / size
        else:
            shares[OUTPUT] = shares[INPUT] + self.noise
        updates: list[Tensor | float] = [
            wave.mean_window * shares[OUTPUT].sum(),
            1.0 if self.model.architecture == "cbow" else wave.mean_window,
        ]
        factors = []
        for table, other in ((INPUT, OUTPUT), (OUTPUT, INPUT)):
            stiffness = self._stiffness(tables[other], shares[other]).clamp(min=_LEAST_STIFFNESS)
            load = shares[table] * (updates[table] * wave.top_rate * (wave.lanes - 1))
            x = _DAMPING_SLOPES[self.model.loss] * stiffness * load
            margin = 1.0 if self.hierarchical else (x / _HOT).clamp(1, _MOST_MARGIN)
            factors.append(1 / (x.clamp(min=1) * margin))
        return factors

    def _stiffness(self, table: DeviceTable, shares: Tensor) -> Tensor:
        """The largest eigenvalue of the rows' second moment H, from above: ‖H⁴‖^¼."""
        cumulative = shares.cumsum(0)
        ids = torch.searchsorted(cumulative, self.steps * cumulative[-1]).clamp(max=len(shares) - 1)
        drawn = table.rows[table.slots[ids].long()]
        moment = drawn.T @ drawn / _SAMPLES
        squared = moment @ moment
        return torch.linalg.matrix_norm(squared @ squared) ** 0.25
