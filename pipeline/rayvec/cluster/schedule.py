"""How long each round is. It follows from the cursor and the plan: never from the clock."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass


def growth(trainers: int) -> float:
    """A round's length, as a fraction of all that was trained before it.

    Rows move fastest early on, so that is when trainers must not drift far apart. Few trainers
    leave the merge little to get wrong, and so get longer rounds, with less traffic.
    """
    return max(0.1, 1 / trainers)


@dataclass(frozen=True)
class Schedule:
    """A run's rounds. Lengths are in pieces, and a round lies within one epoch."""

    pieces: int  # in an epoch
    epochs: int
    weights: tuple[int, ...]  # each trainer's part of a round
    longest: int
    lone: bool  # one trainer has nothing to go stale, so its rounds need not start short

    @property
    def end(self) -> int:
        return self.pieces * self.epochs

    @property
    def shortest(self) -> int:
        """The first round's length: a piece a trainer, or for two, enough to repay an exchange."""
        trainers = len(self.weights)
        return max(trainers, min(512, self.pieces // 16) if trainers == 2 else 0)

    def stop(self, cursor: int) -> int:
        """Where the round that starts at `cursor` ends."""
        grown = int(cursor * growth(len(self.weights)))
        wanted = self.longest if self.lone else max(self.shortest, grown)
        wanted, left = min(wanted, self.longest), self.pieces - cursor % self.pieces
        if left <= min(self.longest, 1.25 * wanted):
            return cursor + left
        return cursor + (wanted if left >= 2 * wanted else -(-left // 2))  # no stub at the end

    def shares(self, cursor: int) -> list[range]:
        """Each trainer's pieces in the round that starts at `cursor`. Some may have none."""
        length, total = self.stop(cursor) - cursor, sum(self.weights)
        before = itertools.accumulate(self.weights, initial=0)
        edges = [cursor + length * weight // total for weight in before]
        return [range(*pair) for pair in itertools.pairwise(edges)]

    def rounds(self) -> Iterator[range]:
        cursor = 0
        while cursor < self.end:
            yield range(cursor, cursor := self.stop(cursor))
