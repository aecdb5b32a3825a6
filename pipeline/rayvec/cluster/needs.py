"""Estimates of what training needs: rows touched, memory and traffic."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields, replace

import numpy as np

from rayvec.corpus.driver_memory import token_copies, vocabulary_memory
from rayvec.model.features import FeatureTable
from rayvec.options.sections import Config, ModelOptions
from rayvec.store.pieces import PIECE_TOKENS, file_tokens
from rayvec.store.prepared import Corpus
from rayvec_workers.method.sampling import (
    draws_every_word,
    draws_per_token,
    equal_counts,
    keep_probability,
    noise_distribution,
)
from rayvec_workers.records import INPUT, OUTPUT, Array, Bits, Model, packed_bytes
from rayvec_workers.rows import blocks

# Private memory of a process before it holds any rows, roughly.
_TRAINER_BYTES, _SHARD_BYTES, _DRIVER_BYTES = 200e6, 160e6, 200e6
_RAY_DATA_BYTES, _TASK_BYTES, _TASK_BYTES_PER_TOKEN = 60e6, 200e6, 16  # of the stream
_GROWTH = 0.75  # distinct n-grams grow about as the vocabulary to this power
# The stream shuffles a set in each epoch, so a window of this reach is a random sample of a large
# one. The mean of a whole large set would hardly depend on any one of its items.
_SET_REACH = {"skipgram": 16, "cbow": 4}


def model_of(options: ModelOptions, words: int, feature_rows: tuple[int, int] = (0, 0)) -> Model:
    """Makes the actors' `Model`, from the options that it has a field for."""
    if options.window == "all":
        reach = _SET_REACH[options.architecture] if options.is_unordered else PIECE_TOKENS
        options = replace(options, window=reach, fixed_window=True)
    values = {field.name: getattr(options, field.name) for field in fields(Model)[1:-1]}
    return Model(words, **values, feature_rows=feature_rows)


@dataclass(frozen=True)
class Traffic:
    """One trainer's, in one round."""

    rows: float
    received: float  # bytes: the pull
    sent: float  # the request, with an index and a load for each row, and the push


