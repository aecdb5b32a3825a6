"""Preparing new input for an old model: its vocabulary grows, and its phrases stay."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rayvec.corpus.driver_memory import REFRESH_COPIES, check_driver_memory
from rayvec.corpus.phrase_table import Joins, Phrase, Phraser, join_phrases, write_phrases
from rayvec.corpus.prepare import Preparer, check_size
from rayvec.corpus.vocabulary import count_vocabulary, most_frequent
from rayvec.corpus.word_ids import RARE, ids_in
from rayvec.input.sources import Source
from rayvec.store.pieces import EncodedFile, Pieces
from rayvec.store.prepared import ENCODED, Corpus
from rayvec.store.runs import PHRASES
from rayvec.store.token_columns import TEXT, positions, text_bytes
from rayvec_workers.errors import RayvecError
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location


def extend(
    preparer: Preparer,
    source: Source,
    old: pa.Table,
    phrases: Sequence[Phrase],
    retire: bool,
) -> Corpus:
    """Prepares a corpus whose counts include `old`. With `retire`, old tokens may go as rare."""
    options, runtime = preparer.options, preparer.runtime
    joins: list[Joins] = []
    (old_tokens,) = old.combine_chunks()["token"].chunks

    def check(new_words: int, new_bytes: int) -> None:
        """The vocabulary has at least the words of the larger side."""
        words, text = max(new_words, len(old)), max(new_bytes, text_bytes(old_tokens))
        check_driver_memory(words, text, REFRESH_COPIES)

    with preparer.scratch() as scratch:
        if source.corpus:
            if phrases or source.corpus.options.phrases:
                raise RayvecError(
                    f"{source.corpus.folder} was prepared without the old model's phrase table. "
                    "With phrases, give --init-from the input as it is."
                )
            # Not narrowed: an old token counts however rare it is in the new input.
            whole = Corpus.open(source.corpus.folder)
            check(whole.words, whole.text_bytes)
            account, folder, files = whole.account, whole.folder / ENCODED, whole.files
            names, counts = whole.tokens(), whole.counts
        elif options.edges:
            placed, account = preparer.spool(source, scratch)
            walked = preparer.walk(placed, account, scratch)
            folder, files = walked.folder, walked.files
            names, counts = (it.combine_chunks() for it in walked.counts.columns)
        else:
            placed, account = preparer.spool(source, scratch)
            chunks, folder = [it.chunk for it in placed], scratch / "vocabulary"
            new = count_vocabulary(chunks, options.min_count, None, folder, runtime, check)
            # An old token counts however rare it is in the new input.
            names = words = _union(new.table()["token"].combine_chunks(), old_tokens)[0]
            if phrases:
                phraser = Phraser.of(phrases, names)
                names, words, joins = phraser.names, phraser.names[: phraser.words], phraser.passes
                write_phrases(preparer.folder / PHRASES, phrases)
            preparer.progress.stage("encoding")
            folder, counts = scratch / "words", np.zeros(len(names), np.int64)
            files = preparer.encode_as(placed, words, folder, True)
            for ids, times, joined in runtime.map(_count, files, folder, joins):
                counts[ids] += times
                account.tokens_joined += joined
        tokens, old_rows = _union(names, old_tokens)
        counts = np.append(counts, np.zeros(len(tokens) - len(counts), np.int64))
        counts[old_rows] += old["count"].to_numpy()
        kept = counts >= options.min_count
        kept[old_rows] |= not retire
        merged = pa.table({"token": tokens, "count": counts * kept})
        order = most_frequent(merged, 1, options.max_vocab)
        check_size(len(order), account, options.min_count)
        files = preparer.renumber(files, folder, ids_in(order, len(merged)), joins)
    vocabulary = merged.take(order)
    return preparer.save(source, account, files, lambda: [vocabulary])


def _union(new: pa.Array, old: pa.Array) -> tuple[pa.Array, Array]:
    """The new tokens, then the old ones that they lack; and where the old ones are in that."""
    if new.type != old.type:
        new, old = new.cast(TEXT), old.cast(TEXT)
    rows = positions(old, new).copy()
    lacking = np.flatnonzero(rows < 0)
    rows[lacking] = len(new) + np.arange(len(lacking))
    return pa.concat_arrays([new, old.take(lacking)]) if len(lacking) else new, rows


def _count(file: EncodedFile, folder: Location, joins: Sequence[Joins]) -> tuple[Array, Array, int]:
    """After joining: the ids in a file, their counts, and the number of joins."""
    pieces = join_phrases(Pieces.read(folder, file), joins)
    ids, times = np.unique(pieces.tokens[pieces.tokens != RARE], return_counts=True)
    return ids, times, file.tokens - len(pieces.tokens)
