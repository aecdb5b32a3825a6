"""`on_epoch`: showing the user's function each epoch's record and vectors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from rayvec.corpus.holdout import Holdout
from rayvec.corpus.phrase_table import read_phrases
from rayvec.options import InputOptions
from rayvec.store.prepared import Corpus
from rayvec.store.ranking import Ranking
from rayvec.store.runs import PHRASES
from rayvec.store.specs import RunSpec
from rayvec.training.exchange import Exchange
from rayvec.training.reporting import epoch_report
from rayvec.training.scoring import ranking_counts
from rayvec.training.tables import Tables
from rayvec.vectors.fitting import fit_ranking
from rayvec.vectors.histories import Cases
from rayvec.vectors.model import Vectors
from rayvec.vectors.recommending import Recommender
from rayvec.vectors.stored import Rows, ScratchRows
from rayvec_workers.records import OUTPUT, TABLES

OnEpoch: TypeAlias = Callable[[dict[str, Any], Vectors], object]


@dataclass
class Callback:
    function: OnEpoch
    corpus: Corpus
    holdout: Holdout
    ranking: Ranking | None  # unless the holdout gives a better one
    spec: RunSpec
    options: InputOptions  # as they were given
    is_wanted: Callable[[int], bool] | None = None  # by epoch; by default, each is
    shown: int = 0  # epochs; one that is trained again after a failure is not shown again

    def prepared(self, exchange: Exchange) -> Callable[[], object] | None:
        """The call for the epoch that has just ended, unless that has been shown."""
        epochs = exchange.state.epochs
        if len(epochs) <= self.shown or (self.is_wanted and not self.is_wanted(len(epochs))):
            return None
        vectors, self.shown = self._copy(exchange), len(epochs)
        record = epoch_report(epochs[-1], self.corpus, len(self.holdout))
        shown = {"epoch": len(epochs), **record.model_dump(exclude_none=True)}
        return functools.partial(self.function, shown, vectors)

    def _copy(self, exchange: Exchange) -> Vectors:
        """The vectors as they are now. They stay so, and outlive the run's work folder."""
        exchange.flush()
        corpus, view, is_tree = (
            self.corpus,
            Tables.of(exchange.actors),
            self.spec.model.loss == "hs",
        )
        tables = [ScratchRows.of(view.vectors(table)) for table in TABLES]
        held = view.subwords()
        held = held and replace(held, rows=ScratchRows.of(held.rows))
        file = corpus.folder / PHRASES
        phrases = read_phrases(file) if file.exists() else []
        return Vectors(
            replace(
                view.model(corpus.tokens(), corpus.counts),
                tables=tables[: 1 + (not is_tree)],
                spec=self.spec,
                phrases=phrases.copy,
                tokenizer=self.options.own_tokenizer,
                nodes=lambda: tables[OUTPUT] if is_tree else None,
                ranking=functools.cache(functools.partial(self._fitted, tables)),
                subwords=lambda: held,
            )
        )

    def _fitted(self, tables: Sequence[Rows]) -> Ranking | None:
        if not len(self.holdout):
            return self.ranking
        counts = ranking_counts(self.corpus, self.holdout, self.spec.model)
        cases = Cases.of(self.holdout.items, self.holdout.starts)
        recommender = Recommender(tables, counts, self.spec.model, None)
        return fit_ranking(recommender, cases, self.ranking)[0]
