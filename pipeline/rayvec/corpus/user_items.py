"""The edges of a two-sided graph, in which no node is at both ends. The first ends are called
users here, and the second ends items. A run keeps them, to offer a user only items that are new."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from rayvec.store.prepared import Corpus
from rayvec.store.runs import USER_ITEMS
from rayvec_workers.records import Array
from rayvec_workers.rows import blocks, running_total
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
        edges = cls(pairs[np.append(True, pairs[1:] != pairs[:-1])[: len(pairs)]])
        return edges if len(edges.items) and not np.isin(edges.items, edges.users).any() else None

    @classmethod
    def read(cls, path: Location) -> UserItems:
        return cls(np.frombuffer(path.read(), "<i8"))

    @classmethod
    def of_corpus(cls, corpus: Corpus) -> UserItems | None:
        """Returns those between the corpus's words, of which a run may keep only the first."""
        if USER_ITEMS not in corpus.names:
            return None
        ids = np.append(np.arange(corpus.words), -1)
        return cls.of(cls.read(corpus.folder / USER_ITEMS).renumbered(ids))

    def write(self, path: Location) -> None:
        path.write(self.pairs.astype("<i8", copy=False).data)

    def _ends(self) -> Iterator[tuple[Array, Array]]:
        """Yields the users and the items of some pairs at a time."""
        for block in blocks(len(self.pairs), 2):
            yield self.pairs[block] >> 32, self.pairs[block] & _NO_ITEM

    @functools.cached_property
    def users(self) -> Array:
        return np.unique(np.concatenate([np.unique(users) for users, _ in self._ends()]))

    @functools.cached_property
    def items(self) -> Array:
        found = [np.unique(items) for _, items in self._ends()]
        return np.setdiff1d(np.concatenate([self.pairs[:0], *found]), _NO_ITEM)

    def renumbered(self, ids: Array) -> Iterator[Array]:
        """Yields the pairs in which node n is ids[n]. A node whose id is negative is gone, and the
        last id stands for all further nodes."""
        for old_users, old_items in self._ends():
            users, items = (ids.take(end, mode="clip") for end in (old_users, old_items))
            items = np.where(old_items == _NO_ITEM, -1, items).astype(np.uint32)
            yield (users.astype(np.int64) << 32 | items)[users >= 0]

    def is_opposite_to(self, other: UserItems) -> bool:
        """Whether a node is on one side here, and on the other there."""
        return bool(
            np.isin(self.items, other.users).any() or np.isin(self.users, other.items).any()
        )

    def turned(self) -> Iterator[Array]:
        """Yields the pairs in which the users and the items have changed sides."""
        for users, items in self._ends():
            yield (items << 32 | users)[items != _NO_ITEM]

    @staticmethod
    def without_items(users: Array) -> Array:
        """Returns the pairs that only say that these nodes are users."""
        return users.astype(np.int64) << 32 | _NO_ITEM

    def items_of(self, nodes: Array) -> tuple[Array, Array]:
        """Returns the items of these nodes: for each, its user's place among them, and its id."""
        firsts, stops = (self.pairs.searchsorted(nodes << 32 | end) for end in (0, _NO_ITEM))
        owners = np.repeat(np.arange(len(nodes)), stops - firsts)
        places = np.arange(len(owners)) + (firsts - running_total(stops - firsts)[:-1])[owners]
        return owners, self.pairs[places] & _NO_ITEM
