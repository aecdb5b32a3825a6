"""A list of tokens, as --allow and --deny take it: one on each line, or in each row of a table."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.bytes import OpenFile
from rayvec.input.bytes.decoding import BETWEEN_ROWS, lines_of
from rayvec.input.meaning.base import INDEX, Column, InputBatch, Meaning, exploded
from rayvec.input.meaning.graphs.names import ITEMS, words_of
from rayvec.input.meaning.ids import as_tokens
from rayvec.input.meaning.tokens import is_present
from rayvec.input.meaning.words import composed
from rayvec.input.tables.dialect import Dialect
from rayvec.input.tables.labels import ColumnLabel, find_column, index_columns, listed
from rayvec_workers.errors import RayvecError, shown

_ANY_TOKEN = {"token", "tokens", "word", "words", "node", "nodes", "id", "ids"}


@dataclass
class ListedTokens(Meaning):
    """Reads tokens into batches of one column."""

    items: str | None = None  # the column that held them in the run's input
    has_any: Callable[[list[str]], bool] = lambda _: False  # whether the model has one of these

    disagreement = ("the tokens", "Give all the files the same columns")

    def _telling(self, names: list[str]) -> list[str]:
        """Returns the names that are likeliest to stand above tokens."""
        if named := find_column(names, self.items or "token"):
            return [named]
        words = {name: words_of(name) or [""] for name in names}
        ids = [name for name in names if {*words[name][1:]} <= {"id", "ids"}]
        items = [name for name in ids if ITEMS.fullmatch(words[name][0])]
        return items or [name for name in ids if words[name][0] in _ANY_TOKEN]

    def has_header(self, dialect: Dialect, label: str) -> bool:
        """A first row that has a token is data, unless that is a column's usual name."""
        names = [re.sub(r"(?<=\d)\.0*$", "", name) for name in dialect.names]
        if not (dialect.has_header and self.has_any([*names, *dialect.names])):
            return dialect.has_header
        if names[1:] or names[0] in ("token", self.items):
            return bool(self._telling([name for name in names if ":" not in name]))
        if is_usual := names[0].casefold() in _ANY_TOKEN:
            self.findings.warn(
                f"{label}: took {shown(names[0])} for a header, though it is a token too. To say "
                "which it is, start the file with the header `token`."
            )
        return is_usual

    def pick_columns(self, schema: pa.Schema, where: str) -> list[str]:
        index = index_columns(schema)
        names = [name for name in schema.names if not (name in index or INDEX.fullmatch(name))]
        if len(found := self._telling(schema.names) or names) != 1:
            raise RayvecError(
                f"It is unclear which column of {where} holds the tokens: "
                f"{listed(map(shown, schema.names))}. Call it `token`, or keep that one alone."
            )
        if names[1:] and found[0].casefold() in ("id", "ids") and found[0] != self.items:
            self.findings.warn(
                f"{where}: took the tokens from its column {shown(found[0])}. If they are in "
                "another, call that one `token`."
            )
        return found

    def read_text(self, file: OpenFile) -> Iterator[InputBatch]:
        label = ColumnLabel(None, file.label)
        for chunk in file.chunks(BETWEEN_ROWS):
            lines = pc.utf8_trim_whitespace(composed(lines_of(chunk), without="\ufeff"))
            yield _batch(self.ids_from_text(lines, label, None, as_integers=False))

    def read_columns(self, columns: list[Column]) -> Iterator[InputBatch]:
        (column,) = exploded([columns[0].parsed()], self.findings.account)
        yield _batch(as_tokens(self.ids_in(column), column.label))


def _batch(tokens: pa.Array) -> pa.RecordBatch:
    return pa.record_batch({"token": tokens.filter(is_present(tokens))})
