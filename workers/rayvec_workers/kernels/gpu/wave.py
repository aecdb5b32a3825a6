"""A wave: some consecutive pieces on the device, which many lanes train at once.

Lane k takes positions k · span to (k + 1) · span, one position or one block after another. So those
in flight at any moment lie a span apart, and they all read the tables before any of them writes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayvec_workers.kernels.gpu.draws import negatives
from rayvec_workers.method.blocks import NEGATIVE_WEIGHT
from rayvec_workers.method.examples import Objective
from rayvec_workers.records import MOST_STEP_WEIGHT, RING_POSITIONS, Array, Batch
from rayvec_workers.rows import running_total

# A block's step has 16 inputs against 32 places of targets and 32 negatives. That fills the tensor
# cores' tiles of 16 by 16.
BLOCK_INPUTS, BLOCK_OUTPUTS = 16, 32


@dataclass(frozen=True)
class DeviceObjective:
    """An `Objective`, with its tables on the device as int64."""

    host: Objective
    noise: Tensor
    tree: Tensor

    @classmethod
    def of(cls, objective: Objective, device: torch.device) -> DeviceObjective:
        noise, tree = objective.noise.view(np.int64), objective.tree.astype(np.int64)
        return cls(objective, torch.tensor(noise, device=device), torch.tensor(tree, device=device))


@dataclass(frozen=True)
class DeviceTable:
    rows: Tensor
    slots: Tensor


class Blocks(NamedTuple):
    """How a wave's blocks find their outputs. Each step takes every `steps`-th target."""

    ring: Tensor  # the rings of all its pieces, one after another
    steps: int
    back: int  # how far before a block its first target may lie

    @classmethod
    def of(
        cls,
        batch: Batch,
        keys: Tensor,
        objective: DeviceObjective,
        upload: Callable[[Array], Tensor],
    ) -> Blocks:
        host, lengths = objective.host, np.diff(batch.line_starts)
        has_pairs = np.diff(running_total(lengths > 1)[batch.piece_lines]) > 0
        sizes = np.diff(batch.line_starts[batch.piece_lines])
        firsts = running_total(has_pairs * -(-sizes * host.negative // RING_POSITIONS))
        numbers, starts = torch.arange(int(firsts[-1]), device=keys.device), upload(firsts)
        piece = torch.searchsorted(starts, numbers, right=True) - 1
        ring = negatives(keys[piece], numbers - starts[piece], objective.noise)

        others, one_side = int(lengths.max()) - 1, host.one_side()
        ahead = min(others, host.window)
        sides = (others // 2, others - others // 2) if host.looks_ahead else (others,)
        heaviest = float(sum(one_side[min(side, host.window)] for side in sides))
        back = ahead * host.looks_ahead
        steps = max(
            heaviest / MOST_STEP_WEIGHT,
            heaviest * host.negative / (BLOCK_OUTPUTS * NEGATIVE_WEIGHT),
            (back + BLOCK_INPUTS + ahead) / BLOCK_OUTPUTS,
        )
        return cls(ring, math.ceil(steps - 1e-4), back)


@dataclass(frozen=True)
class Wave:
    """Each tensor has an entry for each position."""

    tokens: Tensor
    begins: Tensor  # of its line
    ends: Tensor
    places: Tensor  # within its piece, which gives its counters
    keys: Tensor
    rates: Tensor
    blocks: Blocks | None  # if it trains in blocks
    lanes: int
    span: int
    longest_line: int
    mean_window: float  # the expected number of context words of a position
    top_rate: float

    @property
    def in_flight(self) -> int:
        """The positions that read the tables at once."""
        return min(len(self.tokens), self.lanes * (BLOCK_INPUTS if self.blocks else 1))

    @classmethod
    def of(
        cls,
        batch: Batch,
        in_flight: int,
        objective: DeviceObjective,
        upload: Callable[[Array], Tensor],
    ) -> Wave:
        """Takes pieces of which at least one has a pair, with about so many positions in flight."""
        host, starts = objective.host, batch.line_starts
        tokens = upload(batch.tokens).long()
        line_starts, piece_starts = upload(starts), upload(starts[batch.piece_lines])
        keys, rates = upload(batch.keys.view(np.int64)), upload(batch.rates)
        positions = torch.arange(len(tokens), device=tokens.device)
        line = torch.searchsorted(line_starts, positions, right=True) - 1
        piece = torch.searchsorted(piece_starts, positions, right=True) - 1
        block = BLOCK_INPUTS if host.in_blocks else 1
        span = block * math.ceil(len(tokens) / (block * math.ceil(in_flight / block)))
        lines = np.bincount(np.diff(starts))  # by their length
        lengths = np.arange(len(lines))
        usual = host.window if host.fixed_window else (host.window + 1) / 2
        reach = np.minimum(usual, np.maximum(0, lengths - 1))
        pairs = float((lines * reach * (2 * lengths - reach - 1)).sum())
        return cls(
            tokens=tokens,
            begins=line_starts[line],
            ends=line_starts[line + 1],
            places=positions - piece_starts[piece],
            keys=keys[piece],
            rates=rates[piece],
            blocks=Blocks.of(batch, keys, objective, upload) if host.in_blocks else None,
            lanes=-(-len(tokens) // span),
            span=span,
            longest_line=len(lines) - 1,
            mean_window=pairs / len(tokens) / (1 if host.looks_ahead else 2),
            top_rate=float(batch.rates.max()),
        )
