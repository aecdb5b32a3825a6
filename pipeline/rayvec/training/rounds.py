"""The round loop. There is one, whether the actors are on Ray or in this process."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rayvec.cluster.actors import Actors
from rayvec.corpus.holdout import NO_HOLDOUT, Holdout
from rayvec.corpus.stream import Stream
from rayvec.progress import Meter
from rayvec.runtime import WorkerLostError
from rayvec.store.prepared import Corpus
from rayvec.training.exchange import Exchange
from rayvec.training.recovery import Recovery
from rayvec.training.scoring import Scoring
from rayvec_workers.errors import RayvecError

if TYPE_CHECKING:
    from rayvec.training.callback import Callback

_SAMPLE_PIECES = 16  # on which the loss is measured, to tell whether a run has diverged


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

    def run(self, write_result: Callable[[], None]) -> None:
        """Trains to the end, then calls `write_result` with the final rows in the shards."""
        with contextlib.closing(self.recovery), self.recovery.saving_on_error():
            while True:
                try:
                    if self._train_on_one_plan():
                        self.recovery.before_result()
                        return write_result()
                except WorkerLostError as error:
                    self.recovery.recover(error)

    def _train_on_one_plan(self) -> bool:
        """Starts the actors and trains. Returns False if it stops early, to move to other nodes."""
        self.recovery.make_plan()
        actors, checkpoint = self.actors, self.recovery.rewind()
        plan, cursor, options = actors.plan, self.recovery.state.cursor, actors.workload.options
        stream = Stream(self.corpus, options, cursor, actors.runtime, plan.flow, self.holdout)
        with contextlib.closing(stream):
            # Before the actors, which would take the worker processes that have loaded our code.
            if not actors.shards:
                stream.fetch(min(cursor + 1, plan.schedule.end))
            self._train_rounds(stream, exchange := self.recovery.restore(checkpoint))
            exchange.flush()
        return exchange.state.cursor == plan.schedule.end

    def _train_rounds(self, stream: Stream, exchange: Exchange) -> None:
        state, schedule = exchange.state, self.actors.plan.schedule
        tokens = self.corpus.account.tokens_read
        meter = Meter(state.cursor, state.train_seconds, schedule.pieces, schedule.epochs, tokens)

        def hand_out(cursor: int) -> None:
            if cursor < schedule.end:
                exchange.hand_out(cursor, stream.take(schedule.shares(cursor)))

        def end_round(stop: int, waited: float) -> None:
            tally, trainers = exchange.end_round(), len(schedule.weights)
            # The wait for the next round's input was lost only as far as it outlasted this round.
            state.seconds.waiting_for_input += max(0.0, waited - tally.seconds / trainers)
            state.train_seconds = meter.seconds
            state.add_round(state.cursor // schedule.pieces, stop, tally, trainers)
            self.actors.progress.advance(meter.status(state.cursor, tally.mean_loss))

        if self.recovery.first_rows and not state.cursor:
            (tally,) = exchange.measure([stream.sample(0, _SAMPLE_PIECES)])
            state.inherited_loss = tally.mean_loss
        self._end_epoch(stream, exchange)  # a failure may have cut that short
        with state.seconds.timing("waiting_for_input"):
            hand_out(state.cursor)
        while state.cursor < schedule.end:
            self.recovery.stop_if_asked()
            if self.actors.should_move():
                return
            exchange.begin_round()
            stop, began = schedule.stop(state.cursor), time.monotonic()
            try:
                hand_out(stop)
            except (RayvecError, WorkerLostError):  # the input failed, but this round still counts
                end_round(stop, time.monotonic() - began)
                raise
            end_round(stop, time.monotonic() - began)
            self._end_epoch(stream, exchange)
            if state.cursor < schedule.end:
                self.recovery.checkpoint_if_due()

    def _end_epoch(self, stream: Stream, exchange: Exchange) -> None:
        """At the end of an epoch, takes the steps that the state does not have yet."""
        state = exchange.state
        if not state.cursor or state.cursor % self.corpus.pieces:
            return
        exchange.check_epoch()
        if state.cursor == self.actors.plan.schedule.end and not state.balanced:
            exchange.check_result(stream.sample(state.cursor, _SAMPLE_PIECES))
            if self.last_step:
                exchange.finish(self.last_step)
        if self.scoring and not state.epochs[-1].scores:
            with state.seconds.timing("scoring"):
                state.epochs[-1].scores = self.scoring.score(exchange, len(state.epochs))
        if self.callback:
            with state.seconds.timing("scoring"):
                if call := self.callback.prepared(exchange):
                    with self.recovery.saving_on_error(Exception):
                        call()
