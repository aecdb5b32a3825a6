"""All four modes as batched tensor code. A step trains one position of every lane."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding, softplus

from rayvec_workers.kernels.gpu.device import Engine
from rayvec_workers.kernels.gpu.wave import DeviceObjective, DeviceTable, Wave
from rayvec_workers.method.generator import GOLDEN, MIX_1, MIX_2
from rayvec_workers.records import INPUT, OUTPUT, SHARING_BITS, STEP_INPUTS, UNDIVIDED_WORDS

_LOW = 2**32 - 1


def _shifted(x: Tensor, bits: int) -> Tensor:
    """Returns a right shift of the unsigned number that an int64's bits spell."""
    return (x >> bits) & (2 ** (64 - bits) - 1)


def _draw(keys: Tensor, counters: Tensor) -> Tensor:
    """`generator.draw` in int64, whose products wrap as uint64's do."""
    x = (counters + 1) * (GOLDEN - 2**64) + keys
    x = (x ^ _shifted(x, 30)) * (MIX_1 - 2**64)
    x = (x ^ _shifted(x, 27)) * (MIX_2 - 2**64)
    return x ^ _shifted(x, 31)


def _below(bits: Tensor, bound: int) -> Tensor:
    return _shifted(bits, 32) * bound >> 32


def _outputs(
    targets: Tensor, keys: Tensor, places: Tensor, objective: DeviceObjective
) -> tuple[Tensor, Tensor]:
    """Returns each position's output rows and their signs; the sign of padding is 0."""
    if objective.host.hierarchical:
        node, nodes, turns = targets + len(objective.tree) // 2, [], []
        for _ in range(objective.host.most_outputs):  # the root's link is 0, and leads to itself
            link = objective.tree[node]
            turns.append((node > 0) * (1 - 2 * (link & 1)))
            nodes.append(node := link >> 1)
        return torch.stack(nodes, 1), torch.stack(turns, 1).float()
    numbers = torch.arange(1, objective.host.negative + 1, device=targets.device)
    counters = (places & ~SHARING_BITS) * (objective.host.negative + 1)
    bits = _draw(keys[:, None], counters[:, None] + numbers)
    words = _below(bits, len(objective.noise))
    entries = objective.noise[words]
    words = torch.where((bits & _LOW) < _shifted(entries, 32), words, entries & _LOW)
    signs = torch.cat([torch.ones_like(words[:, :1]), -(words != targets[:, None]).long()], 1)
    return torch.cat([targets[:, None], words], 1), signs.float()


def _step(
    wave: Wave,
    at: Tensor,
    objective: DeviceObjective,
    tables: Sequence[DeviceTable],
    factors: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    host, (inputs, outputs) = objective.host, tables
    keys, counters = wave.keys[at], wave.places[at] * (host.negative + 1)
    reach = host.window if host.fixed_window else 1 + _below(_draw(keys, counters), host.window)
    left = torch.maximum(wave.begins[at], at - reach)
    right = torch.minimum(wave.ends[at], at + reach + 1) if host.looks_ahead else at + 1
    sizes = (right - left - 1)[:, None]
    output_ids, signs = _outputs(wave.tokens[at], keys, wave.places[at], objective)
    output_slots, rates = outputs.slots[output_ids].long(), wave.rates[at, None, None]

    # Windows are padded to the widest, and taken STEP_INPUTS words at a time.
    windows = []
    for numbers in torch.arange(
        min(2 * host.window, wave.longest_line - 1), device=at.device
    ).split(STEP_INPUTS):
        real, places = numbers < sizes, left[:, None] + numbers
        words = wave.tokens[torch.where(real, places + (places >= at[:, None]), at[:, None])]
        windows.append((inputs.slots[words].long(), real, factors[INPUT][words] * real))

    def learn(h: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """Updates the outputs. Returns the loss, and h's change."""
        u = embedding(output_slots, outputs.rows)
        sign = signs[:, None, :] * real[:, :, None]
        x = sign * torch.bmm(h, u.transpose(1, 2))
        g = rates * sign * torch.sigmoid(-x)
        change = torch.bmm((g * factors[OUTPUT][output_ids][:, None, :]).transpose(1, 2), h)
        outputs.rows.index_add_(0, output_slots.flatten(), change.flatten(0, 1))
        return (softplus(-x) * sign.abs()).sum(), torch.bmm(g, u)

    def add(slots: Tensor, weights: Tensor, change: Tensor) -> None:
        inputs.rows.index_add_(0, slots.flatten(), (weights[:, :, None] * change).flatten(0, 1))

    loss = torch.zeros((), device=at.device)
    if not host.cbow:
        for slots, real, weights in windows:
            part, change = learn(embedding(slots, inputs.rows), real)
            add(slots, weights, change)
            loss += part
        return loss, sizes.sum()
    parts = [
        torch.bmm((real / sizes.clamp(min=1))[:, None, :], embedding(slots, inputs.rows))
        for slots, real, _ in windows
    ]
    loss, change = learn(torch.stack(parts).sum(0), sizes > 0)
    for slots, _, weights in windows:
        add(slots, weights * (UNDIVIDED_WORDS / sizes.clamp(min=UNDIVIDED_WORDS)), change)
    return loss, (sizes > 0).sum()


def train_wave(
    wave: Wave, objective: DeviceObjective, tables: Sequence[DeviceTable], factors: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    if wave.longest_line < 2:
        return wave.rates.new_zeros(()), wave.tokens.new_zeros(())
    positions = torch.arange(len(wave.tokens), device=wave.tokens.device)
    steps = [
        _step(wave, positions[k :: wave.span], objective, tables, factors) for k in range(wave.span)
    ]
    losses, pairs = zip(*steps, strict=True)
    return torch.stack(losses).sum(), torch.stack(pairs).sum()


# The same on every device, so that the CPU shows the quality that a GPU gets.
TORCH = Engine(train_wave, lanes=8192, span=32)
