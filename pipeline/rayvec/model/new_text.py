"""Splitting new text exactly as a run's corpus was split."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rayvec.corpus.encode import cut_long_lines
from rayvec.corpus.phrase_table import Phrase, Phraser, join_phrases
from rayvec.corpus.word_ids import RARE
from rayvec.input.bytes.decoding import Text, lines_of
from rayvec.input.meaning.tokens import Tokens, Words, list_items, split_text, tokenize
from rayvec.input.tables.arrow_types import is_list
from rayvec.input.tables.labels import ColumnLabel
from rayvec.input.tables.memory import lists_to_arrow
from rayvec.options.sections import InputOptions
from rayvec.store.account import Account
from rayvec.store.pieces import Pieces
from rayvec_workers.errors import RayvecError

_LISTS, _TEXTS = ColumnLabel(None, "the tokens"), ColumnLabel(None, "the texts")
_WORD = re.compile(r"[^ \t-\r]+")
_CACHED_WORDS = 2**16


class Splitter:
    """Splits, folds and joins new text by a run's options and phrases."""

    def __init__(self, options: InputOptions, phrases: Sequence[Phrase]) -> None:
        self.options, self.phraser = options, Phraser.of(phrases)
        self._split_word = functools.lru_cache(_CACHED_WORDS)(self._tokens_of_word)

    def __call__(self, text: str | Iterable[str]) -> list[str]:
        if isinstance(text, str):
            tokens = self._of_lines(lines_of(Text(text.encode(), "", 0)))
        else:
            tokens = self.of_lists([text])
        return tokens.dictionary.take(tokens.ids).to_pylist()

    def of_short_text(self, text: str) -> list[str]:
        """Gives the tokens of `of_texts` for one text, mostly without Arrow, whose every call costs
        more than a sentence does."""
        options = self.options
        if options.token_separator or options.tokenizer not in ("whitespace", "words"):
            whole = self.of_texts([text])
            return whole.dictionary.take(whole.ids).to_pylist()
        is_plain, tokens = str.isalnum if options.tokenizer == "words" else str.isprintable, []
        for word in _WORD.findall(text):
            if word.isascii() and is_plain(word):
                tokens.append(word.lower() if options.lowercase else word)
            else:
                tokens += self._split_word(word)
        return self.phraser.join_few(tokens) if self.phraser.passes else tokens

    def _tokens_of_word(self, word: str) -> list[str]:
        words = Words(lists_to_arrow([word], _TEXTS), np.empty(0, np.int64), from_text=True)
        tokens = tokenize([words], self.options)
        return tokens.dictionary.take(tokens.ids).to_pylist()

    def of_texts(self, texts: Sequence[str]) -> Tokens:
        """Returns the texts' tokens, with a break after each text."""
        return self._of_lines(lists_to_arrow(texts, _TEXTS))

    def of_column(self, rows: pa.Array) -> Tokens:
        """Returns the tokens of texts or of lists, none of them null, with a break after each."""
        if is_list(rows.type):
            return self._of_lists(rows)
        return self._of_lines(rows)

    def of_lists(self, lists: Sequence[Iterable[Any]]) -> Tokens:
        """Returns the tokens of texts that are split already, with a break after each."""
        rows = [row.tolist() if hasattr(row, "tolist") else list(row) for row in lists]
        return self._of_lists(lists_to_arrow(rows, _LISTS))

    def _of_lists(self, lists: pa.Array) -> Tokens:
        return self._joined(tokenize([list_items(lists, _LISTS, Account())], self.options))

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
