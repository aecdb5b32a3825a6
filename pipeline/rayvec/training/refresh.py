"""--init-from: continuing a model on new data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.cluster.actors import Crew
from rayvec.config import Config, flag, make_config
from rayvec.corpus.extend import extend
from rayvec.corpus.options import tokenizer_name
from rayvec.corpus.prepare import Preparer
from rayvec.readers.sources import Source
from rayvec.store.prepared import Corpus
from rayvec.store.written import among
from rayvec.vectors.loading import open_model
from rayvec.vectors.search import unit
from rayvec.vectors.stored import Stored
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import INPUT, OUTPUT, TABLES, Array
from rayvec_workers.shard import read_ids, write_ids
from rayvec_workers.storage.location import Location

_FIXED = ("dim", "architecture", "loss", "tokenizer", "lowercase")
_DEFAULTS = ("min_count",)


@dataclass(frozen=True)
class Refresh:
    old: Stored
    config: Config  # with what the old model lends
    identity: str

    @classmethod
    def of(cls, config: Config, source: Source | Corpus, ours: Sequence[Location]) -> Refresh:
        """`ours` is what the run may replace."""
        path = Location.of(config.init_from or "")
        if config.output and path.is_same(Location.of(config.output)):
            raise RayvecError(
                "--init-from and --output name the same folder. Choose a new --output."
            )
        old, given, is_ours = open_model(path), config.given(), among(ours)
        if any(is_ours(file.real) for file in old.files):
            raise RayvecError(
                f"--init-from {path} is part of the run in --output. Choose a new --output."
            )
        settings = {**old.settings, "dim": old.dim}
        if "hs" in (settings.get("loss"), given.get("loss")):
            raise RayvecError(
                "--init-from does not work with hierarchical softmax: new counts give another "
                "Huffman tree, and the old output weights belong to the nodes of the old one. "
                "Train afresh; or export the vectors, and continue from that file with --loss ns."
            )
        if config.phrases not in (0, settings.get("phrases")):
            raise RayvecError(
                "--init-from uses the old model's phrases and learns none. Drop --phrases."
            )
        lent = {name: settings[name] for name in (*_FIXED, *_DEFAULTS) if name in settings}
        if isinstance(source, Corpus) and "min_count" in lent:  # its rarer tokens are gone
            lent["min_count"] = max(lent["min_count"], source.options["min_count"])
        if lent.get("tokenizer", "").startswith("python:"):
            if not callable(config.tokenizer):
                raise RayvecError(
                    f"{path} was trained with your own tokenizer ({lent['tokenizer']}). "
                    "Pass it again, as rayvec.train(..., tokenizer=...)."
                )
            del lent["tokenizer"]
        for name in _FIXED:
            value = tokenizer_name(config.tokenizer) if name == "tokenizer" else given.get(name)
            if name in given and lent.get(name, value) != value:
                raise RayvecError(
                    f"{path} has {flag(name)} {shown(lent[name])}, not {shown(value)}. "
                    "Leave the option out: --init-from lends it."
                )
        return cls(old, make_config(lent | given), old.identity)

    @property
    def old_counts(self) -> Array:
        """After the decay."""
        counts = self.old.counts
        if counts is None:  # a word2vec file has none: each token starts as just worth keeping
            counts = np.full(len(self.old.tokens), self.config.min_count)
        return np.floor(np.maximum(counts, 1) * self.config.count_decay).astype(np.int64)

    def prepare(self, preparer: Preparer, source: Source | Corpus) -> Corpus:
        return extend(
            preparer,
            source,
            pa.table({"token": self.old.tokens, "count": self.old_counts}),
            self.old.phrases(),
            self.config.count_decay < 1,
        )

    def inherited(self, corpus: Corpus) -> Inherited:
        tokens = corpus.tokens()
        found = pc.index_in(self.old.tokens.cast(tokens.type), value_set=tokens)
        ids, shares = found.fill_null(-1).to_numpy(), np.zeros(corpus.words, np.float32)
        shares[ids[ids >= 0]] = self.old_counts[ids >= 0] / corpus.counts[ids[ids >= 0]].clip(1)
        return Inherited(self.old, ids, shares)


@dataclass(frozen=True)
class Inherited:
    """The old model's rows in the new one. They pass through the driver a block at a time."""

    old: Stored
    ids: Array  # each old row's new id, or −1 if it has retired
    shares: Array  # for each new id, how much of its count is old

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

    def write_rows(self, crew: Crew) -> None:
        for table in TABLES[: len(self.old.tables)]:
            for ids, values in self._blocks(table):
                write_ids(crew.shard_group, table, ids, values)

    def blend(self, crew: Crew) -> None:
        """Training on the new data alone forgets the old. So each row ends as the mean of its old
        and its trained value, weighted by the counts behind them."""
        for table in TABLES[: len(self.old.tables)]:
            for ids, old in self._blocks(table):
                new = read_ids(crew.shard_group, table, ids, self.old.dim)
                blended = old + (1 - self.shares[ids, None]) * (new - old)
                write_ids(crew.shard_group, table, ids, blended)

    def drift(self, crew: Crew) -> dict[str, Any]:
        """Drift is one minus the cosine between a kept token's old and new vector."""
        cosines = [
            (unit(old) * unit(read_ids(crew.shard_group, INPUT, ids, self.old.dim))).sum(axis=1)
            for ids, old in self._blocks(INPUT)
        ]
        drift = np.maximum(0.0, 1 - np.concatenate(cosines).astype(np.float64)).round(6)
        tokens = self.old.tokens.filter(pa.array(self.ids >= 0))
        most = np.argsort(-drift, kind="stable")[:20]
        return {
            "tokens_kept": len(drift),
            "tokens_added": len(self.shares) - len(drift),
            "tokens_retired": len(self.ids) - len(drift),
            "mean_drift": float(drift.mean()) if len(drift) else 0.0,
            "median_drift": float(np.median(drift)) if len(drift) else 0.0,
            "most_drifted": [
                {"token": tokens[at].as_py(), "drift": float(drift[at])} for at in most.tolist()
            ],
        }
