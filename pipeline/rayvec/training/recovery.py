"""Losing no work: when checkpoints are taken, and what is done again after a failure."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rayvec.cluster.actors import Actors
from rayvec.runtime import WorkerLostError
from rayvec.signals import StopRequest
from rayvec.store.checkpoints import Checkpoint, Checkpoints
from rayvec.store.state import State
from rayvec.training.exchange import Exchange, Holder, make_exchange
from rayvec_workers.errors import DivergedError, RayvecError, StorageTimeoutError, warn
from rayvec_workers.shard import Shard
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import best_effort
from rayvec_workers.storage.saved_rows import SavedRows

_MOST_FAILURES = 5  # in a row, with no new ground gained between them


@dataclass
class Recovery:
    """Takes checkpoints, and brings the actors back to a known state after a loss."""

    actors: Actors
    checkpoints: Checkpoints
    checkpoint_seconds: float
    first_rows: Callable[[Actors], None] | None = None  # writes over the random start
    started: float = field(default_factory=time.monotonic)  # when the command began

    def __post_init__(self) -> None:
        self.state = self.found = State()  # now, and as this command found it
        self.failures = self._in_a_row = self._furthest = self._saved_round = 0
        self._exchange: Exchange | None = None  # while the actors hold the rows
        self.stop, self._saved_at = StopRequest(), 0.0
        self.actors.watch(lambda: self.stop.asked)

    @property
    def total_seconds(self) -> float:
        """The time that this command has taken, with those that it resumes."""
        return self.found.earlier_seconds + time.monotonic() - self.started

    def rewind(self) -> Checkpoint | None:
        """If the actors have no rows, sets the state back to the last checkpoint or the start."""
        if self._exchange:
            return None
        checkpoint = self.checkpoints.latest()
        state = checkpoint.state if checkpoint else State()
        if self.failures:
            state.train_seconds = self.state.train_seconds  # lost work took time too
        else:
            self.found = dataclasses.replace(state)
        self.state, self._saved_round = state, state.round
        return checkpoint

    def restore(self, checkpoint: Checkpoint | None) -> Exchange:
        """Connects the started actors, and gives new shards the rows that `rewind` found."""
        actors, number = self.actors, self.state.round
        actors.reshard(number if self._exchange else None)
        exchange = make_exchange(actors, self.state, continues=self.first_rows is not None)
        if not self._exchange:
            if checkpoint:
                actors.on_shards(Shard.restore, checkpoint.folder, checkpoint.files, number)
                if not self._saved_at:  # the command's first
                    actors.progress.note(f"resuming after round {number}")
            else:
                scales = actors.features.start_scales(actors.model.architecture)
                actors.on_shards(Shard.initialise, scales)
                if self.first_rows:
                    self.first_rows(actors)
                    actors.on_shards(Shard.seal, 0, 0)
            self._saved_at = time.monotonic()
        self._exchange = exchange
        return exchange

    def recover(self, error: WorkerLostError) -> None:
        """Readies the next try after a death. A dead trainer costs the round. A dead shard, or a
        trainer that kept the rows, costs all since the last checkpoint."""
        self.failures += 1
        self._in_a_row = 1 if self.state.cursor > self._furthest else self._in_a_row + 1
        self._furthest = max(self._furthest, self.state.cursor)
        shards_live = self.actors.remove_dead()
        if not (shards_live and self._exchange and self._exchange.holder is Holder.SHARDS):
            self._exchange = None
        if self.stop.asked:
            self._save_what_is_left()
            raise self._stopped() from error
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
        if time.monotonic() - self._saved_at >= self.checkpoint_seconds:
            self._checkpoint()

    def stop_if_asked(self) -> None:
        if self.stop.asked:
            self._checkpoint()
            raise self._stopped()

    @contextlib.contextmanager
    def saving_on_error(self, kind: type[Exception] = RayvecError) -> Iterator[None]:
        """Takes a checkpoint if the cluster, the input or the like fails, and not the model."""
        try:
            yield
        except DivergedError:
            raise
        except kind as error:
            has_waited = isinstance(error, StorageTimeoutError)
            with best_effort() if has_waited else contextlib.suppress(RayvecError):
                self._save_what_is_left()
            raise

    def _save_what_is_left(self) -> None:
        if self.state.round > self._saved_round:
            with contextlib.suppress(WorkerLostError):  # the last checkpoint then stands
                self._checkpoint()

    def _stopped(self) -> KeyboardInterrupt:
        where = f" after round {self._saved_round}" if self._saved_round else ""
        return KeyboardInterrupt(f"Stopped{where}. The same command resumes.")

    def _checkpoint(self) -> None:
        if not (self.state.round and self._exchange) or self._exchange.holder is Holder.NOBODY:
            return
        self._exchange.flush()
        state = dataclasses.replace(self.state, earlier_seconds=self.total_seconds)

        def write_rows(folder: Location) -> list[SavedRows]:
            saved = self.actors.on_shards(Shard.save, folder, state.round)
            return [file for files in saved for file in files]

        with self.state.seconds.timing("checkpoint"):
            self.checkpoints.save(state, write_rows)
        self._saved_at, self._saved_round = time.monotonic(), state.round
