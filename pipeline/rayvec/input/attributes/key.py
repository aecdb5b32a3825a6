"""Finding the column of an attribute table that holds the tokens, by what matches the
vocabulary."""

from __future__ import annotations

import functools
import re
import shlex
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayvec.input.attributes.cells import KEY, TableCells, distinct_pairs
from rayvec.input.meaning.base import INDEX
from rayvec.input.meaning.graphs.names import ITEMS, words_of
from rayvec.input.meaning.words import composed, lower_case
from rayvec.input.tables.labels import find_column, listed
from rayvec.options.sections import InputOptions
from rayvec.store.token_columns import TEXT, positions
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Array

_USER = re.compile(r"user|customer|visitor|session|member", re.IGNORECASE)
_COUNTER = re.compile(rf"{INDEX.pattern}|index|level_0|row|rank", re.IGNORECASE)
_KIND = r"^(?P<kind>.[^:]*(?::token)?:)(?P<id>.*)"  # a node of a bipartite graph


class UnmatchedError(RayvecError):
    """The table of --attributes is of other tokens, or it is unclear which column holds them."""


def matching_column(
    cells: TableCells, vocabulary: pa.Array, options: InputOptions, expected: Sequence[str]
) -> int:
    """Returns the column that holds far more of the tokens than any other, or else asks.

    Of several that hold about as many, one with an `expected` name wins, or else the first.
    """
    vocabulary, labels, first = vocabulary.cast(TEXT), cells.labels, cells.first
    known = vocabulary
    if options.bipartite:
        kinds, ids = pc.extract_regex(vocabulary, _KIND).flatten()
        known, names = (
            pa.concat_arrays([vocabulary, ids]),
            [kind[:-1] for kind in kinds.unique().drop_null().to_pylist()],
        )
        named = (label for label in labels[:100] if find_column(names, label))
        expected = [*expected, *(label for label in named if not label.isdecimal())]
    filled, distinct, matches = _counts(cells, known, options)
    if not (most := int(matches.max())):
        keys = cells.texts.filter(cells.columns == first)
        raise unmatched(cells.path, labels[first], keys, vocabulary)
    rivals = sorted(np.flatnonzero(2 * matches > most).tolist(), key=lambda at: -matches[at])
    for name in expected:
        if found := find_column([labels[at] for at in rivals], name):
            return labels.index(found)
    rivals = [at for at in rivals if not _COUNTER.fullmatch(labels[at])] or rivals
    items = [at for at in rivals if any(map(ITEMS.fullmatch, words_of(labels[at])))]
    if rivals == [first]:
        return first
    if first in rivals and matches[first] == most and (first in items or not items):
        # A table of users and their items begins with users, whose numbers match by chance.
        is_clear = distinct[first] == filled[first] and matches[rivals[1]] < most
        if is_clear or not _USER.search(labels[first]):
            return first
    elif not rivals[1:]:  # a few small numbers match any ids, and a few names do not
        (only,) = rivals
        is_a_key = KEY.search(labels[only]) and 2 * distinct[only] > filled[only]
        is_by_chance = pc.all(pc.utf8_is_decimal(vocabulary)).as_py() and not is_a_key
        if 2 * matches[only] > min(len(vocabulary), np.inf if is_by_chance else distinct[only]):
            return only
    counts = (f"{shown(labels[at])} has {matches[at]:,}" for at in rivals)
    likeliest = min(
        items or rivals, key=lambda at: (bool(_USER.search(labels[at])), not KEY.search(labels[at]))
    )
    raise UnmatchedError(
        f"It is unclear which column of {cells.path} holds the tokens. Of the input's "
        f"{len(vocabulary):,}, {listed(counts)}. Name it, as in --attribute-key "
        f"{shlex.quote(labels[likeliest])}."
    )


def _counts(cells: TableCells, known: pa.Array, options: InputOptions) -> list[Array]:
    """Returns each column's number of cells, of distinct values, and of `known` ones among those.

    A column of lists holds no tokens, and gets no values counted.
    """
    count = functools.partial(np.bincount, minlength=len(cells.labels))
    in_rows = distinct_pairs(cells.columns.astype(np.int64) << 32 | cells.rows) >> 32
    is_taken = (count(in_rows) == count(cells.columns))[cells.columns]
    values = cells.texts.filter(is_taken).dictionary_encode()
    tokens = values.dictionary
    tokens = lower_case(tokens, options.tokenizer_version) if options.lowercase else tokens
    is_known = positions(_comparable(tokens), _comparable(known)) >= 0
    pairs = distinct_pairs(
        cells.columns[is_taken].astype(np.int64) << 32 | values.indices.to_numpy()
    )
    columns, ids = np.divmod(pairs, 2**32)
    return [count(cells.columns), count(columns), count(columns[is_known[ids]])]


def as_nodes(keys: pa.Array, column: str, nodes: pa.Array, path: str) -> pa.Array:
    """Turns ids into a bipartite graph's nodes, unless they are some.

    Their kind has the column's name; or else it is the one whose ids differ far less from these.
    """
    if (positions(keys, nodes) >= 0).any():
        return keys
    kinds, ids = pc.extract_regex(nodes, _KIND).flatten()
    names = [kind[:-1] for kind in kinds.unique().drop_null().to_pylist()]
    if column.isdecimal() or (kind := find_column(names, column)) is None:
        is_shared = positions(ids, keys) >= 0
        sides = {
            name: pc.equal(kinds, f"{name}:").fill_null(False).to_numpy(False) for name in names
        }
        misfits = {
            name: side.sum() + len(keys) - 2 * is_shared[side].sum() for name, side in sides.items()
        }
        kind, *others = sorted(
            names, key=lambda name: (not is_shared[sides[name]].any(), misfits[name])
        )
        if any(
            is_shared[sides[name]].any() and misfits[name] <= 2 * misfits[kind] for name in others
        ):
            raise UnmatchedError(
                f"The ids in column {shown(column)} of {path} fit several kinds of node. Write "
                "them "
                f"with their kind, as in {shown(f'{kind}:{keys[0].as_py()}')}."
            )
    return pc.utf8_replace_slice(keys, 0, 0, f"{kind}:")


def _comparable(tokens: pa.Array) -> pa.Array:
    return composed(pc.replace_substring_regex(tokens, r"^(-?\d+)\.0*$", r"\1"))


def unmatched(path: str, column: str, keys: pa.Array, vocabulary: pa.Array) -> UnmatchedError:
    has = f"holds {shown(keys[0].as_py())} and the like" if len(keys) else "is empty"
    return UnmatchedError(
        f"No token of the vocabulary has attributes in {path}: its column {shown(column)} {has}, "
        f"and the input {shown(vocabulary[0].as_py())}. Give it a column of tokens that are "
        "spelled as the input has them."
    )
