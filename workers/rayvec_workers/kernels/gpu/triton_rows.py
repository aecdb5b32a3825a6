"""What the Triton kernels share: reading rows, adding to them, and the logistic loss.

Rows are read past the L1 cache, which does not see other programs' atomics. So a row is stale by
one step of each lane and no more, which is what the damping allows for.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def row_starts(
    rows: tl.tensor, slots: tl.tensor, ids: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Pointers to some rows. Offsets have 64 bits."""
    return rows + tl.load(slots + ids, real, 0).to(tl.int64) * WIDTH


@triton.jit
def read_rows(
    starts: tl.tensor, real: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    mask = real[:, None] & (columns < WIDTH)[None, :]
    return tl.load(starts[:, None] + columns[None, :], mask, 0.0, cache_modifier=".cg")


@triton.jit
def add_to_rows(
    starts: tl.tensor, real: tl.tensor, columns: tl.tensor, change: tl.tensor, WIDTH: tl.constexpr
) -> None:
    mask = real[:, None] & (columns < WIDTH)[None, :]
    tl.atomic_add(starts[:, None] + columns[None, :], change, mask, sem="relaxed")


@triton.jit
def logistic(scores: tl.tensor, weights: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the summed loss, and the steepest way down for each score.

    A weight's sign is the one that its score should have.
    """
    x, e = scores * weights, tl.exp(-tl.abs(scores))
    losses = tl.maximum(-x, 0.0) + tl.abs(weights) * tl.log(1 + e)
    return tl.sum(losses), weights * tl.where(x > 0, e, 1.0) / (1 + e)
