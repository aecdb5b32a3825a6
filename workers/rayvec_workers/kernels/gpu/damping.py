"""Damping by load, so that thousands of stale lanes do not blow up the hot rows.

The lanes in flight all read a row, and then their changes are summed. Where x = slope · load · λ
exceeds 1, that sum would pass the row's optimum, so its changes are scaled by 1/x; all other rows
keep their whole step. An atomic add can scale a row only as a whole, so λ is the largest
eigenvalue of the other table's second moment.

Only a row with a fair share of a wave can have such a load. So the rows to damp are found from a
sample of the wave's sorted tokens, and a wave costs the same whatever the vocabulary.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayvec_workers.kernels.gpu.wave import DeviceObjective, DeviceTable, Wave
from rayvec_workers.method.huffman import leaf_ranges
from rayvec_workers.method.sampling import noise_distribution
from rayvec_workers.records import OUTPUT, TABLES, UNDIVIDED_WORDS, Array, Model

_DAMPING_SLOPES = {"ns": 0.13, "hs": 0.2}  # the sigmoid's mean slope
_LEAST_STIFFNESS = 1.0  # fresh rows are tiny, but grow within a wave
# Under negative sampling a very frequent word is hot in both tables, so both correct the same error
# at once. Rows far past x = 1 lose nothing by taking only a part of their step.
_HOT, _MOST_MARGIN = 4.0, 8.0
_SAMPLES = 1024  # of rows, for λ
RAREST = 2**15  # a row with less than one in so many of a wave's tokens keeps its whole step


class _Shares(NamedTuple):
    """What a wave does to one table."""

    ids: Tensor  # of all its hot rows, and some others; they may repeat
    shares: Tensor  # how often a position has each of those
    total: Tensor | float  # the rows that a position has, on average
    drawn: Tensor  # ids, drawn in proportion to their shares


def _evenly(values: Tensor, count: int) -> Tensor:
    """Returns so many of the values, at even steps."""
    return values[(2 * torch.arange(count, device=values.device) + 1) * len(values) // (2 * count)]


def _share_within(ordered: Tensor, first: Tensor, stop: Tensor) -> Tensor:
    return (torch.searchsorted(ordered, stop) - torch.searchsorted(ordered, first)) / len(ordered)


class Damping:
    """Scales down the updates of rows that many lanes of a wave change at once."""

    def __init__(self, model: Model, counts: Array, objective: DeviceObjective) -> None:
        self.model, self.objective, self.device = model, objective, objective.tree.device
        self.hierarchical, device = objective.host.hierarchical, self.device
        if self.hierarchical:
            self.ranges = torch.tensor(leaf_ranges(objective.host.tree), device=device)
        else:
            noise = noise_distribution(counts, model.ns_exponent)
            draws = _SAMPLES * model.negative // (model.negative + 1)
            drawn = np.cumsum(noise).searchsorted((np.arange(draws) + 0.5) / draws)
            noise *= model.negative
            self.noise = torch.tensor(noise, dtype=torch.float32, device=device)
            self.drawn_noise = torch.tensor(drawn, device=device)
            self.hot_noise = torch.tensor(np.flatnonzero(noise * RAREST >= 1), device=device)
        sizes = (len(counts), len(counts) - self.hierarchical)
        self._factors = [torch.ones(size, device=device) for size in sizes]
        self._free = [torch.ones(size, dtype=torch.bool, device=device) for size in sizes]
        self._frozen: list[Array | None] = [None, None]
        self._damped = [torch.zeros(0, dtype=torch.int64, device=device)] * 2

    def freeze(self, table: int, frozen: Array | None) -> None:
        """Gives these rows the factor 0 from now on."""
        if frozen is not self._frozen[table]:
            free = np.ones(1, bool) if frozen is None else ~frozen
            self._factors[table].copy_(self._free[table].copy_(torch.from_numpy(free)))
            self._frozen[table] = frozen

    def factors(self, wave: Wave, tables: Sequence[DeviceTable]) -> list[Tensor]:
        """For each table, a factor for each of the model's rows. The next call changes them."""
        rows = self._of_paths(wave) if self.hierarchical else self._of_negatives(wave)
        cbow, window = self.model.architecture == "cbow", wave.mean_window
        updates: list[Tensor | float] = [
            (min(window, UNDIVIDED_WORDS) if cbow else window) * rows[OUTPUT].total,
            1.0 if cbow else window,
        ]
        for table in TABLES:
            stiffness = _stiffness(tables[1 - table], rows[1 - table].drawn)
            load = rows[table].shares * (updates[table] * wave.top_rate * (wave.in_flight - 1))
            x = _DAMPING_SLOPES[self.model.loss] * stiffness.clamp(min=_LEAST_STIFFNESS) * load
            margin = 1.0 if self.hierarchical else (x / _HOT).clamp(1, _MOST_MARGIN)
            factors, free, ids = self._factors[table], self._free[table], rows[table].ids
            factors[self._damped[table]] = free[self._damped[table]].float()
            factors[ids], self._damped[table] = free[ids] / (x.clamp(min=1) * margin), ids
        return self._factors

    def _of_negatives(self, wave: Wave) -> list[_Shares]:
        ordered = wave.tokens.sort().values
        words = _evenly(ordered, min(len(ordered), RAREST))
        ids = torch.cat([words, self.hot_noise])
        shares = _share_within(ordered, ids, ids + 1)
        drawn = torch.cat([_evenly(words, _SAMPLES - len(self.drawn_noise)), self.drawn_noise])
        return [
            _Shares(words, shares[: len(words)], 1.0, _evenly(words, _SAMPLES)),
            _Shares(ids, shares + self.noise[ids], 1.0 + self.model.negative, drawn),
        ]

    def _of_paths(self, wave: Wave) -> list[_Shares]:
        """Sums over the tree's nodes. In the order of its leaves, the tokens below a node lie
        together."""
        (first, stop), inner = self.ranges, self.model.vocabulary_size - 1
        ordered, order = first[wave.tokens + inner].sort()
        words = wave.tokens[_evenly(order, min(len(order), RAREST))]
        path = [words + inner]
        for _ in range(self.objective.host.most_outputs):  # the root's link leads to itself
            path.append(self.objective.tree[path[-1]] >> 1)
        nodes = torch.stack(path)
        shares = _share_within(ordered, first[nodes], stop[nodes])
        # An entry is on a path unless the one below it was the root already.
        entries = (nodes[:-1] > 0).flatten().cumsum(0)
        steps = (2 * torch.arange(_SAMPLES, device=self.device) + 1) * entries[-1] // (2 * _SAMPLES)
        ids = nodes[1:].flatten()
        drawn = ids[torch.searchsorted(entries, steps, right=True)]
        return [
            _Shares(words, shares[0], 1.0, _evenly(words, _SAMPLES)),
            _Shares(ids, shares[1:].flatten(), entries[-1] / len(words), drawn),
        ]


def _stiffness(table: DeviceTable, ids: Tensor) -> Tensor:
    """Returns the largest eigenvalue of these rows' second moment H, from above: ‖H⁴‖^¼."""
    drawn = table.rows[table.slots[ids].long()]
    moment = drawn.T @ drawn / len(ids)
    squared = moment @ moment
    return torch.linalg.matrix_norm(squared @ squared) ** 0.25
