"""After each epoch: the scores of --eval, and the held-out loss of --validation."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rayvec.corpus.phrase_table import read_phrases
from rayvec.corpus.prepare import Preparer
from rayvec.corpus.stream import Stream
from rayvec.options import Config
from rayvec.readers.sources import Source, resolve
from rayvec.runtime import Runtime
from rayvec.store.prepared import Corpus
from rayvec.store.runs import PHRASES
from rayvec.training.exchange import Exchange
from rayvec.vectors.evaluation import Score, evaluate
from rayvec.vectors.questions import Questions, read_questions
from rayvec_workers.errors import RayvecError
from rayvec_workers.records import INPUT, Array, Tally
from rayvec_workers.rows import blocks
from rayvec_workers.shard_client import ShardClient
from rayvec_workers.storage.location import Location


@dataclass(frozen=True)
class _ShardRows:
    """The input vectors, where they are while training."""

    shards: ShardClient
    count: int
    dim: int

    def blocks(self) -> Iterator[Array]:
        return map(self.take, blocks(self.count, self.dim))

    def take(self, ids: Array | slice) -> Array:
        return self.shards.read(INPUT, ids)


def _evaluate(shards: ShardClient, work: tuple[pa.Array, list[Questions]]) -> list[Score]:
    tokens, questions = work
    rows = _ShardRows(shards, len(tokens), shards.model.dim)
    return [evaluate(tokens, rows, some) for some in questions]


@dataclass
class Scoring:
    config: Config
    questions: list[Questions]
    held_out: Source | None

    @classmethod
    def of(cls, config: Config, ours: Sequence[Location]) -> Scoring | None:
        """Reads the files now, so that a bad one stops the run before any work."""
        held_out = (
            resolve(list(config.scoring.validation), ours) if config.scoring.validation else None
        )
        if isinstance(held_out, Corpus):
            raise RayvecError(
                f"--validation takes files as they are, and {held_out.folder} is a prepared corpus."
            )
        questions = [read_questions(Location.of(it), config.input) for it in config.scoring.eval]
        return cls(config, questions, held_out) if questions or held_out else None

    def prepare(self, corpus: Corpus, folder: Location, runtime: Runtime) -> None:
        self.corpus = corpus
        if self.held_out is None:
            return
        vocabulary = pa.table({"token": corpus.tokens(), "count": corpus.counts})
        phrases = (
            read_phrases(corpus.folder / PHRASES) if (corpus.folder / PHRASES).exists() else []
        )
        options = corpus.options.restored(self.config.input.tokenizer)
        folder.remove()
        self.validation = Preparer(folder, options, runtime).prepare_for(
            self.held_out, vocabulary, phrases
        )

    def score(self, exchange: Exchange, epoch: int) -> dict[str, Any]:
        """Scores the rows after an epoch, in the form that a checkpoint stores."""
        scores, actors = dict[str, Any](), exchange.actors
        exchange.flush()
        if self.held_out is not None:
            tally = self._held_out_loss(exchange)
            if not tally.pairs:
                raise RayvecError(
                    "The input of --validation has no two known tokens on one line. Check it."
                )
            scores["validation_loss"] = tally.mean_loss
            actors.progress.note(f"epoch {epoch}: validation loss {tally.mean_loss:.4f}")
        if self.questions:
            (results,) = actors.run(_evaluate, [(self.corpus.tokens(), self.questions)])
            scores["eval"] = [dataclasses.asdict(result) for result in results]
            for result in results:
                actors.progress.note(f"epoch {epoch}: {result}")
        return scores

    def _held_out_loss(self, exchange: Exchange) -> Tally:
        actors, pieces, tally = exchange.actors, range(self.validation.pieces), Tally()
        step, count = actors.plan.longest_share, len(actors.trainers)
        # Subsampled as the training text is, and the same way each epoch, so that losses compare.
        options = dataclasses.replace(actors.workload.options, epochs=1)
        stream = Stream(self.validation, options, 0, actors.runtime, actors.plan.stream_pieces)
        shares = [pieces[start : start + step] for start in pieces[::step]]
        with contextlib.closing(stream):
            for first in range(0, len(shares), count):
                tally = sum(exchange.measure(stream.take(shares[first : first + count])), tally)
        return tally
