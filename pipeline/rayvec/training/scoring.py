"""After each epoch: the scores of --eval and the loss of --validation. After the last, or with
--eval, the ranking is fitted on the sessions of --holdout."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from rayvec.corpus.holdout import Holdout
from rayvec.corpus.stream import EncodedText
from rayvec.corpus.user_items import UserItems
from rayvec.evaluation.evaluator import Evaluator
from rayvec.evaluation.questions import NextItems, Questions
from rayvec.evaluation.score import Score
from rayvec.model.features import FeatureTable
from rayvec.model.rows import ScratchRows
from rayvec.model.trained import TrainedModel
from rayvec.options.sections import ModelOptions
from rayvec.recommend.fitting import fit_ranking
from rayvec.runtime import Runtime
from rayvec.store.prepared import Corpus
from rayvec.store.ranking import Ranking
from rayvec.store.specs import RunSpec
from rayvec.training.exchange import Exchange
from rayvec.training.tables import Tables
from rayvec_workers.errors import RayvecError
from rayvec_workers.records import INPUT, Array, Tally
from rayvec_workers.shard_client import ShardClient

_NO_RECALL = (
    "The held-out sessions have lost their rare items, so a recall on them would be too high, and "
    "none is given. To score this run, give `rayvec eval` some later sessions."
)


def without_held_out(model: TrainedModel, holdout: Holdout) -> TrainedModel:
    """Takes the held-out items off the model's counts, which would give them away.

    A Huffman tree was built from the whole counts, and so keeps those.
    """
    assert model.run and model.counts is not None
    return model if model.run.nodes else replace(model, counts=holdout.trained_counts(model.counts))


def held_out_cases(corpus: Corpus, holdout: Holdout, model: ModelOptions) -> NextItems:
    """Returns the holdout as questions. Their name says so if the corpus has lost its rare
    items."""
    name = "held-out baskets" if model.is_unordered else "held-out sessions"
    name += ", without rare items" * corpus.account.lacks_many_tokens
    items = corpus.tokens().take(holdout.items)
    return NextItems.of(name, items, holdout.starts, model.is_unordered, model.repeats)


@dataclass(frozen=True)
class _Exam:
    """What a trainer needs to score the model."""

    tokens: pa.Array
    counts: Array
    features: FeatureTable
    spec: RunSpec
    ranking: Ranking | None
    holdout: Holdout
    files: list[tuple[Questions, dict[str, Array]]]  # each with its baselines; the holdout is last
    edges: UserItems | None


def _take_exam(shards: ShardClient, exam: _Exam) -> tuple[list[Score], Ranking | None]:
    model = Tables(shards, exam.features).model(exam.tokens, exam.counts, exam.spec)
    model = model.with_details(edges=lambda: exam.edges)
    if exam.features.account:  # composed once, and not for each scan
        model = replace(model, tables=[ScratchRows.of(rows) for rows in model.tables])
    files, ranking, last = list(exam.files), exam.ranking, list[Score]()
    if len(exam.holdout):
        sessions, baselines = files.pop()
        assert isinstance(sessions, NextItems)
        evaluator = Evaluator(without_held_out(model, exam.holdout), model.tables[INPUT])
        ranking, ranks = fit_ranking(evaluator.recommender, sessions.cases(model.tokens), ranking)
        last.append(evaluator.score(sessions, {"recommend": ranks, **baselines}))
    evaluator = Evaluator(model.with_details(ranking=lambda: ranking), model.tables[INPUT])
    return [*(evaluator.score(*file) for file in files), *last], ranking


@dataclass
class Scoring:
    """What a run is scored on, and the ranking that it starts with."""

    corpus: Corpus
    spec: RunSpec
    holdout: Holdout
    ranking: Ranking | None  # what the run ranks by, unless it fits a better one
    files: list[tuple[Questions, dict[str, Array]]] = field(default_factory=list)  # as in `_Exam`
    validation: Corpus | None = None
    edges: UserItems | None = None  # of a two-sided graph

    def ask(self, questions: Sequence[Questions], runtime: Runtime | None) -> None:
        """Sets the questions, with the holdout's after them. Baselines are counted on `runtime`."""
        asked = list(questions)
        if len(self.holdout):
            asked.append(held_out_cases(self.corpus, self.holdout, self.spec.model))
        if asked:
            from rayvec.evaluation.baselines import baselines_of  # SciPy is slow to load

            baselines = baselines_of(asked, self.corpus, self.holdout, runtime)
            self.files = list(zip(asked, baselines, strict=True))

    def score(self, exchange: Exchange, epoch: int, is_last: bool) -> dict[str, Any]:
        """Scores the rows after an epoch, in the form that a checkpoint stores."""
        scores, progress = dict[str, Any](), exchange.actors.progress
        corpus, fits = self.corpus, bool(len(self.holdout))
        if self.validation:
            exchange.flush()
            if not (tally := _held_out_loss(self.validation, exchange)).pairs:
                raise RayvecError(
                    "The input of --validation has no two known tokens on one line. Check it."
                )
            scores["validation_loss"] = tally.mean_loss
            progress.note(f"epoch {epoch}: validation loss {tally.mean_loss:.4f}")
        if len(self.files) <= (fits and not is_last):  # the holdout alone waits for the last epoch
            return scores
        exchange.flush()
        words = corpus.tokens(), corpus.counts, exchange.actors.features
        exam = _Exam(*words, self.spec, self.ranking, self.holdout, self.files, self.edges)
        ((results, ranking),) = exchange.actors.run(_take_exam, [exam])
        if fits and corpus.account.lacks_many_tokens:
            results.pop()
            if is_last:
                progress.note(_NO_RECALL)
        scores |= {"eval": list(map(dataclasses.asdict, results))} if results else {}
        scores |= {"ranking": dataclasses.asdict(ranking)} if fits and ranking else {}
        for result in results:
            first, *details = result.lines() if is_last and result.recall else [str(result)]
            for line in (f"epoch {epoch}: {first}", *details):
                progress.note(line)
        return scores


def _held_out_loss(validation: Corpus, exchange: Exchange) -> Tally:
    actors, pieces, tally = exchange.actors, range(validation.pieces), Tally()
    step, count = actors.plan.longest_share, len(actors.trainers)
    # Subsampled as the training text is, and the same way each epoch, so that losses compare.
    options = dataclasses.replace(actors.workload.options, epochs=1)
    source = actors.runtime.share(EncodedText.of(validation, options))
    shares = [pieces[start : start + step] for start in pieces[::step]]
    for first in range(0, len(shares), count):
        tally += exchange.measure(source, shares[first : first + count])
    return tally
