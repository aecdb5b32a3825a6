"""`on_epoch`: showing a function each epoch's record and model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rayvec.corpus.phrase_table import read_phrases
from rayvec.model.rows import ScratchRows
from rayvec.model.trained import TrainedModel
from rayvec.recommend.fitting import fit_ranking
from rayvec.recommend.histories import Cases
from rayvec.recommend.recommender import Recommender
from rayvec.store.ranking import Ranking
from rayvec.store.runs import PHRASES
from rayvec.training.exchange import Exchange
from rayvec.training.results import epoch_report
from rayvec.training.scoring import Scoring, without_held_out
from rayvec.training.tables import Tables


@dataclass
class Callback:
    function: Callable[[dict[str, Any], TrainedModel], object]
    scoring: Scoring
    is_wanted: Callable[[int], bool]  # by epoch
    shown: int = 0  # epochs; one that is trained again after a failure is not shown again
    last_epoch: int | None = None  # once the function has returned True

    def prepared(self, exchange: Exchange) -> Callable[[], None] | None:
        """Returns the call for the epoch that has just ended, unless that has been shown."""
        epochs, scoring = exchange.state.epochs, self.scoring
        if len(epochs) <= self.shown or not self.is_wanted(len(epochs)):
            return None
        model, self.shown = self._copy(exchange), len(epochs)
        record = epoch_report(epochs[-1], scoring.corpus, len(scoring.holdout))
        shown = {"epoch": len(epochs), **record.model_dump(exclude_none=True)}

        def call() -> None:
            answer = self.function(shown, model)
            if isinstance(answer, bool | np.bool_) and answer:
                self.last_epoch = self.shown

        return call

    def _copy(self, exchange: Exchange) -> TrainedModel:
        """Copies the model as it is now, so that it outlives the run's work folder."""
        exchange.flush()
        corpus, holdout, ranking = self.scoring.corpus, self.scoring.holdout, self.scoring.ranking
        live = Tables.of(exchange.actors).model(corpus.tokens(), corpus.counts, self.scoring.spec)
        model = replace(live, tables=[ScratchRows.of(rows) for rows in live.tables])
        if live.subwords:
            held = live.subwords.buckets, ScratchRows.of(live.subwords.rows)
            model = replace(model, subwords=replace(live.subwords, load=lambda: held))
        nodes = live.run.nodes if live.run else None
        phrases, edges = read_phrases(corpus.folder / PHRASES), self.scoring.edges
        copy = model.with_details(
            nodes=nodes and ScratchRows.of(nodes), phrases=phrases.copy, edges=lambda: edges
        )

        @functools.cache
        def fitted() -> Ranking | None:
            if not len(holdout):
                return ranking
            recommender = Recommender.of(without_held_out(copy, holdout))
            cases = Cases.of(holdout.items, holdout.starts, repeats=recommender.model.repeats)
            return fit_ranking(recommender, cases, ranking)[0]

        return copy.with_details(ranking=fitted)
