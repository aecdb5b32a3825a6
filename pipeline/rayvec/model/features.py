"""A vocabulary's features, and the rows that they have in the model.

The input table holds each word's own row, then a row for each attribute that some word has, then
one for each bucket that some word's n-grams fall into. Under negative sampling the output table has
the attributes too, so that an item which was never seen can be predicted.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.attributes.key import as_nodes, unmatched
from rayvec.input.attributes.table import Attributes
from rayvec.input.meaning.ids import without_zero_decimals
from rayvec.input.meaning.words import composed
from rayvec.model.composed import ComposedRows, SubwordRows
from rayvec.model.rows import ChosenRows, Rows
from rayvec.model.subwords import Subwords
from rayvec.model.trained import RunDetails, TrainedModel
from rayvec.options.sections import ModelOptions
from rayvec.progress import Progress, counted
from rayvec.store.account import FeatureAccount
from rayvec.store.specs import RunSpec
from rayvec.store.token_columns import TEXT, positions
from rayvec_workers.errors import RayvecError, shown, warn
from rayvec_workers.records import INPUT, OUTPUT, Array, Features
from rayvec_workers.storage.location import Location

_AT_ONCE = 2**18
_INTEGER = r"^(0|-?[1-9]\d{0,17})$"


@dataclass(frozen=True)
class FeatureTable:
    """The tokens of `of_tokens` are the vocabulary's, and then `listed`."""

    words: int
    listed: pa.Array  # tokens that are known by their attributes alone
    attributes: pa.Array
    subwords: Subwords | None = None
    buckets: Array | None = None  # those in use, in the order of their rows
    of_tokens: tuple[Features | None, Features | None] = (None, None)  # by table
    account: FeatureAccount | None = None

    @classmethod
    def none(cls, words: int) -> FeatureTable:
        return cls(words, pa.nulls(0, TEXT), pa.nulls(0, TEXT))

    @property
    def first_bucket(self) -> int:
        """Its row in the input table."""
        return self.words + len(self.attributes)

    @property
    def rows(self) -> tuple[int, int]:
        """How many each table has beyond the words' own."""
        buckets = 0 if self.buckets is None else len(self.buckets)
        return len(self.attributes) + buckets, len(self.attributes) * bool(self.of_tokens[OUTPUT])

    def vectors(self, table: int, rows: Rows) -> Rows:
        """Returns a row for each word and each listed token, from that table's trained rows."""
        features = self.of_tokens[table]
        return rows if features is None else ComposedRows(features, rows)

    def model(
        self,
        name: Location | str,
        rows: Sequence[Rows],
        words: pa.Array,
        counts: Array,
        spec: RunSpec,
    ) -> TrainedModel:
        """Returns the model that both tables' trained rows make."""
        subwords, listed = None, len(self.listed)
        if listed:
            words, counts = pa.concat_arrays([words, self.listed]), np.pad(counts, (0, listed))
        if self.subwords and (buckets := self.buckets) is not None:
            held = ChosenRows(rows[INPUT], np.arange(len(buckets)) + self.first_bucket)
            subwords = SubwordRows(self.subwords, lambda: (buckets, held))
        tables = [self.vectors(table, of_table) for table, of_table in enumerate(rows)]
        run = RunDetails(spec, nodes=tables.pop() if spec.model.loss == "hs" else None)
        return TrainedModel(name, words, counts, tables, (), listed, subwords, run)

    def start_scales(self, architecture: str) -> Array | None:
        """Returns by how much each word's own row starts larger, as it is only one part of a mean.

        From a vector that is too small, training takes most of a run to use all the dimensions.
        Skip-gram makes up for a word's n-grams by itself, and scores lower if they are counted.
        """
        if (features := self.of_tokens[INPUT]) is None:
            return None
        if architecture == "skipgram" and self.subwords:
            features = features.filtered((features.rows >= 0) & (features.rows < self.first_bucket))
        return features.sizes.astype(np.float32)

    def without(self, tokens: Array) -> FeatureTable:
        """Returns the same table, in which these tokens have no features but their own row."""

        def cut(features: Features | None) -> Features | None:
            if features is None:
                return None
            is_cut = np.zeros(len(features.sizes), bool)
            is_cut[tokens] = True
            kept = ~is_cut.repeat(features.sizes)
            kept[features.starts[: self.words]] = True
            return features.filtered(kept)

        return replace(self, of_tokens=(cut(self.of_tokens[INPUT]), cut(self.of_tokens[OUTPUT])))


