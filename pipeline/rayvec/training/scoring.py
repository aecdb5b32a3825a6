"""After each epoch: the scores of --eval, and the held-out loss of --validation."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rayvec.cluster.actors import Crew
from rayvec.config import Config
from rayvec.corpus.options import CorpusOptions
from rayvec.corpus.phrase_table import read_phrases
from rayvec.corpus.prepare import Preparer
from rayvec.corpus.stream import Course, Stream
from rayvec.readers.sources import Source, resolve
from rayvec.runtime import Runtime
from rayvec.store.prepared import Corpus
from rayvec.store.runs import PHRASES
from rayvec.vectors.evaluation import Score, evaluate
from rayvec.vectors.questions import Questions, read_questions
from rayvec_workers.errors import RayvecError
from rayvec_workers.method.sampling import keep_probability
from rayvec_workers.records import INPUT, Array, Group, Model, Tally
from rayvec_workers.rows import blocks
from rayvec_workers.shard import read_ids, read_range
from rayvec_workers.storage.location import Location


@dataclass(frozen=True)
class _ShardRows:
    """The input vectors, where they are while training."""

    shards: Group
    count: int
    dim: int

    def blocks(self) -> Iterator[Array]:
        for ids in blocks(self.count, self.dim):
            values = np.empty((ids.stop - ids.start, self.dim), np.float32)
            read_range(self.shards, INPUT, ids, values)
            yield values

    def take(self, ids: Array) -> Array:
        return read_ids(self.shards, INPUT, ids, self.dim)


def _evaluate(shards: Group, work: tuple[Model, pa.Array, Sequence[Questions]]) -> list[Score]:
    model, tokens, questions = work
    rows = _ShardRows(shards, model.vocabulary_size, model.dim)
    return [evaluate(tokens, rows, some) for some in questions]


@dataclass
class Scoring:
    config: Config
    questions: list[Questions]
    held_out: Source | None

    @classmethod
    def of(cls, config: Config, ours: Sequence[Location]) -> Scoring:
        """Reads the files now, so that a bad one stops the run before any work."""
        held_out = resolve(list(config.validation), ours) if config.validation else None
        if isinstance(held_out, Corpus):
            raise RayvecError(
                f"--validation takes files as they are, and {held_out.folder} is a prepared corpus."
            )
        options = CorpusOptions.of(config)
        return cls(
            config, [read_questions(Location.of(path), options) for path in config.eval], held_out
        )

    @property
    def wanted(self) -> bool:
        return bool(self.questions or self.held_out)

    def prepare(
        self, corpus: Corpus, settings: Mapping[str, Any], folder: Location, runtime: Runtime
    ) -> None:
        self.corpus = corpus
        if self.held_out is None:
            return
        vocabulary = pa.table({"token": corpus.tokens(), "count": corpus.counts})
        phrases = (
            read_phrases(corpus.folder / PHRASES) if (corpus.folder / PHRASES).exists() else []
        )
        options = CorpusOptions.from_record(corpus.options, self.config.tokenizer)
        folder.remove()
        self.validation = Preparer(folder, options, runtime).prepare_for(
            self.held_out, vocabulary, phrases
        )
        # Subsampled as the training text is, and the same way each epoch, so that losses compare.
        self.keep = keep_probability(corpus.counts, settings["sample"], settings["sample_rule"])
        self.course = Course(epochs=1, seed=settings["seed"])

    def score(self, crew: Crew, epoch: int) -> dict[str, Any]:
        scores: dict[str, Any] = {}
        if self.held_out is not None:
            tally = self._held_out_loss(crew)
            if not tally.pairs:
                raise RayvecError(
                    "The input of --validation has no two known tokens on one line. Check it."
                )
            scores["validation_loss"] = tally.mean_loss
            crew.progress.note(f"epoch {epoch}: validation loss {tally.mean_loss:.4f}")
        if self.questions:
            work = (crew.workload.model, self.corpus.tokens(), self.questions)
            results: list[Score] = crew.run(_evaluate, [work])[0]
            scores["eval"] = [dataclasses.asdict(result) for result in results]
            for result in results:
                crew.progress.note(f"epoch {epoch}: {result}")
        return scores

    def _held_out_loss(self, crew: Crew) -> Tally:
        runtime, pieces, step = crew.runtime, self.validation.pieces, crew.plan.longest_share
        stream = Stream(
            self.validation, self.course, self.keep, 0, runtime, crew.plan.stream_pieces
        )
        starts, tally = iter(range(0, pieces, step)), Tally()
        with contextlib.closing(stream):
            while turn := list(zip(crew.trainers, starts, strict=False)):
                calls = []
                for member, start in turn:
                    share = stream.share(start, min(pieces, start + step))
                    work = (crew.plan.keeps_rows, share.parts, *share.blocks)
                    calls.append(runtime.call(member.actor, "measure", *work))
                tally = sum(runtime.get(calls), tally)
                stream.release(turn[-1][1])
        return tally
