"""Preparing new input for an old model: its vocabulary grows, and its phrases stay."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rayvec.corpus.driver_memory import REFRESH_COPIES, check_driver_memory
from rayvec.corpus.phrase_table import Joins, Phrase, write_phrases
from rayvec.corpus.prepare import Preparer
from rayvec.corpus.user_items import UserItems
from rayvec.corpus.vocabulary import count_vocabulary
from rayvec.input.sources import NoInput, Source
from rayvec.store.account import Account
from rayvec.store.pieces import Draft
from rayvec.store.prepared import ENCODED, Corpus
from rayvec.store.runs import PHRASES
from rayvec.store.token_columns import TEXT, positions, text_bytes
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array


def extend(
    preparer: Preparer,
    source: Source,
    old: pa.Table,
    phrases: Sequence[Phrase],
    retire: bool,
) -> Corpus:
    """Prepares a corpus whose counts include `old`. With `retire`, old tokens may go as rare."""
    options, old_tokens, joins = preparer.options, old["token"].combine_chunks(), list[Joins]()

    def check(new_words: int, new_bytes: int) -> None:
        words, text = max(new_words, len(old)), max(new_bytes, text_bytes(old_tokens))
        check_driver_memory(words, text, REFRESH_COPIES)

    def all_words() -> pa.Array:
        """Returns the input's frequent words, and the old ones however rare they are in it."""
        chunks, folder = [one.chunk for one in placed], scratch / "vocabulary"
        new = count_vocabulary(chunks, options.min_count, None, folder, preparer.runtime, check)
        return _union(new.table()["token"].combine_chunks(), old_tokens)[0]

    with preparer.scratch() as scratch:
        if source.corpus:
            whole = Corpus.open(source.corpus.folder)  # with the rare tokens, which may be old ones
            if phrases or whole.options.phrases:
                raise RayvecError(
                    f"{whole.folder} was prepared without the old model's phrase table. "
                    "With phrases, give --init-from the input as it is."
                )
            check(whole.words, whole.text_bytes)
            words = pa.table({"token": whole.tokens(), "count": whole.counts})
            account, edges = whole.account, UserItems.of_corpus(whole)
            draft = Draft(
                whole.folder / ENCODED, whole.files, words, edges.pairs if edges else None
            )
        elif isinstance(source, NoInput):
            account, draft = Account(), Draft(scratch, [], old[:0])
        else:
            placed, account = preparer.spool(source, scratch)
            draft, joins = preparer.draft_with(all_words, phrases, placed, account, scratch)
        if phrases:
            write_phrases(preparer.folder / PHRASES, phrases)
        tokens, old_rows = _union(draft.counts["token"].combine_chunks(), old_tokens)
        if options.bipartite and draft.files and not (old_rows < len(draft.counts)).any():
            raise RayvecError(
                f"The old model has nodes such as {shown(old_tokens[0].as_py())}, and the input "
                f"none of them, but {shown(tokens[0].as_py())}. Give its columns the same names."
            )
        counts = np.pad(draft.counts["count"].to_numpy(), (0, len(tokens) - len(draft.counts)))
        counts[old_rows] += old["count"].to_numpy()
        kept = counts >= options.min_count
        kept[old_rows] |= not retire
        merged = replace(draft, counts=pa.table({"token": tokens, "count": counts * kept}))
        return preparer.finish(source, account, merged, 1, joins)


def _union(new: pa.Array, old: pa.Array) -> tuple[pa.Array, Array]:
    """Returns the new tokens followed by the old ones that they lack, and each old token's
    index."""
    if new.type != old.type:
        new, old = new.cast(TEXT), old.cast(TEXT)
    rows = positions(old, new).copy()
    lacking = np.flatnonzero(rows < 0)
    rows[lacking] = len(new) + np.arange(len(lacking))
    return pa.concat_arrays([new, old.take(lacking)]) if len(lacking) else new, rows