@dataclass(frozen=True)
class Workload:
    """A model and its corpus, summed up. Words of one count are one entry of the arrays."""

    options: ModelOptions
    model: Model
    pieces: int
    kept_per_piece: float  # tokens, after subsampling
    words: Array  # how many have this count
    as_input: Array  # the chance that a token is a given one of them
    as_negative: Array
    # The same for the input table's rows of features, and their number for a word.
    features: Array = field(default_factory=lambda: np.empty(0))
    as_feature: Array = field(default_factory=lambda: np.empty(0))
    features_of_a_word: float = 0.0
    lines_per_piece: float = 0.0
    file_pieces: int = 1  # of the largest encoded file

    @classmethod
    def of(cls, options: ModelOptions, counts: Array, tokens: int, pieces: int) -> Workload:
        """Sums a corpus up. `tokens` is the sum of `counts`, less any of an old model's."""
        model = model_of(options, len(counts))
        distinct, words = equal_counts(counts)
        counted = int(distinct @ words)
        kept = distinct * keep_probability(distinct, options.sample, options.sample_rule, counted)
        noise = noise_distribution(distinct, model.ns_exponent)
        total = float(kept @ words)
        per_piece = total / counted * tokens / pieces
        chances = kept / total, noise / (noise @ words)
        in_a_file = min(pieces, -(-file_tokens(tokens) // PIECE_TOKENS))
        return cls(options, model, pieces, per_piece, words, *chances, file_pieces=in_a_file)

    @classmethod
    def of_corpus(cls, options: ModelOptions, corpus: Corpus) -> Workload:
        account, pieces = corpus.account, corpus.pieces
        if not pieces:  # under --epochs 0, the actors only hold the rows
            return cls.of(replace(options, epochs=1), corpus.counts, 1, 1)
        whole = cls.of(options, corpus.counts, account.tokens_kept, pieces)
        largest = max(file.pieces for file in corpus.files)
        return replace(whole, lines_per_piece=account.lines / pieces, file_pieces=largest)

    def with_features(self, table: FeatureTable, counts: Array) -> Workload:
        """Adds the rows of features. The table may be of the vocabulary's first words only."""
        if (features := table.of_tokens[INPUT]) is None:
            return self
        options, words, (inputs, outputs) = self.options, table.words, table.rows
        kept = counts * keep_probability(counts, options.sample, options.sample_rule)
        chances = np.zeros(words + inputs)
        for part in blocks(words, 64):
            of_words = features.taken(np.arange(part.start, part.stop))
            np.add.at(chances, of_words.rows, np.repeat(kept[part] / kept.sum(), of_words.sizes))
        levels, rows = np.unique(np.log2(chances[words:].clip(1e-30)).round(1), return_counts=True)
        more = 0
        if table.subwords and words < len(counts):
            buckets, used = table.subwords.buckets, inputs - len(table.attributes)
            grams = -buckets * math.log1p(-used / (buckets + 1)) * (len(counts) / words) ** _GROWTH
            more = max(0, round(-buckets * math.expm1(-grams / buckets)) - used)
        return replace(
            self,
            model=replace(self.model, feature_rows=(inputs + more, outputs)),
            features=np.append(rows, more),
            as_feature=np.append(2**levels, self.as_input.min()),
            features_of_a_word=features.starts[words] / words,
        )

    def takes_all_outputs(self, pieces: float) -> bool:
        """Whether a share of so many pieces takes every output row, and so draws no negatives."""
        draws = pieces * self.kept_per_piece * self._draws_per_token
        return self.model.loss == "ns" and draws_every_word(draws, self.as_negative.min())

    @property
    def _draws_per_token(self) -> float:
        return draws_per_token(self.model.negative, self.model.architecture == "cbow")

    def rows_touched(self, pieces: float) -> float:
        """Returns the expected number of distinct rows, of both tables, that so many pieces
        touch."""
        tokens = pieces * self.kept_per_piece

        def distinct(chances: Array) -> float:
            return float(self.words @ -np.expm1(-tokens * chances))

        features = float(self.features @ -np.expm1(-tokens * self.as_feature))
        inputs = distinct(self.as_input) + features + self.model.feature_rows[OUTPUT]
        if self.takes_all_outputs(pieces):
            return inputs + self.model.vocabulary_size
        if self.model.loss == "ns":
            return inputs + distinct(self.as_input + self._draws_per_token * self.as_negative)
        # A word is 2^-k of the inner node k levels above it, which is 2^k times as frequent.
        return inputs + sum(distinct(self.as_input * 2**k) / 2**k for k in range(1, 24))

    @property
    def bytes_per_row(self) -> int:
        """Memory for one row in a round: the copy that trains, the pulled one, and the push."""
        return 4 * self.model.dim + 2 * packed_bytes(self.model.dim, 8) + 40

    def longest_share(self, memory: int, limit: int) -> int:
        """Returns the most pieces, up to `limit`, whose rows fit in `memory`."""
        pieces = float(limit)
        while pieces > 1 and self.rows_touched(pieces) * self.bytes_per_row > memory:
            pieces /= 1.1
        return max(1, int(pieces))

    def traffic(self, pieces: float, bits: Bits) -> Traffic:
        """Returns what one trainer exchanges for a share of so many pieces."""
        rows, (pulled, pushed) = (
            self.rows_touched(pieces),
            (packed_bytes(self.model.dim, width) for width in bits),
        )
        return Traffic(rows, rows * pulled, rows * (4 + pushed))

    def block_bytes(self, pieces: float) -> float:
        """Returns the size of so many pieces in the stream."""
        return pieces * (4 * (self.kept_per_piece + self.lines_per_piece + 1) + 16)

    @property
    def shared_bytes(self) -> float:
        """What every trainer's node gets once: the counts, the frozen rows and the features."""
        return (10 + 4 * self.features_of_a_word) * self.model.vocabulary_size

    def stream_memory(self, tasks: int) -> float:
        """Returns the private memory that a trainer's stream takes, with so many tasks."""
        file = _TASK_BYTES_PER_TOKEN * PIECE_TOKENS * self.file_pieces
        return _RAY_DATA_BYTES + tasks * (_TASK_BYTES + file) if tasks else file

    def trainer_memory(self, pieces: int, keeps_rows: bool) -> float:
        """Returns a trainer's private memory."""
        batch = pieces * min(PIECE_TOKENS, self.kept_per_piece) * 8
        row, words = 4 * -(-self.model.dim // 16) * 16, self.model.vocabulary_size  # with padding
        if features := sum(self.model.feature_rows):
            batch += (4 * self.features_of_a_word + 24) * words + 12 * features
            # The rows themselves; or, for the merge, the vectors of a round's tokens.
            batch += row * (features if keeps_rows else min(words, self.rows_touched(pieces)))
        if keeps_rows:
            return _TRAINER_BYTES + batch + (2 * row + 20) * words
        each = row + 40 + 2 * packed_bytes(self.model.dim, 6)  # as it was pulled, and its push
        return _TRAINER_BYTES + batch + self.rows_touched(pieces) * each + 24 * words

    def borrower_memory(self, pieces: int) -> float:
        """Returns what a trainer adds to the process of the shard whose rows it trains."""
        return self.trainer_memory(pieces, True) - _TRAINER_BYTES / 2 - self.model.table_bytes

    def shard_memory(self, shards: int, has_copy: bool = False) -> float:
        rows = (1 + has_copy) * self.model.table_bytes + 4 * self.model.rows(INPUT)
        return _SHARD_BYTES + rows / shards

    def driver_memory(self, text_bytes: int, config: Config) -> float:
        """Returns the driver's private memory, for tokens that have `text_bytes` in all."""
        words = self.model.vocabulary_size
        return _DRIVER_BYTES + vocabulary_memory(words, text_bytes, token_copies(config))
