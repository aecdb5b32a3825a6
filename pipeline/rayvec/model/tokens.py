"""Finding a token's row and vector. An integer is a token like any other, never a row number."""

from __future__ import annotations

import copy
import difflib
import functools
import numbers
import operator
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.bytes.decoding import MAX_TOKEN_BYTES
from rayvec.input.meaning.words import lower_case
from rayvec.model.composed import SubwordRows
from rayvec.model.rows import Rows
from rayvec.options.sections import InputOptions
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array

Token: TypeAlias = str | int

_SCANS_BEFORE_INDEXING = 16
_LONG_LIST, _KEPT_LISTS = 256, 16
_SPELLING_CANDIDATES = 100_000  # the most frequent tokens


class UnknownTokenError(RayvecError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


def token_text(token: object) -> str | None:
    """Returns a token as text, an id as its digits, and None for what can be no token."""
    if type(token) is str and token.isascii():
        return token
    if isinstance(token, numbers.Integral) and not isinstance(token, bool):
        return str(int(token))
    is_text = isinstance(token, str) and not re.search("[\ud800-\udfff]", token)
    return str(token) if is_text else None


def check_kinds(tokens: Sequence[object], holder: str) -> None:
    """Refuses what can be no token. A missing value passes."""
    for kind in set(map(type, tokens)) - {type(None)}:
        if not issubclass(kind, str | numbers.Integral) or kind is bool:
            token = next(token for token in tokens if type(token) is kind)
            raise RayvecError(f"{holder} holds strings or integers, not {shown(token)}.")


class TokenIndex:
    """Finds a token as it is written, or else as training would have spelled it."""

    def __init__(
        self,
        tokens: pa.Array,
        options: InputOptions | None = None,
        item_prefix: Callable[[], str] = str,
    ) -> None:
        self.options, self._item_prefix = options or InputOptions(), functools.cache(item_prefix)
        self.tokens, self.holds_integers = tokens, tokens.type == pa.int64()
        self._scans = 0
        self._rows: dict[Token, int] | None = None
        self._marks: list[tuple[object, Array]] = []  # the last long lists of `marked`

    def _key(self, given: object) -> Token | None:
        """Returns a token in the vocabulary's type."""
        if type(given) is str and given.isascii() and not self.holds_integers:
            return given
        if (token := token_text(given)) is None or not self.holds_integers:
            return token
        is_id = re.fullmatch(r"0|-?[1-9][0-9]{0,18}", token) and -(2**63) <= int(token) < 2**63
        return int(token) if is_id else None

    def spelled(self, texts: Sequence[str]) -> list[str]:
        """Returns the texts with accents composed, and in lower case if the run's corpus was."""
        texts = [unicodedata.normalize("NFC", text) for text in texts]
        if not self.options.lowercase or all(text == text.lower() for text in texts):
            return texts
        return list(lower_case(pa.array(texts), self.options.tokenizer_version).to_pylist())

    def find(self, wanted: Sequence[object]) -> Array:
        """Returns each token's row, or −1."""
        rows = self._find(wanted)
        texts = {
            at: text for at in np.flatnonzero(rows < 0).tolist() if (text := token_text(wanted[at]))
        }
        spelled = self.spelled(tried := [*texts.values()])
        # Another tool's file, or a run of an earlier release, may have its accents decomposed.
        for forms in (spelled, [unicodedata.normalize("NFD", text) for text in spelled]):
            if forms != tried:
                found, tried = rows[list(texts)], forms
                rows[list(texts)] = np.where(found < 0, self._find(forms), found)
        return rows

    def find_items(self, wanted: Sequence[object]) -> Array:
        """Does `find` where only items can be meant. Under --bipartite, 7 is then `item:7`."""
        rows = self.find(wanted)
        if len(lacking := np.flatnonzero(rows < 0)) and (prefix := self._item_prefix()):
            rows[lacking] = self.find([f"{prefix}{wanted[at]}" for at in lacking.tolist()])
        return rows

    def marked(self, wanted: Collection[object]) -> Array:
        """Returns, for each row, whether its token is among these. A service gives the same long
        list with each query, so that is looked up only once."""
        is_same: Any = np.array_equal if isinstance(wanted, np.ndarray) else operator.eq
        for earlier, marks in self._marks:
            if earlier is wanted or (type(earlier) is type(wanted) and is_same(earlier, wanted)):
                return marks
        tokens = wanted.tolist() if isinstance(wanted, np.ndarray) else list(wanted)
        check_kinds(tokens, "A filter")
        rows, marks = self.find_items(tokens), np.zeros(len(self.tokens), bool)
        marks[rows[rows >= 0]] = True
        if len(tokens) > _LONG_LIST:
            self._marks = [(copy.copy(wanted), marks), *self._marks][:_KEPT_LISTS]
        return marks

    def _find(self, wanted: Sequence[object]) -> Array:
        keys = list(map(self._key, wanted))
        self._scans += 1 + _SCANS_BEFORE_INDEXING * len(keys) // len(self.tokens)
        if self._rows is None and self._scans > _SCANS_BEFORE_INDEXING:
            self._rows = {token: row for row, token in enumerate(self.tokens.to_pylist())}
        rows = self._rows
        if rows is None:  # one pass over the vocabulary, with no index of it in memory
            found = pc.indices_nonzero(
                pc.is_in(self.tokens, value_set=pa.array(keys, self.tokens.type))
            )
            rows = dict(zip(self.tokens.take(found).to_pylist(), found.to_pylist(), strict=True))
        return np.array([-1 if key is None else rows.get(key, -1) for key in keys], np.int64)

    def unknown(self, token: object) -> UnknownTokenError:
        close = ", ".join(map(shown, self._close_to(token)))
        cure = f"Did you mean {close}?" if close else "It was absent from the input, or too rare."
        return UnknownTokenError(f"{shown(token)} is not in the vocabulary. {cure}")

    def _close_to(self, token: object) -> list[str]:
        text = self.options.bipartite and token_text(token)
        if text and len(nodes := self.tokens.filter(pc.ends_with(self.tokens, f":{text}"))):
            return nodes[:3].to_pylist()
        if self.holds_integers or not isinstance(token, str):
            return []
        forms = [token.lower(), token.title(), token.upper(), unicodedata.normalize("NFC", token)]
        forms = list(dict.fromkeys([*forms, *(form.replace(" ", "_") for form in forms)]))
        known = [form for form, row in zip(forms, self._find(forms), strict=True) if row >= 0]
        frequent = self.tokens[:_SPELLING_CANDIDATES]
        alike = pc.less_equal(pc.abs(pc.subtract(pc.utf8_length(frequent), len(token))), 2)
        spelled = difflib.get_close_matches(token, frequent.filter(alike).to_pylist(), 3, 0.7)
        return list(dict.fromkeys(known + spelled))[:3]


@dataclass(frozen=True)
class Lookup:
    """Finds tokens' vectors: a row of the table, or for an unseen word the mean of its subwords."""

    index: TokenIndex
    rows: Rows
    subwords: SubwordRows | None

    def of(self, tokens: Sequence[object], weights: Array | None = None) -> tuple[Array, Array]:
        """Returns each token's vector, times any weight of its row, and whether the model knows
        anything of it. If not, it is zeros."""
        ids, values, _ = self._found(tokens)
        if weights is not None:
            values *= np.where(ids < 0, 1, weights[ids])[:, None]
        return values, (ids >= 0) | values.any(axis=1)

    def required(self, tokens: Sequence[object], may_be_zero: bool) -> tuple[Array, Array]:
        """Returns each token's row or −1, and its vector. An unknown token is an error.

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
        unseen = np.flatnonzero(ids < 0).tolist() if self.subwords else []
        texts = {at: token_text(tokens[at]) for at in unseen}
        words = {at: text for at, text in texts.items() if text and len(text) <= MAX_TOKEN_BYTES}
        if words and self.subwords:
            values[list(words)] = self.subwords.vectors_of(self.index.spelled([*words.values()]))
            composed[list(words)] = True
        return ids, values, composed
