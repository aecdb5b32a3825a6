"""Input that gets answers, which keeps its keys: rows, sessions of events, or a graph's nodes.

Each meaning notes its keys' types in the findings, as the parts of an input may differ in them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.bytes import OpenFile
from rayvec.input.bytes.decoding import BETWEEN_LINES, lines_of
from rayvec.input.meaning.base import Column, InputBatch, Meaning
from rayvec.input.meaning.columns import may_hold_tokens, named_column, wanted_columns
from rayvec.input.meaning.events import Events
from rayvec.input.meaning.graphs.edges import Links
from rayvec.input.meaning.graphs.names import has_items_first
from rayvec.input.meaning.ids import as_text, integers_if_exact
from rayvec.input.meaning.mistaken import check_plain
from rayvec.input.meaning.text import Sentences, check_has_no_columns
from rayvec.input.meaning.tokens import Words, is_present, list_items
from rayvec.input.meaning.words import composed, lower_case
from rayvec.input.tables import Format
from rayvec.input.tables.arrow_types import is_list, is_text
from rayvec.input.tables.dialect import Dialect
from rayvec.store.token_columns import positions
from rayvec_workers.errors import RayvecError
from rayvec_workers.rows import running_total

NODE = "node"  # the key of a graph's answers
# Keys of these types can be read back from their text.
_READ_BACK = (pa.types.is_timestamp, pa.types.is_date, pa.types.is_boolean, pa.types.is_floating)


def _note_type(meaning: Meaning, name: str, values: pa.Array) -> None:
    if values.null_count < len(values):
        meaning.findings.key_types.setdefault(name, set()).add(values.type)


@dataclass
class KeyedRows(Sentences):
    """Reads every line or row, the empty ones too. A batch's first column has the text or the lists
    of tokens, and the columns to `keep` follow."""

    keep: tuple[str, ...] = ()

    @property
    def asked_for(self) -> list[str]:
        return [*self.options.columns, *self.keep]

    @property
    def named(self) -> list[str]:
        return [name for name in self.asked_for if name not in self.partition]

    def has_header(self, dialect: Dialect, label: str) -> bool:
        return dialect.has_header if self.keep else super().has_header(dialect, label)

    def pick_columns(self, schema: pa.Schema, where: str) -> list[str]:
        kept = [named_column(schema, "--keep", name, where) for name in self.keep]
        others = pa.schema([field for field in schema if field.name not in kept], schema.metadata)
        has_others = any(may_hold_tokens(field.type, self.options) for field in others)
        among = others if has_others and not self.options.column else schema
        return [*wanted_columns(among, self.options, where), *kept]

    def read_text(self, file: OpenFile) -> Iterator[InputBatch]:
        check_has_no_columns(file, self.asked_for)
        for chunk in file.chunks(BETWEEN_LINES):  # each is cut just before a line end
            lines = lines_of(chunk)[bool(chunk.offset) : -1 if chunk.is_last else None]
            if not chunk.offset:
                check_plain(lines, file.label, self.options, self.findings, is_file=True)
            yield pa.record_batch([lines], ["tokens"])

    def read_columns(self, columns: list[Column]) -> Iterator[InputBatch]:
        kept = [self._key(*pair) for pair in zip(self.keep, columns[1:], strict=True)]
        yield pa.record_batch([self._tokens(columns[0].parsed()), *kept], ["tokens", *self.keep])

    def _tokens(self, column: Column) -> pa.Array:
        values, label, _ = column
        if is_text(values.type) or values.null_count == len(values):
            lines = (
                as_text(values, label) if is_text(values.type) else pa.nulls(len(values), "utf8")
            )
            check_plain(lines, label, self.options, self.findings, is_file=False)
            return lines.fill_null("")
        if not is_list(values.type):
            raise RayvecError(
                f"The {label} has type {values.type}, not text or lists of tokens. Choose another "
                "with --column; or, if each row is one event, pass --group-by and --order-by."
            )
        rows = np.flatnonzero(values.is_valid())
        words = list_items(values.drop_null(), label.by(rows.__getitem__), self.findings.account)
        lengths = np.zeros(len(values), np.int64)
        lengths[rows] = np.diff(words.breaks, prepend=0)
        return pa.LargeListArray.from_arrays(running_total(lengths), words.values)

    def _key(self, name: str, column: Column) -> pa.Array:
        """A CSV's cells stay as they are written. They may turn into integers, if all are some."""
        values, is_csv = column.values, column.looks_like is not None
        if is_csv:
            values = pc.if_else(is_present(values), values, None)
        _note_type(self, name, integers_if_exact(values) if is_csv else values)
        return values


class KeyedEvents(Events):
    """Reads events. Their keys are text, until the type of all of them is known."""

    def keys_in(self, column: Column, name: str) -> pa.Array:
        keys = super().keys_in(column, name)
        kind, is_typed = column.values.type, column.looks_like is None
        if is_typed and any(is_kind(kind) for is_kind in _READ_BACK):
            _note_type(self, name, column.values)
        else:
            _note_type(self, name, keys if is_typed and is_text(kind) else integers_if_exact(keys))
        return keys


@dataclass
class KeyedEdges(Links):
    """Reads edges as events, in which a node's neighbours are the items of its session."""

    users: pa.Array | None = None  # those of the model, if its graph is two-sided

    def _has_users_last(self, ends: list[pa.Array]) -> bool:
        """Goes by the users that the model knows, or else by the columns' names."""
        first, last = ((positions(end[:1000], self.users) >= 0).sum() for end in ends)
        return last > first or (last == first and has_items_first(self.findings.ends))

    def read_file(self, file: OpenFile, format: Format | None) -> Iterator[InputBatch]:
        for words in super().read_file(file, format):
            assert isinstance(words, Words)
            ends = (
                [words.values] * 2
                if words.are_lone_nodes
                else [words.values[::2], words.values[1::2]]
            )
            if self.users is not None and self._has_users_last(ends):
                ends.reverse()
            both_ways = self.users is None and not self.options.directed
            for nodes, others in [ends, ends[::-1]][: 1 + both_ways]:
                keys = composed(nodes.cast(pa.string()))
                if self.options.lowercase:
                    keys = lower_case(keys, self.options.tokenizer_version)
                _note_type(self, NODE, integers_if_exact(keys))
                yield pa.record_batch({"item": others, "session": keys})
