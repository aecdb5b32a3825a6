"""The exchange: how a round's rows get to the trainers, and their changes back to the shards.

This is the driver's side. The trainer's is `rayvec_workers.transfer`, and the shard's is `Shard`.
"""

import abc
import contextlib
import enum
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from rayvec.cluster.actors import Actors
from rayvec.corpus.stream import Share
from rayvec.runtime import Actor
from rayvec.store.state import State
from rayvec.training.balancing import level_tables
from rayvec_workers.errors import DivergedError
from rayvec_workers.method.stiffness import SAMPLES, stiffness_by_table
from rayvec_workers.records import RoundReport, Tally
from rayvec_workers.shard import Shard
from rayvec_workers.shard_client import Future, sent_bytes
from rayvec_workers.trainer import Trainer

_DIVERGED = 20  # times the loss of a model that knows nothing
_FAR_WORSE = 1.5  # the same for a whole epoch's loss
_WORSE = 1.1  # and for the finished model, whose loss is measured and has little noise
_LEVELLING_ROUNDS = 4  # between two passes of `level_tables` over all rows
_TICKETS = itertools.count()  # so that a late push of a failed try is never taken for another


class Holder(enum.Enum):
    """Who holds the rows as they are at the cursor."""

    NOBODY = enum.auto()  # they are half changed
    SHARDS = enum.auto()
    TRAINER = enum.auto()


class Exchange(abc.ABC):
    """Runs a round on the actors. Its two subclasses differ in how the rows travel."""

    def __init__(self, actors: Actors, state: State) -> None:
        self.actors, self.state, self.holder = actors, state, Holder.SHARDS
        self._received: list[tuple[Actor[Trainer], Future]] = []
        self._connect()

    def _connect(self) -> None:
        self.actors.on_trainers(Trainer.connect, self.actors.client, self.actors.plan.borrows_rows)

    def hand_out(self, cursor: int, shares: Sequence[Share]) -> None:
        """Sends the trainers their shares of the next round. They may still be busy with this."""
        plan = self.actors.plan
        bits = None if plan.keeps_rows else plan.bits(cursor)
        # While a device trains, its host is free to make the next round ready.
        call = Actor.call if self.actors.options.backend_name == "numba" else Actor.call_beside
        self._received = [
            (actor, call(actor, Trainer.receive, bits, share.parts, *share.blocks))
            for actor, share in zip(self.actors.trainers, shares, strict=True)
            if share.parts
        ]

    @abc.abstractmethod
    def begin_round(self) -> None:
        """Sets the trainers to work on the shares that were handed out last."""

    @abc.abstractmethod
    def end_round(self) -> Tally:
        """Waits for the trainers, and brings their changes together."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Brings the shards up to date, so that they can be read or saved."""

    def measure(self, shares: Sequence[Share]) -> list[Tally]:
        """Takes the loss of a share on each trainer, and changes no row."""
        actors, keeps_rows = self.actors, self.actors.plan.keeps_rows
        pairs = zip(actors.trainers, shares, strict=False)
        return actors.from_trainers(
            [
                actor.call(Trainer.measure, keeps_rows, share.parts, *share.blocks)
                for actor, share in pairs
            ]
        )

    def finish(self, last_step: Callable[[Actors], None]) -> None:
        """Lets the run's last step overwrite the trained rows."""
        self.flush()
        with self._changing_rows():
            last_step(self.actors)
            self.actors.on_shards(Shard.seal, self.state.round, self.state.round)
        self.state.balanced = True
        self._connect()  # kept rows are stale now

    @contextlib.contextmanager
    def _changing_rows(self) -> Iterator[None]:
        """Marks the rows as half changed meanwhile, so that a failure needs the checkpoint."""
        self.holder = Holder.NOBODY
        yield
        self.holder = Holder.SHARDS

    @property
    def _starting_loss(self) -> float:
        """At most, of a model that knows nothing; or the old model's, if that is worse."""
        model = self.actors.model
        terms = model.negative + 1 if model.loss == "ns" else 1 + math.log2(model.vocabulary_size)
        return max(terms * math.log(2), self.state.inherited_loss)

    def check_epoch(self) -> None:
        """Refuses an epoch that was far worse than no training. The loss may still come down with
        the rate, but the vectors do not recover."""
        epoch = self.state.epochs[-1]
        if (loss := epoch.summed_loss / max(1, epoch.pairs)) > _FAR_WORSE * self._starting_loss:
            raise self._diverged(f" in epoch {len(self.state.epochs)}: the loss is {loss:.3g}")

    def _unless_diverged(self, tally: Tally) -> Tally:
        if not tally.mean_loss < _DIVERGED * self._starting_loss:
            raise self._diverged(
                f" in round {self.state.round + 1}: the loss is {tally.mean_loss:.3g}"
            )
        return tally

    def check_result(self, sample: Share) -> None:
        """Refuses trained rows that fit the data worse than no training would.

        A round's own loss cannot show that: it is taken before the round's merge.
        """
        (tally,) = self.measure([sample])
        start = max(tally.chance_loss / max(1, tally.pairs), self.state.inherited_loss)
        if not tally.mean_loss <= _WORSE * start:
            raise self._diverged(f": the loss went from {start:.3g} to {tally.mean_loss:.3g}")

    def _diverged(self, how: str) -> DivergedError:
        return DivergedError(
            f"Training diverged{how}, and nothing was saved. "
            f"Train again with --lr below {self.actors.workload.options.rates[0]:g}."
        )


