"""The round loop. There is one, whether the actors are on Ray or in this process."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rayvec.cluster.actors import Crew
from rayvec.corpus.stream import Course, Share, Stream
from rayvec.progress import Status
from rayvec.runtime import WorkerLostError
from rayvec.signals import StopRequest
from rayvec.store.checkpoints import Checkpoint, Checkpoints
from rayvec.store.prepared import Corpus
from rayvec.store.state import State
from rayvec.training.balance import balance_tables
from rayvec_workers.errors import DivergedError, RayvecError, StorageTimeoutError
from rayvec_workers.method.stiffness import SAMPLES, stiffness_by_table
from rayvec_workers.records import Array, RoundReport, Tally
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import best_effort
from rayvec_workers.storage.saved_rows import SavedRows

Result = TypeVar("Result")

_MOST_FAILURES = 5  # in a row, with no new ground gained between them
_DIVERGED = 20  # times the loss of a model that knows nothing


class _Rows(enum.Enum):
    """Who holds the rows as of the cursor."""

    NOWHERE = enum.auto()
    IN_SHARDS = enum.auto()
    IN_TRAINER = enum.auto()  # a lone one


@dataclass
class Training:
    corpus: Corpus
    course: Course
    keep: Array  # each word's chance to survive subsampling
    crew: Crew
    checkpoints: Checkpoints | None = None
    checkpoint_seconds: float = 300.0
    first_rows: Callable[[Crew], None] | None = None  # writes over the random start
    last_step: Callable[[Crew], None] | None = balance_tables  # on the trained rows
    score: Callable[[Crew, int], dict[str, Any]] | None = None  # after each epoch
    started: float = field(default_factory=time.monotonic)  # when the command began
    stop: StopRequest = field(default_factory=StopRequest)

    def __post_init__(self) -> None:
        self.runtime, self.progress = self.crew.runtime, self.crew.progress
        self.state = State()
        self.resumed_from_round: int | None = None
        self.failures = 0
        self._earlier_seconds = 0.0
        self._saved = time.monotonic()  # when the rows were last those of a checkpoint
        self._saved_round = 0
        self._rows = _Rows.NOWHERE
        self.crew.watch(lambda: self.stop.asked)

    def run(self, finish: Callable[[], Result]) -> Result:
        """Trains to the end, then calls `finish` with the final rows in the shards."""
        in_a_row, furthest = 0, 0
        try:
            while True:
                try:
                    with self._setting_out() as stream:
                        if not self._train(stream):
                            continue
                    return finish()
                except WorkerLostError as error:
                    in_a_row = 1 if self.state.cursor > furthest else in_a_row + 1
                    furthest = max(furthest, self.state.cursor)
                    self._recover(error, in_a_row)
        except DivergedError:
            raise
        except RayvecError as error:  # the cluster, the input or storage failed, and not the model
            has_waited = isinstance(error, StorageTimeoutError)
            with best_effort() if has_waited else contextlib.suppress(RayvecError):
                self._save_what_is_left()
            raise
        finally:
            self.crew.dismiss()

    @contextlib.contextmanager
    def _setting_out(self) -> Iterator[Stream]:
        """Plans, and starts the stream and the actors; from the last checkpoint if need be."""
        restore = self._rows is _Rows.NOWHERE
        checkpoint = self.checkpoints.latest() if restore and self.checkpoints else None
        cursor = (checkpoint.state if checkpoint else State() if restore else self.state).cursor
        self.crew.make_plan()
        plan = self.crew.plan
        stream = Stream(
            self.corpus, self.course, self.keep, cursor, self.runtime, plan.stream_pieces
        )
        with contextlib.closing(stream):
            # Before the actors, which would take the worker processes that have Ray Data loaded.
            if cursor < plan.schedule.end:
                stream.fetch(cursor + 1)
            self.crew.assemble()
            self.progress.note(f"training with {plan}")
            if restore:
                self._restore(checkpoint)
            yield stream

    def _recover(self, error: WorkerLostError, in_a_row: int) -> None:
        self.failures += 1
        if not self.crew.bury_the_dead() or self._rows is not _Rows.IN_SHARDS:
            self._rows = _Rows.NOWHERE
        if self.stop.asked:
            self._save_what_is_left()
            raise self._stopped() from error
        if in_a_row > _MOST_FAILURES:
            raise RayvecError(
                f"Workers were lost {in_a_row} times with no progress between; the last: {error} "
                "If they ran out of memory, lower --trainer-memory. The same command resumes."
            ) from error
        intact = self._rows is _Rows.IN_SHARDS
        step = "doing the round again" if intact else "going back to the last checkpoint"
        self.progress.warn(f"A worker was lost in round {self.state.round + 1}; {step}.")
        time.sleep(2 ** (in_a_row - 1) - 1)  # Ray takes a while to learn that a node is gone

    def _save_what_is_left(self) -> None:
        """Before the run ends unfinished. If a worker is lost now, the last checkpoint stands."""
        if self._rows is not _Rows.NOWHERE and self.state.round > self._saved_round:
            with contextlib.suppress(WorkerLostError):
                self._checkpoint()

    def _stopped(self) -> KeyboardInterrupt:
        where = f" after round {self._saved_round}" if self._saved_round else ""
        return KeyboardInterrupt(f"Stopped{where}. The same command resumes.")

    def _restore(self, checkpoint: Checkpoint | None) -> None:
        state = checkpoint.state if checkpoint else State()
        if checkpoint:
            self.crew.on_shards("restore", checkpoint.folder, checkpoint.files, state.round)
        else:
            self.crew.on_shards("initialise")
            if self.first_rows:
                self.first_rows(self.crew)
                self.crew.on_shards("seal", 0, 0)
        if self.resumed_from_round is None:
            self.resumed_from_round, self._earlier_seconds = state.round, state.earlier_seconds
            if checkpoint:
                self.progress.note(f"resuming after round {state.round}")
        else:
            state.train_seconds = self.state.train_seconds  # lost work took time too
        self.state, self._rows = state, _Rows.IN_SHARDS
        self._saved, self._saved_round = time.monotonic(), state.round

    @property
    def total_seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self.started

    def _train(self, stream: Stream) -> bool:
        """Returns False if it stopped early, so that new nodes can join."""
        state, plan = self.state, self.crew.plan
        began = (time.monotonic(), state.cursor)
        origin = time.monotonic() - state.train_seconds
        while state.cursor < plan.schedule.end:
            if self.stop.asked:
                self._checkpoint()
                raise self._stopped()
            if self.crew.could_grow():
                self._flush()
                return False
            shares = plan.schedule.shares(state.cursor)
            with self._timed("waiting_for_input"):
                work = [stream.share(share.start, share.stop) for share in shares]
            tally = self._lone_round(work[0]) if plan.keeps_rows else self._round(work)
            state.train_seconds = time.monotonic() - origin
            epoch = state.cursor // plan.schedule.pieces
            state.add_round(epoch, shares[-1].stop, tally, len(shares))
            del work
            stream.release(state.cursor)
            self.progress.advance(self._status(tally, *began))
            self._conclude()
            self._score()
            due = time.monotonic() - self._saved >= self.checkpoint_seconds
            if due and state.cursor < plan.schedule.end:
                self._checkpoint()
        self._conclude()
        self._score()
        self._flush()
        return True

    def _lone_round(self, share: Share) -> Tally:
        with self._changing_rows(_Rows.IN_TRAINER):
            reports = self.crew.on_trainers("train_kept", share.parts, *share.blocks)
        return self._checked(reports[0].tally)

    def _round(self, work: list[Share]) -> Tally:
        runtime, shards, number = self.runtime, self.crew.shards, self.state.round
        busy = [
            (m.actor, share)
            for m, share in zip(self.crew.trainers, work, strict=True)
            if share.parts
        ]
        samples = max(64, SAMPLES // len(busy))
        results = [
            runtime.call_for(1 + len(shards), actor, "train", samples, share.parts, *share.blocks)
            for actor, share in busy
        ]
        reports: list[RoundReport] = runtime.get([result[0] for result in results])
        tally = self._checked(sum((report.tally for report in reports), Tally()))
        with self._timed("merge"):
            # Pushes go straight from the trainers to the shards. Until all of them hold theirs no
            # row changes, so a failure up to here costs only this round.
            staged = [
                runtime.call(shard.actor, "stage", number, *(result[1 + k] for result in results))
                for k, shard in enumerate(shards)
            ]
            stiffness = stiffness_by_table(self.crew.workload.model, [r.moments for r in reports])
            runtime.get(staged)
            with self._changing_rows():
                self.crew.on_shards("commit", number, stiffness)
        return tally

    def _checked(self, tally: Tally) -> Tally:
        model = self.crew.workload.model
        terms = model.negative + 1 if model.loss == "ns" else 1 + math.log2(model.vocabulary_size)
        if not tally.mean_loss < _DIVERGED * terms * math.log(2):
            raise DivergedError(
                f"Training diverged in round {self.state.round + 1}: the loss is "
                f"{tally.mean_loss:.3g}, and nothing was saved. "
                f"Train again with --lr below {self.course.lr:g}."
            )
        return tally

    def _flush(self) -> None:
        if self._rows is _Rows.IN_TRAINER:
            with self._changing_rows():
                self.state.add_exchange(self.crew.on_trainers("flush", self.state.round)[0], 1)

    def _conclude(self) -> None:
        state = self.state
        if self.last_step and state.cursor == self.crew.plan.schedule.end and not state.balanced:
            self._flush()
            with self._changing_rows():
                self.last_step(self.crew)
                self.crew.on_shards("seal", state.round, state.round)
            state.balanced = True
            self.crew.on_trainers("connect", self.crew.shard_group)  # rows that they kept are stale

    @contextlib.contextmanager
    def _changing_rows(self, then: _Rows = _Rows.IN_SHARDS) -> Iterator[None]:
        """A failure inside leaves the rows half changed, and so needs the last checkpoint."""
        self._rows = _Rows.NOWHERE
        yield
        self._rows = then

    def _score(self) -> None:
        state = self.state
        if (
            self.score
            and state.cursor % self.corpus.pieces == 0
            and state.epochs
            and not state.epochs[-1].scores
        ):
            with self._timed("scoring"):
                self._flush()
                state.epochs[-1].scores = self.score(self.crew, len(state.epochs))

    def _checkpoint(self) -> None:
        if self.checkpoints and self.state.round:
            self._flush()
            state = dataclasses.replace(self.state, earlier_seconds=self.total_seconds)

            def write_rows(folder: Location) -> list[SavedRows]:
                saved = self.crew.on_shards("save", folder, state.round)
                return [file for files in saved for file in files]

            with self._timed("checkpoint"):
                self.checkpoints.save(state, write_rows)
            self._saved, self._saved_round = time.monotonic(), state.round

    def _status(self, tally: Tally, began: float, first: int) -> Status:
        cursor, schedule = self.state.cursor, self.crew.plan.schedule
        speed = (cursor - first) / max(1e-9, time.monotonic() - began)
        return Status(
            fraction=cursor / schedule.end,
            epoch=len(self.state.epochs),
            epochs=schedule.epochs,
            words_per_second=speed * self.corpus.account.tokens_read / schedule.pieces,
            loss=tally.mean_loss,
            seconds_left=(schedule.end - cursor) / speed,
        )

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        setattr(
            self.state.seconds, name, getattr(self.state.seconds, name) + time.monotonic() - began
        )
