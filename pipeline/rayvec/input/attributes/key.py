"""Finding the column of an attribute table that holds the tokens, by what matches the
vocabulary."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.attributes.cells import TableCells
from rayvec.input.meaning.base import INDEX
from rayvec.input.meaning.words import composed, lower_case
from rayvec.input.tables.labels import find_column, listed
from rayvec.options.sections import InputOptions
from rayvec.store.token_columns import TEXT, positions
from rayvec_workers.errors import RayvecError, shown

_KEY = re.compile(r"(id|key|item|product|sku|code)s?(:token)?$", re.IGNORECASE)
_USER = re.compile(r"user|customer|visitor|session|member", re.IGNORECASE)


class UnmatchedError(RayvecError):
    """The table of --attributes is of other tokens, or it is unclear which column holds them."""


def prefix_of(column: str, vocabulary: pa.Array) -> str:
    """Returns `item:`, if that is how a bipartite graph's nodes from such a column begin."""
    of_kind = vocabulary.filter(pc.starts_with(vocabulary, f"{column}:", ignore_case=True))
    return of_kind[0].as_py()[: len(column) + 1] if len(of_kind) else ""


def matching_column(
    cells: TableCells, vocabulary: pa.Array, options: InputOptions, expected: Sequence[str]
) -> int:
    """Returns the column that holds far more of the tokens than any other, or else asks.

    Of several that hold about as many, one with an `expected` name wins, or else the first.
    """
    vocabulary, labels, first = vocabulary.cast(TEXT), cells.labels, cells.first
    filled = np.bincount(cells.columns, minlength=len(labels))
    in_rows = np.unique(cells.columns.astype(np.int64) << 32 | cells.rows) >> 32
    is_single = np.bincount(in_rows, minlength=len(labels)) == filled  # it has no lists
    is_single &= [at == first or not INDEX.fullmatch(label) for at, label in enumerate(labels)]
    kinds = [
        at
        for at in np.flatnonzero(is_single)[:100]
        if options.bipartite and prefix_of(labels[at], vocabulary)
    ]
    if len(kinds) == 1:
        return int(kinds[0])

    is_taken = is_single[cells.columns]
    values, columns = cells.texts.filter(is_taken).dictionary_encode(), cells.columns[is_taken]
    tokens = (
        lower_case(values.dictionary, options.tokenizer_version)
        if options.lowercase
        else values.dictionary
    )
    is_known = positions(_comparable(tokens), _comparable(vocabulary)) >= 0
    columns, ids = np.divmod(
        np.unique(columns.astype(np.int64) << 32 | values.indices.to_numpy()), 2**32
    )
    distinct, matches = (
        np.bincount(some, minlength=len(labels)) for some in (columns, columns[is_known[ids]])
    )
    if not (most := matches.max()):
        raise unmatched(
            cells.path,
            labels[first],
            cells.texts.filter(cells.columns == first),
            vocabulary,
            options,
        )
    rivals = sorted(np.flatnonzero(2 * matches > most).tolist(), key=lambda at: -matches[at])
    for name in expected:
        if found := find_column([labels[at] for at in rivals], name):
            return labels.index(found)
    if rivals == [first]:
        return first
    if first in rivals and matches[first] == most:
        # A table of users and their items begins with users, whose numbers match by chance.
        is_clear = distinct[first] == filled[first] and matches[rivals[1]] < most
        if is_clear or not _USER.search(labels[first]):
            return first
    elif not rivals[1:]:  # a few small numbers match any ids, and a few names do not
        (only,) = rivals
        is_a_key = _KEY.search(labels[only]) and 2 * distinct[only] > filled[only]
        is_by_chance = pc.all(pc.utf8_is_decimal(vocabulary)).as_py() and not is_a_key
        if 2 * most > min(len(vocabulary), np.inf if is_by_chance else distinct[only]):
            return only
    counts = (f"{shown(labels[at])} has {matches[at]:,}" for at in rivals)
    raise UnmatchedError(
        f"It is unclear which column of {cells.path} holds the tokens. Of the input's "
        f"{len(vocabulary):,}, {listed(counts)}. Name it, as in --attribute-key "
        f"{shlex.quote(labels[min(rivals, key=lambda at: bool(_USER.search(labels[at])))])}."
    )


def _comparable(tokens: pa.Array) -> pa.Array:
    return composed(pc.replace_substring_regex(tokens, r"^(-?\d+)\.0*$", r"\1"))


def unmatched(
    path: str, column: str, keys: pa.Array, vocabulary: pa.Array, options: InputOptions
) -> UnmatchedError:
    has = f"holds {shown(keys[0].as_py())} and the like" if len(keys) else "is empty"
    return UnmatchedError(
        f"No token of the vocabulary has attributes in {path}: its column {shown(column)} {has}, "
        f"and the input {shown(vocabulary[0].as_py())}. Give it a column of tokens that are "
        "spelled "
        "as the input has them"
        + (", or name that column as the edges' one." if options.bipartite else ".")
    )