def find_features(
    tokens: pa.Array, model: ModelOptions, attributes: Attributes | None
) -> FeatureTable:
    """Gives a row to each attribute and n-gram bucket that the vocabulary uses."""
    words, subwords, account = len(tokens), Subwords.of(model), FeatureAccount()
    table, parts = FeatureTable(words, tokens[:0], pa.nulls(0, TEXT), subwords), list[Features]()
    if attributes:
        listed, names, of_tokens = _matched(tokens, attributes, account)
        table = replace(table, listed=listed, attributes=names)
        parts.append(of_tokens._replace(rows=of_tokens.rows + np.int32(words)))
    starts = np.arange(words + len(table.listed) + 1).clip(max=words)  # a listed token has none
    parts.insert(0, Features(starts, np.arange(words, dtype=np.int32)))
    outputs = Features.joined(parts) if attributes and model.loss == "ns" else None
    if subwords:
        grams = subwords.buckets_of(pa.concat_arrays([tokens, table.listed]))
        used, grams = _by_first_use(grams, words, table.first_bucket, subwords.buckets)
        table = replace(table, buckets=used)
        parts.append(grams)
        account.buckets = len(used)
    if words + table.rows[INPUT] >= 2**31:
        raise RayvecError("With its features the model has over 2^31 rows. Lower --max-vocab.")
    return replace(table, of_tokens=(Features.joined(parts), outputs), account=account)


def _by_first_use(grams: Features, words: int, first: int, buckets: int) -> tuple[Array, Features]:
    """Returns the buckets that the words use, and the n-grams as their rows from `first` on.

    In this order the hot rows lie together, and so do a rare word's, which spares the caches.
    """
    row_of, used, end = np.zeros(buckets, np.int32), list[Array](), first
    for start in range(0, grams.starts[words], _AT_ONCE):
        buckets_here = grams.rows[start : min(start + _AT_ONCE, grams.starts[words])]
        used.append(pa.array(buckets_here[row_of[buckets_here] == 0]).unique().to_numpy())
        row_of[used[-1]] = 1 + np.arange(end, end := end + len(used[-1]))
    return np.concatenate([grams.rows[:0], *used]), grams._replace(rows=row_of[grams.rows] - 1)


def _matched(
    tokens: pa.Array, attributes: Attributes, account: FeatureAccount
) -> tuple[pa.Array, pa.Array, Features]:
    """Matches the table of attributes to the vocabulary. Returns the tokens that only the table
    has, the attributes that some word has, and the attributes of each word and each of those
    tokens."""
    if attributes.options.bipartite:
        nodes = as_nodes(attributes.tokens, attributes.column, tokens, attributes.path)
        attributes = replace(attributes, tokens=nodes)
    places = positions(tokens, attributes.tokens)
    if tokens.type == TEXT and (places < 0).any():  # the table's 38.0 was read as 38
        respelled = without_zero_decimals(composed(tokens))
        places = np.where(places < 0, positions(respelled, attributes.tokens), places)
    of_words = attributes.of_tokens.taken(places)
    if not len(of_words.rows):
        raise unmatched(attributes.path, attributes.column, attributes.tokens, tokens)
    used, is_other = np.unique(of_words.rows), np.ones(len(attributes.tokens), bool)
    is_other[places[places >= 0]] = False
    known = attributes.of_tokens.among(used, 0)
    known = known.filtered(known.rows >= 0)
    is_usable = known.sizes > 0
    if tokens.type != TEXT:
        fits = pc.match_substring_regex(attributes.tokens, _INTEGER)
        is_usable &= fits.to_numpy(zero_copy_only=False)
    others = np.flatnonzero(is_other & is_usable)
    account.attributes, account.tokens_listed_only = len(used), len(others)
    account.tokens_with_attributes = int(np.count_nonzero(of_words.sizes))
    account.tokens_without_vectors = int(np.count_nonzero(is_other & ~is_usable))
    listed = attributes.tokens.take(others).cast(tokens.type)
    return listed, attributes.names.take(used), known.taken(np.append(places, others))


def tell_of_features(
    table: FeatureTable, tokens: pa.Array, attributes: Attributes | None, progress: Progress
) -> None:
    """Says how many tokens have features, and warns of listed tokens that get no vector."""
    account, parts = table.account or FeatureAccount(), []
    if table.subwords:
        parts.append(f"subwords use {account.buckets:,} of {table.subwords.buckets:,} buckets")
    if attributes:
        parts.append(
            f"{account.tokens_with_attributes:,} of {counted(table.words, 'token')} have "
            f"attributes ({account.attributes:,} different ones, by the column "
            f"{shown(attributes.column)}), and "
            f"{account.tokens_listed_only:,} more get a vector from theirs alone"
        )
    progress.note("; ".join(parts))
    name = attributes.column if attributes else "1"  # a table without a header has only numbers
    if attributes and not name.isdecimal() and positions(pa.array([name], TEXT), tokens)[0] >= 0:
        warn(
            f"{attributes.path}: took the row of {shown(name)} for a header, though that is a "
            "token. "
            "If it is data, put a header above it."
        )
    if attributes and attributes.nameless:
        warn(
            f"{attributes.path} has rows without a token ({attributes.nameless:,}). They were "
            "skipped."
        )
    if attributes and (lacking := account.tokens_without_vectors):
        ids = "" if table.listed.type == TEXT else ", or are no integers as the input's tokens are"
        warn(
            f"{attributes.path} lists tokens that get no vector ({lacking:,}): they are not in the "
            f"vocabulary, and share no attribute with it{ids}."
        )
