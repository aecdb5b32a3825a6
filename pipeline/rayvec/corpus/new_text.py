"""Splitting new text exactly as a run's corpus was split."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from rayvec.corpus.encode import cut_long_lines
from rayvec.corpus.phrase_table import Phrase, Phraser, join_phrases
from rayvec.corpus.word_ids import RARE
from rayvec.options import InputOptions
from rayvec.readers.decoding import Text, lines_of
from rayvec.readers.tokens import list_items, split_text, tokenize
from rayvec.store.account import Account
from rayvec.store.pieces import Pieces


class Splitter:
    def __init__(self, options: InputOptions, phrases: Sequence[Phrase]) -> None:
        self.options, self.phraser = options, Phraser.of(phrases)

    def __call__(self, text: str | Iterable[str]) -> list[str]:
        if isinstance(text, str):
            options = self.options.restored()
            words = split_text(lines_of(Text(text.encode(), "", 0)), options, "the text", Account())
        else:
            options = InputOptions(lowercase=self.options.lowercase)
            words = list_items(pa.array([list(text)]), "the tokens", Account())
        tokens = tokenize([words], options)
        names = tokens.dictionary.take(tokens.ids).to_pylist()
        if not self.phraser.passes or not names:
            return names
        # Words that no phrase holds get ids past the table's, so that they can be told afterwards.
        ids = self.phraser.word_ids(tokens.dictionary).take(tokens.ids)
        known = len(self.phraser.names)
        ids = np.where(ids == RARE, known + np.arange(len(ids)), ids).astype(np.int32)
        starts = np.append(cut_long_lines(np.append(0, tokens.breaks)), len(ids))
        pieces = Pieces(np.zeros(1), np.array([0, len(starts) - 1]), starts, ids)
        joined = join_phrases(pieces, self.phraser.passes)
        return [
            names[at - known] if at >= known else self.phraser.names[at].as_py()
            for at in joined.tokens.tolist()
        ]
