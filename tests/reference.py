"""word2vec from its formulas, with torch's autograd. It shares no arithmetic with the kernels."""

import itertools
from collections import Counter
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from rayvec.cluster.needs import model_of
from rayvec.options.sections import ModelOptions
from rayvec_workers.compiled import readonly
from rayvec_workers.kernels.choosing import make_kernel
from rayvec_workers.method.examples import Objective
from rayvec_workers.method.generator import draw
from rayvec_workers.method.packing import Coding, pack_changes
from rayvec_workers.records import STEP_INPUTS, Batch, LocalTable, Model
from rayvec_workers.rows import aligned_rows
from rayvec_workers.threads import Threads


def make_model(words, dim=100, architecture="skipgram", loss="ns", **options):
    return model_of(ModelOptions(architecture, loss, dim, **options), words)


def splitmix(key, counter):
    x = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def path_of(word, tree):
    node, path = len(tree) // 2 + word, []
    while node:
        node, bit = divmod(int(tree[node]), 2)
        path.append((node, -1 if bit else 1))
    return path


def negative_of(objective, key, counter):
    high, low = divmod(splitmix(key, counter), 2**32)
    drawn = high * len(objective.noise) >> 32
    threshold, alias = divmod(int(objective.noise[drawn]), 2**32)
    return drawn if low < threshold else alias


class Term(NamedTuple):
    """A part of the loss: one input, or the mean of a window, against some output rows."""

    piece: int
    words: list
    rows: list
    weights: list  # below zero where the score should be

    def loss(self, v, u):
        h = v[self.words].mean(
            0
        )  # the value of the mean, and the gradient of a sum of up to 16 words
        total = h * min(16, len(self.words))
        weights = torch.tensor(self.weights, dtype=torch.float64)
        scores = u[self.rows] @ (h.detach() + total - total.detach())
        return -(weights.abs() * logsigmoid(weights.sign() * scores)).sum()


