"""Splitting new text exactly as a run's corpus was split."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rayvec.corpus.encode import cut_long_lines
from rayvec.corpus.phrase_table import Phrase, Phraser, join_phrases
from rayvec.corpus.word_ids import RARE
from rayvec.input.bytes.decoding import Text, lines_of
from rayvec.input.meaning.tokens import Tokens, list_items, split_text, tokenize
from rayvec.input.tables.labels import ColumnLabel
from rayvec.input.tables.memory import lists_to_arrow
from rayvec.options.sections import InputOptions
from rayvec.store.account import Account
from rayvec.store.pieces import Pieces
from rayvec_workers.errors import RayvecError


class Splitter:
    """Splits, folds and joins new text by a run's options and phrases."""

    def __init__(self, options: InputOptions, phrases: Sequence[Phrase]) -> None:
        self.options, self.phraser = options, Phraser.of(phrases)

    def __call__(self, text: str | Iterable[str]) -> list[str]:
        if isinstance(text, str):
            tokens = self._of_lines(lines_of(Text(text.encode(), "", 0)))
        else:
            tokens = self.of_lists([text])
        return tokens.dictionary.take(tokens.ids).to_pylist()

    def of_texts(self, texts: Sequence[str]) -> Tokens:
        """Returns the texts' tokens, with a break after each text."""
        return self._of_lines(lists_to_arrow(texts, ColumnLabel(None, "the texts")))

    def of_lists(self, lists: Sequence[Iterable[Any]]) -> Tokens:
        """Returns the tokens of texts that are split already, with a break after each."""
        rows = [row.tolist() if hasattr(row, "tolist") else list(row) for row in lists]
        words = list_items(
            lists_to_arrow(rows, place := ColumnLabel(None, "the tokens")), place, Account()
        )
        return self._joined(tokenize([words], self.options))

    def _of_lines(self, lines: pa.Array) -> Tokens:
        if (options := self.options).lacks_tokenizer:
            raise RayvecError(
                f"The corpus was split by your own tokenizer ({options.tokenizer}), which rayvec "
                "does not store. Split the text with it, and pass lists of tokens."
            )
        return self._joined(tokenize([split_text(lines, options, "the text", Account())], options))

    def _joined(self, tokens: Tokens) -> Tokens:
        if not self.phraser.passes or not len(tokens.ids):
            return tokens
        # Words that no phrase holds get ids past the table's, so that they can be told afterwards.
        names, word_ids = self.phraser.names, self.phraser.word_ids(tokens.dictionary)
        word_ids = np.where(
            word_ids == RARE, len(names) + np.arange(len(word_ids)), word_ids
        ).astype(np.int32)
        starts = np.append(cut_long_lines(np.append(0, tokens.breaks)), len(tokens.ids))
        pieces = Pieces(
            np.zeros(1), np.array([0, len(starts) - 1]), starts, word_ids.take(tokens.ids)
        )
        joined = join_phrases(pieces, self.phraser.passes)
        used, ids = np.unique(joined.tokens, return_inverse=True)
        listed, others = used[used < len(names)], used[used >= len(names)] - len(names)
        dictionary = [names.take(listed), tokens.dictionary.take(others).cast(names.type)]
        breaks = joined.line_starts[starts.searchsorted(tokens.breaks)]
        return Tokens(pa.concat_arrays(dictionary), ids, breaks)
