"""An old model's rows in the new one. They pass through the driver a block at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.cluster.actors import Actors
from rayvec.corpus.user_items import UserItems
from rayvec.model.features import FeatureTable
from rayvec.model.rows import ChosenRows, Rows, ScratchRows
from rayvec.model.search import unit
from rayvec.model.trained import TrainedModel
from rayvec.report.record import Drift, TokenDrift
from rayvec.store.prepared import Corpus
from rayvec.store.runs import REMAINDERS
from rayvec.store.token_columns import positions
from rayvec.training.attributes import fit_attributes
from rayvec.training.start import StartingRows
from rayvec.training.tables import Tables
from rayvec_workers.errors import warn
from rayvec_workers.records import INPUT, TABLES, Array, Features, Model, Vocabulary
from rayvec_workers.rows import blocks
from rayvec_workers.storage.location import Location


@dataclass(frozen=True)
class Inherited(StartingRows):
    """The starting rows of a refresh, which it blends with the trained ones at its end."""

    old: TrainedModel
    old_attributes: pa.Array  # their names
    attribute_rows: Sequence[Rows]  # the old ones, by table
    ids: Array  # each old word's new id, or −1 if it has retired
    shares: Array  # for each new id, the weight of its old value in the blend
    counts: Array
    remainders: Array  # what rounding took off each count, which the next refresh adds back
    freezes: bool

    def vocabulary(self, counts: Array, model: Model) -> tuple[Vocabulary, FeatureTable]:
        if not self.freezes:
            return super().vocabulary(counts, model)
        inputs, outputs = frozen = [np.zeros(model.rows(table), bool) for table in TABLES]
        for table in TABLES[: len(self.old.tables)]:
            for ids in (self.ids, *(ids for ids, _ in self._feature_rows(table))):
                frozen[table][ids[ids >= 0]] = True
        # Old words do without their features, so that their vectors stay as they are, to the bit.
        cut = self.features.without(self.ids[self.ids >= 0])
        return Vocabulary(counts, (inputs, outputs), cut.of_tokens, len(cut.attributes)), cut

    def last_step(self, actors: Actors) -> None:
        """Blends old and new, and does not balance, as the vectors must stay comparable with the
        old."""
        if not self.freezes:
            self.blend(actors)
        is_new = positions(self.features.attributes, self.old_attributes) < 0
        fit_attributes(actors, self.features, is_new)

    def edges(self, corpus: Corpus) -> UserItems | None:
        """Adds the new edges to the old, without which old users would pass for items."""
        new = super().edges(corpus)
        if not self.old.edges:
            return _by_prefix(new, corpus.tokens()) if new and corpus.options.bipartite else None
        old = UserItems.of(self.old.edges.renumbered(self.ids))
        if not corpus.account.graph or not old:
            return old or new
        if new:
            pairs = new.turned() if new.is_opposite_to(old) else [new.pairs]
            if edges := UserItems.of([old.pairs, *pairs]):
                return edges
        warn(
            "With the new edges a node is both a user and an item, so the graph is two-sided no "
            "more. `recommend` will offer users too, and items that a user has."
        )
        return None

    def save(self, actors: Actors, folder: Location) -> Drift:
        if self.remainders.any():
            (folder / REMAINDERS).write(self.remainders.astype("<f4").data)
        return self._drift(actors)

    def _feature_rows(self, table: int) -> Iterator[tuple[Array, Rows]]:
        """Yields the old model's rows of features, and each one's new id or −1."""
        new = self.features
        if len(new.attributes) and self.attribute_rows[table:]:
            found = positions(self.old_attributes, new.attributes)
            yield np.where(found < 0, -1, found + new.words), self.attribute_rows[table]
        if table == INPUT and new.buckets is not None and (grams := self.old.subwords):
            found = positions(
                pa.array(grams.buckets, pa.int64()), pa.array(new.buckets, pa.int64())
            )
            yield np.where(found < 0, -1, found + new.first_bucket), grams.rows

    def _blocks(self, table: int) -> Iterator[tuple[Array, Array]]:
        return _kept(self.ids, self.old.tables[table])

    def _feature_blocks(self, table: int) -> Iterator[tuple[Array, Array]]:
        return (block for pair in self._feature_rows(table) for block in _kept(*pair))

    def write(self, actors: Actors) -> None:
        """Starts each old word at its old vector, whatever features it had and now has."""
        for table in TABLES[: len(self.old.tables)]:
            for ids, values in self._feature_blocks(table):
                actors.client.write(table, ids, values)
            for ids, values in self._blocks(table):
                Tables.of(actors).write(table, ids, values)

    def blend(self, actors: Actors) -> None:
        """Ends each vector as the mean of its old and its trained value, weighted by the counts
        behind them. Training on the new data alone would forget the old."""
        tables = Tables.of(actors)
        for table in TABLES[: len(self.old.tables)]:
            if features := self.features.of_tokens[table]:
                self._blend_features(tables, table, features)
            for ids, old in self._blocks(table):
                new = tables.vectors(table).take(ids)
                tables.write(table, ids, old + (1 - self.shares[ids, None]) * (new - old))

    def _blend_features(self, tables: Tables, table: int, features: Features) -> None:
        """Blends them by their words' counts. The words' own rows make up for the change."""
        words, shards = self.features.words, tables.shards
        trained = ScratchRows.of(ChosenRows(tables.vectors(table), np.arange(words)))
        old_counts, counts = np.zeros((2, shards.model.rows(table)))
        for part in blocks(words, 64):
            of_words = features.taken(np.arange(part.start, part.stop))
            np.add.at(counts, of_words.rows, self.counts[part].repeat(of_words.sizes))
            np.add.at(
                old_counts,
                of_words.rows,
                (self.counts[part] * self.shares[part]).repeat(of_words.sizes),
            )
        for ids, old in self._feature_blocks(table):
            new_share = (1 - old_counts[ids] / counts[ids])[:, None].astype(np.float32)
            shards.write(table, ids, old + new_share * (shards.read(table, ids) - old))
        for ids, vectors in _kept(np.arange(words), trained):
            tables.write(table, ids, vectors)

    def _drift(self, actors: Actors) -> Drift:
        """Measures drift: one minus the cosine between a kept token's old and new vector."""
        cosines = [
            (unit(old) * unit(Tables.of(actors).vectors(INPUT).take(ids))).sum(axis=1)
            for ids, old in self._blocks(INPUT)
        ]
        drift = np.maximum(0.0, 1 - np.concatenate(cosines).astype(np.float64)).round(6)
        tokens, kept = self.old.tokens, np.flatnonzero(self.ids >= 0)
        most = np.argsort(-drift, kind="stable")[:20]
        return Drift(
            tokens_kept=len(drift),
            tokens_added=len(self.shares) - len(drift),
            tokens_retired=len(self.ids) - len(drift),
            mean_drift=drift.mean() if len(drift) else 0.0,
            median_drift=float(np.median(drift)) if len(drift) else 0.0,
            most_drifted=[
                TokenDrift(token=tokens[kept[at]].as_py(), drift=drift[at]) for at in most
            ],
        )


def _by_prefix(new: UserItems, tokens: pa.Array) -> UserItems | None:
    """For an old model without edges: under --bipartite, its users are known by their names."""
    prefix = str(tokens[new.users[0]]).partition(":")[0] + ":"
    users = np.flatnonzero(pc.starts_with(tokens, prefix))
    return UserItems.of([new.pairs, UserItems.without_items(users)])


def _kept(ids: Array, rows: Rows) -> Iterator[tuple[Array, Array]]:
    """Blocks of the rows that have a new id, with those ids."""
    start = 0
    for values in rows.blocks():
        new_ids = ids[start : (start := start + len(values))]
        yield new_ids[new_ids >= 0], values[: len(new_ids)][new_ids >= 0]
