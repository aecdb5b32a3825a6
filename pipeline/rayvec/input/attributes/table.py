"""The table of --attributes: each cell, list item or part of one is an attribute of its row's
token."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.attributes.cells import TableCells, distinct_pairs, read_cells
from rayvec.input.attributes.key import matching_column
from rayvec.input.meaning.base import INDEX
from rayvec.input.meaning.ids import as_tokens, ids_from_text, without_zero_decimals
from rayvec.input.meaning.words import composed, lower_case
from rayvec.input.tables.labels import ColumnLabel, find_column, is_sequence, listed
from rayvec.input.tables.nested import owners_of
from rayvec.options.sections import Config, InputOptions
from rayvec.store.token_columns import TEXT, joined_text
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array, Features
from rayvec_workers.rows import running_total
from rayvec_workers.storage.location import Location


@dataclass(frozen=True)
class Attributes:
    """The table's content. Tokens and names are sorted, so its form and order make no
    difference."""

    path: str
    column: str  # of the tokens
    tokens: pa.Array
    names: pa.Array  # as "column=value"
    of_tokens: Features  # indexes into `names`
    options: InputOptions
    nameless: int  # rows that had no token

    @property
    def digest(self) -> str:
        parts = [
            *map(joined_text, (self.tokens, self.names)),
            *(part.data for part in self.of_tokens),
        ]
        return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


@dataclass
class AttributeTable:
    """A table whose column of tokens may yet be open, as the vocabulary decides it."""

    cells: TableCells
    options: InputOptions
    key: str | None  # if the user named it
    expected: Sequence[str]  # names that it is likely to have
    _last: Attributes | None = None

    @classmethod
    def read(
        cls, config: Config, ours: Sequence[Location] = (), earlier_key: str | None = None
    ) -> AttributeTable:
        """Reads the table of a command. Files in `ours` are left out."""
        assert config.model.attributes
        cells, key = (
            read_cells(config.model.attributes, config.input, ours),
            config.model.attribute_key,
        )
        expected = [earlier_key, (config.input.column or "").rpartition(".")[2]]
        table = cls(cells, config.input, None, [name for name in expected if name])
        return replace(table, key=key and cells.labels[table._number_of(key)])

    def _number_of(self, name: str) -> int:
        labels = self.cells.labels
        if (found := find_column(labels, name)) is not None:
            return labels.index(found)
        if name.isdecimal() and 1 <= int(name) <= len(labels):
            return int(name) - 1
        raise RayvecError(
            f"{self.cells.path} has no column {shown(name)}. Give --attribute-key one of: "
            f"{listed(map(shown, labels))}."
        )

    def key_for(self, vocabulary: pa.Array) -> str:
        if self.key is not None:
            return self.key
        return self.cells.labels[
            matching_column(self.cells, vocabulary, self.options, self.expected)
        ]

    def keyed(self, key: str | None) -> Attributes:
        """Returns the content, with the tokens from that column.

        A run that recorded no key took the first column, left accents as they were, and split no
        cell at its spaces. Without a key, the table reads as it did for that run.
        """
        if key is None:
            return self._content(self.cells.first, as_written=True)
        if not (self._last and self._last.column == key):
            self._last = self._content(self._number_of(key), as_written=False)
        return self._last

    def _content(self, key: int, as_written: bool) -> Attributes:
        cells, options = self.cells, self.options
        tokens, token_of_row = self._tokens(key)
        is_other = np.array([not INDEX.fullmatch(label) for label in cells.labels])
        is_other[key] = False
        is_taken = is_other[cells.columns] & (token_of_row[cells.rows] >= 0)
        texts, columns = cells.texts.filter(is_taken), cells.columns[is_taken]
        texts = pc.replace_substring(texts, options.token_separator or "|", "|")
        if not as_written:
            tokens, texts = composed(tokens), composed(texts)
            if (is_spaced := np.array(list(map(is_sequence, cells.names)))[columns]).any():
                texts = pc.if_else(is_spaced, pc.replace_substring(texts, " ", "|"), texts)
        parts = pc.split_pattern(texts, "|")
        values = pc.utf8_trim_whitespace(parts.flatten())
        is_filled = pc.binary_length(values).to_numpy() > 0
        of_cells = owners_of(parts)[is_filled]
        headings = pa.array(cells.names, TEXT).take(columns[of_cells])
        names = pc.binary_join_element_wise(
            headings, values.filter(is_filled), pa.scalar("=", TEXT)
        )
        (listed, token_ids), (named, name_ids) = _numbered(tokens), _numbered(names)
        pairs = distinct_pairs(
            token_ids[token_of_row[cells.rows[is_taken][of_cells]]] << 32 | name_ids
        )
        starts = running_total(np.bincount(pairs >> 32, minlength=len(listed)))
        features = Features(starts, (pairs & 0xFFFFFFFF).astype(np.int32))
        nameless = cells.count - len(tokens)
        return Attributes(cells.path, cells.labels[key], listed, named, features, options, nameless)

    def _tokens(self, key: int) -> tuple[pa.Array, Array]:
        """Returns a column's tokens, and for each row the index of its token, or −1."""
        cells, options, name = self.cells, self.options, self.cells.labels[key]
        if key in cells.faults:
            raise RayvecError(cells.faults[key])
        is_key = (cells.columns == key) & (pc.binary_length(cells.texts).to_numpy() > 0)
        rows = cells.rows[is_key]
        counts, label = np.bincount(rows, minlength=cells.count), ColumnLabel(name, cells.path)
        for file, span in cells.files:
            if span and counts[span.start : span.stop].max() != 1:
                raise RayvecError(
                    f"{file} needs one column {shown(name)}, with one token in a row. If another "
                    "column holds the tokens, name it with --attribute-key."
                )
        label = label.by(rows.__getitem__)
        tokens = as_tokens(cells.texts.filter(is_key), label)
        tokens = ids_from_text(tokens, label, as_integers=False, keeps_decimals=True)
        token_of_row = np.full(cells.count, -1)
        token_of_row[rows] = np.arange(len(rows))
        folded = lower_case(tokens, options.tokenizer_version) if options.lowercase else tokens
        return folded.cast(TEXT), token_of_row


def _numbered(texts: pa.Array) -> tuple[pa.Array, Array]:
    """Returns the distinct values in order, and each value's index among them."""
    encoded = texts.dictionary_encode()
    values = without_zero_decimals(encoded.dictionary)
    distinct = values.unique().sort()
    numbers = pc.index_in(values, value_set=distinct).to_numpy().astype(np.int64)
    return distinct, numbers[encoded.indices.to_numpy()]
