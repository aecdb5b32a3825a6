"""--init-from: continuing a model on new data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from rayvec.cluster.actors import Actors
from rayvec.config import make_config
from rayvec.corpus.extend import extend
from rayvec.corpus.prepare import Preparer
from rayvec.options import Config, ModelOptions, flag
from rayvec.progress import counted
from rayvec.readers.sources import Source
from rayvec.report.record import Drift, TokenDrift
from rayvec.store.prepared import Corpus
from rayvec.store.ranking import Ranking
from rayvec.store.specs import RunSpec
from rayvec.store.token_columns import positions
from rayvec.store.written import among
from rayvec.tokenizer_names import tokenizer_name
from rayvec.vectors.loading import open_model
from rayvec.vectors.search import unit
from rayvec.vectors.stored import Stored
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import INPUT, OUTPUT, TABLES, Array
from rayvec_workers.storage.location import Location

_FIXED = ("dim", "architecture", "loss", "tokenizer", "lowercase")


@dataclass(frozen=True)
class Refresh:
    old: Stored
    config: Config  # with what the old model lends
    identity: str
    kept: list[str]  # the training settings that were not given, and so are the old run's

    @classmethod
    def of(cls, config: Config, source: Source | Corpus, ours: Sequence[Location]) -> Refresh:
        """Checks the old model against the options. `ours` is what the run may replace."""
        path = Location.of(config.refresh.init_from or "")
        if config.run.output and path.is_same(Location.of(config.run.output)):
            raise RayvecError(
                "--init-from and --output name the same folder. Choose a new --output."
            )
        old, given, is_ours = open_model(path), config.given, among(ours)
        if any(is_ours(file.real) for file in old.files):
            raise RayvecError(
                f"--init-from {path} is part of the run in --output. Choose a new --output."
            )
        trained = old.input_options
        if "hs" in (old.spec and old.spec.model.loss, config.model.loss):
            raise RayvecError(
                "--init-from does not work with hierarchical softmax: new counts give another "
                "Huffman tree, and the old output weights belong to the nodes of the old one. "
                "Train afresh; or export the vectors, and continue from that file with --loss ns."
            )
        if config.input.phrases not in (0, trained.phrases):
            raise RayvecError(
                "--init-from uses the old model's phrases and learns none. Drop --phrases."
            )
        lent: dict[str, Any] = {"dim": old.dim}
        if old.spec:
            lent |= {name: old.spec.settings[name] for name in (*_FIXED, "min_count")}
        if isinstance(source, Corpus) and "min_count" in lent:  # its rarer tokens are gone
            lent["min_count"] = max(lent["min_count"], source.options.min_count)
        if trained.lacks_tokenizer:
            if not callable(config.input.tokenizer):
                raise RayvecError(
                    f"{path} was trained with your own tokenizer ({trained.tokenizer}). "
                    "Pass it again, as rayvec.train(..., tokenizer=...)."
                )
            del lent["tokenizer"]
        for name in _FIXED:
            value = (
                tokenizer_name(config.input.tokenizer) if name == "tokenizer" else given.get(name)
            )
            if name in given and lent.get(name, value) != value:
                raise RayvecError(
                    f"{path} has {flag(name)} {shown(lent[name])}, not {shown(value)}. "
                    "Leave the option out: --init-from lends it."
                )
        settings = vars(old.spec.model) if old.spec else {}
        kept = {name: value for name, value in settings.items() if name not in (*_FIXED, *given)}
        if "min_lr" in kept and "lr" in given:
            kept["min_lr"] = min(kept["min_lr"], config.model.rates[0])
        return cls(old, make_config({**lent, **kept, **given}), old.identity, list(kept))

    @property
    def ranking(self) -> Ranking | None:
        """The old model's, which holds for as long as the tables mean what they did."""
        old, new = self.old.spec and self.old.spec.model, self.config.model
        is_alike = old and (old.context, old.ns_exponent) == (new.context, new.ns_exponent)
        return self.old.ranking() if is_alike else None

    @property
    def old_counts(self) -> Array:
        """The old model's counts, after --count-decay."""
        counts = self.old.counts
        if counts is None:  # a word2vec file has none: each token starts as just worth keeping
            counts = np.full(len(self.old.tokens), self.config.input.min_count)
        return np.floor(np.maximum(counts, 1) * self.config.refresh.count_decay).astype(np.int64)

    def prepare(self, preparer: Preparer, source: Source | Corpus) -> Corpus:
        old = pa.table({"token": self.old.tokens, "count": self.old_counts})
        retire = self.config.refresh.count_decay < 1
        return extend(preparer, source, old, self.old.phrases(), retire)

    def inherited(self, corpus: Corpus) -> Inherited:
        ids = positions(self.old.tokens, corpus.tokens())
        shares = np.zeros(corpus.words, np.float32)
        shares[ids[ids >= 0]] = self.old_counts[ids >= 0] / corpus.counts[ids[ids >= 0]].clip(1)
        return Inherited(self.old, ids, shares)


@dataclass(frozen=True)
class Inherited:
    """The old model's rows in the new one. They pass through the driver a block at a time."""

    old: Stored
    ids: Array  # each old row's new id, or −1 if it has retired
    shares: Array  # for each new id, how much of its count is old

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

    def frozen(self) -> tuple[Array, Array]:
        masks = np.zeros((2, len(self.shares)), bool)
        masks[: len(self.old.tables), self.ids[self.ids >= 0]] = True
        return masks[INPUT], masks[OUTPUT]

    def _blocks(self, table: int) -> Iterator[tuple[Array, Array]]:
        start = 0
        for values in self.old.tables[table].blocks():
            ids = self.ids[start : start + len(values)]
            start += len(values)
            yield ids[ids >= 0], values[ids >= 0]

    def write_rows(self, actors: Actors) -> None:
        for table in TABLES[: len(self.old.tables)]:
            for ids, values in self._blocks(table):
                actors.client.write(table, ids, values)

    def blend(self, actors: Actors) -> None:
        """Ends each row as the mean of its old and its trained value, weighted by the counts
        behind them. Training on the new data alone would forget the old."""
        for table in TABLES[: len(self.old.tables)]:
            for ids, old in self._blocks(table):
                new = actors.client.read(table, ids)
                blended = old + (1 - self.shares[ids, None]) * (new - old)
                actors.client.write(table, ids, blended)

    def drift(self, actors: Actors) -> Drift:
        """Measures drift: one minus the cosine between a kept token's old and new vector."""
        cosines = [
            (unit(old) * unit(actors.client.read(INPUT, ids))).sum(axis=1)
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
