"""The edges of a two-sided graph, in which no node is at both ends. The first ends are called
users here, and the second ends items. A run keeps them, to offer a user only items that are new."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rayvec.store.prepared import Corpus
from rayvec.store.runs import USER_ITEMS
from rayvec_workers.records import Array
from rayvec_workers.rows import running_total
from rayvec_workers.storage.location import Location

_NO_ITEM = 2**32 - 1  # stands for an item that was dropped as rare, so that its user stays a user


@dataclass(frozen=True)
class UserItems:
    pairs: Array  # user · 2^32 + item, rising

    @classmethod
    def of(cls, parts: Iterable[Array]) -> UserItems | None:
        """Joins pairs in any order. Returns None unless they are two-sided."""
        pairs = np.concatenate([np.empty(0, np.int64), *parts])
        pairs.sort()
        edges = cls(pairs[np.diff(pairs, prepend=-1) > 0])
        items = edges.pairs & _NO_ITEM
        is_sound = (items < _NO_ITEM).any() and not np.isin(items, edges.users).any()
        return edges if is_sound else None

    @classmethod
    def read(cls, path: Location) -> UserItems:
        return cls(np.frombuffer(path.read(), "<i8"))

    @classmethod
    def of_corpus(cls, corpus: Corpus) -> UserItems | None:
        """Returns those between the corpus's words, of which a run may keep only the first."""
        if USER_ITEMS not in corpus.names:
            return None
        ids = np.append(np.arange(corpus.words), -1)
        return cls.of([cls.read(corpus.folder / USER_ITEMS).renumbered(ids)])

    def write(self, path: Location) -> None:
        path.write(self.pairs.astype("<i8", copy=False).data)

    @functools.cached_property
    def users(self) -> Array:
        users = self.pairs >> 32
        return users[np.diff(users, prepend=-1) > 0]

    @property
    def first_item(self) -> int:
        return int((self.pairs & _NO_ITEM).min())

    def renumbered(self, ids: Array) -> Array:
        """Returns the pairs in which node n is ids[n]. A node whose id is negative is gone, and
        the last id stands for all further nodes."""
        users = ids.take(self.pairs >> 32, mode="clip").astype(np.int64)
        items = self.pairs & _NO_ITEM
        items = np.where(items == _NO_ITEM, -1, ids.take(items, mode="clip")).astype(np.uint32)
        return (users << 32 | items)[users >= 0]

    def items_of(self, nodes: Array) -> tuple[Array, Array]:
        """Returns the items of these nodes: for each, its user's place among them, and its id."""
        firsts, stops = (self.pairs.searchsorted(nodes << 32 | end) for end in (0, _NO_ITEM))
        owners = np.repeat(np.arange(len(nodes)), stops - firsts)
        places = np.arange(len(owners)) + (firsts - running_total(stops - firsts)[:-1])[owners]
        return owners, self.pairs[places] & _NO_ITEM
