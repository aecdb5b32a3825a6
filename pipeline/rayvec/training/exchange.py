"""The exchange: how a round's rows get to the trainers, and their changes back to the shards.

This is the driver's side. The trainer's is `rayvec_workers.transfer`, and the shard's is `Shard`.
"""

import abc
import contextlib
import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from rayvec.cluster.actors import Actors
from rayvec.cluster.schedule import Schedule
from rayvec.corpus.stream import Stream
from rayvec.runtime import Actor, Loader
from rayvec.store.state import State
from rayvec.training.balancing import level_tables
from rayvec_workers.errors import DivergedError, warn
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
        self._tickets: dict[int, int] = {}  # by trainer, of those with a share in the next round
        self._receiving: list[Future] = []
        # A trainer's cores are free to survey its next share while the shards merge. A device's
        # host is free at any time, and a lone trainer must always be free to hand its rows back.
        is_free = actors.plan.keeps_rows or actors.options.backend_name != "numba"
        self._call_for_input = Actor.call_beside if is_free else Actor.call
        if any(self._connect()):
            warn(
                "Some trainers cannot connect to some shards, so their rows travel through Ray, "
                "which is slower. Let the nodes reach each other on all TCP ports."
            )

    def _connect(self) -> list[list[int]]:
        actors = self.actors
        return actors.on_trainers(Trainer.connect, actors.direct_client(), actors.plan.borrows_rows)

    def feed(self, source: Future, loader: Loader, schedule: Schedule, cursor: int) -> None:
        """Has each trainer stream its own shares of this schedule, from `cursor` on."""
        for number, actor in enumerate(self.actors.trainers):
            shares = functools.partial(schedule.shares_of, number, cursor)
            stream = functools.partial(Stream, shares, self.actors.plan.flows[number], loader)
            self._receiving.append(self._call_for_input(actor, Trainer.follow, stream, source))

    def hand_out(self, schedule: Schedule, cursor: int) -> None:
        """Tells the trainers their shares of the round that starts at `cursor`, if there is one.
        They may still be busy with the round before."""
        shares = schedule.shares(cursor) if cursor < schedule.end else []
        plan, trainers = self.actors.plan, self.actors.trainers
        bits = None if plan.keeps_rows else plan.bits(cursor)
        self._tickets = {number: next(_TICKETS) for number, share in enumerate(shares) if share}
        self._receiving += [
            self._call_for_input(trainers[number], Trainer.receive, ticket, bits, shares[number])
            for number, ticket in self._tickets.items()
        ]

    def wait_for_input(self, meanwhile: Callable[[], None]) -> None:
        """Returns when the trainers have the shares that were handed out last."""
        calls, self._receiving = self._receiving, []
        self.actors.runtime.get(calls, meanwhile)

    @abc.abstractmethod
    def begin_round(self) -> None:
        """Sets the trainers to work on those shares."""

    @abc.abstractmethod
    def end_round(self) -> dict[int, Tally]:
        """Waits for the trainers, brings their changes together, and says what each has done."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Brings the shards up to date, so that they can be read or saved."""

    def measure(self, source: Future, shares: Sequence[range]) -> Tally:
        """Takes the loss of a share on each trainer, and changes no row."""
        actors, keeps_rows = self.actors, self.actors.plan.keeps_rows
        pairs = zip(actors.trainers, shares, strict=False)
        calls = [actor.call(Trainer.measure, keeps_rows, source, share) for actor, share in pairs]
        return sum(actors.from_trainers(calls), Tally())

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

    def _check_round(self, tallies: Iterable[Tally]) -> None:
        if not (loss := sum(tallies, Tally()).mean_loss) < _DIVERGED * self._starting_loss:
            raise self._diverged(f" in round {self.state.round + 1}: the loss is {loss:.3g}")

    def check_result(self, source: Future, sample: range) -> None:
        """Refuses trained rows that fit the data worse than no training would.

        A round's own loss cannot show that: it is taken before the round's merge.
        """
        tally = self.measure(source, [sample])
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
        self.holder = Holder.NOBODY
        self._training = self.actors.trainers[0].call(Trainer.train_kept, self._tickets[0])

    def end_round(self) -> dict[int, Tally]:
        (tally,) = self.actors.runtime.get([self._training])
        self.holder = Holder.TRAINER
        self._check_round([tally])
        return {0: tally}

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
        super().__init__(actors, state)

    def begin_round(self) -> None:
        self._in_round, samples = self._tickets, max(64, SAMPLES // len(self._tickets))
        self._training = [
            self.actors.trainers[number].call(Trainer.train, ticket, samples)
            for number, ticket in self._in_round.items()
        ]

    def end_round(self) -> dict[int, Tally]:
        actors, tickets = self.actors, list(self._in_round.values())
        # Until all the shards hold all the pushes no row changes, so a failure up to here costs
        # only this round.
        reports: list[RoundReport] = actors.from_trainers(self._training)
        self._check_round(report.tally for report in reports)
        with self.state.seconds.timing("merge"):
            stiffness = stiffness_by_table(actors.model, [report.moments for report in reports])
            with self._changing_rows():
                actors.on_shards(Shard.commit, self.state.round, tickets, stiffness)
                if self._levels and not (done := self.state.round + 1) % _LEVELLING_ROUNDS:
                    level_tables(actors)
                    actors.on_shards(Shard.seal, done, done)
        self.state.pushed_bytes += len(actors.shards) * sent_bytes(stiffness)
        return dict(zip(self._in_round, (report.tally for report in reports), strict=True))

    def flush(self) -> None:
        """Every round ends in the shards."""


def make_exchange(actors: Actors, state: State, continues: bool) -> Exchange:
    """Returns the exchange that the plan asks for. A run `continues` a model under --init-from."""
    if actors.plan.keeps_rows:
        return LoneExchange(actors, state)
    return ShardedExchange(actors, state, continues)
