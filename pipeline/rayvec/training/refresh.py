"""--init-from: continuing a model on new data."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from rayvec.config import make_config
from rayvec.corpus.extend import extend
from rayvec.corpus.features import FeatureTable
from rayvec.corpus.holdout import NO_HOLDOUT, Holdout
from rayvec.corpus.prepare import Preparer
from rayvec.corpus.seen import SeenSessions
from rayvec.options import FEATURE_OPTIONS, READING_RULES, Config, flag
from rayvec.progress import Progress
from rayvec.readers.sources import Source
from rayvec.store import runs
from rayvec.store.prepared import Corpus
from rayvec.store.ranking import Ranking
from rayvec.store.token_columns import positions
from rayvec.store.written import among
from rayvec.tokenizer_names import tokenizer_name
from rayvec.training.inherited import Inherited
from rayvec.vectors.loading import open_model
from rayvec.vectors.stored import Stored
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location

_FIXED = ("dim", "architecture", "loss", "tokenizer", "lowercase")
_MEANING = ("context", "ns_exponent", "is_unordered")  # of the tables, to a ranking
# Sessions change from day to day, and a day's changes to the two tables only fit each other if
# both keep a fair part of them. So an old value weighs at most this much in the blend.
_MOST_OLD_FOR_SESSIONS = 0.5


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
        if (held := old.subwords()) and given.get("subwords", True):
            lent |= held.subwords.options
        if isinstance(source, Corpus) and "min_count" in lent:  # its rarer tokens are gone
            lent["min_count"] = max(lent["min_count"], source.options.min_count)
        if trained.lacks_tokenizer:
            if not callable(config.input.tokenizer):
                raise RayvecError(
                    f"{path} was trained with your own tokenizer ({trained.tokenizer}). "
                    "Pass it again, as rayvec.train(..., tokenizer=...)."
                )
            del lent["tokenizer"]
        for name in (*_FIXED, "subwords", "buckets"):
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
        if not (table := kept.get("attributes")):
            kept = {name: it for name, it in kept.items() if name not in FEATURE_OPTIONS}
        elif not Location.of(table).exists():
            raise RayvecError(
                f"{path} was trained with the attributes in {table}, which is gone. "
                "Give today's table with --attributes."
            )
        if "min_lr" in kept and "lr" in given:
            kept["min_lr"] = min(kept["min_lr"], config.model.rates[0])
        if "epochs" in kept and old.spec and "epochs" in (old.spec.from_data or ()):
            kept["epochs"] = "auto"
        if given.get("window") == "all" and "context" in kept:
            kept["context"] = "both"
        prepared = source.options if isinstance(source, Corpus) else None
        config = make_config({**lent, **kept, **given}, prepared=prepared)
        input = replace(config.input, **{name: getattr(trained, name) for name in READING_RULES})
        return cls(old, replace(config, input=input), old.identity, list(kept))

    @property
    def ranking(self) -> Ranking | None:
        """The old model's, which holds for as long as the tables mean what they did."""
        old, new = self.old.spec and self.old.spec.model, self.config.model
        is_alike = old and all(getattr(old, it) == getattr(new, it) for it in _MEANING)
        ranking = self.old.ranking() if is_alike else None
        return ranking and replace(ranking, listed=None)

    @functools.cached_property
    def seen(self) -> SeenSessions | None:
        """The sessions that the old model and its ancestors were trained on, if it says."""
        stored = None if self.config.model.is_unordered else self.old.extra(runs.SEEN)
        return None if stored is None else SeenSessions(np.frombuffer(stored, "<u8"))

    def holdout(self, corpus: Corpus, progress: Progress) -> Holdout:
        """Only of sessions that are known to be new: the old model would remember the others."""
        count = self.config.model.holdout
        seen = None if corpus.account.lacks_many_tokens else self.seen
        holdout = Holdout.of(corpus, count, seen=seen) if seen else NO_HOLDOUT
        if count and not len(holdout):
            progress.note(
                "No session is surely new to the old model, so none is held out, and the ranking "
                "stays. To score this run, give `rayvec eval` some later sessions."
            )
        return holdout

    @functools.cached_property
    def _decayed(self) -> Array:
        """The old model's counts after --count-decay, with the fractions of earlier decays."""
        counts = self.old.counts
        if counts is None:  # a word2vec file has none: each token starts as just worth keeping
            counts = np.full(len(self.old.tokens), self.config.input.min_count)
        stored = self.old.extra(runs.REMAINDERS)
        remainders = 0.0 if stored is None else np.frombuffer(stored, "<f4")
        counts = np.maximum(counts[: self.old.words], 1).astype(np.float64) + remainders
        return counts * self.config.refresh.count_decay

    @functools.cached_property
    def old_counts(self) -> Array:
        """The decayed counts, to the nearest whole number."""
        return np.floor(self._decayed + 0.5).astype(np.int64)

    def prepare(self, preparer: Preparer, source: Source | Corpus) -> Corpus:
        old = pa.table({"token": self.old.tokens[: self.old.words], "count": self.old_counts})
        retire = self.config.refresh.count_decay < 1
        corpus = extend(preparer, source, old, self.old.phrases(), retire)
        if corpus.options.keeps_decimals and not self.config.input.keeps_decimals and self.old.spec:
            raise RayvecError(
                f"The input has ids such as 38.0 beside others such as 39, and {self.old.path} "
                "took 38.0 for 38. Write all of a column's ids in one way, or train afresh."
            )
        return corpus

    def inherited(self, corpus: Corpus, features: FeatureTable) -> Inherited:
        ids = positions(self.old.tokens[: self.old.words], corpus.tokens())
        (shares, remainders), kept = np.zeros((2, corpus.words), np.float32), ids >= 0
        shares[ids[kept]] = self.old_counts[kept] / corpus.counts[ids[kept]].clip(1)
        remainders[ids[kept]] = (self._decayed - self.old_counts)[kept]
        if self.config.model.is_for_sessions:
            shares *= _MOST_OLD_FOR_SESSIONS
        return Inherited(self.old, ids, shares, corpus.counts, remainders, features)
