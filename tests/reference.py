"""word2vec from its formulas, with torch's autograd. It shares no arithmetic with the kernels."""

import itertools
from dataclasses import dataclass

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
                    high, low = divmod(splitmix(key, shared + 1 + k), 2**32)
                    drawn = high * model.vocabulary_size >> 32
                    threshold, alias = divmod(int(objective.noise[drawn]), 2**32)
                    drawn = drawn if low < threshold else alias
                    outputs += [(drawn, -1)] * (drawn != word)
                after = line[at + 1 : at + 1 + reach] if model.context == "both" else []
                yield number, line[max(0, at - reach) : at] + after, outputs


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

    def expected(self, span=None, factors=(1, 1)):
        """(tables, loss, pairs) after SGD. Positions `span` apart take their step at once."""
        v, u = (
            torch.tensor(table, dtype=torch.float64, requires_grad=True) for table in self.tables
        )
        positions = list(examples(self.model, self.objective, self.pieces, self.keys))
        cbow, total, pairs = self.model.architecture == "cbow", 0.0, 0
        width = 10**6 if cbow else STEP_INPUTS
        for together in [
            positions[k :: span or len(positions)] for k in range(span or len(positions))
        ]:
            for start in range(
                0, max((len(context) for _, context, _ in together), default=0), width
            ):
                objective = 0
                for piece, context, outputs in together:
                    if not (words := context[start : start + width]):
                        continue
                    h = v[words]
                    if cbow:  # the value of the mean, and the gradient of a sum of up to 16 words
                        total_of = h.mean(0) * min(16, len(words))
                        h = (h.mean(0).detach() + total_of - total_of.detach())[None]
                    rows, signs = zip(*outputs, strict=True)
                    loss = -logsigmoid(torch.tensor(signs) * (h @ u[list(rows)].T)).sum()
                    objective = objective + float(self.rates[piece]) * loss
                    total, pairs = total + loss.item(), pairs + len(h)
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
        assert actual[2] == expected[2]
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
        "badly wrong pairs": case(dim=16, scale=4.0),
        "positions that share negatives": case(dim=3, lengths=(1, 69, 3)),
        "earlier words only": case(dim=6, context="before", words=300),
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
