"""The steps in which a fresh run differs from a refresh. `refresh.py` overrides those here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from rayvec.cluster.actors import Actors
from rayvec.corpus.holdout import Holdout
from rayvec.corpus.prepare import Preparer
from rayvec.corpus.seen import SeenSessions
from rayvec.corpus.user_items import UserItems
from rayvec.input.sources import Source
from rayvec.model.features import FeatureTable
from rayvec.options.sections import ModelOptions
from rayvec.progress import Progress
from rayvec.report.record import Drift
from rayvec.store.prepared import Corpus
from rayvec.store.ranking import Ranking
from rayvec.training.attributes import fit_attributes
from rayvec.training.balancing import balance_tables
from rayvec_workers.records import Array, Model, Vocabulary
from rayvec_workers.storage.location import Location


@dataclass(frozen=True)
class StartingRows:
    """How the tables begin and are finished. A fresh run's begin at random."""

    features: FeatureTable

    def write(self, actors: Actors) -> None:
        """Writes an old model's rows over the shards' random ones. A fresh run has none."""

    def vocabulary(self, counts: Array, model: Model) -> tuple[Vocabulary, FeatureTable]:
        """Returns the words and the features as the trainers are to see them."""
        features, frozen = self.features, (None, None)  # no row of either table is frozen
        return Vocabulary(counts, frozen, features.of_tokens, len(features.attributes)), features

    def last_step(self, actors: Actors) -> None:
        """Adjusts the tables once the last round is over."""
        balance_tables(actors)
        fit_attributes(actors, self.features, np.ones(len(self.features.attributes), bool))

    def edges(self, corpus: Corpus) -> UserItems | None:
        """Returns all the edges that the model has learned from, if its graph is two-sided."""
        return UserItems.of_corpus(corpus)

    def save(self, actors: Actors, folder: Location) -> Drift | None:
        """Writes what a later refresh needs, and returns the drift. A fresh run has neither."""
        return None


@dataclass(frozen=True)
class Start:
    """A fresh run, whose vocabulary is its input's."""

    continues = False  # whether the run continues an earlier model

    @property
    def identity(self) -> dict[str, Any]:
        """What tells one old model from another, for the run's spec."""
        return {}

    @property
    def ranking(self) -> Ranking | None:
        """The ranking of recommendations that the run inherits."""
        return None

    def seen_before(self, model: ModelOptions) -> SeenSessions | None:
        """Returns the sessions that earlier runs trained on, or None if no record is kept."""
        return SeenSessions.before_any(model)

    def corpus(self, preparer: Preparer, source: Source) -> Corpus:
        return preparer.prepare(source)

    def holdout(self, corpus: Corpus, model: ModelOptions, progress: Progress) -> Holdout:
        return Holdout.of(corpus, model)

    def rows(self, corpus: Corpus, features: FeatureTable, progress: Progress) -> StartingRows:
        return StartingRows(features)
