"""fastText's subwords: a token's character n-grams, each hashed into a bucket."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.options.sections import ModelOptions
from rayvec_workers.records import Array, Features

_END_OF_LINE = b"</s>"  # a word of fastText's own, which has no n-grams
_FNV_BASIS, _FNV_PRIME = np.uint32(2166136261), np.uint32(16777619)
_BYTES_AT_ONCE = 2**17


@dataclass(frozen=True)
class Subwords:
    """The lengths of the n-grams, and the number of buckets that they are hashed into."""

    shortest: int
    longest: int
    buckets: int

    @classmethod
    def of(cls, model: ModelOptions) -> Subwords | None:
        lengths = model.ngram_lengths
        return cls(lengths[0], lengths[-1], model.buckets) if lengths else None

    @property
    def options(self) -> dict[str, str | int]:
        return {"subwords": f"{self.shortest}-{self.longest}", "buckets": self.buckets}

    def buckets_of(self, tokens: pa.Array) -> Features:
        """Returns each token's buckets, one for each n-gram of `<token>`. Tokens may be bytes,
        too."""
        raw = tokens if pa.types.is_large_binary(tokens.type) else tokens.cast(pa.large_string())
        raw, parts = raw.cast(pa.large_binary()), list[Features]()
        ends = np.cumsum(pc.binary_length(raw).to_numpy() + 2)
        firsts = np.flatnonzero(np.diff(ends // _BYTES_AT_ONCE, prepend=-1)).tolist()
        for first, stop in zip(firsts, [*firsts[1:], len(raw)], strict=False):
            parts.append(self._hashed(raw[first:stop]))
        return Features.stacked(parts)

    def _hashed(self, tokens: pa.Array) -> Features:
        marks = [pa.scalar(mark, tokens.type) for mark in (b"<", b">", b"")]
        marked = pc.binary_join_element_wise(marks[0], tokens, *marks[1:])
        sizes = pc.binary_length(marked).to_numpy()
        data = np.frombuffer(marked.buffers()[2], np.int8, sizes.sum())
        # Character c is the bytes edges[c] to edges[c + 1].
        edges = np.append(np.flatnonzero((data & -64) != -128), len(data))
        firsts = edges.searchsorted(np.append(0, np.cumsum(sizes)))
        lengths = np.diff(firsts)
        owners = np.repeat(np.arange(len(tokens)), lengths)
        starting = np.arange(len(owners))
        left = firsts[1:][owners] - starting  # characters from each to the end of its token
        left[pc.equal(tokens, _END_OF_LINE).to_numpy(zero_copy_only=False)[owners]] = 0
        is_mark = (starting == firsts[owners]) | (left == 1)

        widths, hashes = np.diff(edges), np.full(len(starting), _FNV_BASIS)
        found = np.full((len(starting), max(0, min(self.longest, left.max()))), -1, np.int32)
        for length in range(1, found.shape[1] + 1):
            starting = starting[left[starting] >= length]
            going, byte = starting, 0
            while len(going := going[widths[going + length - 1] > byte]):
                # FNV-1a. fastText's bytes are signed, and so are sign-extended first.
                values = data[edges[going + length - 1] + byte].astype(np.uint32)
                hashes[going], byte = (hashes[going] ^ values) * _FNV_PRIME, byte + 1
            if length >= self.shortest:
                kept: Array = starting[~is_mark[starting]] if length == 1 else starting
                found[kept, length - 1] = hashes[kept] % np.uint32(self.buckets)
        totals = np.append(0, np.cumsum((found >= 0).sum(axis=1)))
        return Features(totals[firsts], found[found >= 0])
