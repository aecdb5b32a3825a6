"""How long each round is. It follows from the cursor, the plan and the trainers' weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

# Growth for many trainers: the least on a corpus of so many pieces (17 million words) or fewer. It
# rises with the corpus's square root, as far as the most that has been tried.
_LEAST_GROWTH, _MOST_GROWTH, _SMALL_CORPUS = 0.1, 0.3, 8500
# The opening ends when its waiting would cost more than the exchanges that it saves. That is after
# so many pieces a thread, or a second or two; but a short run gives it no more than this part.
_OPENING_PIECES, _OPENING_PART = 1500, 1 / 32
# Pieces in a round. On a tiny corpus some trainers then wait, as a round that held one for each
# would leave the run too few merges to learn.
_LEAST_ROUND = 2


@dataclass(frozen=True)
class Schedule:
    """A run's rounds. Lengths are in pieces, and a round lies within one epoch."""

    pieces: int  # in an epoch
    epochs: int
    weights: tuple[int, ...]  # each trainer's part of a round, by its threads
    longest: int
    fitted: tuple[int, ...] = ()  # what takes the place of those, once speeds are known

    @property
    def parts(self) -> tuple[int, ...]:
        return self.fitted or self.weights

    @property
    def end(self) -> int:
        return self.pieces * self.epochs

    @property
    def growth(self) -> float:
        """A round's length, as a fraction of all that was trained before it.

        Rows move fastest early on, so that is when trainers must not drift far apart. Few trainers
        leave the merge little to get wrong, and a large corpus leaves time to make up for it.
        """
        trainers = len(self.weights)
        by_corpus = _LEAST_GROWTH * max(1, self.pieces / _SMALL_CORPUS) ** 0.5
        return max(min(by_corpus, _MOST_GROWTH), 1 / trainers) if trainers > 1 else math.inf

    @property
    def opening(self) -> int:
        """The first trainer trains so many pieces alone, in place of many tiny rounds."""
        longest_share = self.longest * self.weights[0] / sum(self.weights)
        work = min(_OPENING_PIECES * self.weights[0], self.end * _OPENING_PART, longest_share)
        return int(min(work, self.pieces)) if work > 2 and self.weights[1:] else 0

    def stop(self, cursor: int) -> int:
        """Where the round that starts at `cursor` ends."""
        if cursor < self.opening:
            return self.opening
        grown = max(cursor, 1) * self.growth
        wanted = int(min(max(_LEAST_ROUND, grown), self.longest))
        left = self.pieces - cursor % self.pieces
        if left <= min(self.longest, 1.25 * wanted):
            return cursor + left
        return cursor + (wanted if left >= 2 * wanted else -(-left // 2))  # no stub at the end

    def shares(self, cursor: int) -> list[range]:
        """Returns each trainer's pieces in the round that starts at `cursor`. Some may have
        none."""
        weights = self.parts
        if cursor < self.opening:
            weights = (1, *[0] * (len(weights) - 1))
        length, total = self.stop(cursor) - cursor, sum(weights)
        before = itertools.accumulate(weights, initial=0)
        edges = [cursor + length * weight // total for weight in before]
        return [range(*pair) for pair in itertools.pairwise(edges)]

    def shares_of(self, trainer: int, cursor: int) -> Iterator[range]:
        """Yields one trainer's shares from `cursor` on, but for those that are empty."""
        return filter(None, (self.shares(it.start)[trainer] for it in self.rounds(cursor)))

    def rounds(self, cursor: int = 0) -> Iterator[range]:
        while cursor < self.end:
            yield range(cursor, cursor := self.stop(cursor))
