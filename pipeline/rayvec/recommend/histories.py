"""Histories of items as arrays, and cases: histories whose next item is known."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rayvec_workers.records import Array
from rayvec_workers.rows import running_total

_STEPS_BACK = 64  # by then a fading weight is far below float32's precision


@dataclass(frozen=True)
class Histories:
    """History i is the rows items[starts[i]] to items[starts[i + 1]], oldest first."""

    items: Array
    starts: Array
    repeats: bool = False  # whether a history's own items may come next
    offered: Array | None = None  # if given, for each row, whether it may come next at all
    had: Histories | None = None  # further items of each, which say nothing and do not repeat

    @classmethod
    def of(
        cls, items: Array, starts: Array, repeats: bool = False, offered: Array | None = None
    ) -> Histories:
        """Makes histories without the unknown items, which are −1."""
        known = items >= 0
        return cls(items[known].astype(np.int64), running_total(known)[starts], repeats, offered)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, which: slice | Array) -> Histories:
        firsts, lengths = self.starts[:-1][which], self.lengths[which]
        starts = running_total(lengths)
        at = np.arange(starts[-1]) + np.repeat(firsts - starts[:-1], lengths)
        had = self.had and self.had[which]
        return Histories(self.items[at], starts, self.repeats, self.offered, had)

    @property
    def lengths(self) -> Array:
        return np.diff(self.starts)

    @property
    def owners(self) -> Array:
        """Each item's history."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def own_items(self, fade: float) -> tuple[Array, Array, Array]:
        """Returns each history and item of it once, with the terms that `Ranking.repeat` weighs."""
        owners = self.owners
        back = self.starts[owners + 1] - 1 - np.arange(len(owners))
        pairs, which, counts = np.unique(
            owners << 32 | self.items, return_inverse=True, return_counts=True
        )
        sums = (np.bincount(which, weights, len(pairs)) for weights in (fade**back, back == 0))
        (recency, is_last), lengths = sums, self.lengths[pairs >> 32]
        terms = [
            np.ones(len(pairs)),
            np.log(counts),
            np.log(lengths),
            recency * (fade < 1),
            is_last * (fade < 1),
        ]
        return pairs >> 32, pairs & 0xFFFFFFFF, np.stack(terms, axis=1)

    def fading(self, fade: float) -> Iterator[tuple[Array, Array, Array]]:
        """For each step back: the histories that long, their item there, and its weight.

        A history's weights sum to 1. With a `fade` of 0, the last item has it all, and with
        1, all weigh the same.
        """
        lengths = self.lengths if fade == 1 else self.lengths.clip(max=_STEPS_BACK if fade else 1)
        totals = np.append(0, np.cumsum(fade ** np.arange(lengths.max(initial=0))))[lengths]
        for back in range(lengths.max(initial=0)):
            owners = np.flatnonzero(lengths > back)
            yield (
                owners,
                self.items[self.starts[owners + 1] - 1 - back],
                fade**back / totals[owners],
            )


@dataclass(frozen=True)
class Cases:
    """Histories, each with the item that truly came next."""

    histories: Histories
    targets: Array  # the row of each one's next item, or −1 if it is unknown or not offered
    unordered: bool = False  # whether they are baskets

    @classmethod
    def of(
        cls,
        items: Array,
        starts: Array,
        unordered: bool = False,
        repeats: bool = False,
        offered: Array | None = None,
    ) -> Cases:
        """Makes cases of sessions that are not empty, and that end with their target."""
        history = items.astype(np.int64)
        targets, history[starts[1:] - 1] = history[starts[1:] - 1], -1
        if offered is not None:
            targets[~offered[targets]] = -1
        return cls(Histories.of(history, starts, repeats, offered), targets, unordered)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, which: slice | Array) -> Cases:
        return Cases(self.histories[which], self.targets[which], self.unordered)

    def ranks(self, answers: Array, scores: Array) -> Array:
        """Returns each target's rank among its answers, from 1; infinite if it is not there."""
        found = (answers == self.targets[:, None]) & (scores > -np.inf)
        return np.where(found.any(axis=1), found.argmax(axis=1) + 1.0, np.inf)
