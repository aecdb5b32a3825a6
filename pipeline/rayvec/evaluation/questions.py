"""What a model can be asked. Each kind has a length, and `subset` keeps the cases that are true."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from rayvec.recommend.histories import Cases
from rayvec.store.token_columns import positions
from rayvec_workers.method.generator import SETS, shuffled_lines
from rayvec_workers.records import Array
from rayvec_workers.rows import running_total


@dataclass(frozen=True)
class Analogies:
    file: str
    sections: dict[str, list[list[str]]]  # a is to b as c is to d

    def __len__(self) -> int:
        return sum(map(len, self.sections.values()))

    def subset(self, which: Array) -> Analogies:
        flags = iter(which)
        kept = {name: [q for q in asked if next(flags)] for name, asked in self.sections.items()}
        return Analogies(self.file, {name: asked for name, asked in kept.items() if asked})


@dataclass(frozen=True)
class RatedPairs:
    file: str
    pairs: list[tuple[str, str]]
    ratings: list[float]

    def __len__(self) -> int:
        return len(self.pairs)

    def subset(self, which: Array) -> RatedPairs:
        pairs = list(itertools.compress(self.pairs, which))
        return RatedPairs(self.file, pairs, list(itertools.compress(self.ratings, which)))


@dataclass(frozen=True)
class NextItems:
    """Held-out sessions of two different items or more; with `repeats`, of any two."""

    file: str
    previous: pa.Array  # each one's nearest other item before its last, or null
    last: pa.Array
    # Without `repeats`, each goes only as far as the last item that is new to it.
    items: pa.Array
    starts: Array
    unordered: bool = False  # whether they are baskets, whose last item was drawn at random
    repeats: bool = False  # whether an item of the history may come next

    @classmethod
    def of_baskets(cls, file: str, tokens: pa.Array, edges: Array, repeats: bool) -> NextItems:
        """Makes cases of baskets: their items, in a random order that ignores the file's."""
        names = tokens.unique().sort()
        owners = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        pairs = owners << 32 | positions(tokens, names)
        pairs = np.sort(pairs) if repeats else np.unique(pairs)
        edges = (pairs >> 32).searchsorted(np.arange(len(edges)))
        shuffled = names.take(shuffled_lines(SETS, pairs.astype(np.int32), edges))
        return cls.of(file, shuffled, edges, unordered=True, repeats=repeats)

    @classmethod
    def of(
        cls,
        file: str,
        tokens: pa.Array,
        edges: Array,
        unordered: bool = False,
        repeats: bool = False,
    ) -> NextItems:
        """Makes cases of sessions. Session i is tokens[edges[i]:edges[i + 1]], and is not empty."""
        ids = tokens.dictionary_encode().indices.to_numpy()
        places, last = np.arange(len(ids)), edges[1:] - 1
        run_start = np.maximum.accumulate(np.where(np.diff(ids, prepend=-1) != 0, places, 0))[last]
        has_other = run_start > edges[:-1]
        usable = last > edges[:-1] if repeats else has_other
        owners = np.repeat(np.arange(len(last)), np.diff(edges))
        firsts, ends = np.unique(owners << 32 | ids, return_index=True)[1], edges[:-1].copy()
        np.maximum.at(ends, owners[firsts], last[owners[firsts]] if repeats else firsts)
        items = tokens.filter(usable[owners] & (places <= ends[owners]))
        starts = running_total((ends + 1 - edges[:-1])[usable])
        previous = tokens.take(pa.array(run_start - 1, mask=~has_other).filter(usable))
        return cls(file, previous, tokens.take(last[usable]), items, starts, unordered, repeats)

    def cases(self, vocabulary: pa.Array, offered: Array | None = None) -> Cases:
        items = positions(self.items, vocabulary)
        return Cases.of(items, self.starts, self.unordered, self.repeats, offered)

    def __len__(self) -> int:
        return len(self.last)

    def subset(self, which: Array) -> NextItems:
        lengths = np.diff(self.starts)
        previous, last = self.previous.filter(which), self.last.filter(which)
        items, starts = self.items.filter(which.repeat(lengths)), running_total(lengths[which])
        return replace(self, previous=previous, last=last, items=items, starts=starts)


@dataclass(frozen=True)
class HeldEdges:
    """Edges of a graph that the model was not trained on, as the model's ids."""

    file: str  # what to call them
    edges: Array  # source · 2^32 + target
    directed: bool

    def __len__(self) -> int:
        return len(self.edges)

    def subset(self, which: Array) -> HeldEdges:
        return replace(self, edges=self.edges[which])


Questions: TypeAlias = Analogies | RatedPairs | NextItems | HeldEdges
