"""The counter-based generator and the draw of a negative, in torch's int64."""

from __future__ import annotations

import torch
from torch import Tensor

from rayvec_workers.method.generator import GOLDEN, MIX_1, MIX_2

_LOW = 2**32 - 1


def _shifted(x: Tensor, bits: int) -> Tensor:
    """Returns a right shift of the unsigned number that an int64's bits spell."""
    return (x >> bits) & (2 ** (64 - bits) - 1)


def draw(keys: Tensor, counters: Tensor) -> Tensor:
    """`generator.draw` in int64, whose products wrap as uint64's do."""
    x = (counters + 1) * (GOLDEN - 2**64) + keys
    x = (x ^ _shifted(x, 30)) * (MIX_1 - 2**64)
    x = (x ^ _shifted(x, 27)) * (MIX_2 - 2**64)
    return x ^ _shifted(x, 31)


def below(bits: Tensor, bound: int) -> Tensor:
    return _shifted(bits, 32) * bound >> 32


def negatives(keys: Tensor, counters: Tensor, noise: Tensor) -> Tensor:
    """Draws a word from the alias table for each counter."""
    bits = draw(keys, counters)
    words = below(bits, len(noise))
    entries = noise[words]
    return torch.where((bits & _LOW) < _shifted(entries, 32), words, entries & _LOW)
