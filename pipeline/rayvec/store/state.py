"""Where a run stands: all that a checkpoint holds besides the rows."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rayvec_workers.records import Tally

_POINT_SPACING = 0.005  # of the cursor: a run of any length keeps a few thousand points at most


@dataclass
class Seconds:
    """Where the time of training went. Pull, compute and push are means over the trainers."""

    waiting_for_input: float = 0.0
    pull: float = 0.0
    compute: float = 0.0
    push: float = 0.0
    merge: float = 0.0
    checkpoint: float = 0.0
    scoring: float = 0.0

    @contextlib.contextmanager
    def timing(self, step: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        setattr(self, step, getattr(self, step) + time.monotonic() - began)


@dataclass
class Epoch:
    tokens_trained: int = 0
    pairs: int = 0
    summed_loss: float = 0.0
    scores: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Point:
    """The end of a round."""

    cursor: int
    seconds: float
    loss: float


@dataclass
class State:
    """Where a run stands, with its counts and times so far. A checkpoint stores it."""

    cursor: int = 0
    round: int = 0
    train_seconds: float = 0.0
    earlier_seconds: float = 0.0  # the whole time of the commands before this one
    balanced: bool = False  # the last step is done: balancing, or a refresh's blend
    inherited_loss: float = 0.0  # under --init-from, the old model's on the new data
    pulled_bytes: int = 0
    pushed_bytes: int = 0
    shares: str = ""  # the trainers' weights so far, as --shares takes them
    seconds: Seconds = field(default_factory=Seconds)
    epochs: list[Epoch] = field(default_factory=list)
    history: list[Point] = field(default_factory=list)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> State:
        parts: dict[str, Any] = {
            "seconds": Seconds(**content["seconds"]),
            "epochs": [Epoch(**epoch) for epoch in content["epochs"]],
            "history": [Point(**point) for point in content["history"]],
        }
        return cls(**content | parts)

    def add_exchange(self, tally: Tally, trainers: int) -> None:
        self.pulled_bytes += tally.pulled_bytes
        self.pushed_bytes += tally.pushed_bytes
        self.seconds.pull += tally.pull_seconds / trainers
        self.seconds.compute += tally.compute_seconds / trainers
        self.seconds.push += tally.push_seconds / trainers

    def add_round(self, epoch: int, stop: int, tally: Tally, trainers: int) -> None:
        if epoch == len(self.epochs):
            self.epochs.append(Epoch())
        self.epochs[epoch].tokens_trained += tally.tokens
        self.epochs[epoch].pairs += tally.pairs
        self.epochs[epoch].summed_loss += tally.loss
        self.add_exchange(tally, trainers)
        self.cursor, self.round = stop, self.round + 1
        # The last point moves on until it is far enough from the one before.
        if len(self.history) > 1 and (
            self.history[-1].cursor - self.history[-2].cursor < stop * _POINT_SPACING
        ):
            self.history.pop()
        self.history.append(Point(stop, self.train_seconds, tally.mean_loss))
