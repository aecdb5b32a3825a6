"""All four modes as batched tensor code. A step trains one position, or block, of every lane."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding, softplus

from rayvec_workers.kernels.gpu.device import Engine
from rayvec_workers.kernels.gpu.draws import below, draw, negatives
from rayvec_workers.kernels.gpu.wave import (
    BLOCK_INPUTS,
    BLOCK_OUTPUTS,
    DeviceObjective,
    DeviceTable,
    Wave,
)
from rayvec_workers.records import (
    INPUT,
    OUTPUT,
    RING_POSITIONS,
    SHARING_BITS,
    STEP_INPUTS,
    UNDIVIDED_WORDS,
)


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
    words = negatives(keys[:, None], counters[:, None] + numbers, objective.noise)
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
    reach = host.window if host.fixed_window else 1 + below(draw(keys, counters), host.window)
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


def _block_steps(
    wave: Wave,
    starts: Tensor,
    objective: DeviceObjective,
    tables: Sequence[DeviceTable],
    factors: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    """Trains the blocks that start at these positions (see `method.blocks`)."""
    assert wave.blocks is not None
    host, (inputs, outputs), (ring, steps, back) = objective.host, tables, wave.blocks
    numbers, last = torch.arange(BLOCK_OUTPUTS, device=starts.device), len(wave.tokens) - 1
    places = starts[:, None] + numbers[:BLOCK_INPUTS]
    at = places.clamp(max=last)[:, :, None]
    input_ids = wave.tokens[at[:, :, 0]]
    input_slots = inputs.slots[input_ids].long()
    loss, pairs = wave.rates.new_zeros(()), wave.rates.new_zeros(())
    for step in range(steps):
        near = (starts[:, None] + (step - back + steps * numbers))[:, None, :]
        distances = (near - at).abs()
        weights = (host.window + 1 - distances) / host.window
        weights = (weights > 0).float() if host.fixed_window else weights.clamp(min=0)
        begins = wave.begins[at] if host.looks_ahead else at
        weights *= (
            (near >= begins) & (near < wave.ends[at]) & (near != at) & (places <= last)[:, :, None]
        )
        first = starts // RING_POSITIONS * host.negative + step * BLOCK_OUTPUTS
        targets, drawn = (
            wave.tokens[near[:, 0].clamp(0, last)],
            ring[(first[:, None] + numbers) % len(ring)],
        )
        against = torch.bmm(weights, (targets[:, :, None] != drawn[:, None, :]).float())
        pairs += weights.sum()
        weights = torch.cat([weights, against * (-host.negative / BLOCK_OUTPUTS)], 2)
        output_ids = torch.cat([targets, drawn], 1)
        output_slots = outputs.slots[output_ids].long()
        h, u = embedding(input_slots, inputs.rows), embedding(output_slots, outputs.rows)
        x = weights.sign() * torch.bmm(h, u.transpose(1, 2))
        g = wave.rates[at] * weights * torch.sigmoid(-x)
        change = torch.bmm(g * factors[INPUT][input_ids][:, :, None], u)
        inputs.rows.index_add_(0, input_slots.flatten(), change.flatten(0, 1))
        change = torch.bmm((g * factors[OUTPUT][output_ids][:, None, :]).transpose(1, 2), h)
        outputs.rows.index_add_(0, output_slots.flatten(), change.flatten(0, 1))
        loss += (softplus(-x) * weights.abs()).sum()
    return loss, pairs


def train_wave(
    wave: Wave, objective: DeviceObjective, tables: Sequence[DeviceTable], factors: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    positions = torch.arange(len(wave.tokens), device=wave.tokens.device)
    step = _block_steps if wave.blocks else _step
    firsts = range(0, wave.span, BLOCK_INPUTS if wave.blocks else 1)
    steps = [step(wave, positions[k :: wave.span], objective, tables, factors) for k in firsts]
    losses, pairs = zip(*steps, strict=True)
    return torch.stack(losses).sum(), torch.stack(pairs).sum()


# The same on every device, so that the CPU shows the quality that a GPU gets.
TORCH = Engine(train_wave, in_flight=8192, span=32)