def examples(model, objective, pieces, keys):
    """Each position's (piece, context words, output rows with their signs)."""
    negative = model.negative if model.loss == "ns" else 0
    for number, (lines, key) in enumerate(zip(pieces, keys, strict=True)):
        places = itertools.count()
        for line in lines:
            for (at, word), place in zip(enumerate(line), places, strict=False):
                counter = place * (negative + 1)
                shared = (place // 64 * 64 + place % 16) * (negative + 1)
                reach = (
                    model.window
                    if model.fixed_window
                    else 1 + ((splitmix(key, counter) >> 32) * model.window >> 32)
                )
                outputs = [(word, 1)] if negative else path_of(word, objective.tree)
                for k in range(negative):
                    drawn = negative_of(objective, key, shared + 1 + k)
                    outputs += [(drawn, -1)] * (drawn != word)
                after = line[at + 1 : at + 1 + reach] if model.context == "both" else []
                yield number, line[max(0, at - reach) : at] + after, outputs


def position_steps(case):
    """For each position, its steps, each of which is a list of terms."""
    for piece, context, outputs in examples(case.model, case.objective, case.pieces, case.keys):
        inputs = (
            [context] if case.model.architecture == "cbow" and context else [[it] for it in context]
        )
        terms = [Term(piece, words, *map(list, zip(*outputs, strict=True))) for words in inputs]
        yield [terms[first : first + STEP_INPUTS] for first in range(0, len(terms), STEP_INPUTS)]


def chance_in_window(model, distance):
    """That a target's window holds the input which stands so far before it."""
    reaches = [model.window] if model.fixed_window else range(1, model.window + 1)
    is_seen = distance > 0 or (distance < 0 and model.context == "both")
    return sum(is_seen and abs(distance) <= reach for reach in reaches) / len(reaches)


def block_steps(case, on_device):
    """For each block of inputs, its steps. The CPU cuts up each piece, a device the batch."""
    model, size, k = case.model, 16 if on_device else 4, case.model.negative
    chances = {it: chance_in_window(model, it) for it in range(-model.window, model.window + 1)}
    numbers = range(len(case.pieces))
    for pieces in [numbers] if on_device else [[number] for number in numbers]:
        text, ring = [], []  # each position's piece, word, and its targets' places and weights
        for piece in pieces:
            for line in (lines := case.pieces[piece]):
                places = range(len(text), len(text) + len(line))
                for at, word in zip(places, line, strict=True):
                    weights = {at + it: w for it, w in chances.items() if w and at + it in places}
                    text.append((piece, word, weights))
            draws = ceil(sum(map(len, lines)) * k / 8) * any(line[1:] for line in lines)
            ring += [negative_of(case.objective, case.keys[piece], n) for n in range(draws)]
        totals = [sum(weights.values()) - 1e-9 for *_, weights in text]
        inputs = [at for at in range(len(text)) if on_device or text[at][2]]
        for n in range(0, len(inputs) if ring else 0, size):
            start, block = inputs[n], [text[at] for at in inputs[n : n + size]]
            if on_device:
                ahead = max(max(weights, default=0) - at for at, (*_, weights) in enumerate(text))
                first, heaviest = start - ahead * (model.context == "both"), max(totals)
                steps = ceil(
                    max(heaviest / 6, heaviest * k / 40, (start + 16 + ahead - first) / 32)
                )
                count = 32
            else:
                first, heaviest = (
                    min(min(it[2]) for it in block),
                    max(totals[at] for at in inputs[n : n + size]),
                )
                steps = ceil(heaviest / (3 if model.feature_rows[0] else 6))
                count = ceil(k * np.clip(heaviest / steps / 1.25, 1, 2.6) - 1e-9)
            at = start * k // 8 if on_device else n * len(ring) // len(inputs)
            found = [[] for _ in range(steps)]
            for step, (piece, word, weights) in itertools.product(range(steps), block):
                drawn = [ring[(at + step * count + it) % len(ring)] for it in range(count)]
                targets = Counter()
                for place, weight in weights.items():
                    targets[text[place][1]] += weight * ((place - first) % steps == step)
                total = targets.total()
                against = [(targets[row] - total) * k / count for row in drawn]
                found[step].append(
                    Term(piece, [word], [*targets, *drawn], [*targets.values(), *against])
                )
            yield found


@dataclass
class Case:
    model: Model
    pieces: list
    scale: float = 0.5  # of the rows; scores have about its square as their spread

    def __post_init__(self):
        rng, model = np.random.default_rng(1), self.model
        self.counts = (100_000 / np.arange(1, model.vocabulary_size + 1)).astype(np.int64)
        self.objective = Objective.of(model, self.counts)
        self.keys = [2**63 + 12345 * (n + 1) for n in range(len(self.pieces))]
        self.rates = np.linspace(0.05, 0.02, len(self.pieces), dtype=np.float32)
        spread = self.scale / model.dim**0.25
        self.tables = [
            rng.normal(0, spread, (model.rows(t), model.dim)).astype(np.float32) for t in (0, 1)
        ]

    def batch(self):
        lines = [line for piece in self.pieces for line in piece]
        return Batch(
            np.array([word for line in lines for word in line], np.int32),
            np.cumsum([0, *map(len, lines)]),
            np.cumsum([0, *map(len, self.pieces)]),
            np.array(self.keys, np.uint64),
            self.rates,
        )

    def steps(self, on_device=False):
        """For each position or block, its steps."""
        in_blocks = (self.model.architecture, self.model.loss) == ("skipgram", "ns")
        return list(block_steps(self, on_device) if in_blocks else position_steps(self))

    def terms(self, on_device=False):
        return [term for steps in self.steps(on_device) for step in steps for term in step]

    def expected(self, on_device=False, span=None, factors=(1, 1)):
        """(tables, loss, pairs) after SGD. Positions or blocks `span` apart step at once."""
        v, u = (
            torch.tensor(table, dtype=torch.float64, requires_grad=True) for table in self.tables
        )
        units, total, pairs = self.steps(on_device), 0.0, 0
        span = span or len(units)
        for together in (units[k::span] for k in range(span)):
            for steps in itertools.zip_longest(*together, fillvalue=()):
                objective = 0
                for term in itertools.chain(*steps):
                    loss = term.loss(v, u)
                    objective = objective + float(self.rates[term.piece]) * loss
                    total += loss.item()
                    pairs += (
                        1 if self.model.loss == "hs" else sum(max(0, it) for it in term.weights)
                    )
                gradients = torch.autograd.grad(objective, (v, u))
                with torch.no_grad():
                    for table, gradient, factor in zip((v, u), gradients, factors, strict=True):
                        table -= gradient * torch.as_tensor(factor)
        return [v.detach().numpy(), u.detach().numpy()], total, pairs

    def kernel(self, backend):
        return make_kernel(backend, self.model, self.counts, self.objective, Threads(1))

    def attach(self, kernel, frozen=(None, None)):
        """Gives the kernel the tables, in reverse order so that slots matter."""
        self.local = []
        for table, mask in zip(self.tables, frozen, strict=True):
            rows = aligned_rows(
                len(table), -(-self.model.dim // kernel.row_multiple) * kernel.row_multiple
            )
            rows[:, : self.model.dim] = table[::-1]
            self.local.append(
                LocalTable(rows, np.arange(len(table), dtype=np.int32)[::-1].copy(), mask)
            )
        kernel.attach(self.local)

    def trained(self, kernel):
        tally = kernel.train(self.batch())
        kernel.sync()
        assert not any(table.rows[:, self.model.dim :].any() for table in self.local)
        return [table.rows[::-1, : self.model.dim] for table in self.local], tally.loss, tally.pairs

    def check(self, actual, expected, tolerance=1e-4):
        assert abs(actual[2] - expected[2]) <= 0.5  # weighted pairs are rounded
        np.testing.assert_allclose(actual[1], expected[1], rtol=tolerance)
        for got, wanted, before in zip(actual[0], expected[0], self.tables, strict=True):
            largest = np.abs(wanted - before).max()
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest + 1e-6)


def awkward_cases(architecture, loss, length=12):
    """Sizes at which padding, tiles and windows end badly. Small vocabularies make rows repeat."""
    rng = np.random.default_rng(0)

    def case(words=30, lengths=(length, 1, 0, 2, 1, 5), scale=0.5, **model):
        lines = [rng.integers(words, size=n).tolist() for n in lengths]
        return Case(
            make_model(words, architecture=architecture, loss=loss, **model),
            [lines[:2], [], lines[2:]],
            scale,
        )

    return {
        "usual": case(dim=100),
        "one dimension, one negative": case(dim=1, negative=1, window=1),
        "seven dimensions, fifteen negatives": case(dim=7, negative=15, words=9),
        "three hundred dimensions, long paths": case(dim=300, words=3000, lengths=(5, 1, 2)),
        "a row of two stretches": case(dim=120, lengths=(3, 1, 2)),
        "two words": case(dim=8, words=2),
        "a window of several steps": case(dim=5, window=50, fixed_window=True, lengths=(19, 3)),
        "a drawn window of several steps": case(dim=5, window=12, lengths=(27, 1, 4), scale=0.3),
        "badly wrong pairs": case(dim=16, scale=4.0),
        "positions that share negatives": case(dim=3, lengths=(1, 69, 3)),
        "earlier words only": case(dim=6, context="before", words=300),
        "one-token lines among others": case(dim=2, window=2, lengths=(2, *[1] * 30, 3, 1, 2)),
        "one-token lines": case(dim=4, lengths=(1, 1, 1)),
    }


def widened(halves):
    """From bfloat16."""
    return (halves.astype(np.uint32) << 16).view(np.float32)


def unpacked(packed, group, dim, shards=1, shard=0, is_push=False):
    """Packed rows by the formula in `packing`, in plain NumPy."""
    bits, ids = group.bits[is_push], group.indexes.astype(np.int64) * shards + shard
    peaks, (rest, codes) = (
        widened(packed[:, :2].copy().view("<u2")),
        np.divmod(packed[:, 2:].astype(int), 2**bits),
    )
    if bits == 6:
        rest = sum(third * 4**k for k, third in enumerate(np.hsplit(rest, 3)))
    offsets = (draw(group.key, 2 * ids + is_push) % 4096).astype(int)
    dither, top = Coding.of(dim, 1, 0).dither[offsets[:, None] + np.arange(dim)], (2**bits - 1) / 2
    return peaks.astype(float) / top * (np.hstack([codes, rest])[:, :dim] - top - dither + 0.5)


def pushed(group, changes, shards=1, shard=0):
    """A push of these changes to rows that were zero, and what it amounts to."""
    count, dim = changes.shape
    coding = Coding.of(dim, shards, shard)
    zeros, packed = (np.zeros_like(coding.room_for(count, bits)) for bits in group.bits)
    indexes, rows = readonly(group.indexes), np.float32(changes)
    pack_changes(coding, group.key, group.bits, indexes, readonly(zeros), rows, packed)
    return packed, unpacked(packed, group, dim, shards, shard, True)
