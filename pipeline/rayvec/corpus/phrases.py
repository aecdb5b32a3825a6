"""Learning phrases from the encoded files, in passes with a falling threshold."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.corpus.buckets import (
    Bucketed,
    Segment,
    bucket_of_numbers,
    partitions,
    save_buckets,
    sum_counts,
)
from rayvec.corpus.phrase_table import Joins, Phrase, join_phrases, pair_keys
from rayvec.corpus.word_ids import RARE
from rayvec.options.sections import InputOptions
from rayvec.runtime import Runtime
from rayvec.store.pieces import Draft, EncodedFile, Pieces
from rayvec.store.token_columns import TEXT
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location


def phrase_score(together: Array, left: Array, right: Array, discount: int, total: int) -> Array:
    """Returns (count(ab) − δ) / (count(a) · count(b)), times all tokens as in word2phrase.c."""
    return (together - discount) / (left.astype(np.float64) * right) * total


class _Names:
    """Numbers and names phrases. Two that join the same words are one, however they were built."""

    def __init__(self, words: pa.ChunkedArray) -> None:
        self.words, self.phrases = words, list[str]()
        self.names: dict[int, str] = {}  # of the phrases, and of the words in them
        # Only a word that holds the glue can have a phrase's name.
        self.taken = set(words.filter(pc.match_substring(words, "_")).to_pylist())
        self.words_of: dict[int, tuple[int, ...]] = {}
        self.id_of: dict[tuple[int, ...], int] = {}

    def __len__(self) -> int:
        return len(self.words) + len(self.phrases)

    def join(self, lefts: Array, rights: Array) -> Array:
        """Returns the ids of the phrases that these pairs make."""
        parts = np.union1d(lefts, rights)
        parts = parts[parts < len(self.words)]
        self.names.update(zip(parts.tolist(), self.words.take(parts).to_pylist(), strict=True))
        return np.array(list(map(self._join, lefts.tolist(), rights.tolist())), np.int32)

    def _join(self, left: int, right: int) -> int:
        words = self.words_of.get(left, (left,)) + self.words_of.get(right, (right,))
        if words not in self.id_of:
            glue = "_"
            while (name := glue.join(self.names[word] for word in words)) in self.taken:
                glue += "_"  # the input has a token of that name, which must stay its own
            self.id_of[words], self.words_of[len(self)] = len(self), words
            self.names[len(self)] = name
            self.phrases.append(name)
            self.taken.add(name)
        return self.id_of[words]


def learn_phrases(
    corpus: Draft, scratch: Location, options: InputOptions, runtime: Runtime
) -> tuple[Draft, list[Phrase]]:
    """Returns the corpus with its phrases joined, and those phrases."""
    names = _Names(corpus.counts["token"])
    folder, files, counts = corpus.folder, corpus.files, corpus.counts["count"].to_numpy()
    phrases = []
    for step in range(1, options.phrases + 1):
        pairs_folder = (scratch / f"pairs-{step}").make_folder()
        pairs = list(runtime.map(_count_pairs, files, folder, pairs_folder))
        total, threshold = sum(f.tokens for f in files), options.phrase_threshold / 2 ** (step - 1)
        scored = runtime.map(
            _score, partitions(pairs), counts, options.phrase_min_count, total, threshold
        )
        best = pa.concat_tables(scored).sort_by([("score", "descending"), ("pair", "ascending")])
        keys = best["pair"].to_numpy()
        lefts, rights = keys >> 32, keys & 0xFFFFFFFF
        ids = names.join(lefts, rights)
        for row, *triple in zip(best.to_pylist(), ids, lefts, rights, strict=True):
            phrase, left, right = (names.names[number] for number in triple)
            phrases.append(Phrase(phrase, left, right, step, row["count"], round(row["score"], 2)))

        target, uses = scratch / f"joined-{step}", np.zeros(len(keys), np.int64)
        results = runtime.map(_join, files, folder, target.make_folder(), Joins(keys, ids))
        files = []
        for file, joined, times in results:
            files.append(file)
            uses[joined] += times
        counts = np.append(counts, np.zeros(len(names) - len(counts), np.int64))
        for numbers, change in ((ids, uses), (lefts, -uses), (rights, -uses)):
            np.add.at(counts, numbers, change)
        for spent in (folder, pairs_folder):
            spent.remove()
        folder = target
    tokens = pa.concat_arrays([*names.words.chunks, pa.array(names.phrases, TEXT)])
    return Draft(folder, files, pa.table({"token": tokens, "count": counts})), phrases


def _count_pairs(file: EncodedFile, folder: Location, target: Location) -> Bucketed:
    keys, counts = np.unique(pair_keys(Pieces.read(folder, file)), return_counts=True)
    rows = pa.record_batch({"pair": keys, "count": counts}).slice(keys.searchsorted(0))
    return save_buckets(target, rows, bucket_of_numbers(rows["pair"].to_numpy()))


def _score(
    segments: Sequence[Segment], counts: Array, discount: int, total: int, threshold: float
) -> pa.Table:
    pairs = sum_counts(segments, pa.field("pair", pa.int64()))
    keys, together = pairs["pair"].to_numpy(), pairs["count"].to_numpy()
    scores = phrase_score(together, counts[keys >> 32], counts[keys & 0xFFFFFFFF], discount, total)
    return pairs.append_column("score", pa.array(scores)).filter(scores > threshold)


def _join(
    file: EncodedFile, folder: Location, target: Location, joins: Joins
) -> tuple[EncodedFile, Array, Array]:
    pieces, uses = joins.apply(Pieces.read(folder, file))
    joined = np.flatnonzero(uses)
    return pieces.write(target / file.name, durable=False), joined, uses[joined]


def renumber(
    file: EncodedFile,
    folder: Location,
    target: Location,
    final_ids: Array,
    joins: Sequence[Joins] = (),
) -> EncodedFile:
    """Applies `joins`, gives every token its final id, and drops those that have none.

    The last of `final_ids` is RARE, which the index RARE finds.
    """
    pieces = join_phrases(Pieces.read(folder, file), joins)
    tokens = final_ids[pieces.tokens]
    pieces = Pieces(pieces.numbers, pieces.piece_lines, pieces.line_starts, tokens)
    return pieces.keeping(tokens != RARE).write(target / file.name)
