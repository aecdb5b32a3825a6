"""After each epoch: the scores of --eval and the loss of --validation. After the last, or with
--eval, the ranking is fitted on the sessions of --holdout."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rayvec.corpus.features import FeatureTable
from rayvec.corpus.holdout import Holdout
from rayvec.corpus.phrase_table import read_phrases
from rayvec.corpus.prepare import Preparer
from rayvec.corpus.stream import Stream
from rayvec.options import Config, ModelOptions
from rayvec.progress import Progress
from rayvec.readers.sources import Source, resolve
from rayvec.runtime import Runtime
from rayvec.store.prepared import Corpus
from rayvec.store.ranking import Ranking
from rayvec.store.runs import PHRASES
from rayvec.training.exchange import Exchange
from rayvec.training.tables import Tables
from rayvec.vectors.evaluation import Score, evaluate
from rayvec.vectors.fitting import fit_ranking
from rayvec.vectors.questions import NextItems, Questions, read_questions
from rayvec.vectors.recommending import Recommender
from rayvec.vectors.stored import ScratchRows
from rayvec_workers.errors import RayvecError
from rayvec_workers.records import INPUT, TABLES, Array, Tally
from rayvec_workers.shard_client import ShardClient
from rayvec_workers.storage.location import Location

_DEPTH = 10
_NO_RECALL = (
    "The held-out sessions have lost their rare items, so a recall on them would be too high, and "
    "none is given. To score this run, give `rayvec eval` some later sessions."
)


@dataclass(frozen=True)
class _Exam:
    """What a trainer needs to score the model."""

    tokens: pa.Array
    counts: Array
    features: FeatureTable
    model: ModelOptions
    ranking: Ranking | None
    questions: list[Questions]
    baselines: list[dict[str, Array]]  # for each of those
    fits: bool  # whether the last of them is the holdout


def ranking_counts(corpus: Corpus, holdout: Holdout, model: ModelOptions) -> Array:
    """The counts to rank held-out cases by. A Huffman tree was built from the whole ones."""
    return corpus.counts if model.loss == "hs" else holdout.trained_counts(corpus.counts)


def held_out_cases(corpus: Corpus, holdout: Holdout, model: ModelOptions) -> NextItems:
    """The holdout as questions. Their name says so if the corpus has lost its rare items."""
    name = "held-out baskets" if model.is_unordered else "held-out sessions"
    name += ", without rare items" * corpus.account.lacks_many_tokens
    items = corpus.tokens().take(holdout.items)
    return NextItems.of(name, items, holdout.starts, model.is_unordered)


def baselines_for(
    files: Sequence[object],
    corpus: Corpus,
    holdout: Holdout,
    runtime: Runtime,
    progress: Progress,
    is_refresh: bool = False,
) -> list[dict[str, Array]]:
    """For each file of sessions, the baselines' places of its targets; for any other, nothing.

    A refresh has no co-occurrence counts, as those would lack all that the old model has seen.
    """

    def of_sessions(sessions: NextItems) -> dict[str, Array]:
        from rayvec.vectors import baselines  # SciPy is slow to load

        cases = sessions.cases(corpus.tokens())
        if is_refresh:
            return baselines.popularity_places(holdout.trained_counts(corpus.counts), cases)
        return baselines.baseline_places(corpus, holdout, cases, runtime, progress)

    return [of_sessions(it) if isinstance(it, NextItems) else {} for it in files]


def _evaluate(shards: ShardClient, exam: _Exam) -> tuple[list[Score], Ranking | None]:
    view, ranking, scores = Tables(shards, exam.features), exam.ranking, list[Score]()
    model, tables = view.model(exam.tokens, exam.counts), list(map(view.vectors, TABLES))
    if exam.features.account:  # composed once, and not for each scan
        tables = [ScratchRows.of(rows) for rows in tables]
    recommender = Recommender(tables, exam.counts, exam.model, ranking)
    for questions, others in zip(exam.questions[::-1], exam.baselines[::-1], strict=True):
        if isinstance(questions, NextItems):
            cases = questions.cases(model.tokens)
            if exam.fits and not scores:
                ranking, places = fit_ranking(recommender, cases, ranking)
                recommender = recommender.ranked_by(ranking)
            else:
                places = recommender.places(cases, _DEPTH)
            others = {"recommend": places, **others}
        scores.insert(0, evaluate(model, tables[INPUT], questions, None, others, [_DEPTH]))
    return scores, ranking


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
        files = map(Location.of, config.scoring.eval)
        questions = [read_questions(it, config.input, model=config.model) for it in files]
        is_needed = questions or held_out or config.model.holdout
        return cls(config, questions, held_out) if is_needed else None

    def prepare(
        self,
        corpus: Corpus,
        holdout: Holdout,
        ranking: Ranking | None,
        folder: Location,
        runtime: Runtime,
        progress: Progress,
    ) -> None:
        """`ranking` is what the run ranks by, unless it fits its own."""
        self.corpus, self.holdout, self.ranking = corpus, holdout, ranking
        self.asked = list(self.questions)
        if len(holdout):
            self.asked.append(held_out_cases(corpus, holdout, self.config.model))
        is_refresh = bool(self.config.refresh.init_from)
        self.baselines = baselines_for(self.asked, corpus, holdout, runtime, progress, is_refresh)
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
        options = actors.workload.options
        is_last = epoch == options.epochs
        if self.held_out is None and not self.questions and not is_last:
            return scores
        exchange.flush()
        if self.held_out is not None:
            tally = self._held_out_loss(exchange)
            if not tally.pairs:
                raise RayvecError(
                    "The input of --validation has no two known tokens on one line. Check it."
                )
            scores["validation_loss"] = tally.mean_loss
            actors.progress.note(f"epoch {epoch}: validation loss {tally.mean_loss:.4f}")
        if self.questions or (self.asked and is_last):
            tokens, counts = (
                self.corpus.tokens(),
                ranking_counts(self.corpus, self.holdout, options),
            )
            fits = bool(len(self.holdout))
            exam = _Exam(
                tokens,
                counts,
                actors.features,
                options,
                self.ranking,
                self.asked,
                self.baselines,
                fits,
            )
            ((results, ranking),) = actors.run(_evaluate, [exam])
            if fits and self.corpus.account.lacks_many_tokens:
                results.pop()
                if is_last:
                    actors.progress.note(_NO_RECALL)
            scores |= {"eval": list(map(dataclasses.asdict, results))} if results else {}
            scores |= {"ranking": dataclasses.asdict(ranking)} if fits and ranking else {}
            for result in results:
                is_long = is_last and result.recall
                first, *details = result.lines() if is_long else [str(result)]
                for line in (f"epoch {epoch}: {first}", *details):
                    actors.progress.note(line)
        return scores

    def _held_out_loss(self, exchange: Exchange) -> Tally:
        actors, pieces, tally = exchange.actors, range(self.validation.pieces), Tally()
        step, count = actors.plan.longest_share, len(actors.trainers)
        # Subsampled as the training text is, and the same way each epoch, so that losses compare.
        options = dataclasses.replace(actors.workload.options, epochs=1)
        stream = Stream(self.validation, options, 0, actors.runtime, actors.plan.flow)
        shares = [pieces[start : start + step] for start in pieces[::step]]
        with contextlib.closing(stream):
            for first in range(0, len(shares), count):
                tally = sum(exchange.measure(stream.take(shares[first : first + count])), tally)
        return tally
