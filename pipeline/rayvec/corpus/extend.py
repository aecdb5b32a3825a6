"""Preparing new input for an old model: its vocabulary grows, and its phrases stay."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.corpus.buckets import sum_by
from rayvec.corpus.encode import RARE, encode
from rayvec.corpus.phrase_table import Joins, Phrase, Phraser, join_phrases, write_phrases
from rayvec.corpus.prepare import Preparer, check_size
from rayvec.corpus.vocabulary import count_vocabulary, most_frequent
from rayvec.readers.sources import Source
from rayvec.store.pieces import EncodedFile, Pieces
from rayvec.store.prepared import ENCODED, Corpus
from rayvec.store.runs import PHRASES
from rayvec_workers.errors import RayvecError
from rayvec_workers.records import Array
from rayvec_workers.storage.location import Location


def extend(
    preparer: Preparer,
    source: Source | Corpus,
    old: pa.Table,
    phrases: Sequence[Phrase],
    retire: bool,
) -> Corpus:
    """Prepares a corpus whose counts include `old`. With `retire`, old tokens may go as rare."""
    options, runtime = preparer.options, preparer.runtime
    joins: list[Joins] = []
    with preparer.scratch() as scratch:
        if isinstance(source, Corpus):
            if phrases or source.options.phrases:
                raise RayvecError(
                    f"{source.folder} was prepared without the old model's phrase table. "
                    "With phrases, give --init-from the input as it is."
                )
            # Not narrowed: an old token counts however rare it is in the new input.
            source = Corpus.open(source.folder)
            account = source.account
            folder, files, counts = source.folder / ENCODED, source.files, source.counts
            names = source.tokens().cast(_common_type(old, source.tokens()))
        else:
            placed, account = preparer.spool(source, scratch)
            new = count_vocabulary(placed, options.min_count, None, runtime)
            # An old token counts however rare it is in the new input.
            kind = _common_type(old, new["token"])
            parts = [*old["token"].cast(kind).chunks, *new["token"].cast(kind).chunks]
            names = words = pa.chunked_array(parts, kind).unique()
            if phrases:
                phraser = Phraser.of(phrases, names.to_pylist())
                names, words, joins = phraser.names, phraser.names[: phraser.words], phraser.passes
                write_phrases(preparer.folder / PHRASES, phrases)
            preparer.progress.stage("encoding")
            folder, counts = scratch / "words", np.zeros(len(names), np.int64)
            files = encode(placed, words, folder, True, runtime)
            for ids, times, joined in runtime.map(_count, files, folder, joins):
                counts[ids] += times
                account.tokens_joined += joined
        new = pa.table({"token": names, "count": counts})
        merged = sum_by([old.cast(new.schema), new], new.schema)
        kept = pc.greater_equal(merged["count"], options.min_count)
        if not retire:
            kept = pc.or_(kept, pc.is_in(merged["token"], old["token"].cast(names.type)))
        vocabulary = most_frequent(merged.filter(kept), 1, options.max_vocab)
        check_size(len(vocabulary), account, options.min_count)
        tokens = vocabulary["token"].combine_chunks()
        files = preparer.renumber(files, folder, names, tokens, joins)
    return preparer.save(source, account, files, vocabulary)


def _common_type(old: pa.Table, new: pa.Array) -> pa.DataType:
    return new.type if old["token"].type == new.type else pa.string()


def _count(file: EncodedFile, folder: Location, joins: Sequence[Joins]) -> tuple[Array, Array, int]:
    """After joining: the ids in a file, their counts, and the number of joins."""
    pieces = join_phrases(Pieces.read(folder, file), joins)
    ids, times = np.unique(pieces.tokens[pieces.tokens != RARE], return_counts=True)
    return ids, times, file.tokens - len(pieces.tokens)
