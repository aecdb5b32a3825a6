"""Losing no work: what is done after a failure, a node's notice, or a request to stop."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rayvec.cluster.actors import Actors
from rayvec.cluster.placement import UnschedulableError
from rayvec.runtime import WorkerLostError
from rayvec.signals import StopRequest
from rayvec.store.checkpoints import Checkpoint, Checkpoints
from rayvec.store.state import State
from rayvec.training.checkpointing import Checkpointer
from rayvec.training.exchange import Exchange, Holder, make_exchange
from rayvec_workers.errors import DivergedError, RayvecError, StorageTimeoutError, warn
from rayvec_workers.shard import Shard
from rayvec_workers.storage.retries import best_effort

_MOST_FAILURES = 5  # in a row, with no new ground gained between them
# The trainers get this part of a notice to end their round. The rest is for the rows.
_ROUNDS_SHARE = 1 / 3
SIGNAL_NOTICE_SECONDS = 30.0  # a scheduler gives a stopped job half a minute or so


@dataclass
class Recovery:
    """Keeps the rows safe, and brings the actors back to a known state after a loss."""

    actors: Actors
    checkpoints: Checkpoints
    checkpoint_seconds: float | None
    first_rows: Callable[[Actors], None] | None = None  # writes over the random start
    started: float = field(default_factory=time.monotonic)  # when the command began

    def __post_init__(self) -> None:
        self.state = self.found = State()  # now, and as this command found it
        self.failures = self._in_a_row = self._furthest = self._excused = 0
        self._exchange: Exchange | None = None  # while the actors hold the rows
        self._has_begun, self._cut_at = False, math.inf
        self._saver = Checkpointer(self.actors, self.checkpoints, self.checkpoint_seconds)
        self.stop = StopRequest()
        self.actors.watch(lambda: self.stop.asked, self._cut_short_if_late)

    @property
    def total_seconds(self) -> float:
        """The time that this command has taken, with those that it resumes."""
        return self.found.earlier_seconds + time.monotonic() - self.started

    def close(self) -> None:
        self.actors.close()
        self._saver.close()
        # The actors refer back to this, which would keep rows in this process from being freed.
        self.actors.watch(lambda: False, lambda: None)

    def make_plan(self) -> None:
        """Plans for the nodes that stay. If they cannot hold the run, the rows go into a
        checkpoint, the shards give up their room, and it waits for more."""
        self._cut_at = math.inf
        if self.actors.held_shards:
            with contextlib.suppress(UnschedulableError):
                return self.actors.make_plan(seconds=0)
            self.checkpoint()
            self.actors.close()
            self._exchange = None
        self.actors.make_plan(self.actors.options.wait_seconds)

    def rewind(self) -> Checkpoint | None:
        """If the actors have no rows, sets the state back to the last checkpoint or the start."""
        if self._exchange:
            return None
        self._saver.settle()
        checkpoint = self.checkpoints.latest()
        state = checkpoint.state if checkpoint else State()
        if self._has_begun:
            state.train_seconds = self.state.train_seconds  # lost work took time too
        else:
            self.found = dataclasses.replace(state)
        self.state, self._saver.saved_round = state, state.round
        return checkpoint

    def restore(self, checkpoint: Checkpoint | None) -> Exchange:
        """Starts the plan's actors, with the rows of the old ones or of the checkpoint."""
        actors, number = self.actors, self.state.round
        if not actors.plan.copies_rows or len(actors.plan.shards) != len(actors.shards):
            self._saver.free_copies()  # the plan counts on that room
        actors.start(number if self._exchange else None)
        actors.progress.note(f"training with {actors.plan}")
        exchange = make_exchange(actors, self.state, continues=self.first_rows is not None)
        if not self._exchange:
            if checkpoint:
                actors.on_shards(Shard.restore, checkpoint.folder, checkpoint.files, number)
                actors.progress.note(f"resuming after round {number}")
            else:
                scales = actors.features.start_scales(actors.model.architecture)
                actors.on_shards(Shard.initialise, scales)
                if self.first_rows:
                    self.first_rows(actors)
                    actors.on_shards(Shard.seal, 0, 0)
            self._saver.start_clock()
        self._exchange, self._has_begun = exchange, True
        return exchange

    def _cut_short_if_late(self) -> None:
        """Called while the trainers work. Their work is given up if a notice leaves no more time
        for it, and the rows do not depend on it."""
        seconds = min(self.actors.notice(), SIGNAL_NOTICE_SECONDS if self.stop.asked else math.inf)
        self._cut_at = min(self._cut_at, time.monotonic() + _ROUNDS_SHARE * seconds)
        is_safe = self._exchange and self._exchange.holder is Holder.SHARDS
        if is_safe and time.monotonic() >= self._cut_at:
            self.actors.stop_trainers()
            raise WorkerLostError("The trainers would not have finished in time.")

    def recover(self, error: WorkerLostError) -> None:
        """Readies the next try. A dead trainer costs the round. A dead shard, or a dead trainer
        that kept the rows, costs all since the last checkpoint."""
        shards_live = self.actors.remove_dead()
        if shards_live and self._exchange and self.actors.trainers:
            with contextlib.suppress(WorkerLostError):
                self._exchange.flush()
        had_rows = self._exchange is not None
        if not (shards_live and self._exchange and self._exchange.holder is Holder.SHARDS):
            self._exchange = None
            if had_rows and self.actors.plan.keeps_rows and not self.actors.trainers:
                self.actors.close()  # a lone trainer that comes back may go on writing to them
        self.stop_if_asked()
        if self.actors.notice() < math.inf and bool(self._exchange) == had_rows:
            # A notice explains one error: a round that was cut short, say, or a refused actor.
            if self._excused < len(self.actors.preempted):
                self._excused += 1
                return
            with contextlib.suppress(WorkerLostError):  # the next move may fail too
                self.checkpoint()
        self.failures += 1
        self._in_a_row = 1 if self.state.cursor > self._furthest else self._in_a_row + 1
        self._furthest = max(self._furthest, self.state.cursor)
        if self._in_a_row > _MOST_FAILURES:
            raise RayvecError(
                f"Workers were lost {self._in_a_row} times with no progress between; the last: "
                f"{error} If they ran out of memory, lower --trainer-memory. "
                "The same command resumes."
            ) from error
        step = "doing the round again" if self._exchange else "going back to the last checkpoint"
        warn(f"A worker was lost in round {self.state.round + 1}; {step}.")
        time.sleep(2 ** (self._in_a_row - 1) - 1)  # Ray takes a while to learn that a node is gone

    def checkpoint_if_due(self) -> None:
        if self._exchange:
            self._saver.take_if_due(self._exchange, self.total_seconds)

    def checkpoint(self) -> None:
        """Writes a checkpoint of the last finished round, if the actors still have its rows."""
        if self._exchange and self._exchange.holder is not Holder.NOBODY:
            self._saver.take_now(self._exchange, self.total_seconds)
        self._saver.settle()

    def before_result(self) -> None:
        """On a cluster, makes sure that any second try at the result writes the same bytes. A
        trainer that was cut off may yet finish a file of the first."""
        if self.actors.runtime.is_local:
            self._saver.settle()
        else:
            self.checkpoint()

    def stop_if_asked(self) -> None:
        """After a signal, or a notice for the driver's own node, saves the rows and raises.

        Inside a Ray task, a notice only saves them: Ray runs a task again when its node dies, but
        not when it raises.
        """
        if not self.stop.asked:
            notices = self.actors.runtime.notices()
            if notices.driver_node not in notices.seconds_left:
                return
        why = "" if self.stop.asked else ", as the driver's node is being shut down"
        with contextlib.suppress(WorkerLostError):  # the last checkpoint then stands
            self.checkpoint()
        if self.actors.runtime.is_reserved and not self.stop.asked:
            return
        where = f" after round {self._saver.saved_round}" if self._saver.saved_round else ""
        raise KeyboardInterrupt(f"Stopped{where}{why}. The same command resumes.")

    @contextlib.contextmanager
    def saving_on_error(self, kind: type[Exception] = RayvecError) -> Iterator[None]:
        """Takes a checkpoint if the cluster, the input or the like fails, and not the model."""
        try:
            yield
        except DivergedError:
            raise
        except kind as error:
            has_waited = isinstance(error, StorageTimeoutError)
            with (
                best_effort() if has_waited else contextlib.suppress(RayvecError),
                contextlib.suppress(WorkerLostError),
            ):
                self.checkpoint()
            raise
