"""When checkpoints are taken, and how they are written behind the training."""

from __future__ import annotations

import contextlib
import copy
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures

from rayvec.cluster.actors import Actors
from rayvec.runtime import Actor, WorkerLostError
from rayvec.store.checkpoints import Checkpoints
from rayvec.store.state import State
from rayvec.training.exchange import Exchange
from rayvec_workers.errors import WARNER, RayvecError, warning_with
from rayvec_workers.shard import Shard
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import cancelled_by
from rayvec_workers.storage.saved_rows import SavedRows

# The least time between checkpoints. One machine has no node to lose, so its disk is spared.
SECONDS_ON_A_CLUSTER, SECONDS_ON_ONE_MACHINE = 20.0, 300.0
_COST_SHARE = 0.02  # of the training time
_WRITING_SHARE = 0.5  # the same for the time in which one is written, and takes from the links
_MOST_GROWTH = 4  # of the time between checkpoints, from one to the next


class Checkpointer:
    """Takes a run's checkpoints, one at a time: every so many `seconds`, or as often as is cheap.

    Where the shards have room for a copy of their rows, training waits only for the copying.
    """

    def __init__(self, actors: Actors, checkpoints: Checkpoints, seconds: float | None) -> None:
        self.actors, self.checkpoints, self._seconds = actors, checkpoints, seconds
        self.saved_round = 0  # of the last whole checkpoint
        self._taken_at = self._affordable_seconds = 0.0
        self._writing: futures.Future[None] | None = None
        self._abandoned = threading.Event()

    @property
    def interval(self) -> float:
        if self._seconds is not None:
            return self._seconds
        least = SECONDS_ON_ONE_MACHINE if self.actors.runtime.is_local else SECONDS_ON_A_CLUSTER
        return max(least, self._affordable_seconds)

    def start_clock(self) -> None:
        """Notes that the rows are now those of a checkpoint, or of the start."""
        self._taken_at = time.monotonic()

    def take_if_due(self, exchange: Exchange, command_seconds: float) -> None:
        if self._writing and self._writing.done():
            self.settle()
        is_put_off = self._writing and self._seconds is None  # an outage need not stop training
        if time.monotonic() - self._taken_at >= self.interval and not is_put_off:
            self._take(exchange, command_seconds, self.actors.plan.copies_rows)

    def take_now(self, exchange: Exchange, command_seconds: float) -> None:
        """Returns when the rows of this round are in a whole checkpoint."""
        self._take(exchange, command_seconds, is_behind=False)

    def settle(self) -> None:
        """Waits for the checkpoint that is being written. One that lost a shard is due again."""
        if writing := self._writing:
            error, self._writing = writing.exception(), None
            if isinstance(error, WorkerLostError):
                self._taken_at = -math.inf
            elif error:
                raise error

    def free_copies(self) -> None:
        self.settle()
        self.actors.runtime.get([shard.call(Shard.drop_copy) for shard in self.actors.held_shards])

    def close(self) -> None:
        """Drops a checkpoint that is not whole yet. Stop the shards first, or it waits for them."""
        self._abandoned.set()
        if self._writing:
            self._writing.exception()

    def _take(self, exchange: Exchange, command_seconds: float, is_behind: bool) -> None:
        actors, timing = self.actors, exchange.state.seconds.timing
        with timing("checkpoint"):
            self.settle()
        if exchange.state.round <= self.saved_round:
            return
        began = time.monotonic()
        exchange.flush()
        state = copy.deepcopy(exchange.state)
        state.earlier_seconds = command_seconds

        def write_rows(folder: Location) -> list[SavedRows]:
            saved = actors.on_shards(Shard.save, folder, state.round)
            return [file for files in saved for file in files]

        with timing("checkpoint"):
            if is_behind:
                actors.on_shards(Shard.copy_rows, state.round)
                write = self._writer(actors.shards, state, time.monotonic() - began)
                self._writing = actors.runtime.in_background(write)
            else:
                self.checkpoints.save(state, write_rows)
                self.note_saved(state, time.monotonic() - began)
        self.start_clock()

    def _writer(
        self, shards: Sequence[Actor[Shard]], state: State, waited: float
    ) -> Callable[[], None]:
        """Returns the work of writing the shards' copies, for which training has `waited`."""
        warner, began = WARNER.get(), time.monotonic()
        busy = list[float]()  # what each shard's writing took from the trainers beside it

        def write_rows(folder: Location) -> list[SavedRows]:
            calls = [shard.call_beside(Shard.save_copy, folder) for shard in shards]
            for call in calls:  # after a failure too, no shard may go on writing there
                with contextlib.suppress(WorkerLostError, RayvecError):
                    self.actors.runtime.get([call])
            saved = self.actors.runtime.get(calls)
            busy[:] = (
                cpu_seconds / shard.place.threads
                for shard, (_, cpu_seconds) in zip(shards, saved, strict=True)
            )
            return [file for files, _ in saved for file in files]

        def write() -> None:
            with cancelled_by(self._abandoned), warning_with(**vars(warner)):
                self.checkpoints.save(state, write_rows)
            self.note_saved(state, waited + max(busy), time.monotonic() - began)

        return write

    def note_saved(self, state: State, cost: float, behind: float = 0.0) -> None:
        """Notes a whole checkpoint, which has cost so many seconds of training, and was written
        for so many behind it."""
        self.saved_round, wanted = state.round, max(cost / _COST_SHARE, behind / _WRITING_SHARE)
        # One that sat out an outage says little about the next.
        self._affordable_seconds = min(wanted, _MOST_GROWTH * self.interval)