class LoneExchange(Exchange):
    """One trainer keeps the whole model, and writes it back only when the shards must have it."""

    def begin_round(self) -> None:
        ((trainer, received),) = self._received
        self.holder = Holder.NOBODY
        self._training = trainer.call(Trainer.train_kept, received)

    def end_round(self) -> Tally:
        (tally,) = self.actors.runtime.get([self._training])
        self.holder = Holder.TRAINER
        return self._unless_diverged(tally)

    def flush(self) -> None:
        if self.holder is Holder.TRAINER:
            with self._changing_rows():
                (tally,) = self.actors.on_trainers(Trainer.flush, self.state.round)
                self.state.add_exchange(tally, 1)


class ShardedExchange(Exchange):
    """Trainers pull, train and push. All shards stage the pushes, and only then do all commit."""

    def __init__(self, actors: Actors, state: State, continues: bool) -> None:
        mode = actors.model.architecture, actors.model.loss
        # The vectors of a run that continues a model must stay comparable with the old ones.
        self._levels = mode == ("skipgram", "ns") and len(actors.trainers) > 1 and not continues
        compiling = [actor.call(Trainer.prepare_to_exchange) for actor in actors.trainers]
        actors.on_shards(Shard.prepare_to_exchange)
        actors.runtime.get(compiling)
        super().__init__(actors, state)

    def begin_round(self) -> None:
        samples = max(64, SAMPLES // len(self._received))
        self._tickets = [next(_TICKETS) for _ in self._received]
        self._training = [
            trainer.call(Trainer.train, received, ticket, samples)
            for (trainer, received), ticket in zip(self._received, self._tickets, strict=True)
        ]

    def end_round(self) -> Tally:
        actors = self.actors
        reports: list[RoundReport] = actors.from_trainers(self._training)
        tally = self._unless_diverged(sum((report.tally for report in reports), Tally()))
        with self.state.seconds.timing("merge"):
            stiffness = stiffness_by_table(actors.model, [report.moments for report in reports])
            # Pushes go straight from the trainers to the shards. Until all of them hold theirs no
            # row changes, so a failure up to here costs only this round.
            actors.runtime.get([call for report in reports for call in report.staging])
            with self._changing_rows():
                actors.on_shards(Shard.commit, self.state.round, self._tickets, stiffness)
                if self._levels and not (done := self.state.round + 1) % _LEVELLING_ROUNDS:
                    level_tables(actors)
                    actors.on_shards(Shard.seal, done, done)
        return tally + Tally(pushed_bytes=len(actors.shards) * sent_bytes(stiffness))

    def flush(self) -> None:
        """Every round ends in the shards."""


def make_exchange(actors: Actors, state: State, continues: bool) -> Exchange:
    """Returns the exchange that the plan asks for. A run `continues` a model under --init-from."""
    if actors.plan.keeps_rows:
        return LoneExchange(actors, state)
    return ShardedExchange(actors, state, continues)
