"""The round loop. There is one, whether the actors are on Ray or in this process."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rayvec.cluster.actors import Actors
from rayvec.cluster.pace import Pace
from rayvec.cluster.schedule import Schedule
from rayvec.corpus.holdout import NO_HOLDOUT, Holdout
from rayvec.corpus.stream import EncodedText, excerpts, load_block
from rayvec.options.shares import with_shares
from rayvec.progress import Meter
from rayvec.runtime import Future, Loader, WorkerLostError
from rayvec.store.prepared import Corpus
from rayvec.store.state import State
from rayvec.training.exchange import Exchange
from rayvec.training.recovery import Recovery
from rayvec.training.scoring import Scoring
from rayvec_workers.errors import RayvecError, warn
from rayvec_workers.records import Tally

if TYPE_CHECKING:
    from rayvec.training.callback import Callback

_SAMPLE_PIECES = 16  # on which the loss is measured, to tell whether a run has diverged
_PATIENCE = 30.0  # seconds without input before a warning, at least


class _MovingError(Exception):
    """The run goes on with other nodes."""


@dataclass(frozen=True)
class Training:
    """Trains a corpus round by round, through failures and nodes that come and go."""

    corpus: Corpus
    actors: Actors
    recovery: Recovery
    last_step: Callable[[Actors], None] | None  # on the trained rows
    scoring: Scoring | None = None
    callback: Callback | None = None
    holdout: Holdout = NO_HOLDOUT
    after_round: Callable[[], None] = lambda: None

    def run(self, write_result: Callable[[], None]) -> None:
        """Trains to the end, then calls `write_result` with the final rows in the shards."""
        with contextlib.closing(self.recovery), self.recovery.saving_on_error():
            while True:
                try:
                    self.recovery.make_plan()
                    exchange = self.recovery.restore(self.recovery.rewind())
                    with contextlib.suppress(_MovingError):
                        self._train_rounds(exchange)
                    exchange.flush()
                    if self._is_over(exchange.state):
                        self.recovery.before_result()
                        return write_result()
                    self.actors.remove_stuck_trainers()
                except WorkerLostError as error:
                    self.recovery.recover(error)

    def _is_over(self, state: State) -> bool:
        """Whether no round is left: the epochs are trained, or `on_epoch` wants no more."""
        epochs = self.callback and self.callback.last_epoch
        end = (epochs or self.actors.workload.options.epochs) * self.corpus.pieces
        return state.balanced or state.cursor == end

    @functools.cached_property
    def _source(self) -> EncodedText:
        return EncodedText.of(self.corpus, self.actors.workload.options, self.holdout)

    @functools.cached_property
    def _shared_source(self) -> Future:
        return self.actors.runtime.share(self._source)

    @functools.cached_property
    def _loader(self) -> Loader:
        return self.actors.runtime.loader(load_block, self._source)

    @functools.cached_property
    def _pace(self) -> Pace:
        return Pace(self.actors.options)

    def _train_rounds(self, exchange: Exchange) -> None:
        """Trains on the actors of one plan."""
        state, schedule = exchange.state, self.actors.plan.schedule
        tokens, first = self.corpus.account.tokens_read, state.cursor
        if not self.corpus.pieces:  # under --epochs 0
            return exchange.finish(self.last_step) if self.last_step else None
        if self.recovery.first_rows and not state.cursor:
            tally = exchange.measure(self._shared_source, [self._sample(0)])
            state.inherited_loss = tally.mean_loss
        self._end_epoch(exchange)  # a failure may have cut that short
        if self._is_over(state):
            return
        exchange.hand_out(coming := self._schedule_from(exchange, first, None), first)
        self._wait_for_input(exchange)
        waited = 0.0  # as the clock starts only now
        meter = Meter(first, state.train_seconds, schedule.pieces, schedule.epochs, tokens)
        while not self._is_over(state):
            schedule = coming
            coming = self._schedule_from(exchange, stop := schedule.stop(state.cursor), schedule)
            exchange.begin_round()
            began = time.monotonic()
            try:
                exchange.hand_out(coming, stop)  # which waits for them, in this process
            except RayvecError:  # the input failed in this process, but the round still counts
                self._end_round(exchange, schedule, meter, waited)
                raise
            handing = time.monotonic() - began
            self._end_round(exchange, schedule, meter, waited)
            self._end_epoch(exchange)
            if not self._is_over(state):
                self.after_round()  # now with any scores
                self.recovery.checkpoint_if_due()
                # Only after a round, or nodes that keep joining would leave no time for one.
                if not self.recovery.stop.asked and self.actors.could_spread():
                    raise _MovingError
                waited = handing + self._wait_for_input(exchange)

    def _schedule_from(self, exchange: Exchange, cursor: int, so_far: Schedule | None) -> Schedule:
        """Returns the schedule from `cursor` on. If it is new, the streams start again."""
        plan = self.actors.plan
        weights = self._pace.weights(plan, cursor, (so_far or plan.schedule).parts)
        if not so_far or (weights != so_far.parts and cursor < so_far.end):
            so_far = self.actors.schedule_with(weights)
            exchange.feed(self._shared_source, self._loader, so_far, cursor)
        return so_far

    def _end_round(
        self, exchange: Exchange, schedule: Schedule, meter: Meter, waited: float
    ) -> None:
        """Waits for the round, and counts it. It has `waited` so many seconds for its input."""
        state, trainers = exchange.state, len(self.actors.trainers)
        self._pace.note(self.actors.plan, tallies := exchange.end_round())
        tally, state.train_seconds = sum(tallies.values(), Tally()), meter.seconds
        # A trainer's wait for its share was lost only as far as the round waited too.
        state.seconds.waiting_for_input += min(waited, tally.input_seconds / trainers)
        state.shares = with_shares(state.shares, cursor := state.cursor, schedule.parts)
        state.add_round(cursor // schedule.pieces, schedule.stop(cursor), tally, trainers)
        self.actors.progress.advance(meter.status(state.cursor, tally.mean_loss))
        self.after_round()

    def _wait_for_input(self, exchange: Exchange) -> float:
        """Returns the seconds that it took. A signal or a node's notice ends the wait, as storage
        may be out for minutes, and Ray starts no task on a node that drains."""
        began, patience = time.monotonic(), max(self.actors.options.stall_seconds, _PATIENCE)

        def look_up() -> None:
            nonlocal patience
            self.recovery.stop_if_asked()
            if self.actors.notice() < math.inf:
                raise _MovingError
            if time.monotonic() - began > patience:
                warn(f"The trainers have waited {patience:g} s for the corpus to be read.")
                patience *= 2

        look_up()
        exchange.wait_for_input(look_up)
        return time.monotonic() - began

    def _sample(self, cursor: int) -> range:
        """Returns some pieces from the start of a file near `cursor`, which may be the end."""
        near = min(cursor, self._source.end - 1)
        ((found,),) = excerpts(
            self.corpus.files, self._source.options.seed, [range(near, near + 1)]
        )
        return range(found.visit.cursor, found.visit.stop)[:_SAMPLE_PIECES]

    def _end_epoch(self, exchange: Exchange) -> None:
        """At the end of an epoch, takes the steps that the state does not have yet."""
        state = exchange.state
        if not state.cursor or state.cursor % self.corpus.pieces:
            return
        exchange.check_epoch()
        if (is_last := self._is_over(state)) and not state.balanced:
            state.epochs[-1].scores = {}  # one that proves the last only now was scored already
            exchange.check_result(self._shared_source, self._sample(state.cursor))
            if self.last_step:
                exchange.finish(self.last_step)
        if self.scoring and not state.epochs[-1].scores:
            with state.seconds.timing("scoring"):
                state.epochs[-1].scores = self.scoring.score(exchange, len(state.epochs), is_last)
        if self.callback:
            with state.seconds.timing("scoring"):
                if call := self.callback.prepared(exchange):
                    with self.recovery.saving_on_error(Exception):
                        call()
            if self._is_over(state) and not is_last:
                self.actors.progress.note(f"stopping after epoch {len(state.epochs)}, as asked")
                self._end_epoch(exchange)
