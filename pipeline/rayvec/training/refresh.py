"""--init-from: what an old model lends to a run, and how its vocabulary and rows carry over."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from rayvec.corpus.extend import extend
from rayvec.corpus.holdout import NO_HOLDOUT, Holdout
from rayvec.corpus.prepare import Preparer
from rayvec.corpus.seen import SeenSessions
from rayvec.input.later import lent_reading, naming_what_is_lent
from rayvec.input.sources import Source
from rayvec.model.features import FeatureTable
from rayvec.model.formats.parquet import ParquetRows, read_parquet
from rayvec.model.loading import open_model
from rayvec.model.rows import Rows
from rayvec.model.trained import TrainedModel
from rayvec.options.given import Given
from rayvec.options.groups import READING_RULES
from rayvec.options.sections import Config, InputOptions, ModelOptions, flag
from rayvec.options.tokenizer_names import tokenizer_name
from rayvec.progress import Progress, counted
from rayvec.store import runs
from rayvec.store.prepared import Corpus
from rayvec.store.ranking import Ranking
from rayvec.store.runs import Run
from rayvec.store.specs import RunSpec
from rayvec.store.token_columns import TEXT, positions
from rayvec.store.written import among
from rayvec.training.inherited import Inherited
from rayvec.training.start import Start
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location

_FIXED = ("dim", "architecture", "loss", "tokenizer", "lowercase")
_MEANING = ("context", "ns_exponent", "is_unordered", "repeats")  # of the tables, to a ranking
# Sessions change from day to day, and a day's changes to the two tables only fit each other if
# both keep a fair part of them. So an old value weighs at most this much in the blend.
_MOST_OLD_FOR_SESSIONS = 0.5


def open_old_model(given: Given, ours: Sequence[Location]) -> TrainedModel:
    """Opens the model of --init-from, which must not be among `ours`: those may be replaced."""
    path, output = Location.of(given.values["init_from"]), given.values.get("output")
    if output and path.is_same(Location.of(output)):
        raise RayvecError("--init-from and --output name the same folder. Choose a new --output.")
    if (path / runs.WORK).is_folder():
        Run.open(path)  # it refuses a run that is not finished
    old, is_ours = open_model(path), among(ours)
    if any(is_ours(file.real) for file in old.files):
        raise RayvecError(
            f"--init-from {path} is part of the run in --output. Choose a new --output."
        )
    return old


def lent_options(old: TrainedModel, given: Given, source: Source) -> dict[str, Any]:
    """Returns the options that a refresh takes from the old model, unless others are given."""
    asked, spec, lent = given.values, old.spec, dict[str, Any](dim=old.dim)
    if spec:
        lent |= vars(spec.model) | lent_reading(spec, source, given)
        lent["epochs"] = _lent_epochs(spec)
        if "attributes" in asked:  # today's table may have other columns
            del lent["attribute_key"]
        if asked.get("lr"):
            lent["min_lr"] = min(lent["min_lr"], asked["lr"])
        if asked.get("window") == "all":
            lent["context"] = "both"
    if old.subwords:
        lent |= old.subwords.subwords.options
    if spec and source.corpus:  # it was read already, and its rarer tokens are gone
        read = source.corpus.options
        lent = {
            k: v for k, v in lent.items() if k not in vars(read) or k in (*_FIXED, *READING_RULES)
        }
        lent["min_count"] = max(spec.input.min_count, read.min_count)
        lent["max_vocab"] = min(filter(None, (spec.input.max_vocab, read.max_vocab)), default=None)
    _check_against(old, lent, asked)
    return lent


def _lent_epochs(spec: RunSpec) -> int | str:
    """A run of --epochs 0 passes on what its own old model would have lent."""
    if not spec.model.epochs:
        return spec.source.get("epochs", ModelOptions().epochs)
    return "auto" if spec.origins.get("epochs") == "data" else spec.model.epochs


def _check_against(old: TrainedModel, lent: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    if "hs" in (lent.get("loss"), asked.get("loss")):
        raise RayvecError(
            "--init-from does not work with hierarchical softmax: new counts give another "
            "Huffman tree, and the old output weights belong to the nodes of the old one. "
            "Train afresh; or export the vectors, and continue from that file with --loss ns."
        )
    if asked.get("epochs") == 0 and not old.tables[1:]:
        raise RayvecError(
            f"{old.path} holds the input vectors only, and --epochs 0 would leave the output "
            "vectors untrained. Give --init-from the run's folder, or an export made with --whole."
        )
    if asked.get("epochs") == 0 and asked.get("subwords") and not old.subwords:
        raise RayvecError("New subwords must be trained. Drop --subwords, or --epochs 0.")
    if asked.get("phrases", 0) not in (0, old.input_options.phrases):
        raise RayvecError(
            "--init-from uses the old model's phrases and learns none. Drop --phrases."
        )
    fixed = [*_FIXED, *["subwords", "buckets"] * bool(old.subwords and asked.get("subwords", True))]
    if old.input_options.lacks_tokenizer:
        if not callable(asked.get("tokenizer")):
            raise RayvecError(
                f"{old.path} was trained with your own tokenizer ({lent['tokenizer']}). "
                "Pass it again, as rayvec.train(..., tokenizer=...)."
            )
        fixed.remove("tokenizer")
    for name in filter(asked.__contains__, fixed):
        value = tokenizer_name(asked[name]) if name == "tokenizer" else asked[name]
        if lent.get(name, value) != value:
            raise RayvecError(
                f"{old.path} has {flag(name)} {shown(lent[name])}, not {shown(value)}. "
                "Leave the option out: --init-from lends it."
            )
    table = None if "attributes" in asked else lent.get("attributes")
    if table and not Location.of(table).exists():
        raise RayvecError(
            f"{old.path} was trained with the attributes in {table}, which is gone. "
            "Give today's table with --attributes."
        )


@dataclass(frozen=True)
class Refresh(Start):
    """A run that starts from an old model, and whose vocabulary includes that model's."""

    old: TrainedModel
    run: Run | None  # the old model's, unless that is one file
    config: Config

    continues = True

    @classmethod
    def of(cls, old: TrainedModel, config: Config) -> Refresh:
        path = Location.of(str(old.path))
        return cls(old, Run.open(path) if old.run and path.is_folder() else None, config)

    @property
    def identity(self) -> dict[str, Any]:
        entries = () if self.run else filter(None, (file.entry() for file in self.old.files))
        of_files = " ".join(f"{entry.size} {entry.modified_ns}" for entry in entries)
        identity: dict[str, Any] = {"model": self.run.id if self.run else of_files}
        if (spec := self.old.spec) and not self.config.model.epochs:  # what the next refresh needs
            raw = spec.raw_source
            identity |= {key: raw[key] for key in raw.keys() & {"files", "first_files"}}
            identity["epochs"] = _lent_epochs(spec)
        return identity

    @property
    def ranking(self) -> Ranking | None:
        """The old model's, which holds for as long as the tables mean what they did."""
        if not (self.old.run and (ranking := self.old.run.ranking())):
            return None
        old, new = self.old.run.spec.model, self.config.model
        is_alike = all(getattr(old, name) == getattr(new, name) for name in _MEANING)
        return replace(ranking, listed=None) if is_alike else None

    def _stored(self, name: str, dtype: str) -> Array | None:
        file = self.run.extra(name) if self.run else None
        return np.frombuffer(file.read(), dtype) if file else None

    def seen_before(self, model: ModelOptions) -> SeenSessions | None:
        prints = None if model.is_unordered else self._stored(runs.SEEN, "<u8")
        return None if prints is None else SeenSessions(prints)

    def holdout(self, corpus: Corpus, model: ModelOptions, progress: Progress) -> Holdout:
        """Holds out only sessions that are known to be new: the old model remembers the others."""
        seen = None if corpus.account.lacks_many_tokens else self.seen_before(model)
        holdout = Holdout.of(corpus, model, seen) if seen else NO_HOLDOUT
        if model.holdout and model.epochs and not len(holdout):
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
        counts = np.maximum(counts[: self.old.words], 1).astype(np.float64)
        if (remainders := self._stored(runs.REMAINDERS, "<f4")) is not None:
            counts += remainders
        return counts * self.config.refresh.count_decay

    @functools.cached_property
    def _old_counts(self) -> Array:
        """The decayed counts, to the nearest whole number."""
        return np.floor(self._decayed + 0.5).astype(np.int64)

    def corpus(self, preparer: Preparer, source: Source) -> Corpus:
        old = pa.table({"token": self.old.tokens[: self.old.words], "count": self._old_counts})
        retire = self.config.refresh.count_decay < 1
        with naming_what_is_lent(self.config):
            corpus = extend(preparer, source, old, self.old.phrases(), retire)
        if corpus.options.keeps_decimals and not self.config.input.keeps_decimals and self.old.run:
            raise RayvecError(
                f"The input has ids such as 38.0 beside others such as 39, and {self.old.path} "
                "took 38.0 for 38. Write all of a column's ids in one way, or train afresh."
            )
        return corpus

    def rows(self, corpus: Corpus, features: FeatureTable, progress: Progress) -> Inherited:
        ids = positions(self.old.tokens[: self.old.words], corpus.tokens())
        (shares, remainders), kept = np.zeros((2, corpus.words), np.float32), ids >= 0
        shares[ids[kept]] = self._old_counts[kept] / corpus.counts[ids[kept]].clip(1)
        remainders[ids[kept]] = (self._decayed - self._old_counts)[kept]
        if self.config.model.is_for_sessions:
            shares *= _MOST_OLD_FOR_SESSIONS
        progress.note(
            f"continuing {self.old.path}: {counted(int(kept.sum()), 'token')} kept, "
            f"{corpus.words - kept.sum():,} added, {(~kept).sum():,} retired"
            f"{self._unusual_settings()}"
        )
        old, freezes = (self.old, *self._attributes()), self.config.refresh.freeze
        return Inherited(features, *old, ids, shares, corpus.counts, remainders, freezes)

    def _attributes(self) -> tuple[pa.Array, Sequence[Rows]]:
        """Returns the names of the old model's attributes, and their rows by table."""
        if not (self.run and self.run.spec.model.attributes):
            return pa.nulls(0, TEXT), []
        self.run.check_unchanged()
        held = read_parquet(self.run.folder, self.run.files(runs.ATTRIBUTES), self.old.dim)
        outputs = ParquetRows(self.run.files(runs.OUTPUT_ATTRIBUTES), self.old.dim)
        return held.tokens, [*held.tables, outputs]

    def _unusual_settings(self) -> str:
        """Lists what the old model has lent that a fresh run would not have."""
        config, usual = self.config, vars(ModelOptions()) | vars(InputOptions())
        usual["lr"], usual["min_lr"] = replace(config.model, lr=None, min_lr=None).rates
        settings = [
            f"{name} {value}"
            for name, value in (vars(config.model) | vars(config.input)).items()
            if config.origins.get(name) == "old model"
            and name not in _FIXED
            and value != usual[name]
        ]
        return f"; with its {', '.join(settings)}" if settings else ""
