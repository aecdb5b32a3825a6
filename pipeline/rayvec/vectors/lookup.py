"""Tokens' vectors: a row of the table, or for an unseen word the mean of its subwords' rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rayvec.readers.decoding import MAX_TOKEN_BYTES
from rayvec.vectors.composed import SubwordRows
from rayvec.vectors.stored import Rows
from rayvec.vectors.tokens import TokenIndex, as_text
from rayvec_workers.records import Array


@dataclass(frozen=True)
class Lookup:
    index: TokenIndex
    rows: Rows
    subwords: Callable[[], SubwordRows | None]

    def of(self, tokens: Sequence[object]) -> tuple[Array, Array]:
        """Each token's vector, and whether the model knows anything of it. If not, it is zeros."""
        ids, values, _ = self._found(tokens)
        return values, (ids >= 0) | values.any(axis=1)

    def required(self, tokens: Sequence[object], may_be_zero: bool) -> tuple[Array, Array]:
        """Each token's row or −1, and its vector. An unknown token is an error.

        An unseen word that shares no subword with the vocabulary has zeros, as in fastText.
        """
        ids, values, composed = self._found(tokens)
        lacking = (ids < 0) & ~(composed if may_be_zero else values.any(axis=1))
        for at in np.flatnonzero(lacking)[:1]:
            raise self.index.unknown(tokens[at])
        return ids, values

    def _found(self, tokens: Sequence[object]) -> tuple[Array, Array, Array]:
        ids = self.index.find(tokens)
        values, composed = np.zeros((len(ids), self.rows.dim), np.float32), np.zeros(len(ids), bool)
        values[ids >= 0] = self.rows.take(ids[ids >= 0])
        texts = {at: as_text(tokens[at]) for at in np.flatnonzero(ids < 0).tolist()}
        words = {at: text for at, text in texts.items() if text and len(text) <= MAX_TOKEN_BYTES}
        if words and (held := self.subwords()):
            values[list(words)] = held.vectors_of(self.index.spelled([*words.values()]))
            composed[list(words)] = True
        return ids, values, composed
