"""Finding a token's row. An integer is a token like any other, never a row number."""

from __future__ import annotations

import difflib
import numbers
import re
import unicodedata
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.options import InputOptions
from rayvec.readers.words import lower_case
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array

Token: TypeAlias = str | int

_SCANS_BEFORE_INDEXING = 16
_SPELLING_CANDIDATES = 100_000  # the most frequent tokens


class UnknownTokenError(RayvecError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


def as_text(token: object) -> str | None:
    """An id and its digits are the same token. What can be no token gives None."""
    if isinstance(token, numbers.Integral) and not isinstance(token, bool):
        return str(int(token))
    is_text = isinstance(token, str) and not re.search("[\ud800-\udfff]", token)
    return str(token) if is_text else None


class TokenIndex:
    """Finds a token as it is written, or else as training would have spelled it."""

    def __init__(self, tokens: pa.Array, options: InputOptions | None = None) -> None:
        self.options = options or InputOptions()
        self.tokens, self.holds_integers = tokens, tokens.type == pa.int64()
        self._scans = 0
        self._rows: dict[Token, int] | None = None

    def _key(self, given: object) -> Token | None:
        """A token in the vocabulary's type."""
        if (token := as_text(given)) is None or not self.holds_integers:
            return token
        is_id = re.fullmatch(r"0|-?[1-9][0-9]{0,18}", token) and -(2**63) <= int(token) < 2**63
        return int(token) if is_id else None

    def spelled(self, texts: Sequence[str]) -> list[str]:
        """With accents composed, and in lower case if the run was."""
        texts = [unicodedata.normalize("NFC", text) for text in texts]
        if not self.options.lowercase or all(text == text.lower() for text in texts):
            return texts
        return list(lower_case(pa.array(texts), self.options.tokenizer_version).to_pylist())

    def find(self, wanted: Sequence[object]) -> Array:
        """Each token's row, or −1."""
        rows = self._find(wanted)
        texts = {
            at: text for at in np.flatnonzero(rows < 0).tolist() if (text := as_text(wanted[at]))
        }
        if (spelled := self.spelled(written := [*texts.values()])) != written:
            rows[list(texts)] = self._find(spelled)
        return rows

    def _find(self, wanted: Sequence[object]) -> Array:
        keys = list(map(self._key, wanted))
        self._scans += 1
        if self._rows is None and self._scans > _SCANS_BEFORE_INDEXING:
            self._rows = {token: row for row, token in enumerate(self.tokens.to_pylist())}
        rows = self._rows
        if rows is None:  # one pass over the vocabulary, with no index of it in memory
            found = pc.indices_nonzero(
                pc.is_in(self.tokens, value_set=pa.array(keys, self.tokens.type))
            )
            rows = dict(zip(self.tokens.take(found).to_pylist(), found.to_pylist(), strict=True))
        return np.array([-1 if key is None else rows.get(key, -1) for key in keys], np.int64)

    def rows(self, wanted: Sequence[object]) -> Array:
        found = self.find(wanted)
        for missing in np.flatnonzero(found < 0)[:1].tolist():
            raise self.unknown(wanted[missing])
        return found

    def unknown(self, token: object) -> UnknownTokenError:
        close = ", ".join(map(shown, self._close_to(token)))
        cure = f"Did you mean {close}?" if close else "It was absent from the input, or too rare."
        return UnknownTokenError(f"{shown(token)} is not in the vocabulary. {cure}")

    def _close_to(self, token: object) -> list[str]:
        if self.holds_integers or not isinstance(token, str):
            return []
        forms = [token.lower(), token.title(), token.upper(), unicodedata.normalize("NFC", token)]
        forms = list(dict.fromkeys([*forms, *(form.replace(" ", "_") for form in forms)]))
        known = [form for form, row in zip(forms, self._find(forms), strict=True) if row >= 0]
        frequent = self.tokens[:_SPELLING_CANDIDATES]
        alike = pc.less_equal(pc.abs(pc.subtract(pc.utf8_length(frequent), len(token))), 2)
        spelled = difflib.get_close_matches(token, frequent.filter(alike).to_pylist(), 3, 0.7)
        return list(dict.fromkeys(known + spelled))[:3]
