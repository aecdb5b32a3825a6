"""An old model's rows in the new one. They pass through the driver a block at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from rayvec.cluster.actors import Actors
from rayvec.corpus.features import FeatureTable
from rayvec.options import ModelOptions
from rayvec.progress import counted
from rayvec.report.record import Drift, TokenDrift
from rayvec.store.specs import RunSpec
from rayvec.store.token_columns import positions
from rayvec.training.tables import Tables
from rayvec.vectors.search import unit
from rayvec.vectors.stored import ChosenRows, Rows, ScratchRows, Stored
from rayvec_workers.records import INPUT, OUTPUT, TABLES, Array, Features, Model
from rayvec_workers.rows import blocks


@dataclass(frozen=True)
class Inherited:
    old: Stored
    ids: Array  # each old word's new id, or −1 if it has retired
    shares: Array  # for each new id, the weight of its old value in the blend
    counts: Array
    remainders: Array  # what rounding took off each count, which the next refresh adds back
    features: FeatureTable  # the new model's

    def summary(self, spec: RunSpec) -> str:
        """What is taken over: tokens, and the training settings that are not the usual ones."""
        kept, usual = int((self.ids >= 0).sum()), vars(ModelOptions())
        usual["lr"], usual["min_lr"] = replace(spec.model, lr=None, min_lr=None).rates
        settings = [
            f"{name} {value}"
            for name, value in vars(spec.model).items()
            if name in spec.defaulted and value != usual[name]
        ]
        return (
            f"continuing {self.old.path}: {counted(kept, 'token')} kept, "
            f"{len(self.shares) - kept:,} added, {len(self.ids) - kept:,} retired"
            + (f"; with its {', '.join(settings)}" if settings else "")
        )

    def frozen(self, model: Model) -> tuple[Array, Array]:
        masks = [np.zeros(model.rows(table), bool) for table in TABLES]
        for table in TABLES[: len(self.old.tables)]:
            for ids in (self.ids, *(ids for ids, _ in self._feature_rows(table))):
                masks[table][ids[ids >= 0]] = True
        return masks[INPUT], masks[OUTPUT]

    def _feature_rows(self, table: int) -> Iterator[tuple[Array, Rows]]:
        """The old model's rows of features, and each one's new id or −1."""
        new = self.features
        if len(new.attributes) and (held := self.old.attributes()) and held.tables[table:]:
            places = positions(held.names, new.attributes)
            yield np.where(places < 0, -1, places + new.words), held.tables[table]
        if table == INPUT and new.buckets is not None and (grams := self.old.subwords()):
            places = positions(
                pa.array(grams.buckets, pa.int64()), pa.array(new.buckets, pa.int64())
            )
            yield np.where(places < 0, -1, places + new.first_bucket), grams.rows

    @property
    def new_attributes(self) -> Array:
        """For each attribute, whether the old model lacked it."""
        held, names = self.old.attributes(), self.features.attributes
        return positions(names, held.names) < 0 if held else np.ones(len(names), bool)

    def _blocks(self, table: int) -> Iterator[tuple[Array, Array]]:
        return _kept(self.ids, self.old.tables[table])

    def _feature_blocks(self, table: int) -> Iterator[tuple[Array, Array]]:
        return (block for its in self._feature_rows(table) for block in _kept(*its))

    def write_rows(self, actors: Actors) -> None:
        """Each old word starts at its old vector, whatever features it had and now has."""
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
            own = features.taken(np.arange(part.start, part.stop))
            np.add.at(counts, own.rows, self.counts[part].repeat(own.sizes))
            np.add.at(
                old_counts, own.rows, (self.counts[part] * self.shares[part]).repeat(own.sizes)
            )
        for ids, old in self._feature_blocks(table):
            new_share = (1 - old_counts[ids] / counts[ids])[:, None].astype(np.float32)
            shards.write(table, ids, old + new_share * (shards.read(table, ids) - old))
        for ids, vectors in _kept(np.arange(words), trained):
            tables.write(table, ids, vectors)

    def drift(self, actors: Actors) -> Drift:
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


def _kept(ids: Array, rows: Rows) -> Iterator[tuple[Array, Array]]:
    """Blocks of the rows that have a new id, with those ids."""
    start = 0
    for values in rows.blocks():
        own = ids[start : (start := start + len(values))]
        yield own[own >= 0], values[: len(own)][own >= 0]
