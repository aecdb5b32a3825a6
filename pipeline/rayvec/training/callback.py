"""`on_epoch`: showing the user's function each epoch's record and vectors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from rayvec.corpus.phrase_table import read_phrases
from rayvec.options import InputOptions
from rayvec.store.prepared import Corpus
from rayvec.store.runs import PHRASES
from rayvec.store.specs import RunSpec
from rayvec.training.exchange import Exchange
from rayvec.training.reporting import epoch_report
from rayvec.vectors.model import Vectors
from rayvec.vectors.stored import ScratchRows, Stored
from rayvec_workers.records import TABLES
from rayvec_workers.rows import blocks

OnEpoch: TypeAlias = Callable[[dict[str, Any], Vectors], object]


@dataclass
class Callback:
    function: OnEpoch
    corpus: Corpus
    spec: RunSpec
    options: InputOptions  # as they were given
    shown: int = 0  # epochs; one that is trained again after a failure is not shown again

    def prepared(self, exchange: Exchange) -> Callable[[], object] | None:
        """The call for the epoch that has just ended, unless that has been shown."""
        epochs = exchange.state.epochs
        if len(epochs) <= self.shown:
            return None
        vectors, self.shown = self._copy(exchange), len(epochs)
        record = epoch_report(epochs[-1], self.corpus).model_dump(exclude_none=True)
        return functools.partial(self.function, {"epoch": len(epochs), **record}, vectors)

    def _copy(self, exchange: Exchange) -> Vectors:
        """The vectors as they are now. They stay so, and outlive the run's work folder."""
        exchange.flush()
        corpus, model, shards = self.corpus, exchange.actors.model, exchange.actors.client
        tables = [ScratchRows(model.dim) for _ in TABLES[: 1 + (model.loss == "ns")]]
        for table, rows in enumerate(tables):
            for ids in blocks(corpus.words, model.dim):
                rows.append(shards.read(table, ids))
        file = corpus.folder / PHRASES
        phrases = read_phrases(file) if file.exists() else []
        return Vectors(
            Stored(
                "this epoch's model",
                corpus.tokens(),
                corpus.counts,
                tables,
                spec=self.spec,
                phrases=phrases.copy,
                tokenizer=self.options.own_tokenizer,
            )
        )
