"""A wave: some consecutive pieces on the device, which many lanes train at once.

Lane k takes positions k · span to (k + 1) · span, one after another. So the positions in flight at
any moment lie a span apart, and they all read the tables before any of them writes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayvec_workers.method.examples import Objective
from rayvec_workers.records import Array, Batch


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


@dataclass(frozen=True)
class Wave:
    """Each tensor has an entry for each position."""

    tokens: Tensor
    begins: Tensor  # of its line
    ends: Tensor
    places: Tensor  # within its piece, which gives its counters
    keys: Tensor
    rates: Tensor
    lanes: int
    span: int
    longest_line: int
    mean_window: float  # the expected number of context words of a position
    top_rate: float

    @classmethod
    def of(
        cls,
        batch: Batch,
        pieces: slice,
        lanes: int,
        objective: Objective,
        upload: Callable[[Array], Tensor],
    ) -> Wave:
        starts = batch.line_starts[
            batch.piece_lines[pieces.start] : batch.piece_lines[pieces.stop] + 1
        ]
        origins = batch.line_starts[batch.piece_lines[pieces.start : pieces.stop + 1]] - starts[0]
        tokens = upload(batch.tokens[starts[0] : starts[-1]]).long()
        line_starts, piece_starts = upload(starts - starts[0]), upload(origins)
        keys, rates = upload(batch.keys[pieces].view(np.int64)), upload(batch.rates[pieces])
        positions = torch.arange(len(tokens), device=tokens.device)
        line = torch.searchsorted(line_starts, positions, right=True) - 1
        piece = torch.searchsorted(piece_starts, positions, right=True) - 1
        lines, span = np.bincount(np.diff(starts)), -(-len(tokens) // lanes)  # by their length
        lengths = np.arange(len(lines))
        usual = objective.window if objective.fixed_window else (objective.window + 1) / 2
        reach = np.minimum(usual, np.maximum(0, lengths - 1))
        pairs = float((lines * reach * (2 * lengths - reach - 1)).sum())
        return cls(
            tokens=tokens,
            begins=line_starts[line],
            ends=line_starts[line + 1],
            places=positions - piece_starts[piece],
            keys=keys[piece],
            rates=rates[piece],
            lanes=-(-len(tokens) // span),
            span=span,
            longest_line=len(lines) - 1,
            mean_window=pairs / len(tokens) / (1 if objective.looks_ahead else 2),
            top_rate=float(batch.rates[pieces].max()),
        )
